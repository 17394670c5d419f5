"""What a patched model calls where its rotations come from positions, tables or angles."""

import copy
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.runtime.calls import (
    REFUSALS,
    Binding,
    Deferred,
    Pair,
    finish_norm,
)

_INTEGERS = frozenset({mx.int32, mx.int64, mx.uint32})


@dataclass(frozen=True)
class ShownCall:
    """A function, or a method's name, that was shown to rotate with these arguments."""

    function: Callable[..., Any] | str
    rest: tuple[Any, ...]
    options: dict[str, Any]
    # The ranks that it was shown for: of positions, or for angles, of the input.
    ranks: frozenset[int]
    binding: Binding


@dataclass
class PositionNotes:
    """For a module that has `apply_rotary`, or that makes cos and sin from positions."""

    shown_calls: list[ShownCall] = field(default_factory=list)

    def both(
        self, function: Any, q: mx.array, k: mx.array, q_norm: Deferred, k_norm: Deferred,
        positions: mx.array, /, *rest: Any, **options: Any,
    ) -> Pair:  # fmt: skip
        for shown in self.shown_calls:
            if (
                shown.function == function
                and shown.rest == rest
                and shown.options == options
                and positions.ndim in shown.ranks
                and positions.dtype in _INTEGERS
                and q.ndim == k.ndim == 4
            ):
                return shown.binding.rotate(q, k, q_norm, k_norm, positions=positions)
        raise TypeError


@dataclass(frozen=True, eq=False)
class _Origin:
    notes: PositionNotes
    positions: mx.array
    # That of the hidden states that the tables were made for.
    dtype: mx.Dtype


class Table(mx.array):
    """A stock cos or sin table that knows its positions, until it is changed in place.

    Only this can show that a table holds a rotation. It is never evaluated unless
    something else reads it.
    """

    origin: _Origin | None = None
    is_cos = False


def _forgetting(name: str) -> Callable[..., Any]:
    def change(table: Table, *arguments: Any) -> Any:
        table.origin = None
        return getattr(mx.array, name)(table, *arguments)

    return change


for _name in [
    "setitem",
    "iadd",
    "isub",
    "imul",
    "imatmul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
]:
    setattr(Table, f"__{_name}__", _forgetting(f"__{_name}__"))


def with_origin(
    tables: Pair, notes: PositionNotes, x: mx.array, positions: mx.array
) -> Pair:
    cos, sin = map(Table, tables)
    cos.origin = sin.origin = _Origin(notes, copy.copy(positions), x.dtype)
    cos.is_cos = True
    return cos, sin


def rotate_by_tables(
    function: Callable[..., Any], q: mx.array, k: mx.array, q_norm: Deferred,
    k_norm: Deferred, cos: Any, sin: Any, /, *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    """`function(q, k, cos, sin, ...)`."""
    try:
        origin = cos.origin
        if origin is sin.origin and cos.is_cos > sin.is_cos and origin.dtype == q.dtype:
            return origin.notes.both(
                function, q, k, q_norm, k_norm, origin.positions, *rest, **options
            )
    except REFUSALS:
        pass
    q, k = finish_norm(q, q_norm), finish_norm(k, k_norm)
    return function(q, k, cos, sin, *rest, **options)


class _LastAngles(threading.local):
    """A tower gives every layer the same angles, so one cos and one sin serve them all."""

    angles: mx.array | None = None
    tables: Pair

    def cos_sin(self, angles: mx.array) -> Pair:
        if self.angles is None or not _is_same_node(self.angles, angles):
            self.angles, self.tables = copy.copy(angles), (angles.cos(), angles.sin())
        return self.tables


def _is_same_node(old: mx.array, new: mx.array) -> bool:
    """`is` would miss a change in place. A drawing of the graph names each node once."""
    mx.export_to_dot(drawing := io.StringIO(), old=old, new=new)
    return not ('"old"' in drawing.getvalue() and '"new"' in drawing.getvalue())


_LAST_ANGLES = _LastAngles()


def rotate_by_angles(
    block: Module, function: Callable[..., Any], q: mx.array, k: mx.array,
    q_norm: Deferred, k_norm: Deferred, angles: Any,
) -> Pair:  # fmt: skip
    """`function(q, angles), function(k, angles)`, for `(..., seq, heads, head_dim)`."""
    try:
        for shown in block._ropegen:
            is_shown = q.ndim == k.ndim in shown.ranks and angles.ndim == 2
            if shown.function is function and is_shown and angles.dtype == mx.float32:
                tables = _LAST_ANGLES.cos_sin(angles)
                return shown.binding.rotate(  # type: ignore[no-any-return]
                    q, k, q_norm, k_norm, cos_sin=tables, seq_axis=-3
                )
    except REFUSALS:
        pass
    q = function(finish_norm(q, q_norm), angles)
    return q, function(finish_norm(k, k_norm), angles)
