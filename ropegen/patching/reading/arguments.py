"""A helper's call, taken apart into its arrays and everything else."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from ropegen.patching.reading.kinds import Shapes
from ropegen.patching.reading.sealing import SCALARS


class Call:
    """`callee(*arguments, **options)`. An int `offset` counts as one of its arrays."""

    __slots__ = ("arrays", "callee", "holds", "offset", "slots", "template")

    def __init__(self, callee: Any, given: dict[int | str, Any], offset: Any) -> None:
        """`given` has each argument by its position or keyword, as `offset` names one."""
        self.callee = callee
        # The guard of its reading, once that has been found.
        self.holds: Any = None
        self.arrays: list[Any] = []
        # Each argument, with the index of its first array.
        self.slots: dict[int | str, int] = {}
        self.offset: int | None = None
        parts: list[Any] = []
        for slot, value in given.items():
            self.slots[slot] = len(self.arrays)
            if slot in offset and type(value) in (int, mx.array):
                self.offset = len(self.arrays)
                if type(value) is int:
                    self.arrays.append(value)
                    parts.append((mx.array, (), int))
                    continue
            parts.append(self._describe(value))
        # Equal for two calls that differ only in the values of their arrays.
        self.template = (*given,), (*parts,)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, mx.array):
            self.arrays.append(value)
            return mx.array, value.shape, value.dtype
        if type(value) in (tuple, list):
            return type(value), *map(self._describe, value)
        return (
            value if isinstance(value, SCALARS) and type(value) is not slice else object
        )

    def scalars(self) -> Iterator[Any]:
        """The arguments that are no arrays; `object` for those that cannot be compared."""
        pending: list[Any] = [*reversed(self.template[1])]
        while pending:
            if not isinstance(part := pending.pop(), tuple):
                yield part
            elif part[0] is not mx.array:
                pending += reversed(part[1:])

    def shapes(self) -> Shapes:
        """Of each array, and then the int arguments as one more, since they may be sizes."""
        numbers = tuple(value for value in self.scalars() if type(value) is int)
        return *(getattr(array, "shape", ()) for array in self.arrays), numbers

    def outline(self) -> Any:
        """The template, with no more of the shapes than their ranks and their ones."""
        return self.template[0], *map(_outline, self.template[1])

    def resized(self, shapes: Shapes) -> "Call":
        """A call like this one, with arrays of zeros that are never evaluated."""
        arrays = [
            array if type(array) is int else mx.zeros(shape, array.dtype)
            for array, shape in zip(self.arrays, shapes, strict=False)
        ]
        offsets = [slot for slot, first in self.slots.items() if first == self.offset]
        return Call(self.callee, self._filled(arrays, shapes[-1]), offsets[-1:])

    def with_arrays(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and options, with other arrays in place."""
        given = self._filled(arrays)
        options = {slot: v for slot, v in given.items() if isinstance(slot, str)}
        return [v for slot, v in given.items() if isinstance(slot, int)], options

    def _filled(
        self, arrays: Sequence[Any], ints: Sequence[int] = ()
    ) -> dict[Any, Any]:
        remaining, numbers = iter(arrays), iter(ints)

        def filled(part: Any) -> Any:
            if not isinstance(part, tuple):
                return next(numbers, part) if type(part) is int else part
            kind, *inner = part
            return next(remaining) if kind is mx.array else kind(map(filled, inner))

        return {slot: filled(part) for slot, part in zip(*self.template, strict=True)}


def _outline(part: Any) -> Any:
    if not isinstance(part, tuple):
        return int if type(part) is int else part
    if part[0] is not mx.array:
        return tuple(map(_outline, part))
    return tuple(size == 1 for size in part[1]), part[2]
