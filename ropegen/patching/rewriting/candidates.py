"""Names the methods and calls that may rotate. Calling them decides whether they do."""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

from mlx.nn.layers.base import Module

from ropegen.patching.finding import ROPE_NAME, Place, methods, parameter_names
from ropegen.patching.rewriting.sites import Callee, Site, gather_sites
from ropegen.patching.rewriting.source import method_tree
from ropegen.patching.rewriting.syntax import Scope
from ropegen.patching.runtime.classes import stock_class

_ATTENTION_NAME = re.compile("Attention|Attn|MLA")


def _is_rope_function(value: Any, name: str) -> bool:
    return (
        callable(value) and not inspect.isclass(value) and bool(ROPE_NAME.search(name))
    )


def rotating_methods(
    stock: type, ropes: Collection[str]
) -> list[tuple[type, str, FunctionType]]:
    """The methods that can run, and that name a RoPE module or function."""
    found, hidden = [], set()
    for cls, name, method in methods(stock):
        inner = inspect.unwrap(method)
        used = inner.__code__.co_names
        if name not in hidden and any(
            n in ropes or _is_rope_function(inner.__globals__.get(n), n) for n in used
        ):
            found.append((cls, name, method))
        if not {"super", name} <= set(used):
            hidden.add(name)
    return found


@functools.cache
def possible_sites(
    stock: type, method: FunctionType, ropes: frozenset[str]
) -> tuple[Scope, list[Site]]:
    def may_rotate(callee: Callee, _: bool) -> bool:
        module, function = callee
        return module in ropes if module else bool(ROPE_NAME.search(str(function)))

    scope = Scope(stock, method, method_tree(method))
    return scope, gather_sites(scope, may_rotate)


def is_called(stock: type, name: str) -> bool:
    """Whether calling the block may lead to this method."""
    return name == "__call__" or any(
        name in inspect.unwrap(method).__code__.co_names
        for _, other, method in methods(stock)
        if other != name
    )


def is_attention(block: Module, ropes: Mapping[str, Place]) -> bool:
    if any("offset" in parameter_names(rope.module) for rope in ropes.values()):
        return True
    stock = stock_class(type(block))
    return bool(_ATTENTION_NAME.search(stock.__name__)) and (
        bool(ropes or rotating_methods(stock, ())) or _calls_fast_rope(stock)
    )


@functools.cache
def _calls_fast_rope(stock: type) -> bool:
    steps = (i.argval for *_, m in methods(stock) for i in dis.get_instructions(m))
    return ("fast", "rope") in itertools.pairwise(steps)
