"""Looks up `cos + i sin` for any position in a variant's precomputed table.

A position is split into digits, and the table has a row for each value of each digit.
Angles add when complex numbers multiply, so the product of the digits' rows is the
position's own row. Only the top digit is signed.
"""

import base64
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ._fusion import fused

# Far outside every table, yet safe to add a sequence length to in 32 bits.
_FAR = 2**30
# Up to here, one slow reduction beats a split and a quick loop.
FEW_PAIRS = 1024


class Table:
    def __init__(
        self,
        encoded: str,
        *,
        pairs: int,
        max_len: int,
        digits: int,
        digit_bits: int,
        pair_axes: Sequence[int] = (),
        axes: int | None = None,
    ) -> None:
        self.pairs, self.max_len, self.axes = pairs, max_len, axes
        self._digits = digits
        floats: Any = memoryview(base64.b64decode(encoded)).cast("f")
        stored = mx.array(floats).view(mx.complex64).reshape(-1, 1, 1, pairs)
        top = (digits - 1) << digit_bits
        negative = mx.conjugate(stored[:top:-1])
        invalid = mx.full((1, 1, 1, 2 * pairs), math.nan).view(mx.complex64)
        self._rows = mx.concatenate([stored[:top], negative, stored[top:], invalid])
        # The same memory as the kernels read it: cos and sin side by side.
        self.floats = self._rows.view(mx.float32)

        low = range(digits - 1)
        self._digit_fields = (
            mx.array([[digit * digit_bits] for digit in range(digits)]),
            mx.array([[(1 << digit_bits) - 1] for _ in low] + [[-1]]),
            mx.array(
                [[digit << digit_bits] for digit in low] + [[top + len(negative)]]
            ),
            mx.array(max_len),
            mx.array(-max_len),
            mx.array(len(self._rows) - 1),
        )
        self._axis_masks = [
            mx.array([float(owner == axis) for owner in pair_axes])
            for axis in range(axes or 0)
        ]
        # An unevaluated array cannot be used from another thread.
        mx.eval(self._rows, self.floats)

    def look_up(self, positions: mx.array) -> mx.array:
        """Rows `(1, count, 1, 1, pairs)` for int32 positions; NaN past the limit."""
        indices = _row_indices(positions.reshape(-1), *self._digit_fields)
        rows = mx.take(self._rows, indices, 0)
        if self._digits == 1:
            return rows
        if positions.size * self.pairs <= FEW_PAIRS:
            return rows.prod(0, keepdims=True)
        return _product(*mx.split(rows, self._digits))

    def look_up_axes(self, positions: mx.array) -> mx.array:
        """As `look_up`, with each pair turned by its own entry along axis 0."""
        return _merge(
            list(mx.split(self.look_up(positions), len(positions), 1)), self._axis_masks
        )


def to_int32(positions: mx.array) -> mx.array:
    """Narrow positions without wrapping an invalid one round to a valid one."""
    if positions.dtype == mx.int32 or positions.itemsize < 4:
        return positions.astype(mx.int32)
    return _saturate(positions)


@fused
def _saturate(positions: mx.array) -> mx.array:
    is_near = mx.abs(positions.astype(mx.float32)) < _FAR
    return mx.where(is_near, positions.astype(mx.int32), _FAR)


@fused
def _row_indices(
    positions: mx.array,
    shifts: mx.array,
    masks: mx.array,
    zero_rows: mx.array,
    above: mx.array,
    below: mx.array,
    nan_row: mx.array,
) -> mx.array:
    is_valid = (positions < above) & (positions > below)
    return mx.where(is_valid, ((positions >> shifts) & masks) + zero_rows, nan_row)


@fused
def _product(*rows: mx.array) -> mx.array:
    return functools.reduce(operator.mul, rows)


@fused
def _merge(rows: list[mx.array], masks: list[mx.array]) -> mx.array:
    # A sum, not a selection, so that NaN on any axis spoils the whole token.
    shares = (row * mask for row, mask in zip(rows, masks, strict=True))
    return functools.reduce(operator.add, shares)
