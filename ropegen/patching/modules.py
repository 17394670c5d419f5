"""Walks a model's modules and their methods, and tells which seem to rotate."""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeGuard

from mlx.nn.layers.base import Module

from ropegen.patching.source import mentions, stock_function, with_inner

ROPE_NAME = re.compile(
    r"(?<![a-z])(m?rope|rot(?![a-z]))|Rope|RoPE|[Rr]otary|rotate(?!d)"
)


@dataclass(frozen=True, eq=False)
class Place:
    """A module, with the modules that hold it, innermost first."""

    path: str
    module: Module
    holders: tuple[Module, ...] = ()


def is_module(value: Any) -> TypeGuard[Module]:
    """A compiled module passes `isinstance`, though nothing in it can be changed."""
    return issubclass(type(value), Module)


def places(module: Module, path: str = "", *holders: Module) -> Iterator[Place]:
    def inside(container: Any, prefix: str) -> Iterator[Place]:
        is_dict = isinstance(container, dict)
        for key, child in dict.items(container) if is_dict else enumerate(container):
            if is_module(child):
                if not any(child is holder for holder in (module, *holders)):
                    yield from places(child, f"{prefix}{key}", module, *holders)
            elif issubclass(type(child), dict | list):
                yield from inside(child, f"{prefix}{key}.")

    yield Place(path, module, holders)
    yield from inside(module, f"{path}." if path else "")


def is_rope(module: Any, name: str) -> bool:
    """Named or called like one, and with no layers of its own, unlike `RoPEAttention`."""
    if not is_module(module) or "weight" in module:
        return False
    code = getattr(stock_function(type(module).__call__), "__code__", None)
    return bool(
        ROPE_NAME.search(f"{type(module).__name__} {name}")
        or (code and code.co_varnames[2:3] == ("offset",) and code.co_argcount > 2)
    ) and not any(itertools.islice(places(module), 1, None))


def methods(cls: type) -> Iterator[tuple[type, str, FunctionType]]:
    """The stock methods of a model's class and its bases that can run."""
    hidden = {"__init__", "sanitize"}  # The second prepares weights.
    for base in (base for base in cls.__mro__ if base not in Module.__mro__):
        for name, value in vars(base).items():
            if type(value) is FunctionType and name not in hidden:
                yield base, name, (method := stock_function(value))
                if not {"super", name} <= mentions(method.__code__):
                    hidden.add(name)


def is_only_read(place: Place) -> bool:
    """Whether its holders name it only to look at a setting, as in `self.rope.base`."""
    name = place.path.rpartition(".")[2]
    uses = {use for holder in place.holders for use in _uses(type(holder), name)}
    return bool(uses) and all(
        use and not callable(getattr(place.module, use, None)) for use in uses
    )


@functools.cache
def _uses(cls: type, name: str) -> set[str | None]:
    """The attributes that its methods take of `.name`, and None for any other use."""
    codes = (
        c for *_, m in methods(cls) for c in with_inner(inspect.unwrap(m).__code__)
    )
    return {
        after.argval if after.opname == "LOAD_ATTR" else None
        for code in codes
        if name in code.co_names
        for step, after in itertools.pairwise(dis.get_instructions(code))
        if step.argval == name and step.opname in ("LOAD_ATTR", "LOAD_METHOD")
    }
