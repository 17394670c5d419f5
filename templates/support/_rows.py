"""The table rows for one call, shaped to broadcast over the heads."""

import functools
import threading

import mlx.core as mx

from ._arguments import FORWARD, Gains
from ._table import Table, to_int32

# Decoding walks forward, so look up this many positions at a time.
_MIN_WINDOW = 128
# In pairs. With their planes, kept rows take at most 10 MiB for each thread.
_MAX_KEPT = 2**19


class Rows:
    """Complex rows of shape `(..., 1, pairs)`, and the forms derived from them."""

    def __init__(self, turns: mx.array, gains: Gains) -> None:
        if gains != FORWARD:
            cos_gain, sin_gain = gains
            turns = _scale(turns, mx.array(complex(cos_gain, 0)), sin_gain != cos_gain)
        self.turns = turns
        self._planes: tuple[mx.array, mx.array] | None = None
        self._flat: mx.array | None = None

    def planes(self, signs: mx.array) -> tuple[mx.array, mx.array]:
        """cos and signed sin apart, which a long loop reads faster."""
        if self._planes is None:
            self._planes = (self.turns.real, _signed_sin(self.turns, signs))
        return self._planes

    def flat(self) -> mx.array:
        """Without the axis of size 1."""
        if self._flat is None:
            self._flat = self.turns.squeeze(-2)
        return self._flat


class RecentRows(threading.local):
    """Rows for int offsets. Every layer asks for the same ones, so keep the last.

    Each thread keeps its own: they are lazy, and so tied to the thread that made them.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._span = range(0)
        self._window: mx.array
        self._request: tuple[int, int, bool, Gains] | None = None
        self._rows: Rows

    def get(self, start: int, count: int, tokens_first: bool, gains: Gains) -> Rows:
        request = (start, count, tokens_first, gains)
        if request == self._request:
            return self._rows
        span = self._span
        if span.start <= start and start + count <= span.stop:
            window = self._window
        else:
            span = range(start, start + max(count, _MIN_WINDOW))
            window = self._table.lookup(mx.arange(span.start, span.stop)[:, None])
        turns = window[start - span.start : start - span.start + count]
        rows = Rows(turns[:, None] if tokens_first else turns, gains)
        if count * self._table.pairs <= _MAX_KEPT:
            self._span, self._window = span, window
            self._request, self._rows = request, rows
        return rows


def rows_at(
    table: Table, where: mx.array, seq: int, ndim: int, tokens_first: bool, gains: Gains
) -> Rows:
    """Rows for an array of offsets or positions. It can change in place: keep none."""
    heads = (1,) * (ndim - 3)
    batch = () if ndim == 2 else (where.shape[0 if where.ndim == 1 else 1],)
    tokens = (seq, *heads, 1) if tokens_first else (*heads, seq, 1)
    positions = to_int32(where)
    if where.ndim == 1 and seq > 1:
        positions = positions[:, None] + mx.arange(seq)
    if where.ndim == 3 and (axes := len(where)) > 1:
        return Rows(table.lookup_axes(positions.reshape(axes, *batch, *tokens)), gains)
    return Rows(table.lookup(positions.reshape(*batch, *tokens)), gains)


@functools.partial(mx.compile, shapeless=True)
def _scale(turns: mx.array, gain: mx.array, conjugate: bool) -> mx.array:
    return (mx.conjugate(turns) if conjugate else turns) * gain


@functools.partial(mx.compile, shapeless=True)
def _signed_sin(turns: mx.array, signs: mx.array) -> mx.array:
    return turns.imag * signs
