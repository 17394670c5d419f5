"""Finds out, by calling it, whether a module is an RMSNorm over the last axis."""

import contextlib
import itertools
import operator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from ropegen.patching.classes import stock_class, stock_copy
from ropegen.patching.finding import attributes, has_layers
from ropegen.patching.runtime import NormNotes
from ropegen.patching.tracing import FLOAT_TYPES, run, trace
from ropegen.verify.oracle import rms_norm


def read_norm(module: Module, width: int) -> NormNotes | None:
    """For inputs of this width. The module's own weight is not evaluated."""
    shapes = {
        name: value.shape
        for name, value in module.items()
        if isinstance(value, mx.array) and not name.startswith("_")
    }
    if has_layers(module) or list(shapes.values()) not in ([], [(width,)]):
        return None
    weight_name = next(iter(shapes), None)
    settings = {
        name: value
        for name, value in attributes(module).items()
        if isinstance(value, int | float | str) and name != "_training"
    }
    with contextlib.suppress(Exception):  # Someone else's code.
        if form := _form(module, weight_name, width, settings):
            read = operator.attrgetter("__class__", "__class__.__call__", *settings)
            return NormNotes(read, read(module), width, weight_name, *form)
    return None


def outline_norm(module: Module) -> tuple[Any, ...]:
    """Equal for modules that `read_norm` reads alike."""
    values = attributes(module).items()
    return stock_class(type(module)), *(
        (name, v.shape if isinstance(v, mx.array) else repr(v)) for name, v in values
    )


def _form(
    module: Module, weight_name: str | None, width: int, settings: dict[str, Any]
) -> tuple[float, float] | None:
    """Its eps, and what it adds to its weight."""

    def caller(is_training: bool) -> Any:
        def call(x: mx.array, weight: mx.array) -> list[mx.array]:
            twin = stock_copy(module).train(is_training)
            if weight_name:
                twin[weight_name] = weight
            return [twin(x)]

        return call

    draw = np.random.default_rng(0).standard_normal
    trials = []
    for call, shape in itertools.product(
        map(caller, (False, True)), [(2, 3, 5, width), (1, 1, 1, width)]
    ):
        for dtype in FLOAT_TYPES:
            graph = trace(call, mx.zeros(shape, dtype), mx.zeros(width, dtype))
            graph.check_smooth()
            if graph.output_types != [dtype]:
                return None
        # From rows that eps rules to rows that dwarf it.
        sizes = np.logspace(-8, 3, np.prod(shape[:-1])).reshape(*shape[:-1], 1)
        x, weight = (a.astype(np.float32) for a in (draw(shape) * sizes, draw(width)))
        trials.append((x, weight, run(call, mx.array(x), mx.array(weight))[0]))

    def fits(eps: float, offset: float) -> bool:
        for x, weight, output in trials:
            scale = offset + weight.astype(float) if weight_name else 1.0
            expected = rms_norm(x.astype(float), scale, eps)
            if output.shape != x.shape or not np.allclose(output, expected, 1e-5, 0):
                return False
        return True

    numbers = [float(v) for v in settings.values() if not isinstance(v, str)]
    epsilons = [n for n in (*numbers, 1e-5, 1e-6) if n > 0]
    forms = itertools.product(epsilons, (0.0, 1.0, *numbers))
    return next((form for form in forms if fits(*form)), None)
