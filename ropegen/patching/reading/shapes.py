"""Finds the shape of a block's heads, by tracing it with a spy in the rotation's place."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.finding import Place, attributes, methods, places
from ropegen.patching.reading.tracing import trace
from ropegen.patching.runtime.classes import stock_copy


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

    block.eval()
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


def heads_given(place: Place) -> tuple[int, ...]:
    """The shape that a RoPE module's holder hands it; empty if no trial shows it."""
    if place.holders[0].get(place.name) is not place.module:
        return ()
    for _, name, method in methods(type(place.holders[0])):
        if name == "__call__" or place.name in inspect.unwrap(method).__code__.co_names:
            with contextlib.suppress(Exception):
                block = stock_copy(place.holders[0])
                setattr(block, place.name, _Spy(place.module))
                shape = shape_seen(block, method)
                # With no axis for heads, it may be the made-up input itself.
                if shape and (len(shape) > 3 or shape[-1] not in _input_widths(block)):
                    return shape
    return ()
