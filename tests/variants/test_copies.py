"""The kernel reads its inputs where they lie, and the count would show a copy."""

import functools

import mlx.core as mx
import pytest
from support import SPECS, draw, render

from ropegen.bench.copies import dispatch_count, graph_of, hidden_copies, stand_in
from ropegen.emit.loader import scratch_package

FILES = render({"v": SPECS["plain"]}, ["metal"])


@pytest.fixture
def variant(real_metal):
    with scratch_package(FILES) as load:
        yield load("v")


def ready(*shape):
    x = draw(*shape)
    mx.eval(x)
    return x


@pytest.mark.parametrize("seq", [1, 3])
@pytest.mark.parametrize("batch", [1, 4, 9])
def test_slices_packed_heads_and_strided_tables_take_one_dispatch(variant, batch, seq):
    heads, weight, table = ready(batch, seq, 8, 48), ready(16), ready(seq, 32)
    offsets = mx.array([3] * batch)

    def call(**place):
        q, k, _ = mx.split(heads.swapaxes(1, 2)[..., 32:], [4, 6], 1)
        return variant.norm_rope_qk(q, k, weight, None, 1e-6, **place, backend="metal")

    assert dispatch_count(lambda: lambda: call(offset=5)) == 1
    assert dispatch_count(lambda: lambda: call(offset=offsets)) == 1
    tables = table[:, ::2], table[:, 1::2]
    assert dispatch_count(lambda: lambda: call(cos_sin=tables)) == 1


def test_the_copies_that_remain_are_counted(variant):
    x, wide = ready(2, 3, 2, 1, 16), ready(32)

    def copies(x, weight):
        call = functools.partial(variant.norm_rope, x, weight, 1e-6, backend="metal")
        return hidden_copies(graph_of(call))

    assert copies(x, wide[:16]) == []
    assert copies(x, wide[::2]) == ["Contiguous"]
    assert copies(x.swapaxes(1, 2), wide[:16]) == ["Reshape"]


@pytest.mark.parametrize(
    ("name", "dims", "batch", "is_copied"),
    [
        ("RoPE", 16, 1, False),
        ("RoPE", 8, 1, True),
        ("RoPE", 16, 4, True),
        ("RMSNorm", 0, 1, True),
    ],
)
def test_mlxs_own_rules_for_a_slice(real_metal, name, dims, batch, is_copied):
    heads = ready(batch, 4, 1, 48)
    graph = graph_of(lambda: stand_in(name, heads[..., 32:], argument=dims))
    assert hidden_copies(graph) == [name] * is_copied
    assert not hidden_copies(graph_of(lambda: stand_in(name, heads, argument=dims)))


@pytest.mark.parametrize("ensure", [True, False])
def test_a_kernel_that_asks_for_rows_gets_a_copy(real_metal, ensure):
    x = ready(4, 8)
    kernel = mx.fast.metal_kernel("k", ["x"], ["y"], "", ensure_row_contiguous=ensure)
    sizes = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_shapes": [(1,)]}

    def call():
        return kernel(inputs=[x[:, 4:]], output_dtypes=[x.dtype], **sizes)

    assert dispatch_count(lambda: call) == 1 + ensure
