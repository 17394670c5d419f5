"""The graph that a kernel call leaves, as MLX itself records it."""

from unittest import mock

import mlx.core as mx
import pytest
from support import SPECS, draw, render

from ropegen.emit.loader import scratch_package
from ropegen.verify.host.dispatch import record_graph

METAL_KERNEL = mx.fast.metal_kernel
# These only describe an array anew.
VIEWS = {"Slice", "Split", "Transpose"}
W = draw(16)


@pytest.fixture(scope="module")
def real():
    """Variants with MLX's own kernel objects, which can be traced without a GPU."""
    with (
        mock.patch.object(mx.fast, "metal_kernel", METAL_KERNEL),
        scratch_package(render(SPECS, ["metal"])) as load,
    ):
        yield load


def graph_of(variant, entry, packed, **where):
    def call(packed):
        q, k, _ = mx.split(packed.swapaxes(1, 2), [4, 6], axis=1)
        weights = (W, W, 1e-6) if entry == "norm_rope_qk" else ()
        return getattr(variant, entry)(q, k, *weights, **where, backend="metal")

    # MLX cannot export the rules that a transform needs, so take the plain call's path.
    with mock.patch(f"{variant.__package__}._rotation.is_traced", return_value=False):
        return [r for r in record_graph(call, packed) if r["name"] not in VIEWS]


@pytest.mark.parametrize("entry", ["rope_qk", "norm_rope_qk"])
@pytest.mark.parametrize("name", ["plain", "partial", "yarn", "mrope"])
def test_one_launch_and_no_copy(real, name, entry):
    places = [{"offset": 5}, {"offset": mx.array([1, 2])}]
    if name == "mrope":
        places.append({"positions": mx.array([[[1] * 3] * 2] * 3)})
    for where in places:
        (launch,) = graph_of(real(name), entry, draw(2, 3, 8, 16), **where)
        assert launch["name"] == "CustomKernel"
        arguments = launch["arguments"]
        shape_infos = next(i for i, a in enumerate(arguments) if isinstance(a, list))
        ensure_row_contiguous = arguments[shape_infos + 1]
        assert ensure_row_contiguous is False


def test_one_source_serves_every_offset_and_length(real):
    sources = {
        graph_of(real("plain"), "rope_qk", draw(1, seq, 8, 16), offset=offset)[0][
            "arguments"
        ][1]
        for seq, offset in [(1, 0), (1, 900), (17, -3), (300, 5)]
    }
    assert len(sources) == 1


@pytest.mark.parametrize("entry", ["rope_qk", "norm_rope_qk"])
def test_transforms_accept_a_real_kernel(real, entry):
    x, shapes = draw(2, 3, 4, 16), []
    weights = (W, W, 1e-6) if entry == "norm_rope_qk" else ()

    def call(x):
        return getattr(real("plain"), entry)(x, x, *weights, 5, backend="metal")[0]

    def trace_only(unused):
        gradient = mx.grad(lambda x: call(x).sum())
        tangent = lambda x: mx.jvp(call, [x], [x])[1][0]
        for function in (
            mx.vmap(call),
            mx.compile(call),
            gradient,
            mx.vmap(gradient),
            tangent,
        ):
            shapes.append(function(x).shape)
        return unused

    record_graph(trace_only, x)
    assert shapes == [x.shape] * 5
