"""Shows that a layer which spells out its arithmetic is an RMSNorm."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.reading.graphs import Graph, trace
from ropegen.patching.reading.kinds import Kind, Shapes, find_kind
from ropegen.patching.reading.sealing import Guard, Seal
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.source import mentions

# An RMSNorm's eps, and what it adds to its weight.
NormForm: TypeAlias = tuple[float, float]
# An RMSNorm that has yet to be applied, with its weight.
Deferred: TypeAlias = tuple[mx.array | None, NormForm] | None
Waiting: TypeAlias = tuple[mx.array, Deferred]

_SIZES = {"len", "ndim", "shape", "size"}
_MAX_FORMS = 16
_item: Any = dict.get


class WrittenOut:
    """Calls the layers of one class. One waits if it is pure, and shown to be an RMSNorm."""

    def __init__(self) -> None:
        # Code that never asks for a size has no kind: it does the same for every shape.
        self._known: dict[Any, list[tuple[Kind | None, Guard, NormForm | None]]] = {}

    def __call__(self, module: Module, x: mx.array) -> Waiting:
        if not (isinstance(x, mx.array) and (form := self.find(module, x))):
            return module(x), None
        return x.__copy__(), (copy.copy(_item(module, "weight")), form)

    def find(self, module: Module, x: mx.array) -> NormForm | None:
        weight, shape = _item(module, "weight"), x.shape
        if len(shape) < 4 or (weight is not None and weight.shape != shape[-1:]):
            return None
        dtypes = x.dtype, x.dtype if weight is None else weight.dtype
        key = len(shape), shape[-1], dtypes, weight is None
        known = self._known.setdefault(key, [])
        for kind, holds, form in known:
            if (kind is None or kind.covers((shape,))) and holds(module):
                return form
        if len(known) >= _MAX_FORMS:
            return None
        form, trial = None, _NormTrial(module, *dtypes)
        with contextlib.suppress(LeftAlone):
            form = trial.read_form(shape)
        known.append((trial.kind, trial.seal.guard(), form))
        return form


class _NormTrial:
    def __init__(self, module: Module, dtype: mx.Dtype, weight_dtype: mx.Dtype) -> None:
        self._module, self._dtypes = module, (dtype, weight_dtype)
        self._parameters: dict[str, mx.array] = {}
        self.seal = Seal(parameters=self._parameters)
        self.kind: Kind | None = None

    def read_form(self, shape: tuple[int, ...]) -> NormForm | None:
        """Its eps and what it adds to its weight, from among the numbers that it reads."""
        error = self._errors((3,) * (len(shape) - 1) + shape[-1:])
        numbers = [*map(float, self.seal.mentioned_numbers())]
        shifts = [0.0, *numbers] if "weight" in self._module else [0.0]
        forms = itertools.product([n for n in numbers if n > 0], shifts)
        best = min(forms, key=error, default=None)
        if best is None or not error(best) < 1:
            return None
        if not any(_SIZES & mentions(code) for code in self.seal.codes):
            return best
        self.kind = find_kind(
            self._traced, (shape,), [0], self.seal.mentioned_numbers()
        )
        return best if self._errors(*self.kind.sample)(best) < 1 else None

    def _traced(self, shapes: Shapes) -> Graph:
        (shape,), dtypes = shapes, self._dtypes
        return trace(self._call, [*map(mx.zeros, (shape, shape[-1:]), dtypes)])

    def _call(self, x: mx.array, weight: mx.array) -> list[mx.array]:
        self._parameters |= {"weight": weight} if "weight" in self._module else {}
        y = self.seal.run(self._module, x)
        if not (isinstance(y, mx.array) and (y.shape, y.dtype) == (x.shape, x.dtype)):
            raise LeftAlone
        return [y]

    def _errors(self, shape: tuple[int, ...]) -> Callable[[NormForm], float]:
        """How far each form is from it on random rows, in units of rounding noise."""
        # From rows that eps rules to rows that dwarf it.
        least = -4 if self._dtypes[0] == mx.float16 else -8
        sizes = 10 ** mx.linspace(least, 1.5, math.prod(shape[:-1])).reshape(
            *shape[:-1], 1
        )
        x = (mx.random.normal(shape, key=mx.random.key(0)) * sizes).astype(
            self._dtypes[0]
        )
        weight = mx.random.normal(shape[-1:], key=mx.random.key(1)).astype(
            self._dtypes[1]
        )
        (graph := self._traced((shape,))).check_smooth()
        (y,), noise = self._call(x, weight), max(1e-5, 4 * graph.precision)

        def error(form: NormForm) -> float:
            scale = (
                form[1] + weight.astype(mx.float32)
                if "weight" in self._module
                else None
            )
            expected = mx.fast.rms_norm(x.astype(mx.float32), scale, form[0])
            by_row = mx.abs(y - expected).max(-1) / mx.abs(expected).max(-1)
            return float(by_row.max()) / noise

        return error
