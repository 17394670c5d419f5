"""The rotation of a head on a CPU, for each layout.

`rows` is what `prepare` makes of `cos + i sin`, shaped to broadcast over the heads.
"""

import abc

import mlx.core as mx

from ._call import Arrays
from ._cpu_loops import fused, is_slow_cast, narrow, widen

STAMP = ""

# In elements. From here on, a faster inner loop is worth a few more operations.
_LARGE = 2**14

_ONE = mx.array(1.0)


class Layout(abc.ABC):
    def __init__(self, head_dim: int, pairs: int, is_fused: bool) -> None:
        self._pairs, self._is_partial = pairs, 2 * pairs < head_dim
        self.is_fused = is_fused

    def prepare(self, turns: mx.array, *cos_sin: mx.array) -> Arrays:
        """`turns`, then whatever makes a loop quicker if it is computed ahead.

        Its real and imaginary parts are quicker to read, where they are at hand.
        """
        return [turns]

    def with_gain(self, rows: Arrays, gain: float, is_reversed: bool) -> Arrays:
        if gain == 1 and not is_reversed:
            return rows
        turns = rows[0].conj() if is_reversed else rows[0]
        if gain != 1:
            turns = (turns.view(mx.float32) * gain).view(mx.complex64)
        return self.prepare(turns)

    def apply(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        """Rotate `x`, and round it once, to the dtype of `like`."""
        head = x[..., : 2 * self._pairs] if self._is_partial else x
        if self.is_fused:
            turned = self._turn(head, rows, like)
        else:
            turned = self._turn_unfused(head, rows).astype(like.dtype)
        if not self._is_partial:
            return turned
        output = mx.array(narrow(x, like.dtype))
        output[..., : 2 * self._pairs] = turned
        return output

    @abc.abstractmethod
    def _turn(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        """`apply` for columns that all rotate."""

    @abc.abstractmethod
    def _turn_unfused(self, x: mx.array, rows: Arrays) -> mx.array:
        """The same in float32, in the fewest passes over memory."""


class Half(Layout):
    """Halves `a` and `b` become the two rows of `a * [cos, sin] + b * [-sin, cos]`."""

    def __init__(self, head_dim: int, pairs: int, is_fused: bool) -> None:
        super().__init__(head_dim, pairs, is_fused)
        self._shares = _columns([0, 1, 0], pairs), _columns([-1, 0, 1], pairs)
        # A tail of whole blocks, each as wide as a half, can pass through the same loop.
        blocks, leftover = divmod(head_dim, pairs)
        self._has_block_tail = is_fused and self._is_partial and not leftover
        if self._has_block_tail:
            tail = [0] * (blocks - 2)
            top, bottom = _columns([1, 0, *tail], pairs), _columns([0, 1, *tail], pairs)
            is_tail = mx.array([[block > 1] * pairs for block in range(blocks)])
            self._block_masks = top, bottom, is_tail

    def prepare(self, turns: mx.array, *cos_sin: mx.array) -> Arrays:
        # The rows [-sin, cos, sin] hold both factors. One token's own axis can hold them.
        parts = cos_sin or [turns]
        if turns.shape[2] > 1:
            parts = [mx.expand_dims(part, -2) for part in parts]
        waves = _waves(*self._shares, *parts)
        return [turns, waves[..., 1:, :], waves[..., :2, :]]

    def with_gain(self, rows: Arrays, gain: float, is_reversed: bool) -> Arrays:
        if gain != 1 or not is_reversed:
            return super().with_gain(rows, gain, is_reversed)
        return [rows[0].conj(), rows[2][..., ::-1, :], rows[1][..., ::-1, :]]

    def apply(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        if not self._has_block_tail or x.size >= _LARGE:
            return super().apply(x, rows, like)
        blocks = x.reshape(*x.shape[: rows[1].ndim - 2], -1, self._pairs)
        a, b, _ = mx.split(blocks, (1, 2), -2)
        turns = rows[0] if blocks.ndim == 4 else mx.expand_dims(rows[0], -2)
        mixed = _mix_blocks(a, b, turns, *self._block_masks, blocks, like)
        return mixed.reshape(x.shape)

    def _turn(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        shape, size, dtype = x.shape, x.size, like.dtype
        # A fused loop is slow to read 16-bit floats, and to write float16 too.
        if is_slow_cast(dtype, size):
            x = like = widen(x)
        elif size >= _LARGE:
            x = widen(x)
        a, b = _halves(x, rows)
        # A replay would take `_ONE` itself for a constant, which g++ then drops.
        one = mx.contiguous(_ONE) if size >= _LARGE else _ONE
        return narrow(_mix(a, b, rows[1], rows[2], one, like), dtype).reshape(shape)

    def _turn_unfused(self, x: mx.array, rows: Arrays) -> mx.array:
        a, b = _halves(x.astype(mx.float32), rows)
        return (a * rows[1] + b * rows[2]).reshape(x.shape)


class Interleaved(Layout):
    """Neighbouring columns already lie in memory as complex numbers."""

    def with_gain(self, rows: Arrays, gain: float, is_reversed: bool) -> Arrays:
        (turns,) = super().with_gain(rows, gain, is_reversed)
        if self.is_fused:
            return [turns]
        cos, sin = turns.real, turns.imag
        return [
            turns,
            *(mx.stack(p, -1).flatten(-2) for p in ([cos, cos], [-sin, sin])),
        ]

    def _turn(self, x: mx.array, rows: Arrays, like: mx.array) -> mx.array:
        turned = _multiply(widen(x).view(mx.complex64), rows[0])
        return narrow(turned.view(mx.float32), like.dtype)

    def _turn_unfused(self, x: mx.array, rows: Arrays) -> mx.array:
        # MLX's own complex product is slow, and so is a copy with a step of two.
        x = x.astype(mx.float32)
        both = x.view(mx.uint64)
        return x * rows[1] + (both << 32 | both >> 32).view(mx.float32) * rows[2]


def _halves(x: mx.array, rows: Arrays) -> list[mx.array]:
    return [*mx.split(x if rows[1].ndim == 4 else mx.expand_dims(x, -2), 2, -1)]


def _columns(values: list[int], pairs: int) -> mx.array:
    """A row for each value. In full, as a broadcast would not vectorise."""
    return mx.array([[float(value)] * pairs for value in values])


@fused
def _waves(of_cos: mx.array, of_sin: mx.array, *parts: mx.array) -> mx.array:
    cos, sin = parts if parts[1:] else (parts[0].real, parts[0].imag)
    return cos * of_cos + sin * of_sin


@fused
def _mix(
    a: mx.array,
    b: mx.array,
    first: mx.array,
    second: mx.array,
    one: mx.array,
    like: mx.array,
) -> mx.array:
    # With one more multiplication, g++ judges full-width vectors worthwhile: 30% quicker.
    return ((a * first + b * second) * one).astype(like.dtype)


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
    cos, sin = turns.real, turns.imag
    mixed = a * (cos * top + sin * bottom) + b * (cos * bottom - sin * top)
    return mx.where(is_tail, blocks.astype(like.dtype), mixed.astype(like.dtype))


@fused
def _multiply(pairs: mx.array, turns: mx.array) -> mx.array:
    return pairs * turns
