"""Drawn specs, shapes, strides, offsets and transforms, held to the oracle."""

import dataclasses

import mlx.core as mx
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import DTYPES, YARN, draw, render, running, slow

from ropegen.config.spec import Spec
from ropegen.emit.loader import scratch_package
from ropegen.verify.case import Case
from ropegen.verify.compare import References
from ropegen.verify.transforms import can_vmap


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


def transformed(variant, backend, case, transform):
    """The outputs that `case` should give, got by way of a transform."""

    def call(*inputs, **where):
        return dataclasses.replace(case, inputs=inputs, **where).run(variant, backend)

    inputs = list(case.inputs)
    if transform == "jvp":  # A rotation is linear.
        return mx.jvp(call, inputs, inputs)[1]
    key = "offset" if case.positions is None else "positions"
    at = mx.array(getattr(case, key))
    places = mx.stack([at // 3, at, -at], -1)
    mapped = mx.vmap(lambda at: call(*inputs, **{key: at}), at.ndim)(places)
    return [y[1] for y in mapped]


@pytest.mark.parametrize(("count", "seed_"), [(4, 0), slow(40, 1)])
def test_any_variant_on_any_input(variants, count, seed_):
    examples = settings(max_examples=count, deadline=None, database=None)
    examples(seed(seed_)(given(specs(), st.data())(holds)))()


def holds(keys, data):
    pick, dim = data.draw, keys["head_dim"]
    limit = pick(st.sampled_from([keys["max_len"] + 4, 2**24]))
    batch, seq = pick(st.integers(1, 3)), pick(st.integers(1, 4))
    dtype = pick(st.sampled_from(DTYPES))
    heads = st.lists(st.integers(1, 5), max_size=2)
    q, k = (pick(views((batch, *pick(heads), seq, dim), dtype)) for _ in "qk")

    def positions(*shape):
        key = mx.random.key(pick(st.integers(0, 99)))
        return mx.random.randint(-limit - 1, limit + 2, shape, key=key)

    grid = positions(*([2] if "sections" in keys else []), batch, seq)
    places = [
        {"offset": pick(st.integers(1 - limit, limit - seq))},
        {"offset": positions(batch)},
        {"positions": grid},
        {"positions": grid / 3},
    ]
    rotations = [Case("drawn", "rope_qk", (q, k), **where) for where in places]
    weights = tuple(pick(views((dim,), dtype)) for _ in "qk")
    norm = Case(
        "drawn",
        "norm_rope_qk",
        (q, k),
        weights=weights,
        **pick(st.sampled_from(places)),
    )
    references = References(Spec(**keys))
    with scratch_package(render({"drawn": keys})) as load:
        variant = load("drawn")
        for backend in ("mlx", "cpu", pick(st.sampled_from(["metal", "cuda"]))):
            with running(backend):
                for case in [*rotations, norm]:
                    references.check(case, case.run(variant, backend))
                for transform in ["vmap", "jvp"] if can_vmap(backend) else ["jvp"]:
                    case = pick(st.sampled_from(rotations))
                    references.check(
                        case, transformed(variant, backend, case, transform)
                    )
                gradient = dataclasses.replace(
                    pick(st.sampled_from(rotations)), entry="gradient"
                )
                references.check(gradient, gradient.run(variant, backend))
