"""The table rows for one call, shaped to broadcast over the heads."""

import enum
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx

from ._arguments import FORWARD, Gains, Where
from ._fusion import fused, replayed
from ._table import Table, to_int32

T = TypeVar("T")

# Decoding walks forward, so look up this many positions at a time.
_MIN_WINDOW = 128
# A longer call's rows are not kept. These take 12 MiB at a rotary_dim of 128.
_MAX_KEPT = 8192
# Decoding, speculative decoding included, takes few enough shapes to keep their traces.
MAX_REPLAYED_SEQ = 8
_MAX_REPLAYED_POSITIONS = 256


class Form(str, enum.Enum):
    """How rows are shaped for an input of shape `(batch, heads, seq, head_dim)`.

    Leading axes of size 1 may be missing or extra.
    """

    PLAIN = "(batch, 1, seq, 1, pairs)"
    TOKENS_FIRST = "(batch, seq, 1, 1, pairs)"
    ONE_TOKEN = "(batch, 1, 1, pairs)"


class Rows:
    """Complex rows, and whatever is derived from them."""

    def __init__(self, turns: mx.array, form: Form, is_kept: bool = False) -> None:
        self.turns = turns
        self.is_one_token = form is Form.ONE_TOKEN
        # Kept rows serve many calls, so what is derived from them is nearly free.
        self.is_kept = is_kept
        self._derived: dict[object, Any] = {}

    def derive(self, function: Callable[[mx.array], T]) -> T:
        """`function(self.turns)`, computed once."""
        if function not in self._derived:
            self._derived[function] = function(self.turns)
        derived: T = self._derived[function]
        return derived


class _Recent(threading.local):
    """For each thread: these arrays are lazy, so tied to the thread that made them."""

    span = range(0)
    window: mx.array
    request: tuple[int, int, Form, Gains] | None = None
    rows: Rows


class RowFinder:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._recent = _Recent()
        self._replay = replayed(self._look_up)

    def find(self, where: Where, seq: int, ndim: int, form: Form, gains: Gains) -> Rows:
        if isinstance(where, int):
            # Every layer asks for the same rows, so keep the last ones.
            recent = self._recent
            if recent.request == (where, seq, form, gains):
                return recent.rows
            return self._slice_window(where, seq, form, gains)
        # An array can change in place, so its rows are never kept.
        is_decoding = seq <= MAX_REPLAYED_SEQ and where.size <= _MAX_REPLAYED_POSITIONS
        look_up = self._replay if is_decoding else self._look_up
        return Rows(look_up(where, seq, ndim, form, gains), form)

    def _look_up(
        self, where: mx.array, seq: int, ndim: int, form: Form, gains: Gains
    ) -> mx.array:
        positions = to_int32(where)
        if where.ndim == 1 and seq > 1:
            positions = positions[:, None] + mx.arange(seq)
        if where.ndim == 3 and len(where) > 1:
            turns = self._table.look_up_axes(positions)
        else:
            turns = self._table.look_up(positions)
        batch = () if ndim == 2 else (where.shape[0 if where.ndim == 1 else 1],)
        heads = (1,) * (ndim - 3)
        if form is Form.PLAIN:
            turns = turns.reshape(*batch, *heads, seq, 1, -1)
        elif form is Form.TOKENS_FIRST:
            turns = turns.reshape(*batch, seq, 1, 1, -1)
        elif ndim != 4:
            turns = turns.reshape(*batch, *heads, 1, -1)
        return _with_gains(turns, gains)

    def _slice_window(self, start: int, count: int, form: Form, gains: Gains) -> Rows:
        recent = self._recent
        span = recent.span
        if span.start <= start and start + count <= span.stop:
            window = recent.window
        else:
            span = range(start, start + max(count, _MIN_WINDOW))
            window = self._table.look_up(mx.arange(span.start, span.stop)).squeeze(0)
        first = start - span.start
        turns = window[first : first + count]
        if form is Form.PLAIN:
            turns = turns.squeeze(1)
        rows = Rows(_with_gains(turns, gains), form, is_kept=count <= _MAX_KEPT)
        if rows.is_kept:
            recent.span, recent.window = span, window
            recent.request, recent.rows = (start, count, form, gains), rows
        return rows


def _with_gains(turns: mx.array, gains: Gains) -> mx.array:
    if gains == FORWARD:
        return turns
    cos_gain, sin_gain = gains
    return _scale(
        turns, mx.array([complex(cos_gain)] * turns.shape[-1]), sin_gain != cos_gain
    )


@fused
def _scale(turns: mx.array, gain: mx.array, conjugate: bool) -> mx.array:
    return (mx.conjugate(turns) if conjugate else turns) * gain
