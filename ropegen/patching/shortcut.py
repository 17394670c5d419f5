"""Repeats the last call of a helper that rotates both q and k, for less host time.

Decoding makes that same call in every layer for every token.
"""

from typing import Any

import mlx.core as mx

from ropegen.patching.reading.arguments import Call
from ropegen.patching.reading.helpers import Reading
from ropegen.patching.reading.sealing import is_plain, is_same
from ropegen.patching.reading.tables import Markers
from ropegen.patching.variants import Choice


class Shortcut:
    def __init__(self, call: Call, reading: Reading, choice: Choice, norm: Any) -> None:
        """`call` has just been served, with that norm on both."""
        arguments, options = call.with_arrays(call.arrays)
        values = [*arguments, *options.values()]
        places = [n for n, value in enumerate(values) if type(value) is mx.array]
        self._arrays = [(n, values[n].shape, values[n].dtype) for n in places]
        self._others = [(n, value) for n, value in enumerate(values) if n not in places]
        self.is_usable = (
            len(places) == len(call.arrays)
            and all(is_plain(value) for _, value in self._others)
            and not isinstance(reading.where, Markers)
            and [call.arrays[n].dtype for n in reading.rotated] == [*reading.dtypes]
        )
        slots = [slot for n, slot in enumerate(call.slots) if n in places]
        self._slots = [slots[n] for n in reading.rotated] if self.is_usable else []
        self._holds, self._reading, self._choice = call.holds, reading, choice
        self._form = norm and norm[1]

    def __call__(
        self, callee: Any, norms: dict[Any, Any], values: tuple[Any, ...]
    ) -> Any:
        """The rotated q and k, or None if this call is not like that one."""
        arrays = []
        for index, shape, dtype in self._arrays:
            value = values[index]
            if (
                type(value) is not mx.array
                or value.shape != shape
                or value.dtype != dtype
            ):
                return None
            arrays.append(value)
        for index, value in self._others:
            if not (values[index] is value or is_same(values[index], value)):
                return None
        q_norm: Any = norms.get(self._slots[0])
        k_norm: Any = norms.get(self._slots[1])
        form, reading, choice = self._form, self._reading, self._choice
        if not (
            (q_norm and q_norm[1]) == form == (k_norm and k_norm[1])
            and len(norms) == (self._slots[0] in norms) + (self._slots[1] in norms)
            and self._holds(callee)
        ):
            return None
        q, k = arrays[reading.rotated[0]], arrays[reading.rotated[1]]
        where: Any = reading.where
        offset, positions, tables = 0, None, None
        if reading.source == "tables":
            tables = where[0].view(arrays), where[1].view(arrays)
        elif reading.source == "positions":
            positions = arrays[where]
        else:
            offset = arrays[where]
        if form is None:
            return choice.variant.rope_qk(
                q, k, offset, positions=positions, cos_sin=tables,
                seq_axis=reading.seq_axis, backend=choice.backend,
            )  # fmt: skip
        return choice.variant.norm_rope_qk(
            q, k, q_norm[0], k_norm[0], form[0], offset, positions=positions, cos_sin=tables,
            seq_axis=reading.seq_axis, weight_offset=form[1], backend=choice.backend,
        )  # fmt: skip
