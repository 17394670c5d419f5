"""Subclasses that stand in for a model's own classes, one instance at a time."""

import copy
import copyreg
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, cast

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten

from ropegen.patching.verdicts import LeftAlone

# The instance attribute that holds what `patch` found out about a module.
NOTES = "_ropegen"


def stand_in(
    bases: tuple[type, ...], members: dict[str, Any], *recipe: Any
) -> type[Module]:
    """A class that looks like its first base. `recipe` is a call that makes it again."""
    stock = stock_class(bases[0])

    def reduce(self: Module, protocol: int) -> Any:
        # Pickle would look the class up by name, and find the stock one.
        parts = stock.__reduce_ex__(self, 2)
        is_usual = parts[0] is copyreg.__newobj__  # type: ignore[attr-defined]
        return (
            (_EmptyInstance(type(self), recipe), (), *parts[2:]) if is_usual else parts
        )

    looks = {
        key: getattr(stock, key) for key in ("__module__", "__qualname__", "__doc__")
    }
    own = {"__reduce_ex__": reduce, "_ropegen_stock": stock}
    return subclass(bases, looks | own | members)


def subclass(bases: tuple[type, ...], members: dict[str, Any]) -> type[Module]:
    first: Any = bases[0]
    try:
        return type(first)(first.__name__, bases, members)  # type: ignore[no-any-return]
    except Exception as error:  # From its `__init_subclass__`, or its metaclass.
        raise LeftAlone(f"{first.__name__} cannot be subclassed: {error}") from error


class Override:
    """A method that gives way if the stock class's own is replaced later."""

    def __init__(self, ours: Callable[..., Any], stock: type, name: str) -> None:
        self._ours, self._stock, self._name = ours, stock, name
        self._theirs = getattr(stock, name)

    def __get__(self, module: Module | None, cls: type) -> Any:
        if getattr(self._stock, self._name) is self._theirs:
            return self._ours if module is None else MethodType(self._ours, module)
        return inspect.getattr_static(self._stock, self._name).__get__(module, cls)


@dataclass(frozen=True)
class _EmptyInstance:
    """Makes an empty instance: of the very class for a copy, by the recipe for pickle."""

    cls: type[Module]
    recipe: tuple[Any, ...]

    def __call__(self) -> Module:
        return self.cls.__new__(self.cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return _remade, self.recipe


def _remade(make_class: Callable[..., type[Module]], *arguments: Any) -> _EmptyInstance:
    return _EmptyInstance(make_class(*arguments), (make_class, *arguments))


def stock_class(cls: type) -> Any:
    return vars(cls).get("_ropegen_stock", cls)


def become(module: Module, cls: type, notes: Any = None) -> None:
    object.__setattr__(module, "__class__", cls)
    if notes is None:
        vars(module).pop(NOTES, None)
    else:
        vars(module)[NOTES] = notes


def restore(module: Module) -> None:
    become(module, stock_class(type(module)))


def stock_copy(module: Module) -> Module:
    """A copy to try things on, as it was before any patch. It shares the weights' data."""
    # Compiled functions and a sharded layer's group cannot be copied.
    shared = {
        id(value): value
        for inner in module.modules()  # type: ignore[no-untyped-call]
        for _, value in cast(Any, tree_flatten([vars(inner), dict(inner)]))
        if (callable(value) and not inspect.ismethod(value))
        or isinstance(value, mx.distributed.Group)
    }
    twin = copy.deepcopy(module, shared)
    for inner in twin.modules():  # type: ignore[no-untyped-call]
        restore(inner)
    return twin
