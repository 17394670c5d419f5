"""Holds one call's outputs to the oracle and to the generic module."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ropegen.config.spec import MAX_ANGLE, Spec
from ropegen.generic import RotaryEmbedding, apply_rotary_pos_emb
from ropegen.verify.case import Case, to_numpy
from ropegen.verify.oracle import Floats, Oracle, Turns, rms_norm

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
# So does the oracle, to float64. That shows only past MAX_ANGLE.
ORACLE_DRIFT_PER_RADIAN = 8 * 2.0**-53


class Mismatch(Exception):
    """An output that breaks its bound."""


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
    """What a reference makes of one input, with its tokens on axis -2."""

    values: Floats
    bound: Floats


class References:
    def __init__(self, spec: Spec) -> None:
        self.oracle = Oracle(spec)
        self._generic = generic_module(self.oracle)
        # Every backend is held to the same answers. Each case is kept, to keep its id.
        self._answers: dict[int, tuple[Case, list[_Answer]]] = {}

    def check(self, case: Case, outputs: Sequence[mx.array]) -> None:
        """Raise Mismatch unless every output is within both bounds."""
        found = [(y.dtype, y.shape) for y in outputs]
        if found != (wanted := [(x.dtype, x.shape) for x in case.inputs]):
            raise Mismatch(f"the outputs are {found}, but the inputs are {wanted}")
        for output, answer in zip(outputs, self._answer(case), strict=True):
            got = tokens_last(to_numpy(output), case.seq_axis)
            largest = mx.finfo(output.dtype).max
            _require_close(got, answer.exact, largest, "the float64 oracle")
            if answer.generic:
                _require_close(got, answer.generic, largest, "the generic module")
        if not case.weights and case.entry != "gradient":
            for pair in zip(case.inputs, outputs, strict=True):
                _require_same_tail(*pair, self.oracle.spec.rotary_dim)

    def error(self, case: Case, outputs: Sequence[mx.array]) -> float:
        """The worst error against the oracle, as a share of the pair's length."""
        worst = 0.0
        for output, answer in zip(outputs, self._answer(case), strict=True):
            got, exact = tokens_last(to_numpy(output), case.seq_axis), answer.exact
            valid = (answer.lengths > 0) & np.isfinite(exact.values)
            errors = np.abs(got[valid] - exact.values[valid])
            worst = np.max(errors / answer.lengths[valid], initial=worst)
        return float(worst)

    def _answer(self, case: Case) -> list["_Answer"]:
        if id(case) not in self._answers:
            make = functools.partial(_Answer, self.oracle, self._generic, case)
            with np.errstate(invalid="ignore"):
                self._answers[id(case)] = case, [*map(make, range(len(case.inputs)))]
        return self._answers[id(case)][1]


def tokens_last(x: Floats, seq_axis: int) -> Floats:
    """As (batch, ..., seq, head_dim). With its tokens on axis 0, it is a batch of one."""
    moved = np.moveaxis(x, seq_axis, -2)
    return moved if seq_axis % x.ndim else moved[None]


class _Answer:
    def __init__(
        self, oracle: Oracle, generic: RotaryEmbedding, case: Case, index: int
    ) -> None:
        x = tokens_last(to_numpy(case.inputs[index]), case.seq_axis)
        if case.weights:
            weight = case.weights[index]
            scale = case.weight_offset + (1 if weight is None else to_numpy(weight))
            x = rms_norm(x, scale, case.eps)
        is_inverse = case.entry.endswith("inverse")
        direction = -1 if is_inverse or case.entry == "gradient" else 1
        # What the call does to the attention factor that every table holds.
        gain = oracle.attention_factor ** (
            -2 if is_inverse else -(case.entry == "shift")
        )
        positions = direction * case.token_positions(x.shape[-2])
        angles = oracle.angles(x.shape, positions)
        turns = seconds = oracle.attention_factor * gain * np.exp(1j * angles)
        if case.cos_sin:
            cos, sin = (oracle.sides(to_numpy(t), x.ndim) for t in case.cos_sin)
            # A transpose also exchanges the two sines of a pair.
            both = zip(cos, sin[::direction], strict=True)
            turns, seconds = (gain * (c + direction * 1j * s) for c, s in both)
        magnitudes = np.maximum(np.abs(turns), np.abs(seconds))

        # Each element's pair's length after the rotation; 0 in the tail.
        self.lengths = oracle.per_column(x, magnitudes)
        values, sizes = oracle.turn(x, turns, seconds), self.lengths.copy()
        rounding, tiny = ROUNDING[case.inputs[index].dtype]
        relative = ARITHMETIC_ERROR + rounding
        if case.weights:
            relative += NORM_ERROR
            tail = np.s_[..., oracle.spec.rotary_dim :]
            sizes[tail] = np.abs(values[tail])
        doubt = ORACLE_DRIFT_PER_RADIAN * np.maximum(np.abs(angles) - MAX_ANGLE, 0)
        bound = relative * sizes + tiny * (sizes > 0)
        bound += oracle.per_column(x, np.abs(turns) * doubt)
        # An infinity must come out as one, unless its factor is as good as zero.
        is_flat = np.minimum(np.abs(turns.real), np.abs(turns.imag)) < ARITHMETIC_ERROR
        is_open = oracle.per_column(np.ones_like(x), is_flat * 1.0) > 0
        bound = np.where(np.isinf(self.lengths), np.where(is_open, np.inf, 0), bound)
        if case.is_exact:
            values, bound = (
                to_numpy(mx.array(values).astype(case.inputs[index].dtype)),
                0 * bound,
            )
        self.exact = Expectation(values, bound)

        self.generic = None
        if x.shape[-1] != oracle.spec.head_dim or not x.size or case.is_exact:
            return
        if case.cos_sin:
            theirs = _apply_tables(oracle, x, turns, seconds)
        else:
            head, at = mx.array(x), mx.array(positions)
            at = at[0] if len(at) == 1 else at
            theirs = to_numpy(generic(head, head, positions=at)[0])
            theirs[..., : oracle.spec.rotary_dim] *= gain
        drift = DRIFT_PER_RADIAN * np.abs(angles) + ARITHMETIC_ERROR
        bound = bound + oracle.per_column(x, magnitudes * drift)
        # It says nothing about invalid positions, or once its angles are a radian out.
        silent = oracle.per_column(np.ones_like(x), np.where(drift < 1, 0.0, 1.0)) > 0
        silent |= ~np.isfinite(values)
        self.generic = Expectation(
            np.where(silent, values, theirs), np.where(silent, np.inf, bound)
        )


def _apply_tables(oracle: Oracle, x: Floats, turns: Turns, seconds: Turns) -> Floats:
    """By the generic module's helper, with the columns in the order that it pairs."""
    order, y = np.concatenate([oracle.first, oracle.second]), x.copy()
    table = np.concatenate([turns, seconds], -1)
    arrays = (mx.array(part) for part in (x[..., order], table.real, table.imag))
    y[..., order] = to_numpy(apply_rotary_pos_emb(*arrays))
    return y


def _require_same_tail(x: mx.array, y: mx.array, start: int) -> None:
    bits = mx.uint32 if x.dtype == mx.float32 else mx.uint16
    if not mx.array_equal(x.view(bits)[..., start:], y.view(bits)[..., start:]):
        raise Mismatch("the bits of a column that does not rotate have changed")


def _require_close(
    got: Floats, expected: Expectation, largest: float, judge: str
) -> None:
    values, bound = expected.values, expected.bound
    with np.errstate(invalid="ignore"):
        is_close = (got == values) | (np.abs(got - values) <= bound)
        overflows = np.isinf(got) & (np.sign(got) * values + bound > largest)
    is_right = np.where(np.isnan(values), np.isnan(got), is_close | overflows)
    wrong = ~(is_right | (np.isinf(bound) & ~np.isfinite(got)))
    if wrong.any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise Mismatch(
            f"element {at} is {got[at]:.9g}, but {judge} gives {values[at]:.9g}: an "
            f"error of {abs(got[at] - values[at]):.2g} where {bound[at]:.2g} is allowed "
            f"({wrong.sum()} of {wrong.size} elements are wrong)"
        )
