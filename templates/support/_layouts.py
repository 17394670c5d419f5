"""The rotation of a head in plain MLX operations, for each layout.

Small inputs pay for each operation and large ones for each pass over memory, so they
take different forms. Under a transform MLX fuses nothing, so that has its own form too.
"""

import abc
from typing import Any

import mlx.core as mx

from ._casts import is_slow_cast, narrow, widen
from ._fusion import fused
from ._rows import Rows

# In elements. From here on, a faster inner loop is worth a few more operations.
_LARGE = 2**14
# The same, where those operations cannot be shared with other calls.
VERY_LARGE = 2**17
# Past this, a float32 copy of the input costs more in page faults than it saves.
_MAX_WIDENED = 2**21
# In pairs. From here on, looping over each half in place beats copying them swapped.
_LONG_LOOP = 32

_ONE = mx.array(1.0)


def is_small(x: mx.array, rows: Rows) -> bool:
    return x.size < (_LARGE if rows.is_kept else VERY_LARGE)


class Layout(abc.ABC):
    def __init__(self, head_dim: int, pairs: int) -> None:
        self._pairs, self._rotary_dim = pairs, 2 * pairs
        self._is_partial = self._rotary_dim < head_dim
        self._with_gradient: Any = mx.custom_function(self._apply_plainly)
        self._with_gradient.vjp(self._pull_back)

    def apply(self, x: mx.array, rows: Rows, like: mx.array) -> mx.array:
        """Rotate `x`, and round it once, to the dtype of `like`."""
        if not self._is_partial:
            return self._turn(x, rows, like)
        turned = self._turn(x[..., : self._rotary_dim], rows, like)
        return _with_tail(turned, narrow(x, like.dtype))

    def apply_traced(self, x: mx.array, rows: Rows) -> mx.array:
        """As `apply`, in operations that every transform supports."""
        # Derived by MLX, the gradient takes more passes, and more still with a tail.
        needs_rule = self._is_partial or x.size >= VERY_LARGE
        apply = self._with_gradient if needs_rule else self._apply_plainly
        output: mx.array = apply(x, *rows.derive(self._cos_and_sin))
        return output

    def _apply_plainly(
        self, x: mx.array, cos: mx.array, sin: mx.array, sign: int = 1
    ) -> mx.array:
        head = x[..., : self._rotary_dim] if self._is_partial else x
        head = head.astype(mx.float32)
        own, partners = head * cos, self._partners_times(head, sin)
        turned = (own + partners if sign > 0 else own - partners).astype(x.dtype)
        return _with_tail(turned, x) if self._is_partial else turned

    def _pull_back(self, inputs: Any, gradient: mx.array, _: mx.array) -> Any:
        _, cos, sin = inputs
        # cos and sin come from integers, so nothing ever reads their gradients.
        return self._apply_plainly(gradient, cos, sin, sign=-1), cos, sin

    @abc.abstractmethod
    def _turn(self, x: mx.array, rows: Rows, like: mx.array) -> mx.array:
        """`apply` for columns that all rotate."""

    @abc.abstractmethod
    def _cos_and_sin(self, turns: mx.array) -> tuple[mx.array, mx.array]:
        """For every column, with the sign that its partner takes folded into sin."""

    @abc.abstractmethod
    def _partners_times(self, x: mx.array, sin: mx.array) -> mx.array:
        """`x` with the members of each pair swapped, times `sin`."""


class Half(Layout):
    """Halves `a` and `b` become the two rows of `a * [cos, sin] + b * [-sin, cos]`."""

    def __init__(self, head_dim: int, pairs: int) -> None:
        super().__init__(head_dim, pairs)
        self._row_masks = _row_masks(2, pairs)
        self._members = (
            mx.array([[1.0] * pairs] * 2),
            mx.array([[-1.0] * pairs, [1.0] * pairs]),
        )
        # A tail of whole blocks, each as wide as a half, can pass through the same loop.
        blocks, leftover = divmod(head_dim, pairs)
        self._has_block_tail = self._is_partial and not leftover
        if self._has_block_tail:
            is_tail = mx.array([[block > 1] * pairs for block in range(blocks)])
            self._block_masks = (*_row_masks(blocks, pairs), is_tail)

    def apply(self, x: mx.array, rows: Rows, like: mx.array) -> mx.array:
        if not self._has_block_tail or x.size >= _LARGE:
            return super().apply(x, rows, like)
        shape = x.shape
        blocks = x.reshape(*shape[: -2 if rows.is_one_token else -1], -1, self._pairs)
        a, b, _ = mx.split(blocks, (1, 2), -2)
        mixed = _mix_blocks(a, b, rows.turns, *self._block_masks, blocks, like)
        return mixed.reshape(shape)

    def _turn(self, x: mx.array, rows: Rows, like: mx.array) -> mx.array:
        shape, size, dtype = x.shape, x.size, like.dtype
        is_large = not is_small(x, rows)
        # A fused loop is slow to read 16-bit floats, and to write float16 too.
        if size <= _MAX_WIDENED and is_slow_cast(dtype, size):
            x = like = widen(x)
        elif size <= _MAX_WIDENED and is_large:
            x = widen(x)
        # A single token's own axis can hold the two rows.
        a, b = mx.split(x if rows.is_one_token else mx.expand_dims(x, -2), 2, -1)
        if is_large:
            mixed = _mix(a, b, *rows.derive(self._planes), _ONE, like)
        else:
            mixed = _mix_turns(a, b, rows.turns, *self._row_masks, like)
        return narrow(mixed, dtype).reshape(shape)

    def _planes(self, turns: mx.array) -> tuple[mx.array, mx.array]:
        top, bottom = self._row_masks
        return _cos_sin(turns, top, bottom), _minus_sin_cos(turns, top, bottom)

    def _cos_and_sin(self, turns: mx.array) -> tuple[mx.array, mx.array]:
        return _per_member(turns, *self._members)

    def _partners_times(self, x: mx.array, sin: mx.array) -> mx.array:
        if self._pairs < _LONG_LOOP or x.size < VERY_LARGE:
            a, b = mx.split(x, 2, -1)
            return mx.concatenate([b, a], -1) * sin
        x, sin = (mx.unflatten(array, -1, (2, self._pairs)) for array in (x, sin))
        return (x[..., ::-1, :] * sin).flatten(-2)


class Interleaved(Layout):
    """Neighbouring columns already lie in memory as complex numbers."""

    _members = (mx.array([1.0, 1.0]), mx.array([-1.0, 1.0]))

    def _turn(self, x: mx.array, rows: Rows, like: mx.array) -> mx.array:
        turns = rows.turns if rows.is_one_token else rows.derive(_without_unit_axis)
        turned = _multiply(widen(x).view(mx.complex64), turns)
        return narrow(turned.view(mx.float32), like.dtype).reshape(x.shape)

    def _cos_and_sin(self, turns: mx.array) -> tuple[mx.array, mx.array]:
        return _per_member(turns.swapaxes(-1, -2), *self._members)

    def _partners_times(self, x: mx.array, sin: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (self._pairs, 2))[..., ::-1].flatten(-2) * sin


def _per_member(
    turns: mx.array, ones: mx.array, signs: mx.array
) -> tuple[mx.array, mx.array]:
    """cos and signed sin, spread over both members of each pair."""
    return (turns.real * ones).flatten(-2), (turns.imag * signs).flatten(-2)


def _with_tail(turned: mx.array, whole: mx.array) -> mx.array:
    output = mx.array(whole)
    output[..., : turned.shape[-1]] = turned
    return output


def _without_unit_axis(turns: mx.array) -> mx.array:
    return turns.squeeze(-2)


def _row_masks(rows: int, pairs: int) -> tuple[mx.array, mx.array]:
    """Ones in row 0, and ones in row 1. In full, as a broadcast would not vectorise."""
    top, bottom = (
        mx.array([[float(row == chosen)] * pairs for row in range(rows)])
        for chosen in (0, 1)
    )
    return top, bottom


@fused
def _cos_sin(turns: mx.array, top: mx.array, bottom: mx.array) -> mx.array:
    return turns.real * top + turns.imag * bottom


@fused
def _minus_sin_cos(turns: mx.array, top: mx.array, bottom: mx.array) -> mx.array:
    return turns.real * bottom - turns.imag * top


@fused
def _mix(
    a: mx.array,
    b: mx.array,
    first: mx.array,
    second: mx.array,
    one: mx.array,
    like: mx.array,
) -> mx.array:
    # With one more multiplication, g++ judges full-width vectors worthwhile: 20% quicker.
    return ((a * first + b * second) * one).astype(like.dtype)


@fused
def _mix_turns(
    a: mx.array,
    b: mx.array,
    turns: mx.array,
    top: mx.array,
    bottom: mx.array,
    like: mx.array,
) -> mx.array:
    mixed = a * _cos_sin(turns, top, bottom) + b * _minus_sin_cos(turns, top, bottom)
    return mixed.astype(like.dtype)


@fused
def _mix_blocks(
    a: mx.array,
    b: mx.array,
    turns: mx.array,
    top: mx.array,
    bottom: mx.array,
    is_tail: mx.array,
    blocks: mx.array,
    like: mx.array,
) -> mx.array:
    return mx.where(
        is_tail, blocks.astype(like.dtype), _mix_turns(a, b, turns, top, bottom, like)
    )


@fused
def _multiply(pairs: mx.array, turns: mx.array) -> mx.array:
    return pairs * turns
