"""Drawn specs, shapes, strides and offsets, held to the oracle."""

import mlx.core as mx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, YARN, check, draw, render

from ropegen.emit.loader import scratch_package


@st.composite
def specs(pick):
    pairs = pick(st.sampled_from([1, 2, 3, 4, 6, 8, 20, 40, 132]))
    keys = {
        "rotary_dim": 2 * pairs,
        "head_dim": 2 * pairs + pick(st.sampled_from([0, 0, 2, 8, 48])),
        "max_len": pick(st.sampled_from([1, 2, 5, 64, 65, 4097, 2**20 + 1, 2**24])),
        "layout": pick(st.sampled_from(["half", "interleaved"])),
        "base": pick(st.floats(2, 1e7)),
        "scaling": pick(st.sampled_from([None, YARN])),
    }
    if pick(st.booleans()):
        first = pick(st.integers(0, pairs))
        keys |= {
            "sections": [first, pairs - first],
            "sections_interleaved": pick(st.booleans()),
        }
    return keys


@st.composite
def views(pick, shape, dtype):
    """An array of this shape, cut from a larger one with its axes in another order."""
    order = pick(st.permutations(range(len(shape))))
    steps = [pick(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    skips = [pick(st.integers(0, 1)) for _ in shape]
    sizes = [
        n * abs(step) + skip for n, step, skip in zip(shape, steps, skips, strict=True)
    ]
    whole = draw(*(sizes[axis] for axis in order), dtype=dtype)
    whole = whole.transpose([order.index(axis) for axis in range(len(shape))])
    return whole[tuple(slice(skip, None) for skip in skips)][
        tuple(slice(None, None, s) for s in steps)
    ]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(specs(), st.data())
def test_any_variant_on_any_input(variants, keys, data):
    pick, dim, limit = data.draw, keys["head_dim"], keys["max_len"]
    batch, seq = pick(st.integers(1, 3)), pick(st.integers(1, min(4, limit)))
    dtype = pick(st.sampled_from(DTYPES))
    q, k = (
        pick(
            views(
                (batch, *pick(st.lists(st.integers(1, 5), max_size=2)), seq, dim), dtype
            )
        )
        for _ in "qk"
    )

    def positions(*shape):
        key = mx.random.key(pick(st.integers(0, 99)))
        return mx.random.randint(-limit - 1, limit + 2, shape, key=key)

    places = [
        {"offset": pick(st.integers(1 - limit, limit - seq))},
        {"offset": positions(batch)},
        {"positions": positions(*([2] if "sections" in keys else []), batch, seq)},
    ]
    weights = tuple(pick(views((dim,), dtype)) for _ in "qk")
    with scratch_package(render({"drawn": keys})) as load:
        for backend in ("mlx", pick(st.sampled_from(["metal", "cuda"]))):
            for where in places:
                check(load("drawn"), backend, "rope_qk", q, k, **where)
            check(
                load("drawn"), backend, "norm_rope_qk", q, k, weights=weights, **where
            )
