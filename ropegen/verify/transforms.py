"""Holds a variant's derivatives to the oracle's slopes, and `mx.vmap` to its values."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np

from ropegen.emit.plan import KERNEL_SUFFIXES
from ropegen.verify.case import Case, to_numpy
from ropegen.verify.compare import Mismatch, References
from ropegen.verify.forms import Form
from ropegen.verify.oracle import Floats, Oracle, rms_norm

# As a share of the typical slope. float32 gives about 1e-6.
SLOPE_ERROR = 1e-4
STEP = 1e-6


def transform_checks(
    variant: Any, backend: str, references: References, forms: Collection[Form]
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each check's name, and a function that raises Mismatch if it fails."""
    spec, random = references.oracle.spec, np.random.default_rng(0)

    def draw(*shape: int) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32))

    qk = draw(2, 3, 2, spec.head_dim), draw(2, 2, 2, spec.head_dim)
    weights = draw(spec.head_dim), draw(spec.head_dim)
    places: dict[str, dict[str, Any]] = {
        "offsets": {},
        "positions": {"positions": mx.array([[0.0, 0.5], [-0.75, 0.25]])},
        "tables": {"cos_sin": tuple(draw(2, 2, 2, spec.pairs))},
        "full-width tables": {"cos_sin": tuple(draw(2, 2, 2, spec.rotary_dim))},
    }
    norm: dict[str, Any] = {"weights": weights, "weight_offset": 0.5}
    for label, place in places.items():
        for case in (
            Case(f"with {label}", "rope_qk", qk, **place),
            Case(f"of the norm, with {label}", "norm_rope_qk", qk, **place, **norm),
        ):
            check = _check_vmap if case.form.place == "offset" else _check_slopes
            if case.form in forms and (check is _check_slopes or can_vmap(backend)):
                arguments = variant, backend, references, case
                yield f"transforms {case.name}", functools.partial(check, *arguments)


def can_vmap(backend: str) -> bool:
    """Before 0.32.5, `mx.vmap` raises on any custom kernel, even one with a rule."""
    is_new = not re.match(r"0\.32\.[2-4]\b", cast(Any, mx).__version__)
    return is_new or backend not in KERNEL_SUFFIXES


def _check_vmap(variant: Any, backend: str, references: References, case: Case) -> None:
    def at(offset: mx.array) -> Case:
        return dataclasses.replace(case, offset=offset)

    offsets = mx.array(
        [[5, -70_000], [references.oracle.spec.max_len - 1, 300], [90, 0]]
    )
    mapped = mx.vmap(lambda offset: at(offset).run(variant, backend))(offsets)
    for index in range(len(offsets)):
        references.check(at(offsets[index]), [y[index] for y in mapped])


def _check_slopes(
    variant: Any, backend: str, references: References, case: Case
) -> None:
    oracle, first_place = references.oracle, 2 + len(case.weights)
    inputs: list[Any] = [
        *case.inputs,
        *case.weights,
        *(case.cos_sin or [case.positions]),
    ]

    def ours(*arrays: Any) -> Any:
        places: Any = arrays[first_place:]
        place = {"cos_sin": places} if case.cos_sin else {"positions": places[0]}
        parts: Any = {"inputs": arrays[:2], "weights": arrays[2:first_place]}
        return dataclasses.replace(case, **parts, **place).run(variant, backend)

    random = np.random.default_rng(1)
    seeds = [mx.array(random.standard_normal(x.shape, np.float32)) for x in inputs[:2]]
    gradients = mx.vjp(ours, inputs, seeds)[1]
    # A position's step must be small beside the shortest wave.
    steps = [STEP] * len(inputs)
    steps[-1] /= 1 if case.cos_sin else max(1, np.abs(oracle.inv_freq).max())
    for index, array in enumerate(inputs):
        direction = mx.array(random.standard_normal(array.shape, np.float32))
        moved = []
        for step in (steps[index], -steps[index]):
            values = [to_numpy(x) for x in inputs]
            values[index] += step * to_numpy(direction)
            moved.append(_exact(oracle, case, values))
        slope = (moved[0] - moved[1]) / (2 * steps[index])
        bound = SLOPE_ERROR * np.linalg.norm(slope)

        def along(x: mx.array, index: int = index) -> Any:
            return ours(*inputs[:index], x, *inputs[index + 1 :])

        tangent = _flat(mx.jvp(along, [array], [direction])[1])
        if not np.linalg.norm(tangent - slope) <= bound:
            raise Mismatch(f"mx.jvp is wrong for argument {index}")
        pulled = _flat([gradients[index]]) @ _flat([direction])
        if not abs(pulled - _flat(seeds) @ slope) <= bound:
            raise Mismatch(f"the gradient is wrong for argument {index}")


def _exact(oracle: Oracle, case: Case, values: list[Floats]) -> Floats:
    xs = values[:2]
    if case.cos_sin:
        cos, sin = (oracle.sides(table, 4) for table in values[-2:])
        turns = [c + 1j * s for c, s in zip(cos, sin, strict=True)]
    else:
        angles = oracle.angles(xs[0].shape, values[-1][None])
        turns = [oracle.attention_factor * np.exp(1j * angles)]
    if case.weights:
        scales = (case.weight_offset + weight for weight in values[2:4])
        xs = [rms_norm(x, s, case.eps) for x, s in zip(xs, scales, strict=True)]
    return np.concatenate([oracle.turn(x, *turns).ravel() for x in xs])


def _flat(arrays: Sequence[mx.array]) -> Floats:
    return np.concatenate([to_numpy(array).ravel() for array in arrays])
