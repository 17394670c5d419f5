"""Guesses, from names, which calls rotate. A wrong guess only costs a refusal later."""

import ast
import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any

import mlx.core as mx

from ropegen.patching.modules import ROPE_NAME
from ropegen.patching.source import mentions
from ropegen.patching.syntax import Scope, names, operands

HEADS_NAME = re.compile(r"(^|_)(x?[qk]s?\d?(_|$)|quer|key)")
_TABLES_NAME = re.compile(
    r"cos|sin(?!gle)|freq|emb|rope|rotary|pos|angle|table|cis|cache|^pe$|ids$"
)
_NO_ROTATION = re.compile(r"half|every_two|\.(append|extend|get|pop|sum)$")


def may_rotate(function: Any, ropes: Collection[str] = (), depth: int = 2) -> bool:
    """Whether its source is worth reading: it, or what it calls, names a rotation."""
    function = inspect.unwrap(function)
    if not hasattr(function, "__code__"):  # It was a wrapper round one of MLX's own.
        return False
    used = mentions(function.__code__)
    if any(name in ropes or ROPE_NAME.search(name) for name in used):
        return True
    named = [function.__globals__.get(name) for name in used]
    named += [
        getattr(c, name, None) for c in named if inspect.isclass(c) for name in used
    ]
    return any(
        is_built_like_a_helper(inner) or (depth and may_rotate(inner, (), depth - 1))
        for inner in named
        if inspect.isfunction(inner) or inspect.ismethod(inner)
    )


def is_built_like_a_helper(function: Any) -> bool:
    """It takes cos and sin, and puts columns together."""
    used = mentions(function.__code__) if hasattr(function, "__code__") else set()
    return (
        ({"c", "s"} <= used or any("cos" in name for name in used))
        and not {"arange", "exp"} & used
        and any(re.search("concatenate|stack|rotate", name) for name in used)
    )


def launches_a_kernel(function: Any) -> bool:
    """It passes `output_shapes`, which only a custom kernel takes."""
    constants = function.__code__.co_consts if inspect.isfunction(function) else ()
    return any(type(names) is tuple and "output_shapes" in names for names in constants)


def callee_name(scope: Scope, call: ast.Call) -> str:
    return ast.unparse(call.func).removeprefix(f"{scope.self_name}.")


def rotating_calls(
    scope: Scope, ropes: Collection[str], layers: Collection[str], is_in_rope: bool
) -> Iterator[ast.Call]:
    """`ropes` and `layers` name the block's RoPE modules, and its other modules."""
    parameters = {*(arg.arg for arg in scope.tree.args.args)} - {scope.self_name}
    for statement in ast.walk(scope.tree):
        match statement:
            case ast.Assign([target, *_]) | ast.AnnAssign(target):
                targets = set(re.findall(r"\w+", ast.unparse(target))) - {
                    scope.self_name
                }
            case ast.Return() | ast.Expr():
                targets = set()
            case _:
                continue
        if targets and all(
            _TABLES_NAME.search(name) and not HEADS_NAME.search(name)
            for name in targets
        ):
            continue
        for call in ast.walk(statement):
            if isinstance(call, ast.Call) and _is_named_so(scope, call, ropes, layers):
                given = names(*operands(call).values()) - {scope.self_name}
                if (
                    any(map(HEADS_NAME.search, given | targets))
                    or given & targets
                    or (is_in_rope and given & parameters)
                ):
                    yield call


def _is_named_so(
    scope: Scope, call: ast.Call, ropes: Collection[str], layers: Collection[str]
) -> bool:
    name, value = callee_name(scope, call), scope.value(call.func)
    if not re.fullmatch(r"[\w.]+", name) or inspect.isclass(value):
        return False
    root = name.partition(".")[0] if name != ast.unparse(call.func) else None
    if root in ropes or value is mx.fast.rope:
        return bool(operands(call))
    if root in layers or scope.array_step(call) or _NO_ROTATION.search(name):
        return False
    return bool(ROPE_NAME.search(name) or is_built_like_a_helper(value))
