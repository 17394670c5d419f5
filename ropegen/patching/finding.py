"""Finds a model's RoPE modules, and what surrounds them."""

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, cast

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten

from ropegen.patching.runtime.classes import NOTES, stock_class

ROPE_NAME = re.compile(r"(?<![a-z])rope|Rope|RoPE|[Rr]otary")


@dataclass(frozen=True, eq=False)
class Place:
    """A module, with the modules that hold it, innermost first."""

    path: str
    module: Module
    holders: tuple[Module, ...] = ()

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def places(module: Module, path: str = "", *holders: Module) -> Iterator[Place]:
    def inside(container: Any, prefix: str) -> Iterator[Place]:
        is_dict = isinstance(container, dict)
        for key, child in dict.items(container) if is_dict else enumerate(container):
            if isinstance(child, Module):
                if not any(child is holder for holder in (module, *holders)):
                    yield from places(child, f"{prefix}{key}", module, *holders)
            elif isinstance(child, dict | list):
                yield from inside(child, f"{prefix}{key}.")

    yield Place(path, module, holders)
    yield from inside(module, f"{path}." if path else "")


def parameter_names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters) if callable(function) else []


def is_rope(place: Place) -> bool:
    """Named or called like one, and with no layers of its own, unlike `RoPEAttention`."""
    module = place.module
    if not place.holders or "weight" in module or has_layers(module):
        return False
    named = ROPE_NAME.search(f"{type(module).__name__} {place.name}")
    return bool(named) or parameter_names(module)[1:2] == ["offset"]


def makes_tables(module: Module) -> bool:
    """Called as `cos, sin = module(x, position_ids)`."""
    return parameter_names(module)[1:2] in (["position_ids"], ["positions"])


def has_layers(module: Module) -> bool:
    return any(itertools.islice(places(module), 1, None))


def attributes(module: Module) -> dict[str, Any]:
    return {k: v for k, v in (vars(module) | module).items() if k != NOTES}


def fingerprint(module: Module, *left_out: str) -> tuple[Any, ...]:
    """Equal for modules without layers that compute alike."""

    def value_of(leaf: Any) -> Any:
        if isinstance(leaf, mx.array):
            data = memoryview(cast(Any, leaf)).tobytes()
            return str(leaf.dtype), leaf.shape, hash(data)
        return repr(leaf) if isinstance(leaf, int | float | str | set) else id(leaf)

    leaves: Any = tree_flatten(attributes(module))
    values = ((key, value_of(leaf)) for key, leaf in leaves if key not in left_out)
    return stock_class(type(module)), *values


def settings(place: Place) -> Iterator[tuple[str, Any]]:
    """The keys, nested ones too, of the configurations that a module's holders keep."""

    def entries(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        yield key, value
        if isinstance(value, Mapping):
            for name, inner in value.items():
                yield from entries(str(name), inner)

    for holder, name in itertools.product(place.holders, ("args", "config")):
        config = attributes(holder).get(name)
        yield from entries(name, getattr(config, "__dict__", config))


def methods(cls: type) -> Iterator[tuple[type, str, FunctionType]]:
    """The methods that a model's class and its bases define, `__call__` first."""
    for base in (b for b in stock_class(cls).__mro__ if b not in Module.__mro__):
        for name, value in sorted(vars(base).items(), key=lambda e: e[0] != "__call__"):
            if isinstance(value, FunctionType) and name != "__init__":
                yield base, name, value
