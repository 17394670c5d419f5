"""The rotation of a head on a CPU, for each layout.

Both layouts compute `a * first + b * second`, which a replay fuses into one loop. `a`
and `b` come from the input. `first` and `second` are the call's rows, and broadcast over
the heads.
"""

import abc

import mlx.core as mx

from ._call import Arrays
from ._cpu_loops import (
    HUGE,
    LARGE,
    UP,
    as_words,
    fused,
    is_slow_cast,
    narrow,
    unpack,
    widen,
)

STAMP = ""

_ONE = mx.array(1.0)


class Layout(abc.ABC):
    def __init__(self, head_dim: int, pairs: int, is_fused: bool) -> None:
        self._head_dim, self._pairs, self.is_fused = head_dim, pairs, is_fused

    @abc.abstractmethod
    def rows(self, turns: mx.array, *cos_sin: mx.array) -> Arrays:
        """`first`, `second` and any extras, from `cos + i sin` for each pair.

        Its real and imaginary parts are quicker to read, where they are at hand.
        """

    @abc.abstractmethod
    def reversed_rows(self, first: mx.array, second: mx.array) -> Arrays:
        """`first` and `second` for the opposite angles."""

    @abc.abstractmethod
    def wide_rows(self, cos: mx.array, sin: mx.array, is_reversed: bool) -> Arrays:
        """`first` and `second`, from float32 tables with an entry for each column."""

    @abc.abstractmethod
    def _operands(self, x: mx.array, first: mx.array) -> Arrays:
        """`a` and `b`."""

    def is_direct(self, x: mx.array, rows: Arrays) -> bool:
        """Whether `apply` needs no temporary copy of `x`."""
        return self.is_fused and not is_slow_cast(x.dtype, x.size)

    def apply(self, x: mx.array, rows: Arrays, dtype: mx.Dtype) -> mx.array:
        """Rotate `x`, and round it once, to `dtype`."""
        if self._head_dim == 2 * self._pairs:
            return self._turn(x, rows, dtype)
        turned = self._turn(x[..., : 2 * self._pairs], rows, dtype)
        turned, output = as_words(turned, narrow(x, dtype))
        output[..., : turned.shape[-1]] = turned
        return output.view(dtype)

    def _turn(self, x: mx.array, rows: Arrays, dtype: mx.Dtype) -> mx.array:
        """`apply` for columns that all rotate."""
        first, second, *_ = rows
        if not self.is_fused:
            a, b = self._operands(x.astype(mx.float32), first)
            return (a * first + b * second).astype(dtype).reshape(x.shape)
        is_packed = is_slow_cast(x.dtype, x.size)
        a, b = self._operands(unpack(x) if is_packed else x, first)
        if is_packed or (x.size >= LARGE and a.dtype == dtype):
            # With two more products, g++ judges full-width vectors worthwhile, and the
            # loop is 35% quicker. `contiguous` keeps it from dropping a constant 1.
            scale = mx.contiguous(UP if is_packed else _ONE)
            a, b = a * scale, b * scale
        return narrow(a * first + b * second, dtype).reshape(x.shape)


class Half(Layout):
    """Halves `a` and `b` become the two rows of `a * [cos, sin] + b * [-sin, cos]`."""

    def __init__(self, head_dim: int, pairs: int, is_fused: bool) -> None:
        super().__init__(head_dim, pairs, is_fused)
        self._shares = _columns([0, 1, 0], pairs), _columns([-1, 0, 1], pairs)
        # A token's tail can pass through the same loop, if it is whole halves.
        blocks, leftover = divmod(head_dim, pairs)
        tail = [] if leftover else [0] * (blocks - 2)
        self._token_shares = [
            _columns([*s, *tail], pairs) for s in ([0, 1, 0], [-1, 0, 1])
        ]
        self._is_tail = mx.array([[False] * pairs] * 2 + [[True] * pairs for _ in tail])

    def rows(self, turns: mx.array, *cos_sin: mx.array) -> Arrays:
        # The rows [-sin, cos, sin] hold both factors. One token's own axis can hold them.
        parts = cos_sin or [turns]
        if turns.shape[2] > 1:
            waves = _waves(*self._shares, *(mx.expand_dims(p, -2) for p in parts))
        else:
            waves = _waves(*self._token_shares, *parts)
        rows = [waves[..., 1:3, :], waves[..., :2, :]]
        if waves.shape[-2] > 3:  # The same two again, with rows for the tail.
            rows += [waves[..., 1:, :], waves[..., :-1, :]]
        return rows

    def reversed_rows(self, first: mx.array, second: mx.array) -> Arrays:
        return [second[..., ::-1, :], first[..., ::-1, :]]

    def wide_rows(self, cos: mx.array, sin: mx.array, is_reversed: bool) -> Arrays:
        shape = (*cos.shape[: 3 if cos.shape[2] > 1 else 2], 2, self._pairs)
        cos, sin = cos.reshape(shape), sin.reshape(shape)
        sin = -sin[..., ::-1, :] if is_reversed else sin
        is_top = mx.array([[True], [False]])
        return [mx.where(is_top, cos, sin), mx.where(is_top, -sin, cos)]

    def _operands(self, x: mx.array, first: mx.array) -> Arrays:
        return [*mx.split(x if first.ndim == 4 else mx.expand_dims(x, -2), 2, -1)]

    def apply(self, x: mx.array, rows: Arrays, dtype: mx.Dtype) -> mx.array:
        if not (self.is_fused and rows[2:]) or x.size >= LARGE:
            return super().apply(x, rows, dtype)
        blocks = x.reshape(*x.shape[:2], -1, self._pairs)
        a, b, _ = mx.split(blocks, (1, 2), -2)
        mixed = (a * rows[2] + b * rows[3]).astype(dtype)
        return mx.where(self._is_tail, blocks.astype(dtype), mixed).reshape(x.shape)


class Interleaved(Layout):
    """A pair `[x, y]` becomes `[x, y] * [cos, cos] + [y, x] * [-sin, sin]`."""

    def rows(self, turns: mx.array, *cos_sin: mx.array) -> Arrays:
        bits = turns.view(mx.uint64)
        return [_cosines(bits).view(mx.float32), _sines(bits).view(mx.float32), turns]

    def reversed_rows(self, first: mx.array, second: mx.array) -> Arrays:
        return [first, -second]

    def wide_rows(self, cos: mx.array, sin: mx.array, is_reversed: bool) -> Arrays:
        sin = sin * mx.array([-1.0, 1.0] * self._pairs)
        return [cos, _partners(sin) if is_reversed else sin]

    def _operands(self, x: mx.array, first: mx.array) -> Arrays:
        x = x.astype(mx.float32)
        return x, _partners(x)

    def _turn(self, x: mx.array, rows: Arrays, dtype: mx.Dtype) -> mx.array:
        if not (rows[2:] and (self.is_fused or x.size >= HUGE)):
            return super()._turn(x, rows, dtype)
        # The pairs lie in memory as complex numbers, so one pass can work in place. MLX's
        # own product is slow, and it fuses no lone operation: hence the two conjugates.
        turned = widen(x).view(mx.complex64).conj().conj() * rows[2]
        return narrow(turned.view(mx.float32), dtype)

    def is_direct(self, x: mx.array, rows: Arrays) -> bool:
        return x.dtype == mx.float32 and len(rows) > 2


def _partners(x: mx.array) -> mx.array:
    """A float32 `x` with neighbours swapped. A copy with a step of two would be slow."""
    bits = x.view(mx.uint64)
    return ((bits << 32) | (bits >> 32)).view(mx.float32)


def _columns(values: list[int], pairs: int) -> mx.array:
    """A row for each value. In full, as a broadcast would not vectorise."""
    return mx.array([[float(value)] * pairs for value in values])


@fused
def _cosines(bits: mx.array) -> mx.array:
    """The bits of `[cos, cos]`, from those of `[cos, sin]`."""
    return (bits << 32) | (bits << 32 >> 32)


@fused
def _sines(bits: mx.array) -> mx.array:
    """The bits of `[-sin, sin]`, likewise."""
    return ((bits >> 32) ^ 2**31) | (bits >> 32 << 32)


@fused
def _waves(of_cos: mx.array, of_sin: mx.array, *parts: mx.array) -> mx.array:
    cos, sin = parts if parts[1:] else (parts[0].real, parts[0].imag)
    return cos * of_cos + sin * of_sin
