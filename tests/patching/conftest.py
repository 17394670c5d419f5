import contextlib
import functools

import mlx.core as mx
import pytest
from support import render

from ropegen.emit.loader import scratch_package


@pytest.fixture(autouse=True)
def _graphs_show_kernels(real_metal):
    pass


@pytest.fixture(autouse=True)
def _helpers_are_read_anew(monkeypatch):
    monkeypatch.setattr("ropegen.patching.reading.recall._helpers", {})


@pytest.fixture(scope="session")
def unverified_variant():
    with contextlib.ExitStack() as packages:

        @functools.cache
        def build(spec):
            files = render({"built": spec.to_table()}, ["cpu", "metal"])
            return packages.enter_context(scratch_package(files))("built")

        yield lambda spec, backend, **form: build(spec)


@pytest.fixture
def quick_variants(unverified_variant, monkeypatch):
    """Leaves out the cache and the C++ compiler, which take seconds for each variant."""
    monkeypatch.setattr("ropegen.cache.cached_variant", unverified_variant)
    mx.disable_compile()
    yield
    mx.enable_compile()
