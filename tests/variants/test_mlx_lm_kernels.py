"""What patched mlx-lm models would ask of a GPU, read from their graphs."""

import collections
import contextlib
import functools
import sys
from unittest import mock

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from patching.tiny_lm import rotating_types, tiny_model
from support import render

import ropegen
import ropegen.cache
import ropegen.patching.patch
from ropegen.bench.copies import graph_of, hidden_copies, stand_in
from ropegen.emit.loader import scratch_package
from ropegen.verify.forms import Form
from ropegen.verify.host import emulator
from ropegen.verify.host.dispatch import VIEWS
from ropegen.verify.variant import verify_variant

pytestmark = pytest.mark.skipif(
    mx.default_device().type == mx.gpu, reason="it stands in for the GPU's primitives"
)

# An MLA slice, packed QKV without and with the norm, and Gemma's weight offset.
SAMPLE = ["deepseek_v3", "phi3", "openelm", "gemma3_text"]
# The first needs the ai2-olmo package, and the second a Metal GPU.
UNBUILT = {"olmo", "muse_spark"}
# Stock raises on the mask of a server's cache.
UNBATCHED = {"gemma2", "phi3small"}


@functools.cache
def files_of(spec):
    return render({"v": spec.to_table()}, ["metal"])


@functools.cache
def verified_libraries(spec, forms):
    """The text of each library that `verify` compiles and runs."""
    with mock.patch.object(emulator, "Program", wraps=emulator.Program) as compiling:
        verify_variant(files_of(spec), "v", ["metal"], spec, forms=forms)
    sources = (s for call in compiling.call_args_list for s in call.args[2])
    return {source.header + source.definition for source in sources}


@pytest.fixture
def requests(real_metal, monkeypatch):
    """What `patch` asks the cache for. The variants that it gets are not verified."""
    asked, cached_variant = set(), ropegen.cache.cached_variant
    with contextlib.ExitStack() as packages:

        @functools.cache
        def load(spec):
            return packages.enter_context(scratch_package(files_of(spec)))("v")

        def unverified(spec, backend=None, *, source="offset", norm=False, **_):
            asked.add((spec, frozenset({Form(source, False), Form(source, norm)})))
            return load(spec)

        for name, module in list(sys.modules.items()):
            is_ours = name.startswith("ropegen.")
            if is_ours and vars(module).get("cached_variant") is cached_variant:
                monkeypatch.setattr(module, "cached_variant", unverified)
        yield asked


def model_in(model_type, dtype):
    model = tiny_model(model_type)
    model.set_dtype(dtype)
    for block in model.modules():
        if type(block).__module__.endswith("dbrx") and "ffn" in block:
            block.ffn = nn.Identity()  # It evaluates the graph.
        if type(block).__name__ == "Gemma3nAltUp":
            block.config.altup_coef_clip = None  # Each call would add to its weights.
    mx.eval(model.parameters())
    return model


def caches(model, batch):
    """After a prompt: a cache with one offset, and a server's, with one for each row."""

    def prefilled(rows):
        cache = make_prompt_cache(model)
        # Left lazy, as a CPU lacks some 16-bit products. It cancels out of a comparison.
        graph_of(lambda: model(mx.zeros((rows, 3), mx.int32), cache=cache))
        return cache

    found = [prefilled(batch)]
    can_merge = all(hasattr(layer, "merge") for layer in found[0])
    if can_merge and type(model).__module__.split(".")[-1] not in UNBATCHED:
        rows = zip(*(prefilled(1) for _ in range(batch)), strict=True)
        found.append([layers[0].merge(list(layers)) for layers in rows])
    return found


def gpu_graph(model, cache, batch, seq=1, is_stock=False):
    """On a CPU, `mx.fast` records many operations where a GPU has one."""

    def rope(x, dims, *, offset, **_):
        offsets = [offset] if isinstance(offset, mx.array) else []
        return stand_in("RoPE", x, *offsets, argument=dims)

    def rms_norm(x, weight, eps):
        if weight is None:
            return stand_in("RMSNorm", x)
        return stand_in("RMSNorm", x.astype(mx.result_type(x, weight)), weight)

    # A patched model would step aside for another `mx.fast.rope`, and should need none.
    stand_ins = {"rms_norm": rms_norm} | ({"rope": rope} if is_stock else {})
    with mock.patch.multiple(mx.fast, **stand_ins):
        return graph_of(lambda: model(mx.zeros((batch, seq), mx.int32), cache=cache))


def dispatches(graph):
    names = [record["name"] for record in graph if record["name"] not in VIEWS]
    return collections.Counter(names + [f"copy in {n}" for n in hidden_copies(graph)])


def check_type(model_type, dtype, requests):
    """The dispatches that each decoding step saves; none if nothing is fused."""
    # A third fills the caches, or MLX would merge some of its work with stock's.
    stock, patched, filler = (model_in(model_type, dtype) for _ in range(3))
    requests.clear()
    report = ropegen.patch(patched, backend="metal")
    graphs, saved = [gpu_graph(patched, make_prompt_cache(patched), 1, 40)], []
    if not report.fused:  # The first call has settled it.
        return []
    for batch in (1, 4, 8):
        for own, twin in zip(caches(filler, batch), caches(filler, batch), strict=True):
            graphs.append(gpu_graph(patched, twin, batch))
            before = dispatches(gpu_graph(stock, own, batch, is_stock=True))
            after = dispatches(graphs[-1])
            # So each layer has at most a kernel for each rotation that stock has there.
            assert set(after - before) == {"CustomKernel"}, (model_type, batch)
            assert (after - before).total() <= (before - after)["RoPE"]
            saved.append(before.total() - after.total())
    kernels = (r for graph in graphs for r in graph if r["name"] == "CustomKernel")
    libraries = {record["arguments"][1] for record in kernels}
    verified = set().union(*(verified_libraries(*request) for request in requests))
    assert libraries and libraries <= verified, model_type
    print(model_type, dtype, len(libraries), "libraries; dispatches saved:", *saved)
    return saved


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("model_type", SAMPLE)
def test_no_more_dispatches_and_only_verified_libraries(model_type, dtype, requests):
    assert check_type(model_type, dtype, requests)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("model_type", sorted(set(rotating_types()) - UNBUILT))
def test_every_fused_type(model_type, dtype, requests):
    if not check_type(model_type, dtype, requests):
        pytest.skip("`patch` fuses nothing here")
