import atexit
import contextlib
import os
import sys
from types import FunctionType, ModuleType

import mlx.core as mx
import pytest
from click.testing import CliRunner
from mlx import nn
from support import SPECS, render, running, slow

from ropegen.cli import main
from ropegen.emit.loader import scratch_package
from ropegen.running import hooks, models, prompt_caches
from ropegen.running.session import Session, session
from ropegen.verify.host.emulator import Host

# As in MLX's own tests: some GPUs would multiply float32 matrices in less precision.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# A machine behind a mirror of the Hub may set decades. httpcore2 2.19 overflows past 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > (DAY := 24 * 60 * 60):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(DAY)
METAL_KERNEL = mx.fast.metal_kernel


@pytest.fixture(autouse=True)
def _the_default_device_stays():
    """All threads share it, so on a Mac a stray `mx.stream` can strand them on the CPU."""
    before = mx.default_device()
    yield
    assert mx.default_device() == before


@pytest.fixture(autouse=True)
def _fusing_wins_its_race(monkeypatch):
    """A real timing may go either way, and most tests are about what gets fused."""
    monkeypatch.setattr("ropegen.cache.slower_phases", lambda spec, **form: {})


@pytest.fixture(scope="session")
def variants():
    """Imports a variant of `SPECS` by name. Its kernels use the GPU, or else the host."""
    with contextlib.ExitStack() as stack:
        for backend in ("metal", "cuda"):
            if not getattr(mx, backend).is_available():
                stack.enter_context(Host(backend))
        yield stack.enter_context(scratch_package(render(SPECS)))


@pytest.fixture
def real_metal(monkeypatch):
    """MLX's own kernel objects, which can be traced without a GPU, even after `variants`."""
    monkeypatch.setattr(mx.fast, "metal_kernel", METAL_KERNEL)


@pytest.fixture(
    # MLX runs g++ for each loop that it fuses. CUDA shares all but a few lines with Metal.
    params=["mlx", "cpu", "metal", slow("cuda"), slow("cpu fused")]
)
def backend(request):
    name, *is_fused = request.param.split()
    with running(name, bool(is_fused)):
        yield name


@pytest.fixture
def ropegen_cli(tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more):
        arguments = [*command.split(), *map(str, more)]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run


@pytest.fixture
def enable(monkeypatch):
    """`ropegen.enable`, undone after the test."""
    for name in hooks.MODULE_METHODS:
        monkeypatch.setattr(nn.Module, name, getattr(nn.Module, name))
    monkeypatch.setattr(mx, "save_safetensors", mx.save_safetensors)
    yield hooks.enable
    sys.meta_path[:] = [each for each in sys.meta_path if each is not hooks._Finder]
    atexit.unregister(hooks._say_last_words)
    hooks._unsettled.clear()
    vars(session).update(vars(Session()))
    models._loaded.clear()
    holders = [
        module for module in list(sys.modules.values()) if type(module) is ModuleType
    ]
    for name in sys.modules.keys() & hooks.WRAPPERS:
        holders += vars(sys.modules[name]).values()
    for holder in (*holders, *prompt_caches._classes):
        is_holder = issubclass(type(holder), type | ModuleType)
        for name, function in list(vars(holder).items()) if is_holder else ():
            while is_wrapper(function):
                setattr(holder, name, function := function.__wrapped__)


def is_wrapper(function):
    names = function.__globals__ if type(function) is FunctionType else {}
    is_ours = names.get("__name__", "").startswith("ropegen.running")
    return is_ours and hasattr(function, "__wrapped__")
