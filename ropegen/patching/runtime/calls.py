"""What a patched model calls. Whatever was not shown to match goes to the stock code.

Decoding is often bound by the host, so the usual path makes few calls and look-ups.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx
from mlx.nn.layers.base import Module

Pair: TypeAlias = tuple[mx.array, mx.array]
# An RMSNorm's eps, and what it adds to its weight.
NormForm: TypeAlias = tuple[float, float]
# An RMSNorm that has yet to be applied, with its weight.
Deferred: TypeAlias = tuple[mx.array | None, NormForm] | None

# How a call turns out not to be ours: a module without notes, other arguments, or
# arrays that a variant refuses.
REFUSALS = (AttributeError, TypeError, ValueError)

# `Module.__getattr__` runs only after a failed look-up, which is slow.
_item: Any = dict.get
_ABSENT = object()


@dataclass(frozen=True)
class Binding:
    """The variant's calls that stand in for some stock code."""

    rope: Callable[..., mx.array]
    rope_qk: Callable[..., Pair]
    norm_rope_qk: Callable[..., Pair]
    head_dim: int
    backend: str | None
    # Whether the stock code answers half-precision inputs in float32.
    widens: bool

    def rotate(
        self, q: mx.array, k: mx.array, q_norm: Deferred, k_norm: Deferred, **where: Any
    ) -> Pair:
        if self.widens:
            q, k = q.astype(mx.float32), k.astype(mx.float32)
        if q_norm and k_norm and q_norm[1] == k_norm[1]:
            q_weight, (eps, shift) = q_norm
            return self.norm_rope_qk(
                q, k, q_weight, k_norm[0], eps,
                weight_offset=shift, backend=self.backend, **where,
            )  # fmt: skip
        q, k = finish_norm(q, q_norm), finish_norm(k, k_norm)
        return self.rope_qk(q, k, backend=self.backend, **where)


@dataclass(frozen=True)
class Guarded:
    """A variant's call that refuses shapes which the stock module reads in its own way."""

    call: Callable[..., Any]
    offset_index: int
    takes_any_rank: bool
    takes_row_offsets: bool

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        offset = (*arguments[self.offset_index :], options.get("offset"))[0]
        if not self.takes_row_offsets and getattr(offset, "size", 1) > 1:
            raise ValueError
        xs = arguments[: min(self.offset_index, 2)]
        if not self.takes_any_rank and any(x.ndim != 4 for x in xs):
            raise ValueError
        return self.call(*arguments, **options)


@dataclass(frozen=True)
class OffsetNotes(Binding):
    """For a module that is called as `(x, offset)`."""

    # Its class, and the method that was probed.
    stock: type
    stock_call: Callable[..., Any]

    def call(self, x: mx.array, offset: Any = 0) -> mx.array:
        x = x.astype(mx.float32) if self.widens else x
        return self.rope(x, offset, backend=self.backend)


@dataclass(frozen=True)
class PairNotes:
    """For a module that is called as `(q, k)`, with an offset if it takes one."""

    binding: Binding
    # The names of its other parameters, in order.
    parameters: tuple[str, ...]

    def call(self, q: mx.array, k: mx.array, *rest: Any, **options: Any) -> Pair:
        return self.both(None, q, k, None, None, *rest, **options)

    def both(
        self, method: str | None, q: mx.array, k: mx.array, q_norm: Deferred,
        k_norm: Deferred, /, *rest: Any, **options: Any,
    ) -> Pair:  # fmt: skip
        options.update(zip(self.parameters[: len(rest)], rest, strict=True))
        if method or options.keys() - ({"offset"} & {*self.parameters}):
            raise TypeError
        # With unequal lengths, such modules differ in where they put the shorter one.
        if q.shape[-2] != k.shape[-2]:
            raise ValueError
        return self.binding.rotate(q, k, q_norm, k_norm, **options)


@dataclass(frozen=True, slots=True)
class NormNotes:
    """A module is this RMSNorm while `read(module) == settings` and `cls` keeps `call`."""

    cls: type
    call: Callable[..., Any]
    read: Callable[[Module], Any]
    settings: Any
    width: int
    weight_name: str | None
    form: NormForm


def defer_norm(block: Module, name: str, x: mx.array) -> tuple[mx.array, Deferred]:
    """`block.name(x)`, with the work left for the rotation if it can be."""
    try:
        norm = _item(block, name)
        notes = norm._ropegen
        read, (_, _, _, width) = notes.read, x.shape
        if (
            width == notes.width
            and notes.cls.__call__ is notes.call
            and read(norm) == notes.settings
        ):
            if notes.weight_name is None:
                return x, (None, notes.form)
            weight = _item(norm, notes.weight_name)
            if weight.dtype == x.dtype and weight.ndim == 1:
                return x, (weight, notes.form)
    except REFUSALS:
        pass
    return getattr(block, name)(x), None


def defer_rms_norm(
    x: mx.array, weight: mx.array | None, eps: float
) -> tuple[mx.array, Deferred]:
    if x.ndim == 4 and (weight is None or weight.dtype == x.dtype):
        return x, (weight, (eps, 0.0))
    return mx.fast.rms_norm(x, weight, eps), None


def snapshot(x: mx.array, norm: Deferred) -> tuple[mx.array, Deferred]:
    """The same values, out of reach of writes in place. No data is copied."""
    return copy.copy(x), norm and (copy.copy(norm[0]), norm[1])


def finish_norm(x: mx.array, norm: Deferred) -> mx.array:
    if norm is None:
        return x
    weight, (eps, shift) = norm
    if weight is not None and shift:
        weight = shift + weight
    return mx.fast.rms_norm(x, weight, eps)


def rotate_twice(
    block: Module, name: str, q: mx.array, k: mx.array, q_norm: Deferred,
    k_norm: Deferred, bare_offset: Any = _ABSENT, offset: Any = _ABSENT,
) -> Any:  # fmt: skip
    """`block.name(q, ...), block.name(k, ...)`, with the offset passed in either way."""
    try:
        notes = _item(block, name)._ropegen
        if notes.stock.__call__ is notes.stock_call:
            if (at := offset) is _ABSENT:
                at = 0 if bare_offset is _ABSENT else bare_offset
            # The usual cases of `notes.rotate`, without the cost of calling it.
            if not notes.widens:
                if q_norm is k_norm:
                    return notes.rope_qk(q, k, at, backend=notes.backend)
                if q_norm and k_norm and q_norm[1] == k_norm[1]:
                    q_weight, (eps, shift) = q_norm
                    return notes.norm_rope_qk(
                        q, k, q_weight, k_norm[0], eps, at,
                        weight_offset=shift, backend=notes.backend,
                    )  # fmt: skip
            return notes.rotate(q, k, q_norm, k_norm, offset=at)
    except REFUSALS:
        pass
    rope = getattr(block, name)
    rest = () if bare_offset is _ABSENT else (bare_offset,)
    options = {} if offset is _ABSENT else {"offset": offset}
    q = rope(finish_norm(q, q_norm), *rest, **options)
    return q, rope(finish_norm(k, k_norm), *rest, **options)


def rotate_pair(
    block: Module, name: str, method: str | None, q: mx.array, k: mx.array,
    q_norm: Deferred, k_norm: Deferred, /, *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    """`block.name(q, k, ...)`, or `block.name.method(q, k, ...)`."""
    try:
        rope = _item(block, name)
        if getattr(type(rope), method or "__call__").is_swapped:
            return rope._ropegen.both(method, q, k, q_norm, k_norm, *rest, **options)
    except REFUSALS:
        pass
    rope = getattr(block, name)
    call = getattr(rope, method) if method else rope
    return call(finish_norm(q, q_norm), finish_norm(k, k_norm), *rest, **options)
