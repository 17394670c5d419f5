"""Reads the plain functions that rotate by given tables or angles."""

import contextlib
from types import FunctionType
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.choosing import Chooser
from ropegen.patching.classes import stock_copy
from ropegen.patching.finding import Place, attributes, shape_seen, spy
from ropegen.patching.probe import Rotator
from ropegen.patching.reading import by_positions, hints_for, read_first
from ropegen.patching.tables import Use
from ropegen.patching.tracing import LeftAlone


def shape_given(block: Module, method: FunctionType, name: str) -> tuple[int, ...]:
    """The shape that `method` gives the global function `name`, or else just its end."""
    spying = FunctionType(
        method.__code__,
        method.__globals__ | {name: spy},
        None,
        method.__defaults__,
        method.__closure__,
    )
    spying.__kwdefaults__ = method.__kwdefaults__
    with contextlib.suppress(Exception):
        if shape := shape_seen(stock_copy(block), spying):
            return shape
    if isinstance(width := attributes(block).get("head_dim"), int):
        return (width,)
    raise LeftAlone("nothing shows how wide its heads are")


def use_of_tables(
    function: FunctionType,
    rest: tuple[Any, ...],
    options: dict[str, Any],
    width: int,
    maker: Place,
    chooser: Chooser,
) -> Use:
    """`function(q, k, *maker(x, positions), *rest, **options)`."""

    def call(module: Module, x: mx.array, positions: mx.array) -> Any:
        # It is given the hidden states, so its tables must not depend on their shape.
        hidden = mx.zeros((x.shape[0], x.shape[2], 6), x.dtype)
        cos, sin = module(hidden, positions)
        return function(x, x, cos, sin, *rest, **options)

    trials = ((rotator, width) for rotator in by_positions(maker.module, call))
    reading = read_first(trials, hints_for(maker))
    return Use(function, rest, options, reading.ranks, chooser.bind(reading))


def use_of_angles(
    function: FunctionType, shape: tuple[int, ...], chooser: Chooser
) -> Use:
    """`function(x, angles)`, for x of `(..., seq, heads, head_dim)`."""
    rank, width = max(len(shape), 4), shape[-1]

    def call(_: Module, x: mx.array, positions: mx.array) -> list[mx.array]:
        angles = positions[:, None] * 1e4 ** -(mx.arange(0, width, 2) / width)
        tokens_first = mx.expand_dims(x.swapaxes(1, 2), tuple(range(rank - 4)))
        output = function(tokens_first, angles)
        if output.shape != tokens_first.shape:
            raise LeftAlone("it changes its input's shape")
        return [output.reshape(output.shape[-4:]).swapaxes(1, 2)]

    rotator = Rotator(Module(), call, "positions", rank=1)  # type: ignore[no-untyped-call]
    reading = read_first([(rotator, width)], [("base", 1e4)])
    spec = reading.spec
    if spec.base != 1e4 or spec.scaling or spec.inv_freq or spec.rotary_dim != width:
        raise LeftAlone("it does not turn each pair by its angle")
    binding = chooser.bind(reading, takes_angles=True)
    return Use(function, (), {}, frozenset({rank}), binding)
