"""Looks up `cos + i sin` for a call's tokens, as (1 or batch, 1, seq, pairs).

A CPU pays for each operation, so this finds all of a position's digits in one.
"""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Sequence

import mlx.core as mx

from ._call import Arrays, Offsets, Place, Tables, Variant
from ._cpu_loops import fused

STAMP = ""

# Decoding walks forward, so look up this many positions at a time.
_WINDOW = 128
# Up to here, one slow reduction beats a split and a quick loop.
_FEW_PAIRS = 1024


class RowFinder:
    def __init__(
        self,
        variant: Variant,
        table: mx.array,
        digit_bits: Sequence[int],
        pair_axes: Sequence[int],
        prepare: Callable[..., Arrays],
    ) -> None:
        self._look_up, self._pairs = variant.look_up, variant.pairs
        self._stored, self._prepare = table, prepare
        self._shares = [
            mx.array([[[float(owner == axis) for owner in pair_axes]]])
            for axis in range(variant.axes)
        ]
        low = digit_bits[:-1]
        fields = (
            itertools.accumulate(low, initial=0),
            [2**bits - 1 for bits in low] + [-1],
            itertools.accumulate((2**bits for bits in low), initial=0),
        )
        self._fields = [mx.array([[value] for value in field]) for field in fields]
        self._fields += [mx.array(len(table)), mx.array(float(variant.limit))]
        self._thread = threading.local()

    @functools.cached_property
    def _table(self) -> mx.array:
        """Made on first use: a process that has evaluated anything cannot fork."""
        table = self._stored.view(mx.complex64)
        # A negative position reads the second half.
        table = mx.concatenate([table, table.conj()])[:, None, None]
        mx.eval(table)  # A lazy array cannot be used from another thread.
        return table

    def find(self, place: Place, seq: int) -> Arrays:
        """The prepared rows for a call."""
        if mx.issubdtype(place[0].dtype, mx.integer):
            return self._prepare(self._turns(place[0], seq))
        tables = place if isinstance(place, Tables) else self._look_up(place[0])
        cos, sin = (table[:, None] for table in tables)
        return self._prepare(_to_complex(cos, sin), cos, sin)

    def run_from(self, start: int, seq: int) -> Arrays:
        """The prepared rows of consecutive positions."""
        if seq >= _WINDOW:
            return self.find(Offsets(mx.array([start])), seq)
        first, window = getattr(self._thread, "window", (0, None))
        if window is None or not first <= start <= first + _WINDOW - seq:
            first, window = start, self._turns(mx.array([start]), _WINDOW)
            self._thread.window = first, window
        return self._prepare(window[:, :, start - first : start - first + seq])

    def _turns(self, at: mx.array, seq: int) -> mx.array:
        if at.ndim <= 1:
            turns = self._find(
                at.reshape(at.size, 1) + mx.arange(seq) if seq > 1 else at
            )
        elif len(at) == 1:
            turns = self._find(at)
        else:
            turns = _merge(_parts(self._find(at), len(at), axis=1), self._shares)
        return turns.reshape(turns.shape[1] // seq, 1, seq, self._pairs)

    def _find(self, positions: mx.array) -> mx.array:
        """Rows (1, count, 1, 1, pairs); NaN past the limit."""
        indices = _indices(positions.reshape(positions.size), *self._fields)
        rows = mx.take(self._table, indices, 0)
        if positions.size * self._pairs <= _FEW_PAIRS:
            return rows.prod(0, keepdims=True)
        return _product(*_parts(rows, len(rows), axis=0))


def _parts(rows: mx.array, count: int, axis: int) -> Arrays:
    # Not `mx.split`: `mx.compile` fails where two calls split the same rows twice over.
    size, before = rows.shape[axis] // count, (slice(None),) * axis
    return [rows[(*before, slice(n * size, (n + 1) * size))] for n in range(count)]


@fused
def _indices(
    positions: mx.array,
    shifts: mx.array,
    masks: mx.array,
    first_rows: mx.array,
    half: mx.array,
    limit: mx.array,
) -> mx.array:
    size = mx.abs(positions.astype(mx.float32))
    whole = mx.where(size < limit, size, 2**24).astype(mx.int32)
    return ((whole >> shifts) & masks) + first_rows + (positions < 0) * half


@fused
def _product(*rows: mx.array) -> mx.array:
    return functools.reduce(operator.mul, rows)


@fused
def _merge(rows: Arrays, shares: Arrays) -> mx.array:
    # A sum, not a selection, so that NaN on any axis spoils the whole token.
    parts = (row * share for row, share in zip(rows, shares, strict=True))
    return functools.reduce(operator.add, parts)


@fused
def _to_complex(cos: mx.array, sin: mx.array) -> mx.array:
    return cos.astype(mx.float32) + 1j * sin.astype(mx.float32)
