"""Reads the plain functions that rotate by given tables or angles."""

import contextlib
import functools
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.choosing import Chooser
from ropegen.patching.finding import (
    Place,
    attributes,
    fingerprint,
    makes_tables,
)
from ropegen.patching.reading.modules import by_positions, hints_for, read_first
from ropegen.patching.reading.record import Rotator, as_q_and_k
from ropegen.patching.reading.shapes import shape_seen, spy
from ropegen.patching.rewriting.sites import Site
from ropegen.patching.rewriting.swapping import Notes
from ropegen.patching.rewriting.syntax import Scope
from ropegen.patching.runtime.classes import stock_copy
from ropegen.patching.runtime.tables import PositionNotes, ShownCall
from ropegen.patching.verdicts import LeftAlone, Verdicts


class FunctionReader:
    def __init__(
        self, ropes: Iterable[Place], notes: dict[Place, Notes], chooser: Chooser
    ) -> None:
        """Those of `ropes` whose tables a function uses are added to `notes`."""
        makers = (place for place in ropes if makes_tables(place.module))
        self._makers = {place: fingerprint(place.module) for place in makers}
        self._notes, self._chooser, self._verdicts = notes, chooser, Verdicts()

    def read(
        self, block: Module, scope: Scope, site: Site
    ) -> tuple[tuple[int, ...], ShownCall | None]:
        """The heads' shape or its end, and any call with angles. Raises LeftAlone."""
        name = str(site.callee)
        arguments, keywords = site.call.args[2:], site.call.keywords
        function = scope.method.__globals__[name]
        is_angles = len(arguments) == 1 and not keywords
        if not (is_angles if site.is_twice else len(arguments) >= 2):
            raise LeftAlone("it is not called as (x, angles) or (q, k, cos, sin)")
        shape = _shape_given(block, scope.method, name)
        if site.is_twice:
            read = functools.partial(_call_with_angles, function, shape, self._chooser)
            return shape, self._verdicts.recall((function, shape), read)
        rest, options = scope.fixed_arguments(block, arguments[2:], keywords)
        self._verdicts.recall(
            (function, shape[-1], repr(rest), repr(options)),
            lambda: self._link_makers(function, rest, options, shape[-1]),
        )
        return shape, None

    def _link_makers(
        self,
        function: FunctionType,
        rest: tuple[Any, ...],
        options: dict[str, Any],
        width: int,
    ) -> None:
        """Note the call on each module whose tables `function` turns into a rotation."""
        verdicts, reasons = Verdicts(), []
        for maker, key in self._makers.items():
            read = functools.partial(
                _call_with_tables, function, rest, options, width, maker, self._chooser
            )
            try:
                shown = verdicts.recall(key, read)
            except LeftAlone as reason:
                reasons.append(reason)
                continue
            notes = self._notes.setdefault(maker, PositionNotes())
            assert isinstance(notes, PositionNotes)
            notes.shown_calls.append(shown)
        if len(reasons) == len(self._makers):
            raise next(
                iter(reasons),
                LeftAlone("nothing shows that its tables hold a rotation"),
            )


def _shape_given(block: Module, method: FunctionType, name: str) -> tuple[int, ...]:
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


def _call_with_tables(
    function: FunctionType,
    rest: tuple[Any, ...],
    options: dict[str, Any],
    width: int,
    maker: Place,
    chooser: Chooser,
) -> ShownCall:
    """`function(q, k, *maker(x, positions), *rest, **options)`."""

    def call(module: Module, x: mx.array, positions: mx.array) -> Any:
        # It is given the hidden states, so its tables must not depend on their shape.
        hidden = mx.zeros((x.shape[0], x.shape[2], 6), x.dtype)
        cos, sin = module(hidden, positions)
        return as_q_and_k(function, x, cos, sin, *rest, **options)

    trials = ((rotator, width) for rotator in by_positions(maker.module, call))
    reading = read_first(trials, hints_for(maker))
    return ShownCall(function, rest, options, reading.ranks, chooser.bind(reading))


def _call_with_angles(
    function: FunctionType, shape: tuple[int, ...], chooser: Chooser
) -> ShownCall:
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
    return ShownCall(function, (), {}, frozenset({rank}), binding)
