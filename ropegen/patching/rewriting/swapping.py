"""Makes a RoPE module call a variant, and keeps all else about it."""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.finding import Place, makes_tables, methods, parameter_names
from ropegen.patching.reading.modules import Reading
from ropegen.patching.rewriting.source import file_tree
from ropegen.patching.runtime.calls import REFUSALS, Binding, OffsetNotes, PairNotes
from ropegen.patching.runtime.classes import Override, restore, stand_in, stock_class
from ropegen.patching.runtime.tables import PositionNotes, ShownCall, with_origin
from ropegen.patching.verdicts import LeftAlone

Notes = OffsetNotes | PairNotes | PositionNotes


def notes_for(module: Module, reading: Reading, binding: Binding) -> Notes:
    if reading.rotator.placing == "positions":
        # Its options may be left out, or spelt as the defaults that were probed.
        spellings: list[dict[str, Any]] = [{}]
        for name, option in inspect.signature(module.apply_rotary).parameters.items():
            if option.default is not option.empty:
                spellings += [given | {name: option.default} for given in spellings]
        ranks = reading.ranks
        return PositionNotes(
            [ShownCall("apply_rotary", (), s, ranks, binding) for s in spellings]
        )
    parameters, stock = parameter_names(module), stock_class(type(module))
    if parameters[1] == "offset":
        return OffsetNotes(**vars(binding), stock=stock, stock_call=stock.__call__)
    return PairNotes(binding, tuple(parameters[2:]))


def check_calls(place: Place) -> None:
    """Such calls would all go to the stock code, so a swap would be an empty claim."""
    if unserved := set(parameter_names(place.module)[2:]) - {"offset"}:
        files = {file_tree(method) for *_, method in methods(type(place.holders[0]))}
        if passed := unserved & {key for file in files for key in _keywords(file)}:
            raise LeftAlone(
                f"the model calls it with {', '.join(sorted(passed))}, "
                "which no variant takes"
            )


@functools.lru_cache(maxsize=16)
def _keywords(file: ast.Module) -> frozenset[str]:
    """The keywords that a model's source passes to anything named like RoPE."""
    return frozenset(
        keyword.arg
        for node in ast.walk(file)
        if isinstance(node, ast.Call)
        and re.fullmatch(r"(self\.)?(index_)?(rope|rotary_emb)", ast.unparse(node.func))
        for keyword in node.keywords
        if keyword.arg
    )


def swapped_class(module: Module, notes: Notes) -> type[Module]:
    by_positions = isinstance(notes, PositionNotes)
    tags = by_positions and makes_tables(module)
    return _swapped_class(stock_class(type(module)), by_positions, tags)


def _swapped_class(stock: type, by_positions: bool, tags: bool) -> type[Module]:
    return _class_for(stock, by_positions, tags, tuple(methods(stock)))


@functools.cache
def _class_for(
    stock: Any, by_positions: bool, tags: bool, _methods: object
) -> type[Module]:
    members = _watchers(stock)

    def override(name: str, ours: Callable[..., Any]) -> None:
        theirs = getattr(stock, name)

        @functools.wraps(theirs)
        def method(module: Module, /, *arguments: Any, **options: Any) -> Any:
            try:
                return ours(module, *arguments, **options)
            except REFUSALS:
                pass
            return theirs(module, *arguments, **options)

        vars(method)["is_swapped"] = True
        members[name] = Override(method, stock, name)

    def call(module: Module, /, *arguments: Any, **options: Any) -> Any:
        return module._ropegen.call(*arguments, **options)

    def make_tables(module: Module, x: mx.array, positions: mx.array, /) -> Any:
        notes = module._ropegen
        return with_origin(stock.__call__(module, x, positions), notes, x, positions)

    def apply_rotary(
        module: Module, q: Any, k: Any, /, *rest: Any, **options: Any
    ) -> Any:
        return module._ropegen.both("apply_rotary", q, k, None, None, *rest, **options)

    if tags or not by_positions:
        override("__call__", make_tables if tags else call)
    if by_positions and hasattr(stock, "apply_rotary"):
        override("apply_rotary", apply_rotary)
    return stand_in((stock,), members, _swapped_class, stock, by_positions, tags)


def _watchers(stock: Any) -> dict[str, Any]:
    """A module whose settings or frequencies change becomes the stock one again."""

    def watching(name: str) -> Callable[[Module, str, Any], None]:
        def write(module: Module, key: str, value: Any) -> None:
            # Copying and unpickling fill an empty module, one item at a time.
            is_filling = name == "__setitem__" and key not in module
            before = dict.get(module, key, vars(module).get(key))
            getattr(stock, name)(module, key, value)
            after = dict.get(module, key, vars(module).get(key))
            # After `module.array *= 2`, there is no earlier value to compare.
            is_in_place = (
                name == "__setattr__"
                and isinstance(before, mx.array)
                and value is before
            )
            if is_in_place or not (
                is_filling or _is_unchanged(module, key, before, after)
            ):
                restore(module)

        return write

    return {name: watching(name) for name in ("__setattr__", "__setitem__")}


def _is_unchanged(module: Module, key: str, before: Any, after: Any) -> bool:
    if before is after or key in ("_training", "_no_grad"):
        return True
    if not (isinstance(before, mx.array) and isinstance(after, mx.array)):
        return (
            isinstance(after, int | float)
            and type(before) is type(after)
            and before == after
        )
    # Equal values may still be there to be differentiated.
    if Module.trainable_parameter_filter(module, key, after):  # type: ignore[no-untyped-call]
        return False
    try:
        return before.dtype == after.dtype and bool(mx.array_equal(before, after))
    except ValueError:  # Under `mx.compile`, an argument has no value.
        return False
