"""Holds one call's outputs to the oracle and to the generic module."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ropegen.config.spec import Spec
from ropegen.generic import RotaryEmbedding
from ropegen.verify.cases import EPS, Case
from ropegen.verify.oracle import Floats, Ints, Oracle, rms_norm

ARITHMETIC_ERROR = 1e-6
# The norm adds a sum of squares, a square root and two products, all in float32.
NORM_ERROR = 2e-6
# For each dtype: half a unit in the last place, and the smallest subnormal.
ROUNDING = {
    mx.float32: (0.0, 2.0**-149),
    mx.float16: (2.0**-11, 2.0**-24),
    mx.bfloat16: (2.0**-8, 2.0**-133),
}
# The generic module rounds the frequency, the angle and its reduction to float32.
DRIFT_PER_RADIAN = 4 * 2.0**-24


class Mismatch(Exception):
    """An output that breaks its bound."""


def to_numpy(x: mx.array) -> Floats:
    return np.array(x.astype(mx.float32), np.float64)


def generic_module(oracle: Oracle) -> RotaryEmbedding:
    """The generic cached module, set up to compute the same variant."""
    return RotaryEmbedding(
        oracle.spec.head_dim,
        inv_freq=oracle.inv_freq.tolist(),
        layout=oracle.spec.layout,
        rotary_dim=oracle.spec.rotary_dim,
        attention_factor=oracle.attention_factor,
        pair_axes=oracle.pair_axes.tolist(),
    )


@dataclass(frozen=True)
class Expectation:
    """What the oracle makes of one input. With a norm, `x` is already normalised."""

    x: Floats
    positions: Ints
    angles: Floats
    magnitude: float
    exact: Floats
    # Each element's pair's length after the rotation; 0 in the tail.
    lengths: Floats


class References:
    def __init__(self, spec: Spec) -> None:
        self._oracle = Oracle(spec)
        self._generic = generic_module(self._oracle)

    def check(self, case: Case, outputs: Sequence[mx.array]) -> None:
        """Raise Mismatch unless every output is within both bounds."""
        found = [(y.dtype, y.shape) for y in outputs]
        if found != (wanted := [(x.dtype, x.shape) for x in case.inputs]):
            raise Mismatch(f"the outputs are {found}, but the inputs are {wanted}")
        for index, output in enumerate(outputs):
            got, expected = to_numpy(output), self._expect(case, index)
            rounding, tiny = ROUNDING[output.dtype]
            relative, sizes = ARITHMETIC_ERROR + rounding, expected.lengths.copy()
            if case.weights:
                relative += NORM_ERROR
                tail = np.s_[..., self._oracle.spec.rotary_dim :]
                sizes[tail] = np.abs(expected.exact[tail])
            bound = relative * sizes + tiny * (sizes > 0)
            _require_close(got, expected.exact, bound, "the float64 oracle")
            self._check_with_generic(got, expected, bound)

    def error(self, case: Case, outputs: Sequence[mx.array]) -> float:
        """The worst error against the oracle, as a share of the pair's length."""
        worst = 0.0
        for index, output in enumerate(outputs):
            expected = self._expect(case, index)
            valid = (expected.lengths > 0) & ~np.isnan(expected.exact)
            errors = np.abs(to_numpy(output) - expected.exact)[valid]
            worst = np.max(errors / expected.lengths[valid], initial=worst)
        return float(worst)

    def _expect(self, case: Case, index: int) -> Expectation:
        oracle, x = self._oracle, to_numpy(case.inputs[index])
        if case.weights:
            x = rms_norm(x, to_numpy(case.weights[index]), EPS)
        positions = case.token_positions(x.shape[-2])
        if case.entry in ("inverse", "gradient"):
            positions = -positions
        magnitude = oracle.attention_factor ** (-1 if case.entry == "inverse" else 1)
        angles = oracle.angles(x.shape, positions)
        exact = oracle.rotate(x, angles, magnitude)
        return Expectation(
            x, positions, angles, magnitude, exact, oracle.per_column(x, magnitude)
        )

    def _check_with_generic(
        self, got: Floats, expected: Expectation, bound: Floats
    ) -> None:
        oracle, x = self._oracle, mx.array(expected.x)
        where = mx.array(np.clip(expected.positions, -(2**24), 2**24), mx.int32)
        generic = to_numpy(
            self._generic(x, x, positions=where[0] if len(where) == 1 else where)[0]
        )
        generic[..., : oracle.spec.rotary_dim] *= (
            expected.magnitude / oracle.attention_factor
        )
        drift = DRIFT_PER_RADIAN * np.abs(expected.angles) + ARITHMETIC_ERROR
        bound = bound + oracle.per_column(expected.x, expected.magnitude * drift)
        # It says nothing about invalid positions, or once its angles are a radian out.
        silent = oracle.per_column(np.ones_like(got), np.where(drift < 1, 0.0, 1.0)) > 0
        _require_close(
            got,
            np.where(silent, got, generic),
            np.where(silent, np.inf, bound),
            "the generic module",
        )


def _require_close(got: Floats, expected: Floats, bound: Floats, judge: str) -> None:
    wrong = np.where(
        np.isnan(expected), ~np.isnan(got), ~(np.abs(got - expected) <= bound)
    )
    if wrong.any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise Mismatch(
            f"element {at} is {got[at]:.9g}, but {judge} gives {expected[at]:.9g}: an "
            f"error of {abs(got[at] - expected[at]):.2g} where {bound[at]:.2g} is allowed "
            f"({wrong.sum()} of {wrong.size} elements are wrong)"
        )
