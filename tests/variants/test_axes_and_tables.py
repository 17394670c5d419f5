"""What vision and diffusion models use: axes, tables, fractions, `seq_axis`, `shift`."""

import math

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, assert_close, check, draw

from ropegen import apply_rotary_pos_emb


def test_each_axis_has_its_own_ladder(variants):
    cos, sin = variants("axial").cos_sin(mx.array([2, 3, 5]).reshape(3, 1, 1))
    thirds = [1, 1e4 ** (-1 / 3), 1e4 ** (-2 / 3)]
    angles = [2, 2 * 0.01, *(3 * f for f in thirds), *(5 * f for f in thirds)]
    assert (cos.shape, cos.dtype) == ((1, 1, 8), mx.float32)
    assert_close(cos[0, 0], mx.array([math.cos(angle) for angle in angles]))
    assert_close(sin[0, 0], mx.array([math.sin(angle) for angle in angles]))


def test_tables_hold_the_attention_factor(variants):
    cos, sin = variants("yarn").cos_sin(mx.array([[0.0, 77.25], [-3.5, 2e6]]))
    assert_close(mx.sqrt(cos**2 + sin**2), mx.full((2, 2, 8), 1 + math.log(4) / 10))


@pytest.mark.parametrize("shape", [(), (2, 1, 3), (3, 1, 1, 3)])
def test_tables_refuse_misshapen_positions(variants, shape):
    with pytest.raises(ValueError, match="positions must have shape"):
        variants("axial").cos_sin(mx.zeros(shape))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_fractions_are_exact_at_the_value_given(variants, backend, dtype):
    positions = mx.array([0.5, -1e-3, 4095.999, -1_000_000.25, 2**23 - 0.5], dtype)
    check(variants("yarn"), backend, "rope", draw(2, 5, 16), positions=positions)


def test_positions_that_are_not_finite_give_nan(variants, backend):
    positions = mx.array([np.nan, np.inf, -np.inf, 1e30, 1.5])
    y = variants("plain").rope(draw(5, 16), positions=positions, backend=backend)
    assert mx.isnan(y).all(-1).tolist() == [True] * 4 + [False]


def test_seq_axis_gives_the_transposed_result(variants, backend):
    q, k, ids = draw(2, 5, 3, 16), draw(2, 5, 1, 16), mx.arange(15).reshape(3, 1, 5)
    rope_qk = variants("axial").rope_qk
    got = rope_qk(q, k, positions=ids, seq_axis=1, backend=backend)
    expected = rope_qk(q.swapaxes(1, 2), k.swapaxes(1, 2), positions=ids, backend="mlx")
    for y, transposed in zip(got, expected, strict=True):
        assert_close(y, transposed.swapaxes(1, 2))
        # So the reshape that follows in a model copies nothing.
        assert backend == "mlx" or np.array(y, copy=False).flags.c_contiguous


@pytest.mark.parametrize("offset", [-600, mx.array(-600), mx.array([-600, 9000])])
def test_shift_does_not_apply_the_attention_factor_again(variants, backend, offset):
    variant, k = variants("yarn"), draw(2, 2, 3, 16)
    moved = variant.shift(variant.rope(k, 700, backend="mlx"), offset, backend=backend)
    assert_close(moved, variant.rope(k, 700 + offset, backend="mlx"))


def test_learned_frequencies_get_their_gradient(variants, backend):
    x, seed, frequencies = draw(2, 3, 16), draw(2, 3, 16, seed=1), draw(8)

    def loss(frequencies, rotate):
        angles = mx.arange(3)[:, None] * frequencies
        return (rotate(angles.cos(), angles.sin()) * seed).sum()

    def by_hand(cos, sin):
        a, b = mx.split(x, 2, -1)
        return mx.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def ours(*tables):
        return variants("plain").rope(x, cos_sin=tables, backend=backend)

    got, expected = (mx.grad(loss)(frequencies, f) for f in (ours, by_hand))
    assert_close(got, expected, 1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["plain", "woven", "partial", "woven_partial"])
def test_full_width_tables_are_applied_as_the_generic_helper_does(
    variants, backend, name, dtype
):
    variant = variants(name)
    width, seed = variant.ROTARY_DIM, draw(2, 3, 5, variant.HEAD_DIM, seed=1)
    tables = [draw(1, 5, width, seed=n, dtype=dtype) for n in (2, 3)]
    inputs = [draw(*seed.shape), *tables]
    order = mx.arange(width)
    if variant.LAYOUT == "interleaved":
        order = mx.concatenate([order[::2], order[1::2]])

    def by_hand(x, cos, sin):
        parts = (array[..., order].astype(mx.float32) for array in (x, cos, sin))
        head = apply_rotary_pos_emb(*parts)[..., mx.argsort(order)]
        return mx.concatenate([head, x[..., width:]], -1)

    def ours(x, *tables):
        return variant.rope(x, cos_sin=tables, backend=backend)

    (y,), gradients = mx.vjp(ours, inputs, [seed])
    (expected,), slopes = mx.vjp(by_hand, inputs, [seed])
    assert_close(y, expected, 1e-5)
    for got, slope in zip(gradients, slopes, strict=True):
        assert_close(got, slope, 1e-5 if got.dtype == mx.float32 else 2e-2)
