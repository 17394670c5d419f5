"""Finds the reading of a call: one that is remembered and still holds, or a new one."""

import contextlib
import inspect
from types import MethodType
from typing import Any

import mlx.core as mx

from ropegen.patching.reading.arguments import Call
from ropegen.patching.reading.fast_rope import Settings, read_arguments
from ropegen.patching.reading.helpers import Reading, read_helper
from ropegen.patching.reading.sealing import Guard, Seal
from ropegen.patching.refusal import LeftAlone

# Reading takes milliseconds and may build a variant, so what keeps changing is given up.
_MAX_CHANGES = 8
_MAX_SHAPES = 256
_CHANGING = "its settings change from call to call"


class _Helper:
    """All that is known of the callees that run one piece of code."""

    def __init__(self, callee: Any) -> None:
        parameters: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            parameters = list(inspect.signature(callee).parameters)
        # The keyword and the position at which it takes an offset.
        self._offset = {
            "offset",
            *(n for n, p in enumerate(parameters) if p == "offset"),
        }
        self._known: dict[Any, list[tuple[Guard, Reading | LeftAlone]]] = {}
        self._settings: set[Any] = set()

    def recall(
        self, callee: Any, given: dict[Any, Any]
    ) -> tuple[Call, Reading | LeftAlone]:
        call = Call(callee, given, self._offset)
        for holds, reading in self._known.get(call.template, ()):
            if holds(callee):
                call.holds = holds
                return call, reading
        return call, self._read(call)

    def _read(self, call: Call) -> Reading | LeftAlone:
        sizes = {size for a in call.arrays for size in getattr(a, "shape", ())}
        settings = tuple(value for value in call.scalars() if value not in sizes)
        if settings not in self._settings and len(self._settings) >= _MAX_CHANGES:
            return LeftAlone(_CHANGING)
        self._settings.add(settings)
        if len(self._known) >= _MAX_SHAPES:
            self._known.clear()
        known = self._known.setdefault(call.template, [])
        seal = Seal()
        try:
            if len(known) >= _MAX_CHANGES:
                raise LeftAlone(_CHANGING)
            reading = read_helper(call, seal)
            known.append((seal.guard(), reading))
        except LeftAlone as reason:
            # A new one, since the traceback would keep the call's arrays alive.
            known.append((lambda _: True, type(reason)(*reason.args)))
        return known[-1][1]


_helpers: dict[Any, _Helper] = {}


def recall_helper(
    callee: Any, given: dict[Any, Any]
) -> tuple[Call, Reading | LeftAlone]:
    """`given` has the arguments, by position or keyword."""
    function = callee.__func__ if type(callee) is MethodType else callee
    key = type(callee), (
        function.__code__ if inspect.isfunction(function) else type(function)
    )
    if key not in _helpers:
        _helpers[key] = _Helper(callee)
    return _helpers[key].recall(callee, given)


_direct_calls: dict[Any, dict[Any, Settings]] = {}


def recall_direct(
    owner: type, given: dict[Any, Any]
) -> tuple[Call, Reading | LeftAlone]:
    """For a call of `mx.fast.rope` itself, in a method of `owner`."""
    call = Call(mx.fast.rope, given, ["offset"])
    arguments, options = call.with_arrays(call.arrays)
    known = _direct_calls.setdefault(owner, {})
    try:
        x, _, fields = read_arguments(*arguments, **options)
    except (TypeError, ValueError):
        return call, LeftAlone("it has a stream, or frequencies that are not fixed")
    if fields not in known and len(known) >= _MAX_CHANGES:
        return call, LeftAlone(_CHANGING)
    if call.offset is None or call.arrays[0] is not x:
        return call, LeftAlone("its offset is neither an int nor an array")
    try:
        spec = known.setdefault(fields, Settings(*fields)).spec(x.shape[-1])
    except LeftAlone as reason:
        return call, reason
    return call, Reading(spec, "offset", where=call.offset)
