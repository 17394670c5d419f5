"""A helper's call, taken apart into its arrays and everything else."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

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
        pending: list[Any] = list(self.template[1])
        while pending:
            if not isinstance(part := pending.pop(), tuple):
                yield part
            elif part[0] is not mx.array:
                pending += part[1:]

    def with_arrays(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and options, with other arrays in place."""
        remaining = iter(arrays)

        def filled(part: Any) -> Any:
            if not isinstance(part, tuple):
                return part
            kind, *inner = part
            return next(remaining) if kind is mx.array else kind(map(filled, inner))

        given = {slot: filled(part) for slot, part in zip(*self.template, strict=True)}
        options = {slot: v for slot, v in given.items() if isinstance(slot, str)}
        return [v for slot, v in given.items() if isinstance(slot, int)], options
