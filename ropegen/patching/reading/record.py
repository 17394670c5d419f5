"""Records how a model's code rotates, and judges specs against the record."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from ropegen.config.spec import Spec
from ropegen.patching.reading.tracing import Graph, run, trace
from ropegen.patching.runtime.classes import stock_copy
from ropegen.patching.verdicts import LeftAlone
from ropegen.verify.oracle import Floats, Ints, Oracle

# A module's float32 angles are out by a share of their size. Judging each pair by its
# own angle keeps the lowest frequencies as visible as the highest.
ANGLE_NOISE = 2e-5
VALUE_NOISE = 4e-6
# Longer inputs are traced, but not evaluated.
MAX_EVALUATED_LENGTH = 2**14

# How a call is told where its tokens are: by an offset, by an array of positions, or
# not at all, so that they start at 0.
Placing = Literal["offset", "positions", "start"]


@dataclass(frozen=True)
class Rotator:
    """Code under test: `call(module, x, where)` gives one or more rotated copies of x."""

    module: Module
    call: Callable[[Any, mx.array, Any], Sequence[mx.array]]
    placing: Placing
    # Whether the code takes one array, and not q and k.
    is_single: bool = False
    # Positions have the last `rank` axes of (axes, batch, seq).
    rank: int = 2
    axes: int = 1

    def graph(
        self, shape: tuple[int, ...], where: Any, dtype: Any = mx.float32
    ) -> Graph:
        function, arrays = self._bound(where)
        return trace(function, mx.zeros(shape, dtype), *arrays)

    def outputs(self, x: Floats, where: Any) -> list[Floats]:
        function, arrays = self._bound(where)
        return run(function, mx.array(x.astype(np.float32)), *arrays)

    def has_state(self, width: int) -> bool:
        """Whether one call changes the answer of the next."""

        def twice(module: Module, x: mx.array, where: Any) -> Sequence[mx.array]:
            self.call(module, x, where)
            return self.call(module, x, where)

        x, where = np.ones((1, 2, 3, width)), self.from_start(3)
        first, second = (r.outputs(x, where) for r in (self, replace(self, call=twice)))
        return not np.array_equal(first, second)

    def _bound(self, where: Any) -> tuple[Callable[..., Any], list[mx.array]]:
        # A copy, as a call may change a module's cache.
        module = stock_copy(self.module)
        if not isinstance(where, int):
            return lambda x, at: self.call(module, x, at), [mx.array(where, mx.int32)]
        return lambda x: self.call(module, x, where), []

    def from_start(self, length: int) -> Any:
        """The `where` for one row of tokens from position 0."""
        if self.placing != "positions":
            return 0
        return self.ranked(np.tile(np.arange(length), (self.axes, 1, 1)))

    def ranked(self, positions: Ints) -> Ints:
        return np.asarray(positions[(0,) * (3 - self.rank)])


def as_q_and_k(
    rotate: Callable[..., Any], x: mx.array, *rest: Any, **options: Any
) -> list[mx.array]:
    """Two rotations of `x`. Its scale tells k from q, and is undone exactly."""
    q, k = rotate(x, 2 * x, *rest, **options)
    return [q, k / 2]


@dataclass(frozen=True)
class _Sample:
    x: Floats
    # (1 or axes, 1 or batch, seq)
    positions: Ints
    outputs: list[Floats]

    @property
    def keeps_shape(self) -> bool:
        return all(output.shape == self.x.shape for output in self.outputs)


class Record:
    """A rotator's answers to inputs that reveal a rotation, wherever it runs."""

    def __init__(self, rotator: Rotator, spec: Spec) -> None:
        """`spec` gives the width and the pairs to try."""
        self._rotator, self._spec = rotator, spec
        self._samples: list[_Sample] = []
        for shape, where in self._trials():
            self._keep(shape, where)
        self._try_lengths()

    def mismatch(self, spec: Spec) -> float:
        """The largest difference, in units of float32 noise: under 1 is a match."""
        has_axes = self._rotator.axes in (1, spec.axes)
        if spec.rotary_dim > self._spec.head_dim or not has_axes:
            return math.inf
        oracle = Oracle(spec)
        return max((_difference(oracle, s) for s in self._samples), default=0.0)

    def holds_for(self, trials: Iterable[tuple[tuple[int, ...], Any]]) -> bool:
        """Whether the spec fits these shapes and offsets too, as far as they run."""
        oracle = Oracle(self._spec)
        samples = filter(None, itertools.starmap(self._sample, trials))
        return all(s.keeps_shape and _difference(oracle, s) < 1 for s in samples)

    def _trials(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        rotator, width = self._rotator, self._spec.head_dim
        starts = [0, *(4**n - 3 for n in range(1, 13)), -5]
        if rotator.placing == "positions":
            scattered = np.random.default_rng(0).integers(0, 3, (rotator.axes, 2, 3))
            yield from (
                ((2, 2, 3, width), rotator.ranked(s + scattered)) for s in starts
            )
            yield (2, 2, 3, width), rotator.ranked(scattered[:, :1])
            yield (2, 2, 1, width), rotator.ranked(9 + scattered[..., :1])
            return
        yield (1, 2, 3, width), 0
        if rotator.placing == "offset":
            yield from (((1, 2, 3, width), start) for start in starts)
            yield from (
                ((2, 2, 1, width), at) for at in (9, np.array(9), np.array([9]))
            )

    def _keep(self, shape: tuple[int, ...], where: Any) -> None:
        if (sample := self._sample(shape, where)) and sample.keeps_shape:
            self._samples.append(sample)

    def _sample(self, shape: tuple[int, ...], where: Any) -> _Sample | None:
        positions = np.asarray(where)
        if self._rotator.placing != "positions":
            positions = positions.reshape(-1, 1) + np.arange(shape[-2])
        positions = positions.reshape((1, 1, *positions.shape)[-3:])
        x = _revealing_input(self._spec, shape)
        # A call that reads an array's values cannot be traced, but it may still run.
        with contextlib.suppress(Exception):
            graph = self._rotator.graph(shape, where)
            if not graph.reaches(positions.min(), positions.max()):
                return None
        try:
            outputs = self._rotator.outputs(x, where)
        except Exception:  # noqa: BLE001 - where stock does not run, nothing is owed.
            return None
        return _Sample(x, positions, outputs)

    def _try_lengths(self) -> None:
        """Evaluate each length at which the recorded operations change."""
        rotator, width = self._rotator, self._spec.head_dim

        def recipe(length: int) -> tuple[Any, ...] | None:
            where = rotator.from_start(1)
            if rotator.placing == "positions":  # Lazy, and so of no size.
                where = mx.zeros((*where.shape[:-1], length), mx.int32)
            try:
                return rotator.graph((1, 2, length, width), where).recipe()
            except Exception:  # noqa: BLE001 - longer than its tables.
                return None

        known = {recipe(3)}
        for rung in (4**n for n in range(2, 13)):
            length = rung
            if (found := recipe(length)) is None:
                below = range(rung // 4, rung)
                failing = bisect.bisect(below, False, key=lambda n: recipe(n) is None)
                found = recipe(length := below[max(failing - 1, 0)])
            if found not in known:
                if length > MAX_EVALUATED_LENGTH:
                    raise LeftAlone("what it computes changes with the length")
                self._keep((1, 2, length, width), rotator.from_start(length))
                known.add(found)
            if length < rung:
                return


def _revealing_input(spec: Spec, shape: tuple[int, ...]) -> Floats:
    """Two heads, each with one member of every pair at 0: sin then stands alone."""
    columns = np.arange(spec.head_dim)
    side = columns % 2 if spec.layout == "interleaved" else columns // spec.pairs
    is_set = np.stack([side == 0, side == 1]) | (columns >= spec.rotary_dim)
    # Each column has its own value, so that one taken for another shows.
    heads = (is_set * (1 + columns / spec.head_dim)).astype(np.float32)
    rows = heads[:, None] if len(shape) > 2 else heads
    return np.broadcast_to(rows, shape).astype(np.float64)


def _difference(oracle: Oracle, sample: _Sample) -> float:
    x, positions = sample.x, sample.positions
    axes = oracle.pair_axes * (len(positions) > 1)
    angles = np.moveaxis(positions[axes], 0, -1) * oracle.inv_freq
    angles = np.expand_dims(angles, tuple(range(1, x.ndim - 2)))
    angles = angles if x.ndim > 2 else angles[0]
    expected = oracle.rotate(x, angles, oracle.attention_factor)
    drift = ANGLE_NOISE * oracle.attention_factor * np.abs(angles)
    noise = oracle.per_column(x, drift) + VALUE_NOISE * np.abs(expected) + 1e-30
    differences = np.abs(np.stack(sample.outputs) - expected) / noise
    return float(np.nan_to_num(differences, nan=math.inf).max())
