import math
import pickle

import mlx.core as mx
import pytest
from mlx import nn
from support import assert_close, draw

from ropegen import RotaryEmbedding, apply_rotary_pos_emb, rotate_half


def test_rotate_half():
    assert rotate_half(mx.array([1, 2, 3, 4])).tolist() == [-3, -4, 1, 2]


def test_tables_are_cut_to_the_input():
    x, cos, sin = draw(2, 3, 4), draw(1, 9, 4, seed=1), draw(1, 9, 4, seed=2)
    expected = x * cos[:, :3] + rotate_half(x) * sin[:, :3]
    assert_close(apply_rotary_pos_emb(x, cos, sin), expected)
    with pytest.raises(ValueError, match="1 rows"):
        apply_rotary_pos_emb(x, cos[:, :1], sin[:, :1])


def test_a_value_worked_out_by_hand():
    x = mx.array([[0.0] * 4, [1.0, 1.0, 0.0, 0.0]])
    expected = [math.cos(1), math.cos(0.01), math.sin(1), math.sin(0.01)]
    assert RotaryEmbedding(4)(x, x)[0][1].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ([5e5], {}, "positional"),
        ([], {"theta": 5e5}, "theta"),
        ([], {"base": 5e5, "inv_freq": [1, 0.1]}, "inv_freq replaces base"),
        ([], {"pair_axes": [1]}, "pair_axes needs 2 entries"),
    ],
)
def test_no_argument_is_ignored(arguments, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        RotaryEmbedding(4, *arguments, **options)


@pytest.mark.parametrize("layout", ["half", "interleaved"])
def test_options_agree_with_mlx(layout):
    x = draw(2, 3, 5, 16)
    module = RotaryEmbedding(16, base=500, layout=layout, rotary_dim=8)
    stock = nn.RoPE(8, traditional=layout == "interleaved", base=500)
    for offset in (3, mx.array([1, 4])):
        assert_close(module(x, x, offset=offset)[1], stock(x, offset), 1e-5)


def test_half_inputs_give_float32():
    x = draw(1, 2, 8, dtype=mx.bfloat16)
    assert RotaryEmbedding(8)(x, x)[0].dtype == mx.float32


def test_set_dtype_leaves_the_frequencies():
    x, module = draw(1, 300, 8), RotaryEmbedding(8)
    nn.Sequential(module).set_dtype(mx.bfloat16)
    assert module.inv_freq.dtype == mx.float32
    assert_close(module(x, x)[0], RotaryEmbedding(8)(x, x)[0], 0)


def test_the_cache_follows_new_frequencies_and_lengths():
    x, module = draw(1, 6, 8), RotaryEmbedding(8)
    module(x, x)
    other = RotaryEmbedding(8, base=3)
    module.load_weights([("inv_freq", other.inv_freq)])
    assert_close(module(x, x)[0], other(x, x)[0], 0)
    assert_close(module(x[:, :2], x[:, :2])[0], other(x, x)[0][:, :2], 0)
    assert list(pickle.loads(pickle.dumps(module)).parameters()) == ["inv_freq"]


def test_q_is_rotated_when_k_has_one_token():
    q = draw(1, 6, 8)
    assert_close(RotaryEmbedding(8)(q, q[:, :1])[0], RotaryEmbedding(8)(q, q)[0], 0)
