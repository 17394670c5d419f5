"""Finds a model's RoPE modules, and what surrounds them."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn, cast

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten

from ropegen.patching.classes import NOTES, stock_class, stock_copy
from ropegen.patching.tracing import trace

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
    bases = stock_class(cls).__mro__
    for base in bases[: bases.index(Module)]:
        for name, value in sorted(vars(base).items(), key=lambda e: e[0] != "__call__"):
            if isinstance(value, FunctionType) and name != "__init__":
                yield base, name, value


class _Seen(BaseException):
    """Ends a trial call. The model's own `except Exception` lets it through."""


def spy(x: mx.array, *_: Any, **__: Any) -> NoReturn:
    raise _Seen(x.shape)


def shape_seen(block: Module, method: Callable[..., Any]) -> tuple[int, ...] | None:
    """The shape that `spy` gets when `method` is traced on made-up hidden states.

    They hold one token, so a block with no batch axis cannot misread their size.
    """
    parameters = list(inspect.signature(method).parameters.values())[2:]
    required = [
        p.name
        for p in parameters
        if (p.default is p.empty and "VAR" not in p.kind.name)
        or p.name == "position_embeddings"
    ]

    def call(x: mx.array, filler: Callable[[mx.array], Any]) -> NoReturn:
        method(block, x, **{name: filler(x) for name in required})
        raise LookupError("the spy was not called")

    block.eval()  # Dropout would draw on the global random state.
    fillers = (lambda x: None, lambda x: 0, lambda x: x, lambda x: (x, x))
    for width, tokens, filler in itertools.product(
        _input_widths(block), [(1, 1), (1,)], fillers
    ):
        try:
            with contextlib.suppress(Exception):
                trace(lambda x, f=filler: call(x, f), mx.zeros((*tokens, width)))
        except _Seen as seen:
            shape: tuple[int, ...] = seen.args[0]
            return shape
    return None


def _input_widths(block: Module) -> list[int]:
    widths = []
    for place in places(block):
        layer = attributes(place.module)
        if "scales" in layer and "group_size" in layer:
            widths.append(layer["scales"].shape[-1] * layer["group_size"])
        elif isinstance(layer.get("weight"), mx.array) and layer["weight"].ndim == 2:
            widths.append(layer["weight"].shape[-1])
    return list(dict.fromkeys(widths))


class _Spy:
    """Stands in for a RoPE module."""

    def __init__(self, module: Module) -> None:
        vars(self).update(attributes(module))

    __call__ = apply_rotary = staticmethod(spy)


def width_given(place: Place) -> int | None:
    """The width of the heads that a RoPE module's holder hands it, if a trial shows it."""
    if place.holders[0].get(place.name) is not place.module:
        return None
    for _, name, method in methods(type(place.holders[0])):
        if name == "__call__" or place.name in inspect.unwrap(method).__code__.co_names:
            with contextlib.suppress(Exception):
                block = stock_copy(place.holders[0])
                setattr(block, place.name, _Spy(place.module))
                # With no axis for heads, it may be the made-up input itself.
                if (shape := shape_seen(block, method)) and len(shape) > 3:
                    return shape[-1]
    return None
