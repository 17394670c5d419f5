"""Finds out, by calling it, whether a module is an RMSNorm over the last axis."""

import contextlib
import itertools
import operator
from typing import Any, cast

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten

from ropegen.patching.finding import attributes, fingerprint, has_layers
from ropegen.patching.reading.tracing import FLOAT_TYPES, run, trace
from ropegen.patching.runtime.calls import NormForm, NormNotes
from ropegen.patching.runtime.classes import stock_copy
from ropegen.patching.verdicts import LeftAlone, Verdicts
from ropegen.verify.oracle import rms_norm


def read_norm(module: Module, width: int, verdicts: Verdicts) -> NormNotes | None:
    """For inputs of this width. The module's own weight is not evaluated."""
    weights = dict(cast(Any, tree_flatten(module.parameters())))  # type: ignore[no-untyped-call]
    name = next(iter(weights), None)
    has_weight = (
        len(weights) == 1 and name in module and weights[name].shape == (width,)
    )
    if has_layers(module) or (weights and not has_weight):
        return None
    settings = {
        key: value
        for key, value in attributes(module).items()
        if (isinstance(value, int | float | str) and key != "_training")
        or (value is None and not key.startswith("_"))
    }
    numbers = [float(v) for v in settings.values() if isinstance(v, int | float)]

    def find_form() -> NormForm | None:
        with contextlib.suppress(Exception):  # Someone else's code.
            form = _form(module, name, width, numbers, is_training=False)
            if form and form == _form(module, name, width, numbers, is_training=True):
                return form
        return None

    if form := verdicts.recall((fingerprint(module, *weights), name, width), find_form):
        read = operator.attrgetter("__class__", *settings)
        cls = type(module)
        return NormNotes(cls, cls.__call__, read, read(module), width, name, form)
    return None


def _form(
    module: Module,
    weight_name: str | None,
    width: int,
    numbers: list[float],
    is_training: bool,
) -> NormForm | None:
    """Its eps, and what it adds to its weight. Its own `numbers` suggest both."""

    def call(x: mx.array, weight: mx.array) -> list[mx.array]:
        twin = stock_copy(module).train(is_training)
        if weight_name:
            twin[weight_name] = weight
        # Twice, as it may keep a private cache. It may not count or record its calls.
        before, outputs = attributes(twin), [twin(x), twin(x)]
        for key, value in attributes(twin).items():
            if not key.startswith("_") and before.get(key) is not value:
                raise LeftAlone("a call changes it")
        return outputs

    draw = np.random.default_rng(0).standard_normal
    trials = []
    for shape in [(2, 3, 5, width), (1, 1, 1, width)]:
        for dtype in FLOAT_TYPES:
            graph = trace(call, mx.zeros(shape, dtype), mx.zeros(width, dtype))
            graph.check_smooth()
            if graph.output_types != [dtype, dtype]:
                return None
        # From rows that eps rules to rows that dwarf it.
        sizes = np.logspace(-8, 3, np.prod(shape[:-1])).reshape(*shape[:-1], 1)
        x, weight = (a.astype(np.float32) for a in (draw(shape) * sizes, draw(width)))
        trials += [(x, weight, y) for y in run(call, mx.array(x), mx.array(weight))]

    def fits(eps: float, offset: float) -> bool:
        for x, weight, output in trials:
            scale = offset + weight.astype(float) if weight_name else 1.0
            expected = rms_norm(x.astype(float), scale, eps)
            if output.shape != x.shape or not np.allclose(output, expected, 1e-5, 0):
                return False
        return True

    epsilons = [n for n in (*numbers, 1e-5, 1e-6) if n > 0]
    forms = itertools.product(epsilons, (0.0, 1.0, *numbers))
    return next((form for form in forms if fits(*form)), None)
