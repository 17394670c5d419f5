"""Holds a variant's derivatives to the oracle's slopes, and `mx.vmap` to its values."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.verify.case import EPS, Case, to_numpy
from ropegen.verify.compare import Mismatch, References
from ropegen.verify.oracle import Floats, Oracle, rms_norm

# As a share of the typical slope. float32 gives about 1e-6.
SLOPE_ERROR = 1e-4
STEP = 1e-6
WEIGHT_OFFSET = 0.5


def transform_checks(
    variant: Any, backend: str, references: References
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each check's name, and a function that raises Mismatch if it fails."""
    oracle, random = references.oracle, np.random.default_rng(0)
    spec = oracle.spec

    def draw(*shape: int) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32))

    qk = draw(2, 3, 2, spec.head_dim), draw(2, 2, 2, spec.head_dim)
    weights = draw(spec.head_dim), draw(spec.head_dim)
    fractions = mx.array([[0.0, 0.5], [-0.75, 0.25]])
    tables = draw(2, 2, spec.pairs), draw(2, 2, spec.pairs)
    for label, where in [("positions", [fractions]), ("tables", list(tables))]:
        inputs = [*qk, *weights, *where]
        check = functools.partial(_check_slopes, variant, backend, oracle, inputs)
        yield f"derivatives of the norm, with {label}", check
    case = Case("vmap", "norm_rope_qk", qk, weights=weights)
    yield case.name, functools.partial(_check_vmap, variant, backend, references, case)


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
    variant: Any, backend: str, oracle: Oracle, inputs: list[mx.array]
) -> None:
    """`inputs` are q, k, their weights, and then float positions or two tables."""

    def ours(*arrays: mx.array) -> Any:
        where = {"cos_sin": arrays[4:]} if arrays[5:] else {"positions": arrays[4]}
        return variant.norm_rope_qk(
            *arrays[:4], EPS, **where, weight_offset=WEIGHT_OFFSET, backend=backend
        )

    random = np.random.default_rng(1)
    seeds = [mx.array(random.standard_normal(x.shape, np.float32)) for x in inputs[:2]]
    gradients = mx.vjp(ours, inputs, seeds)[1]
    # A position's step must be small beside the shortest wave.
    steps = [STEP] * len(inputs)
    steps[4] /= 1 if inputs[5:] else max(1, np.abs(oracle.inv_freq).max())
    for index, array in enumerate(inputs):
        direction = mx.array(random.standard_normal(array.shape, np.float32))
        moved = []
        for step in (steps[index], -steps[index]):
            values = [to_numpy(x) for x in inputs]
            values[index] += step * to_numpy(direction)
            moved.append(_exact(oracle, values))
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


def _exact(oracle: Oracle, values: list[Floats]) -> Floats:
    if values[5:]:
        turns = oracle.over_heads(values[4] + 1j * values[5], 4)
    else:
        angles = oracle.angles(values[0].shape, values[4][None])
        turns = oracle.attention_factor * np.exp(1j * angles)
    normed = (rms_norm(values[i], WEIGHT_OFFSET + values[i + 2], EPS) for i in (0, 1))
    return np.concatenate([oracle.turn(x, turns).ravel() for x in normed])


def _flat(arrays: Sequence[mx.array]) -> Floats:
    return np.concatenate([to_numpy(array).ravel() for array in arrays])
