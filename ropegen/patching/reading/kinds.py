"""Finds the sizes that some code does not care about, so that it is examined once, small.

Tracing evaluates nothing, so it costs as little for a million tokens as for five. An axis
is free if the graph keeps its form at each size that could be a boundary: the smallest, a
huge one, and those that the code or its other arguments mention.
"""

import bisect
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ropegen.patching.reading.graphs import Graph
from ropegen.patching.refusal import LeftAlone

Shapes = tuple[tuple[int, ...], ...]
# Axes that have one size, each as an index into the shapes and an axis of that shape.
Places = tuple[tuple[int, int], ...]

# What free axes are shrunk to. No two are alike, and no width is odd.
_SAMPLES = 3, 5, 7
# From each of those to a second size, which shows how the graph's sizes grow.
_STEP = 2
_LARGE, _HUGE = 1001, 2**20


class FreeAxis(NamedTuple):
    places: Places
    largest: int
    # Sizes up to there at which the graph has another form.
    exceptions: frozenset[int]


@dataclass(frozen=True)
class Kind:
    """The calls whose shapes differ from `sample` only in the sizes of the free axes."""

    sample: Shapes
    free: tuple[FreeAxis, ...] = ()

    def covers(self, shapes: Shapes) -> bool:
        """The shapes have the sample's ranks."""
        for places, largest, exceptions in self.free:
            index, axis = places[0]
            size = shapes[index][axis]
            if not 1 < size <= largest or size in exceptions:
                return False
            if any(shapes[i][a] != size for i, a in places):
                return False
            shapes = resized(shapes, places, self.sample[index][axis])
        return shapes == self.sample

    @property
    def another(self) -> Shapes:
        """A second small member."""
        shapes = self.sample
        for places, *_ in self.free:
            index, axis = places[0]
            shapes = resized(shapes, places, shapes[index][axis] + _STEP)
        return shapes


def resized(shapes: Shapes, places: Places, size: int) -> Shapes:
    new = [*shapes]
    for index, axis in places:
        new[index] = (*new[index][:axis], size, *new[index][axis + 1 :])
    return tuple(new)


def find_kind(
    trace: Callable[[Shapes], Graph],
    shapes: Shapes,
    heads: Sequence[int],
    numbers: Collection[float],
) -> Kind:
    """`heads` are the indices of the arrays that the code returns, changed, and
    `numbers` are those that it mentions."""
    wholes = {int(n) for n in numbers if 1 < n < _HUGE and n == int(n)}
    free: list[FreeAxis] = []
    given, real = shapes, shapes[heads[0]]
    axes = sorted(
        (a for a, size in enumerate(real[:-1]) if size > 1), key=real.__getitem__
    )
    for axis, sample in zip(axes[-len(_SAMPLES) :], _SAMPLES, strict=False):
        taken = {place for each in free for place in each.places}
        for places in _sharing(shapes, heads, axis, taken):
            with contextlib.suppress(LeftAlone):
                free.append(_Axis(trace, shapes, places, sample).extent(wholes))
                shapes = resized(shapes, places, sample)
                break
    kind = Kind(shapes, tuple(free))
    return kind if _limits_are_apart(kind, trace) else Kind(given)


def _limits_are_apart(kind: Kind, trace: Callable[[Shapes], Graph]) -> bool:
    """Each was found with the other axes small, but a threshold may be on their product."""
    if all(axis.largest >= _HUGE for axis in kind.free):
        return True
    corner = kind.sample
    for places, largest, _ in kind.free:
        corner = resized(corner, places, largest if largest < _HUGE else _LARGE)
    with contextlib.suppress(LeftAlone):
        return bool(trace(corner).form()[0] == trace(kind.sample).form()[0])
    return False


def _sharing(
    shapes: Shapes, heads: Sequence[int], axis: int, taken: Collection[tuple[int, int]]
) -> Iterator[Places]:
    """The axes that may be one with this one. Two sizes may also be equal by chance."""
    size = shapes[heads[0]][axis]
    own = [
        (index, axis) for index in heads if shapes[index][axis : axis + 1] == (size,)
    ]
    equal = [
        [
            (index, a)
            for a, n in enumerate(shape)
            if n == size and (index, a) not in taken
        ]
        for index, shape in enumerate(shapes)
        if index not in heads
    ]
    firsts, lasts = ([places[end] for places in equal if places] for end in (0, -1))
    return iter(dict.fromkeys((*own, *others) for others in ([], firsts, lasts)))


class _Axis:
    """Raises LeftAlone unless the graph has one form at the real size and at small ones."""

    def __init__(
        self,
        trace: Callable[[Shapes], Graph],
        shapes: Shapes,
        places: Places,
        sample: int,
    ) -> None:
        self._trace_shapes, self._shapes = trace, shapes
        self._places, self._sample = places, sample
        small, other = self._trace(sample), self._trace(sample + _STEP)
        (self._form, self._sizes), (form, sizes) = small.form(), other.form()
        if form != self._form:
            raise LeftAlone
        self._growth = (sizes - self._sizes) / _STEP
        small.check_smooth(along=other)

    def _trace(self, size: int) -> Graph:
        return self._trace_shapes(resized(self._shapes, self._places, size))

    def _has_the_form(self, size: int) -> bool:
        try:
            form, sizes = self._trace(size).form()
        except LeftAlone:
            return False
        expected = self._sizes + self._growth * (size - self._sample)
        return form == self._form and bool((sizes == expected).all())

    def extent(self, numbers: Collection[int]) -> FreeAxis:
        (index, axis), has_the_form = self._places[0], self._has_the_form
        real = self._shapes[index][axis]
        if not has_the_form(real):
            raise LeftAlone
        exceptions = set() if has_the_form(2) else set(range(2, self._sample))
        sizes = {size for shape in self._shapes for size in shape}
        sizes |= {_HUGE, *numbers, *(number + 1 for number in numbers)}
        largest = self._sample
        for size in sorted(n for n in sizes if self._sample < n <= max(_HUGE, real)):
            if size != real and not has_the_form(size):
                if not (has_the_form(size + 1) and has_the_form(3 * size)):
                    between = range(largest + 1, size)
                    largest += bisect.bisect(
                        between, False, key=lambda n: not has_the_form(n)
                    )
                    break
                # MLX merges two steps whose sizes happen to agree.
                exceptions.add(size)
            largest = size
        if largest < real:
            raise LeftAlone
        return FreeAxis(self._places, largest, frozenset(exceptions))
