"""Gets a helper's cos and sin for a call: from its arguments, or from the helper itself."""

import copy
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from ropegen.config.spec import Spec
from ropegen.patching.reading.arguments import Call
from ropegen.patching.reading.graphs import Function, is_evaluated, is_same_node
from ropegen.patching.reading.offsets import Offset
from ropegen.patching.reading.sealing import Seal

Pair: TypeAlias = tuple[mx.array, mx.array]


def first_of_pair(spec: Spec) -> Any:
    """For each rotated column, whether it is the first of its pair."""
    columns = np.arange(spec.rotary_dim)
    return columns < spec.pairs if spec.layout == "half" else columns % 2 == 0


def sealed_function(call: Call, seal: Seal) -> Function:
    """The call as a function from its arrays to a list of outputs."""

    def function(*arrays: mx.array) -> Any:
        pairs = zip(arrays, call.arrays, strict=True)
        given = [Offset(a) if type(real) is int else a for a, real in pairs]
        arguments, options = call.with_arrays(given)
        result = seal.run(call.callee, *arguments, **options)
        return list(result) if type(result) is tuple and result[1:] else [result]

    return function


@dataclass(frozen=True)
class Columns:
    """A table that lies in one of the arguments, and is read there."""

    argument: int
    shape: tuple[int, int, int]
    # The start and stop of its rows, and the start, stop and step of its columns.
    rows: tuple[int, int] | None
    columns: tuple[int, int, int] | None

    def resized(self, arrays: Sequence[Any], batch: int, seq: int) -> "Columns":
        """For another call. Its first row is as far into the argument, by share."""
        own_batch, own_length, width = self.shape
        batch = batch if own_batch > 1 else 1
        length = arrays[self.argument].size // (batch * width)
        start = self.rows[0] * length // own_length if self.rows else 0
        rows = None if length == seq else (start, start + seq)
        return Columns(self.argument, (batch, length, width), rows, self.columns)

    def view(self, arrays: Sequence[Any]) -> Any:
        table = arrays[self.argument]
        if table.shape != self.shape:
            table = table.reshape(self.shape)
        if self.rows:
            table = table[:, slice(*self.rows)]
        return table[..., slice(*self.columns)] if self.columns else table


@dataclass(frozen=True)
class Markers:
    """Tables that the helper gives away when it rotates marked heads.

    It computes `x * own + partner(x) * cross`. So a head with 1 in the first column of
    each pair and 0 in the second comes out as the first's `own` and the second's `cross`.
    For a true rotation those are cos and sin. Otherwise the reverse head gives the rest.
    """

    spec: Spec
    # The arguments that are rotated.
    rotated: tuple[int, ...]
    # The batch, or 1 if all rows share the tables, and the tokens.
    rows: tuple[int, int]
    # What else the tables depend on: the call's scalars, and all that the helper reads.
    origin: tuple[str, Any]
    # The heads go on `axis` of this shape, which has 1 wherever tables are shared.
    shape: tuple[int, ...] = field(compare=False)
    axis: int = field(compare=False)
    is_true_rotation: bool = False

    def resized(self, call: Call, batch: int, seq: int) -> "Markers":
        real = call.arrays[self.rotated[0]].shape
        return replace(
            self,
            rows=(batch if self.rows[0] > 1 else 1, seq),
            origin=(repr([*call.scalars()]), self.origin[1]),
            shape=tuple(
                n if own > 1 else 1 for n, own in zip(real, self.shape, strict=True)
            ),
        )

    def tables(self, function: Function, arrays: Sequence[Any]) -> Pair:
        """cos and sin, each `(batch or 1, seq, pairs or rotary_dim)`."""
        heads, is_first = _marks(
            self.spec, self.is_true_rotation, len(self.shape), self.axis
        )
        marked = mx.broadcast_to(heads, mx.broadcast_shapes(heads.shape, self.shape))
        given = [marked if n in self.rotated else a for n, a in enumerate(arrays)]
        y = function(*given)[0].moveaxis(self.axis, 0)[..., : self.spec.rotary_dim]
        y = y.reshape(len(y), *self.rows, -1)
        if not self.is_true_rotation:
            cos, sin = mx.where(is_first, y[:2], y[2:])
        elif self.spec.layout == "half":
            cos, sin = mx.split(y[0], 2, -1)
        else:
            cos, sin = y[0, ..., ::2], y[0, ..., 1::2]
        return cos, sin


@functools.cache
def _marks(spec: Spec, is_true_rotation: bool, rank: int, axis: int) -> Pair:
    """The marked heads, and which columns are the first of their pair."""
    is_first = first_of_pair(spec)
    first, second = is_first * 1.0, ~is_first * 1.0
    # These four put the full-width tables one selection away.
    marks = [first] if is_true_rotation else [first, -second, second, first]
    heads = np.pad(marks, [(0, 0), (0, spec.head_dim - spec.rotary_dim)])
    others = [n for n in range(rank - 1) if n != axis]
    return mx.array(np.expand_dims(heads, others), mx.float32), mx.array(is_first)


@dataclass
class _Entry:
    markers: Markers
    # None once the entry is spent.
    sources: list[mx.array] | None
    tables: Pair | None
    is_reused: bool = False

    def serves(self, sources: list[mx.array]) -> bool:
        self.expire()
        return self.sources is not None and all(
            map(is_same_node, self.sources, sources)
        )

    def expire(self) -> None:
        """Lazy tables will read their sources as stock would. Evaluated ones may be stale,
        since a write through NumPy changes an array's values and leaves no trace."""
        if self.sources and self.tables and is_evaluated(self.tables[0]):
            self.sources = self.tables = None


class _Recent(threading.local):
    """A model gives all its layers the same tables, so they are worked out once a pass."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []


_recent = _Recent()
# A block may have a set of tables for each of its streams or kinds of layer.
_MAX_RECENT = 4


def marked_tables(markers: Markers, call: Call, is_lone: bool) -> Pair | None:
    """None where working them out for one array would launch more than stock does."""
    sources = [a for n, a in enumerate(call.arrays) if n not in markers.rotated]
    alike = [entry for entry in _recent.entries if entry.markers == markers]
    if entry := next((entry for entry in alike if entry.serves(sources)), None):
        entry.is_reused = True
    else:
        for old in _recent.entries:
            old.expire()
        entry = _Entry(markers, [*map(copy.copy, sources)], None)
        _recent.entries = [entry, *_recent.entries[: _MAX_RECENT - 1]]
        if is_lone and alike and not alike[0].is_reused:
            return None
    if entry.tables is None:
        entry.tables = markers.tables(sealed_function(call, Seal()), call.arrays)
    return entry.tables
