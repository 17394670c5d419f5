"""The calls of norms and of `mx.fast.rope` modules, which nearly every language model has.

Decoding is often bound by the host, so these make few calls and look-ups.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.modules import is_module
from ropegen.patching.notes import NOTES, Form, Notes
from ropegen.patching.reading.fast_rope import FastRope, read_module
from ropegen.patching.reading.norms import finish_norm, waiting_form
from ropegen.patching.reading.written_norms import Deferred, Waiting
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.variants import Choice

# `Module.__getattr__` runs only after a failed look-up, which is slow.
_item: Any = dict.get
_ONE_ARRAY = Form("offset", is_pair=False, has_norm=False)
# For each class of layer: its `__call__`, and what is called in its place.
_forms: dict[type, tuple[Any, Callable[[Any, mx.array], Waiting]]] = {}


def defer_norm(block: Module, name: str, x: mx.array) -> Waiting:
    """`block.name(x)`, with the work left for the rotation if it is an RMSNorm."""
    if NOTES not in block.__dict__:
        return getattr(block, name)(x), None
    cls: Any = type(layer := _item(block, name))
    form = _forms.get(cls)
    if form is None or form[0] is not cls.__call__:
        if not is_module(layer):
            return getattr(block, name)(x), None
        form = _forms[cls] = cls.__call__, waiting_form(cls, cls.__call__)
    return form[1](layer, x)


def defer_cast_norm(
    block: Module, name: str, x: mx.array, inner: mx.Dtype, outer: mx.Dtype
) -> Waiting:
    """`block.name(x.astype(inner)).astype(outer)`. A variant computes in float32 anyway."""
    y, norm = defer_norm(block, name, x.astype(inner))
    if norm and inner == mx.float32 and outer == x.dtype:
        return x.__copy__(), norm
    return finish_norm(y, norm).astype(outer), None


def known_module(module: Any) -> FastRope | None:
    """Its reading, if it is a patched module that has not changed since."""
    notes = module.__dict__.get(NOTES) if is_module(module) else None
    if notes is None:
        return None
    if notes.is_unread:
        notes.is_unread = False
        with contextlib.suppress(LeftAlone):
            notes.rope = read_module(module)
    rope: FastRope | None = notes.rope
    return rope if rope and rope.holds(module) else None


class PairOfCalls:
    """Two calls of one block's RoPE module, with or without norms before them."""

    def __init__(self, notes: Notes, rope: FastRope) -> None:
        self._notes, self._rope, self.holds = notes, rope, rope.holds
        # What served the last call of each kind, if it serves any number of tokens.
        self._rope_qk: Any = None
        self._norm_rope_qk: Any = None
        self._backend: str | None = None
        self._refusals: tuple[type[Exception], ...] = ()

    def rotate(
        self,
        block: Module,
        name: str,
        q: mx.array,
        q_norm: Any,
        q_offset: Any,
        k: mx.array,
        k_norm: Any,
        k_offset: Any,
    ) -> Any:
        if q_offset is k_offset:
            # As in `launch`, without the cost of calling it.
            try:
                if q_norm is None:
                    if rope_qk := self._rope_qk:
                        return rope_qk(q, k, q_offset, backend=self._backend)
                elif norm_rope_qk := self._norm_rope_qk:
                    q_weight, (eps, shift) = q_norm
                    return norm_rope_qk(
                        q, k, q_weight, k_norm[0], eps, q_offset,
                        weight_offset=shift, backend=self._backend,
                    )  # fmt: skip
            except self._refusals:
                pass
        is_joint = q_offset is k_offset or (
            type(q_offset) is type(k_offset) is int and q_offset == k_offset
        )
        form = Form("offset", is_joint, is_joint and q_norm is not None)
        choice = _choice(self._notes, name, self._rope, form, q.shape)
        if choice and is_joint:
            if not choice.slower:
                self._refusals = (*{*self._refusals, choice.variant.ArgumentError},)
                self._backend = choice.backend
                setattr(self, f"_{form.name}", getattr(choice.variant, form.name))
            if ys := launch(choice, [q, k], [q_norm, k_norm], {"offset": q_offset}):
                return ys
        call: Any = (
            block[name] if choice else functools.partial(self._rope.stock, block[name])
        )
        q = call(finish_norm(q, q_norm), offset=q_offset)
        return q, call(finish_norm(k, k_norm), offset=k_offset)


def known_rope(
    block: Module, name: str, q_norm: Deferred, k_norm: Deferred
) -> PairOfCalls | None:
    """Unless `block.name` is more than one `mx.fast.rope`, or the norms are not alike."""
    notes = block.__dict__.get(NOTES)
    if notes and (q_norm is k_norm or (q_norm and k_norm and q_norm[1] == k_norm[1])):
        pair: PairOfCalls | None = notes.pairs.get(name)
        if pair and pair.holds(_item(block, name)):
            return pair
        if rope := known_module(_item(block, name)):
            pair = notes.pairs[name] = PairOfCalls(notes, rope)
            return pair
    return None


def _choice(
    notes: Notes, name: str, rope: FastRope, form: Form, shape: tuple[int, ...]
) -> Choice | None:
    key = rope, form, shape[-1], shape[-2] == 1
    if key not in notes.choices:
        spec = functools.partial(rope.spec, shape[-1])
        notes.choices[key] = notes.settle(name, spec, form, shape[-2], rope.variant)
    return notes.choices[key]


def swapped(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The `__call__` for a class of RoPE modules. Those that are patched call a variant."""

    @functools.wraps(stock)
    def call(module: Module, /, *arguments: Any, **options: Any) -> Any:
        given = (*arguments, *options.values())
        is_usual = arguments and len(given) < 3 and options.keys() <= {"offset"}
        if is_usual and (rope := known_module(module)):
            x, offset, *_ = *given, 0
            choice = _choice(module.__dict__[NOTES], "", rope, _ONE_ARRAY, x.shape)
            if ys := choice and launch(choice, [x], [None], {"offset": offset}):
                return ys[0]
        return stock(module, *arguments, **options)

    return call


def launch(
    choice: Choice, xs: list[mx.array], norms: list[Deferred], where: dict[str, Any]
) -> Sequence[mx.array] | None:
    """One or two arrays, whose norms are alike, through the variant. None if it refuses."""
    variant, weights = choice.variant, [norm[0] for norm in norms if norm]
    try:
        if norms[0] is None:
            rotate = variant.rope_qk if xs[1:] else variant.rope
            ys = rotate(*xs, backend=choice.backend, **where)
        else:
            eps, shift = norms[0][1]
            rotate = variant.norm_rope_qk if xs[1:] else variant.norm_rope
            ys = rotate(
                *xs, *weights, eps, weight_offset=shift, backend=choice.backend, **where
            )
    except variant.ArgumentError:
        return None
    return ys if xs[1:] else [ys]
