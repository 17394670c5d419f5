"""Finds the reading of a call: one that is remembered and still holds, or a new one."""

import contextlib
import inspect
from types import MethodType
from typing import Any

import mlx.core as mx

from ropegen.patching.reading.arguments import Call
from ropegen.patching.reading.fast_rope import Settings, read_arguments
from ropegen.patching.reading.helpers import Reading, kind_of, read_helper
from ropegen.patching.reading.kinds import Kind
from ropegen.patching.reading.sealing import Guard, Seal
from ropegen.patching.refusal import LeftAlone

# Reading takes milliseconds and may build a variant, so what keeps changing is given up.
_MAX_CHANGES = 8
_MAX_SHAPES = 256
_CHANGING = "its settings change from call to call, or follow its input's length"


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
        # What was found for each kind of call, by its outline.
        self._kinds: dict[Any, list[tuple[Kind, Guard, Reading | LeftAlone]]] = {}
        # The same for the sizes of recent calls, by their templates.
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
        shapes, outline = call.shapes(), (call.outline(), _width(call))
        found = (
            (holds, reading)
            for kind, holds, reading in self._kinds.get(outline, ())
            if kind.covers(shapes) and holds(callee)
        )
        if not (known := next(found, None) or self._read(call, outline)):
            return call, self._why_given_up(outline)
        call.holds, reading = known
        if isinstance(reading, Reading):
            reading = reading.resized(call)
        if len(self._known) >= _MAX_SHAPES:
            self._known.clear()
        self._known.setdefault(call.template, []).append((call.holds, reading))
        return call, reading

    def _read(
        self, call: Call, outline: Any
    ) -> tuple[Guard, Reading | LeftAlone] | None:
        """None if too many like it have been read."""
        settings = tuple(value for value in call.scalars() if type(value) is not int)
        if settings not in self._settings and len(self._settings) >= _MAX_CHANGES:
            return None
        self._settings.add(settings)
        if len(kinds := self._kinds.setdefault(outline, [])) >= _MAX_CHANGES:
            return None
        seal, kind = Seal(), Kind(call.shapes())
        try:
            kind = kind_of(call, seal)
            reading = read_helper(call, kind, seal)
            kinds.append((kind, seal.guard(), reading))
        except LeftAlone as reason:
            # A new one, since the traceback would keep the call's arrays alive.
            kinds.append((kind, lambda _: True, type(reason)(*reason.args)))
        return kinds[-1][1:]

    def _why_given_up(self, outline: Any) -> LeftAlone:
        *_, last = self._kinds.get(outline, [[None]])[-1]
        return last if isinstance(last, LeftAlone) else LeftAlone(_CHANGING)


def _width(call: Call) -> int | None:
    """Of the first array that could be heads. Models of other widths are no changes."""
    arrays = (a for a in call.arrays if type(a) is not int and a.ndim > 2)
    return next(
        (a.shape[-1] for a in arrays if mx.issubdtype(a.dtype, mx.inexact)), None
    )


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
