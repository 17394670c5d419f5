"""The rotation of a head on a CPU, for each layout.

Small inputs pay for each operation and large ones for each pass over memory, so they
take different forms. `rows` is `[cos + i sin]`, or what `prepare` makes of that.
"""

import abc

import mlx.core as mx

from ._cpu_loops import fused, is_slow_cast, narrow, widen
from ._rotation import Arrays

STAMP = ""

# In elements. From here on, a faster inner loop is worth a few more operations.
_LARGE = 2**14
# Past this, a float32 copy of the input costs more in page faults than it saves.
_MAX_WIDENED = 2**21

_ONE = mx.array(1.0)


class Layout(abc.ABC):
    def __init__(self, head_dim: int, pairs: int) -> None:
        self._pairs, self._is_partial = pairs, 2 * pairs < head_dim

    def prepare(self, turns: mx.array) -> Arrays:
        """`turns`, then whatever makes a loop quicker if it is computed ahead."""
        return [turns]

    def apply(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        """Rotate `x`, and round it once, to the dtype of `like`."""
        if not self._is_partial:
            return self._turn(x, rows, like)
        output = mx.array(narrow(x, like.dtype))
        output[..., : 2 * self._pairs] = self._turn(
            x[..., : 2 * self._pairs], rows, like
        )
        return output

    @abc.abstractmethod
    def _turn(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        """`apply` for columns that all rotate."""


class Half(Layout):
    """Halves `a` and `b` become the two rows of `a * [cos, sin] + b * [-sin, cos]`."""

    def __init__(self, head_dim: int, pairs: int) -> None:
        super().__init__(head_dim, pairs)
        self._row_masks = _row_masks(2, pairs)
        # A tail of whole blocks, each as wide as a half, can pass through the same loop.
        blocks, leftover = divmod(head_dim, pairs)
        self._has_block_tail = self._is_partial and not leftover
        if self._has_block_tail:
            is_tail = mx.array([[block > 1] * pairs for block in range(blocks)])
            self._block_masks = (*_row_masks(blocks, pairs), is_tail)

    def prepare(self, turns: mx.array) -> Arrays:
        wide, masks = mx.expand_dims(turns, -2), self._row_masks
        return [turns, _cos_sin(wide, *masks), _minus_sin_cos(wide, *masks)]

    def apply(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        if not self._has_block_tail or x.size >= _LARGE:
            return super().apply(x, rows, like)
        blocks = mx.unflatten(x, -1, (-1, self._pairs))
        a, b, _ = mx.split(blocks, (1, 2), -2)
        turns = mx.expand_dims(rows[0], -2)
        return _mix_blocks(a, b, turns, *self._block_masks, blocks, like).flatten(-2)

    def _turn(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        shape, size, dtype = x.shape, x.size, like.dtype
        # A fused loop is slow to read 16-bit floats, and to write float16 too.
        if size <= _MAX_WIDENED and is_slow_cast(dtype, size):
            x = like = widen(x)
        elif _LARGE <= size <= _MAX_WIDENED and rows[1:]:
            x = widen(x)
        a, b = mx.split(mx.expand_dims(x, -2), 2, -1)
        if rows[1:]:
            mixed = _mix(a, b, rows[1], rows[2], _ONE, like)
        else:
            turns = mx.expand_dims(rows[0], -2)
            mixed = _mix_turns(a, b, turns, *self._row_masks, like)
        return narrow(mixed, dtype).reshape(shape)


class Interleaved(Layout):
    """Neighbouring columns already lie in memory as complex numbers."""

    def _turn(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        turned = _multiply(widen(x).view(mx.complex64), rows[0])
        return narrow(turned.view(mx.float32), like.dtype)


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
