"""Traces and evaluates someone else's function, and asks questions of its graph."""

import copy
import functools
import io
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.patching.refusal import LeftAlone

Function = Callable[..., Sequence[mx.array]]

_MOVES = """AsType Broadcast Contiguous Copy ExpandDims Flatten Full Gather GatherAxis
    Imag Negative Real Reduce Reshape Slice Split Squeeze Transpose Unflatten View
    """.split()  # noqa: SIM905
_JOINS = ["Add", "Concatenate", "Select", "SliceUpdate", "Subtract"]
_PRODUCTS = ["Matmul", "Multiply"]
_CURVES = ["Cos", "Divide", "Exp", "Power", "RMSNorm", "Sin", "Sqrt", "Square"]
# The operand that says where to read, and is no value itself.
_INDICES = {"Gather": slice(1, None), "GatherAxis": slice(1, None), "Select": slice(1)}
# The first argument of a Reduce, when it is a sum.
_SUM = 2
_HALVES = (mx.float16, mx.bfloat16)
_NUMBER = re.compile(r"(?<![\w.])(-?[\d.]+)")


@dataclass(frozen=True)
class Graph:
    """The operations that a call records. Inputs are known by their index."""

    inputs: list[str]
    outputs: list[tuple[str, tuple[int, ...], mx.Dtype]]
    primitives: list[dict[str, Any]]
    constants: list[tuple[str, mx.array]]

    @functools.cached_property
    def sources(self) -> dict[str, set[int]]:
        """The inputs that each array depends on."""
        found = {name: {index} for index, name in enumerate(self.inputs)}
        for primitive in self.primitives:
            operands = (found.get(name, ()) for name, *_ in primitive["inputs"])
            reached = set().union(*operands)
            found |= {n: found.get(n, reached) for n, *_ in primitive["outputs"]}
        return found

    def _steps(self, inputs: Collection[int]) -> Iterator[tuple[Any, list[bool]]]:
        """Each primitive that these inputs reach, and which of its operands they do."""
        for primitive in self.primitives:
            sources = (
                self.sources.get(name, set()) for name, *_ in primitive["inputs"]
            )
            if any(reached := [not found.isdisjoint(inputs) for found in sources]):
                yield primitive, reached

    def form(self) -> tuple[Any, Any]:
        """What must be the same at every size, and the numbers that may grow with one."""
        parts = _NUMBER.split(repr(self.primitives))
        starts = [p["arguments"][0] for p in self.primitives if p["name"] == "Slice"]
        constants = {name: repr(array.tolist()) for name, array in self.constants}
        return (parts[::2], starts, constants), np.array(parts[1::2], float)

    def check_smooth(self, along: "Graph | None" = None) -> None:
        """With no threshold or look-up in it, a function that fits a formula on random
        inputs fits it on all.

        `along` is this graph at another size. A range that grows is then an input too.
        """
        if along:
            pairs = zip(self.primitives, along.primitives, strict=True)
            grown = (a for a, b in pairs if a["name"] == "Arange" and a != b)
            return replace(
                self, inputs=[p["outputs"][0][0] for p in grown]
            ).check_smooth()
        for primitive, reached in self._steps(range(len(self.inputs))):
            name = primitive["name"]
            if (
                name not in _MOVES + _JOINS + _PRODUCTS + _CURVES
                or any(reached[_INDICES.get(name, slice(0))])
                or (name == "Reduce" and int(primitive["arguments"][0]) != _SUM)
                or (name == "AsType" and _truncates(primitive))
            ):
                raise LeftAlone(f"it applies {name} to its arguments")

    def check_linear(self, inputs: Collection[int]) -> None:
        for primitive, reached in self._steps(inputs):
            name = primitive["name"]
            values = reached[1:] if name == "Select" else reached
            if not (
                name in _MOVES
                or (name in _JOINS and all(values))
                or (name in _PRODUCTS and not all(values))
            ):
                raise LeftAlone(f"it is not linear in its input ({name})")

    def check_exact_angles(self) -> None:
        """Half precision holds whole numbers to 256 or 2,048, and no variant rounds so."""
        in_an_angle: set[str] = set()
        for primitive in reversed(self.primitives):
            name, outputs = primitive["name"], primitive["outputs"]
            is_in_an_angle = any(output in in_an_angle for output, *_ in outputs)
            rounds = name == "AsType" or name not in (*_MOVES, "Concatenate")
            if is_in_an_angle and rounds and outputs[0][2] in _HALVES:
                raise LeftAlone("it rounds its positions or angles to half precision")
            if is_in_an_angle or name in ("Cos", "Sin", "Exp"):
                in_an_angle.update(operand for operand, *_ in primitive["inputs"])

    @property
    def precision(self) -> float:
        """The rounding step of the coarsest float type in it."""
        dtypes = {dtype for p in self.primitives for *_, dtype in p["outputs"]}
        coarse = dtypes & {*_HALVES} | {mx.float32}
        return max(mx.finfo(dtype).eps for dtype in coarse)


def _truncates(cast: dict[str, Any]) -> bool:
    before, after = cast["inputs"][0][2], cast["outputs"][0][2]
    return not mx.issubdtype(after, mx.inexact) and (
        mx.issubdtype(before, mx.inexact) or after.size < min(before.size, 4)
    )


def trace(function: Function, inputs: Sequence[mx.array]) -> Graph:
    """Only the inputs' shapes and dtypes count, and nothing is evaluated."""
    records: list[dict[str, Any]] = []

    def checked(*traced: mx.array) -> Any:
        lent = [*map(copy.copy, traced)]
        outputs = function(*lent)
        if not all(map(is_same_node, lent, traced)):
            raise LeftAlone("it writes into its arguments")
        return outputs

    blanks = [mx.zeros(array.shape, array.dtype) for array in inputs]
    try:
        mx.export_function(records.append, checked, *blanks)
    except ValueError as error:
        raise LeftAlone(f"MLX cannot list its operations: {error}") from None
    parts = {record["type"]: record for record in records}
    return Graph(
        [name for name, *_ in parts["inputs"]["inputs"]],
        parts["outputs"]["outputs"],
        [record for record in records if record["type"] == "primitive"],
        parts["constants"]["constants"],
    )


def is_same_node(old: mx.array, new: mx.array) -> bool:
    """`is` would miss a change in place. A drawing of the graph names each node once."""
    mx.export_to_dot(drawing := io.StringIO(), old=old, new=new)
    return not ('"old"' in drawing.getvalue() and '"new"' in drawing.getvalue())


def is_evaluated(array: mx.array) -> bool:
    """MLX drops an array's graph once it has its values."""
    mx.export_to_dot(drawing := io.StringIO(), array)
    return "->" not in drawing.getvalue()


_constants: weakref.WeakValueDictionary[int, mx.array] = weakref.WeakValueDictionary()


def is_constant(array: mx.array) -> bool:
    """Whether no transform is following it. Only then do its results drop their graphs."""
    if id(array) not in _constants:
        mx.eval(result := -array)
        if not is_evaluated(result):
            return False
        _constants[id(array)] = array
    return True
