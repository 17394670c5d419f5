"""What rewritten methods call. Whatever was not shown to match goes to the stock code.

Each function takes the block, whose notes say that it is patched, and the name under
which the report knows the callee.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.modules import is_module
from ropegen.patching.notes import NOTES, Form, Notes
from ropegen.patching.reading.arguments import Call
from ropegen.patching.reading.builtin import is_fast_rope
from ropegen.patching.reading.effects import changes_nothing
from ropegen.patching.reading.graphs import is_same_node
from ropegen.patching.reading.helpers import Reading
from ropegen.patching.reading.norms import finish_norm
from ropegen.patching.reading.recall import recall_direct, recall_helper
from ropegen.patching.reading.tables import Markers, marked_tables
from ropegen.patching.reading.written_norms import Deferred
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.rope_calls import known_module, launch
from ropegen.patching.shortcut import Shortcut

# A function that calls helpers -> its rewritten twin, which takes the block as a keyword.
TWINS: dict[Any, Callable[..., Any]] = {}
BLOCK_KEYWORD = "_ropegen_block"
_FRESH_TABLES = "working out new tables for one array would launch more than stock"
_CHANGED = "its settings have changed since it was patched, or have no value yet"


def follow(block: Module, callee: Any) -> Any:
    """What to call in place of a function that has no `self` to find the notes on."""
    is_bound = type(callee) is MethodType
    function = callee.__func__ if is_bound else callee
    twin = TWINS.get(function) if type(function) is FunctionType else None
    if twin is None or NOTES not in block.__dict__:
        return callee
    owner = [callee.__self__] if is_bound else []
    return functools.partial(twin, *owner, **{BLOCK_KEYWORD: block})


@dataclass(slots=True)
class Held:
    """A call that is known to be pure, and so can wait for its partner."""

    notes: Notes
    name: str
    call: Call
    reading: Reading
    # One for each array that it rotates.
    norms: list[Deferred]
    own_variant: Any
    # What is to be done to its result.
    wrapper: Callable[[Any], Any] | None = None

    def wrapped(self, result: Any) -> Any:
        return result if self.wrapper is None else self.wrapper(result)


def hold(
    block: Module,
    name: str,
    callee: Any,
    norms: dict[Any, Deferred],
    /,
    *arguments: Any,
    **options: Any,
) -> Any:
    """`callee(*arguments, **options)`, or a `Held`. `norms` wait on those arguments."""
    given: dict[Any, Any] = dict(enumerate(arguments), **options)
    if notes := block.__dict__.get(NOTES):
        call, reading, own_variant = _read(block, callee, given)
        if isinstance(reading, LeftAlone):
            notes.record(name, reading)
        else:
            waiting = {call.slots[slot]: norm for slot, norm in norms.items()}
            taken = [waiting.pop(index, None) for index in reading.rotated]
            for index, norm in waiting.items():
                call.arrays[index] = finish_norm(call.arrays[index], norm)
            return Held(notes, name, call, reading, taken, own_variant)
    for slot, norm in norms.items():
        given[slot] = finish_norm(given[slot], norm)
    options = {key: given.pop(key) for key in options}
    return follow(block, callee)(*given.values(), **options)


def _read(
    block: Module, callee: Any, given: dict[Any, Any]
) -> tuple[Call, Reading | LeftAlone, Any]:
    if is_fast_rope(callee):
        return *recall_direct(type(block), given), None
    if not (rope := known_module(callee)):
        if is_module(callee) and getattr(vars(callee).get(NOTES), "rope", None):
            return Call(callee, given, ()), LeftAlone(_CHANGED), None
        return *recall_helper(callee, given), None
    slots: dict[Any, Any] = {0: None, "offset": 0} if len(given) == 1 else {}
    call = Call(functools.partial(rope.stock, callee), slots | given, (1, "offset"))
    try:
        if len(call.slots) != 2 or call.offset != 1 or 0 not in given:
            raise LeftAlone("it is called with arguments that no variant takes")
        return call, Reading(rope.spec(given[0].shape[-1]), "offset"), rope.variant
    except LeftAlone as reason:
        return call, reason, None


def rotate(
    block: Module,
    name: str,
    callee: Any,
    norms: dict[Any, Deferred],
    /,
    *arguments: Any,
    **options: Any,
) -> Any:
    """`callee(*arguments, **options)`, for a call that has no partner."""
    notes = block.__dict__.get(NOTES)
    shortcut = notes and notes.shortcuts.get((name, len(arguments), *options))
    if results := shortcut and shortcut(callee, norms, (*arguments, *options.values())):
        return results
    return alone(hold(block, name, callee, norms, *arguments, **options))


def then(held: Any, wrapper: Any) -> Any:
    """`wrapper(held)`, which waits with the call if no other code could tell."""
    if type(held) is Held and changes_nothing(wrapper):
        held.wrapper = wrapper
        return held
    return wrapper(alone(held))


def snapshot(held: Any) -> Any:
    """The same call, out of reach of writes in place. No data is copied."""
    if type(held) is Held:
        held.call.arrays = [*map(copy.copy, held.call.arrays)]
    return held


def alone(held: Any) -> Any:
    """The result of a call."""
    if type(held) is not Held:
        return held
    if results := _fused(held, [held]):
        return held.wrapped(results[0] if len(results) == 1 else tuple(results))
    arrays = [*held.call.arrays]
    for index, norm in zip(held.reading.rotated, held.norms, strict=True):
        arrays[index] = finish_norm(arrays[index], norm)
    arguments, options = held.call.with_arrays(arrays)
    return held.wrapped(held.call.callee(*arguments, **options))


def together(first: Any, second: Any) -> tuple[Any, Any]:
    """The results of two calls, from one launch if they rotate alike."""
    is_joint = type(first) is type(second) is Held and _are_alike(first, second)
    if results := is_joint and _fused(first, [first, second]):
        return first.wrapped(results[0]), results[1]
    return alone(first), alone(second)


def _are_alike(first: Held, second: Held) -> bool:
    if first.reading != second.reading or len(first.norms) != 1:
        return False
    pairs = enumerate(zip(first.call.arrays, second.call.arrays, strict=False))
    return all(
        a is b
        or (type(a) is type(b) and (a == b if type(a) is int else is_same_node(a, b)))
        for index, (a, b) in pairs
        if index not in first.reading.rotated
    )


def _fused(first: Held, calls: list[Held]) -> list[mx.array] | None:
    """None where the stock code is to run."""
    reading, notes, arrays = first.reading, first.notes, first.call.arrays
    xs = [held.call.arrays[n] for held in calls for n in held.reading.rotated]
    norms = [norm for held in calls for norm in held.norms]
    if (norms[0] and norms[0][1]) != (norms[-1] and norms[-1][1]):
        xs, norms = [*map(finish_norm, xs, norms)], [None, None]
    form = Form(reading.source, len(xs) == 2, norms[0] is not None, reading.has_kernel)
    tokens = xs[0].shape[reading.seq_axis]
    key: Any = first.name, id(reading.spec), form, tokens == 1
    if key not in notes.choices:
        notes.choices[key] = notes.settle(
            first.name, lambda: reading.spec, form, tokens, first.own_variant
        )
    if not (choice := notes.choices[key]):
        return None
    where: dict[str, Any] = {"seq_axis": reading.seq_axis}
    if isinstance(reading.where, int):
        where[reading.source] = arrays[reading.where]
    elif not isinstance(reading.where, Markers):
        where["cos_sin"] = reading.where[0].view(arrays), reading.where[1].view(arrays)
    elif tables := marked_tables(reading.where, first.call, is_lone=len(xs) == 1):
        where["cos_sin"] = tables
    else:
        notes.record(first.name, LeftAlone(_FRESH_TABLES))
        return None
    dtypes = [dtype for held in calls for dtype in held.reading.dtypes]
    # A wider result must not be rounded on the way.
    xs = [
        x.astype(d) if d is not None and d.size > x.itemsize else x
        for x, d in zip(xs, dtypes, strict=True)
    ]
    if not (ys := launch(choice, xs, norms, where)):
        return None
    if first.call.holds and len(first.norms) == 2:
        shortcut = Shortcut(first.call, reading, choice, norms[0])
        slots = [*first.call.slots]
        keywords = [slot for slot in slots if isinstance(slot, str)]
        key = first.name, len(slots) - len(keywords), *keywords
        notes.shortcuts[key] = shortcut if shortcut.is_usable else None
    return [y if d is None else y.astype(d) for y, d in zip(ys, dtypes, strict=True)]
