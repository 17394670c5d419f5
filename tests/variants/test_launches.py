"""The graph that a kernel call leaves, as MLX itself records it."""

import functools
from unittest import mock

import mlx.core as mx
import pytest
from support import SPECS, draw, render

from ropegen.emit.loader import scratch_package
from ropegen.verify.host.dispatch import launches, with_metal_graphs
from ropegen.verify.host.emulator import Host, uncompiled
from ropegen.verify.transforms import can_vmap

W = draw(16)
FILES = render({n: SPECS[n] for n in ("plain", "partial", "yarn", "mrope")}, ["metal"])


@pytest.fixture
def real(real_metal):
    mx.eval(W)
    with scratch_package(FILES) as load:
        yield load


def call(variant, entry, packed, seq_axis=-2, **where):
    heads_axis = 1 if seq_axis == -2 else 2
    q, k, _ = mx.split(packed.swapaxes(heads_axis, 2), [4, 6], axis=heads_axis)
    if entry == "norm_rope_qk":
        where |= {"q_weight": W, "k_weight": None, "eps": 1e-6, "weight_offset": 1}
    return getattr(variant, entry)(q, k, **where, seq_axis=seq_axis, backend="metal")


def places(name, seq):
    grid = mx.array([[1] * seq] * 2)
    table = mx.array([[[0.5] * (2 if name == "partial" else 8)] * seq])
    yield from ({"offset": at} for at in (5, mx.array(5), mx.array([1, 2])))
    yield from ({"positions": grid}, {"positions": mx.array([0.5] * seq)})
    yield {"cos_sin": (table, table)}
    if name == "mrope":
        yield {"positions": mx.array([grid.tolist()] * 3)}


@pytest.mark.parametrize("seq_axis", [-2, 1])
@pytest.mark.parametrize("seq", [1, 3])
@pytest.mark.parametrize("entry", ["rope_qk", "norm_rope_qk"])
@pytest.mark.parametrize("name", ["plain", "partial", "yarn", "mrope"])
def test_one_launch(real, name, entry, seq, seq_axis):
    for where in places(name, seq):
        run = functools.partial(call, real(name), entry, seq_axis=seq_axis, **where)
        for _ in ("new", "replayed"):
            assert launches(run, draw(2, seq, 8, 16)) == ["CustomKernel"]


def test_shift_is_one_launch(real):
    shift = functools.partial(real("yarn").shift, backend="metal")
    for offset in (-5, mx.array([1, 2])):
        assert launches(shift, draw(2, 3, 4, 16), offset) == ["CustomKernel"]


def test_a_repeated_call_runs_no_kernel_code(real):
    kernel, x = real("_kernel").Kernel, draw(1, 1, 8, 16)

    def decode():
        call(real("plain"), "rope_qk", x, offset=0)
        with mock.patch.object(kernel, "forward", side_effect=AssertionError):
            return [call(real("plain"), "rope_qk", x, offset=n) for n in (1, 2)]

    assert len(with_metal_graphs(decode)) == 2


def test_traces_do_not_pile_up(real):
    variant = real("plain")

    def serve():
        for size in range(1, 400):
            variant.rope(mx.ones((size, 1, 16)), backend="metal")
            variant.rope(mx.ones((1, size, 16)), backend="metal")

    with_metal_graphs(serve)
    assert 0 < len(variant._ROTATION._recent.plans) <= 256


@pytest.mark.parametrize("entry", ["rope_qk", "norm_rope_qk"])
def test_one_library_with_ten_bindings_serves_every_offset_and_size(entry):
    with (
        scratch_package(FILES) as load,
        uncompiled(),
        Host("metal", ["true"]) as host,
        host.collecting() as sources,
    ):
        for batch, seq in [(1, 1), (4, 1), (8, 1), (40, 1), (2, 17), (1, 300)]:
            for offset in (5, mx.array(5), mx.array([5]), mx.arange(batch)):
                call(load("plain"), entry, draw(batch, seq, 8, 16), offset=offset)
    (source,) = set(sources)
    assert sum(parameter.is_buffer for parameter in source.parameters) <= 10


@pytest.mark.parametrize("entry", ["rope_qk", "norm_rope_qk"])
def test_transforms_accept_a_real_kernel(real, entry):
    x = draw(2, 3, 8, 16)

    def rotate(x):
        return call(real("plain"), entry, x, offset=5)[0].sum()

    def check():
        gradient = mx.grad(rotate)
        assert mx.compile(rotate)(x).shape == mx.jvp(rotate, [x], [x])[1][0].shape == ()
        assert gradient(x).shape == x.shape
        if can_vmap("metal"):
            assert mx.vmap(rotate)(x[None]).shape == (1,)
            assert mx.vmap(gradient)(x[None]).shape == (1, *x.shape)

    with_metal_graphs(check)


def test_the_gradient_is_one_launch(real):
    def backward(q, k):
        rope_qk = functools.partial(real("yarn").rope_qk, offset=3, backend="metal")
        return mx.vjp(rope_qk, [q, k], [q, k])[1]

    assert launches(backward, draw(1, 4, 3, 16), draw(1, 2, 3, 16)) == ["CustomKernel"]
