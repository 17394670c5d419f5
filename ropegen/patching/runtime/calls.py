"""What a patched model calls. Whatever was not shown to match goes to the stock code.

Decoding is often bound by the host, so the usual path makes few calls and look-ups.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx
from mlx.nn.layers.base import Module

Pair: TypeAlias = tuple[mx.array, mx.array]
# An RMSNorm that has yet to be applied: its weight, eps and weight offset.
Deferred: TypeAlias = tuple[mx.array | None, float, float] | None

# How a call turns out not to be ours: a module without notes, other arguments, or
# arrays that a variant refuses.
REFUSALS = (AttributeError, TypeError, ValueError)

# `Module.__getattr__` runs only after a failed look-up, which is slow.
_child: Any = dict.get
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
        if q_norm and k_norm and q_norm[1:] == k_norm[1:]:
            q_weight, eps, shift = q_norm
            return self.norm_rope_qk(
                q, k, q_weight, k_norm[0], eps,
                weight_offset=shift, backend=self.backend, **where,
            )  # fmt: skip
        q, k = finish_norm(q, q_norm), finish_norm(k, k_norm)
        return self.rope_qk(q, k, backend=self.backend, **where)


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


@dataclass(frozen=True)
class NormNotes:
    """A module is this RMSNorm for as long as `read(module) == settings`."""

    read: Callable[[Module], Any]
    settings: Any
    width: int
    weight_name: str | None
    eps: float
    weight_offset: float


def defer_norm(block: Module, name: str, x: mx.array) -> tuple[mx.array, Deferred]:
    """`block.name(x)`, with the work left for the rotation if it can be."""
    norm = _child(block, name)
    try:
        notes = norm._ropegen
        if (
            notes.read(norm) == notes.settings
            and x.ndim == 4
            and x.shape[3] == notes.width
        ):
            if notes.weight_name is None:
                return x, (None, notes.eps, 0.0)
            weight = norm[notes.weight_name]
            if weight.dtype == x.dtype and weight.ndim == 1:
                return x, (weight, notes.eps, notes.weight_offset)
    except (AttributeError, KeyError):
        pass
    return getattr(block, name)(x), None


def defer_rms_norm(
    x: mx.array, weight: mx.array | None, eps: float
) -> tuple[mx.array, Deferred]:
    if x.ndim == 4 and (weight is None or weight.dtype == x.dtype):
        return x, (weight, eps, 0.0)
    return mx.fast.rms_norm(x, weight, eps), None


def finish_norm(x: mx.array, norm: Deferred) -> mx.array:
    if norm is None:
        return x
    weight, eps, shift = norm
    if weight is not None and shift:
        weight = shift + weight
    return mx.fast.rms_norm(x, weight, eps)


def rotate_twice(
    block: Module, name: str, q: mx.array, k: mx.array, q_norm: Deferred,
    k_norm: Deferred, bare_offset: Any = _ABSENT, offset: Any = _ABSENT,
) -> Any:  # fmt: skip
    """`block.name(q, ...), block.name(k, ...)`, with the offset passed in either way."""
    try:
        notes = _child(block, name)._ropegen
        if notes.stock.__call__ is notes.stock_call:
            at = bare_offset if offset is _ABSENT else offset
            at = 0 if at is _ABSENT else at
            if not notes.widens:
                if q_norm is k_norm:
                    return notes.rope_qk(q, k, at, backend=notes.backend)
                if (
                    q_norm
                    and k_norm
                    and q_norm[1] == k_norm[1]
                    and q_norm[2] == k_norm[2]
                ):
                    return notes.norm_rope_qk(
                        q, k, q_norm[0], k_norm[0], q_norm[1], at,
                        weight_offset=q_norm[2], backend=notes.backend,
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
        rope = _child(block, name)
        if getattr(type(rope), method or "__call__").is_swapped:
            return rope._ropegen.both(method, q, k, q_norm, k_norm, *rest, **options)
    except REFUSALS:
        pass
    rope = getattr(block, name)
    call = getattr(rope, method) if method else rope
    return call(finish_norm(q, q_norm), finish_norm(k, k_norm), *rest, **options)
