import contextlib

import mlx.core as mx
import pytest
from click.testing import CliRunner
from support import SPECS, render, running

from ropegen.cli import main
from ropegen.emit.loader import scratch_package
from ropegen.verify.host.emulator import Host


@pytest.fixture(scope="session")
def variants():
    """Imports a variant of `SPECS` by name. Its kernels use the GPU, or else the host."""
    with contextlib.ExitStack() as stack:
        for backend in ("metal", "cuda"):
            if not getattr(mx, backend).is_available():
                stack.enter_context(Host(backend))
        yield stack.enter_context(scratch_package(render(SPECS)))


@pytest.fixture(params=["mlx", "cpu", "metal", "cuda"])
def backend(request):
    with running(request.param):
        yield request.param


@pytest.fixture
def ropegen_cli(tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more):
        arguments = [*command.split(), *map(str, more)]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run
