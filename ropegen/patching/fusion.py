"""Decides what can be fused in each attention block. It changes nothing."""

import ast
import dis
import functools
import inspect
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from mlx.nn.layers.base import Module

from ropegen.patching.choosing import Chooser
from ropegen.patching.classes import stock_class
from ropegen.patching.finding import (
    ROPE_NAME,
    Place,
    makes_tables,
    methods,
    parameter_names,
)
from ropegen.patching.functions import shape_given, use_of_angles, use_of_tables
from ropegen.patching.norms import outline_norm, read_norm
from ropegen.patching.reading import Reading, fingerprint, outline
from ropegen.patching.rewrite import Plan, fused_class, rewrites
from ropegen.patching.runtime import NormNotes, OffsetNotes, PairNotes
from ropegen.patching.sites import Callee, Site, gather_sites
from ropegen.patching.source import method_tree
from ropegen.patching.swapping import Notes
from ropegen.patching.syntax import Scope
from ropegen.patching.tables import PositionNotes, Use
from ropegen.patching.tracing import LeftAlone, Memory

_ATTENTION_NAME = re.compile("Attention|Attn|MLA")
_NO_PAIR = "no two adjacent calls to a module rotate q and k at the same offset"


class _Served(NamedTuple):
    """A site that a variant can take."""

    # Its class's name and its method's.
    method: tuple[str, str]
    site: Site
    width: int
    use: Use | None


@dataclass
class Fusion:
    """All that fusing one block takes."""

    cls: type[Module]
    # The functions of angles that it calls.
    uses: list[Use]
    norms: list[tuple[Module, NormNotes]]
    summary: str
    diffs: list[str]


class Planner:
    def __init__(
        self,
        readings: Mapping[Place, Reading | LeftAlone],
        notes: dict[Place, Notes],
        chooser: Chooser,
    ) -> None:
        """`notes` holds the modules to swap. Those that make tables are added to it."""
        self._readings, self._notes, self._chooser = readings, notes, chooser
        self._ropes = {id(place.module): place for place in readings}
        makers = (place for place in readings if makes_tables(place.module))
        self._makers = {place: fingerprint(place.module) for place in makers}
        self._memory = Memory()

    def plan(self, block: Module) -> Fusion | None:
        """None for a module that rotates nothing. Raises LeftAlone."""
        stock = stock_class(type(block))
        ropes = {
            n: self._ropes[id(v)] for n, v in block.items() if id(v) in self._ropes
        }
        served, reasons, is_idle = [], [], False
        for cls, name, method in _rotating_methods(stock, frozenset(ropes)):
            try:
                scope, sites = _sites(stock, method, frozenset(ropes))
            except LeftAlone as reason:
                reasons.append(str(reason))
                continue
            live = [site for site in sites if scope.may_hold(site.conditions, block)]
            is_idle |= bool(sites) and not live
            for site in live:
                try:
                    width, use = self._serve(block, scope, site, ropes)
                except LeftAlone as reason:
                    reasons.append(f"{site.callee}: {reason}")
                else:
                    served.append(_Served((cls.__qualname__, name), site, width, use))
        if served:
            return self._fusion(block, served)
        if is_idle or not _is_attention(block, ropes):
            return None
        skipped = {
            name: rope for name, rope in ropes.items() if rope not in self._notes
        }
        reasons += [f"{name}: {self._why_skipped(p)}" for name, p in skipped.items()]
        raise LeftAlone(next(iter(reasons), _NO_PAIR))

    def _why_skipped(self, rope: Place) -> str:
        reading = self._readings[rope]
        return str(reading) if isinstance(reading, LeftAlone) else "it was not swapped"

    def _serve(
        self, block: Module, scope: Scope, site: Site, ropes: Mapping[str, Place]
    ) -> tuple[int, Use | None]:
        """The heads' width, and any use of angles. Raises LeftAlone if no variant fits."""
        module, name = site.callee
        arguments, keywords = site.call.args[2:], site.call.keywords
        if module:
            return self._check_module(block, scope, site, ropes[module]), None
        function = scope.method.__globals__[str(name)]
        is_angles = len(arguments) == 1 and not keywords
        if not (is_angles if site.is_twice else len(arguments) >= 2):
            raise LeftAlone("it is not called as (x, angles) or (q, k, cos, sin)")
        key = scope.method, name, outline(block)
        shape = self._memory.recall(
            key, lambda: shape_given(block, scope.method, str(name))
        )
        if site.is_twice:
            use = functools.partial(use_of_angles, function, shape, self._chooser)
            return shape[-1], self._memory.recall((function, shape), use)
        rest, options = _fixed_arguments(block, scope, arguments[2:], keywords)
        self._memory.recall(
            (function, shape[-1], repr(rest), repr(options)),
            lambda: self._link_makers(function, rest, options, shape[-1]),
        )
        return shape[-1], None

    def _check_module(
        self, block: Module, scope: Scope, site: Site, rope: Place
    ) -> int:
        notes, reading = self._notes.get(rope), self._readings[rope]
        if notes is None or isinstance(reading, LeftAlone):
            raise LeftAlone(self._why_skipped(rope))
        arguments, keywords = site.call.args[2:], site.call.keywords
        if isinstance(notes, PositionNotes):
            given = site.callee.function, *_fixed_arguments(
                block, scope, arguments[1:], keywords
            )
            is_served = bool(arguments) and not site.is_twice
            is_served &= any(
                given == (u.function, u.rest, u.options) for u in notes.uses
            )
        else:
            parameters = parameter_names(rope.module)[1 if site.is_twice else 2 :]
            passed = {*parameters[: len(arguments)], *(k.arg for k in keywords)}
            is_served = passed <= {"offset"} and not site.callee.function
            is_served &= isinstance(notes, OffsetNotes if site.is_twice else PairNotes)
        if not is_served:
            raise LeftAlone("it is called with arguments that no variant takes")
        width = reading.spec.head_dim
        if (
            isinstance(notes, OffsetNotes)
            and reading.is_width_seen
            and width != notes.head_dim
        ):
            raise LeftAlone(
                f"it gets {width} columns, and the variant is for {notes.head_dim}"
            )
        return width

    def _link_makers(
        self,
        function: FunctionType,
        rest: tuple[Any, ...],
        options: dict[str, Any],
        width: int,
    ) -> None:
        """Note the use on each module whose tables `function` turns into a rotation."""
        memory, reasons = Memory(), []
        for maker, key in self._makers.items():
            read = functools.partial(
                use_of_tables, function, rest, options, width, maker, self._chooser
            )
            try:
                use = memory.recall(key, read)
            except LeftAlone as reason:
                reasons.append(reason)
                continue
            notes = self._notes.setdefault(maker, PositionNotes())
            assert isinstance(notes, PositionNotes)
            notes.uses.append(use)
        if len(reasons) == len(self._makers):
            raise next(
                iter(reasons),
                LeftAlone("nothing shows that its tables hold a rotation"),
            )

    def _fusion(self, block: Module, served: list[_Served]) -> Fusion:
        stock, width, norms = stock_class(type(block)), served[0].width, {}
        for name, child in block.items():
            if isinstance(child, Module) and id(child) not in self._ropes:
                read = functools.partial(read_norm, child, width)
                if notes := self._memory.recall((outline_norm(child), width), read):
                    norms[name] = notes
        plan = Plan(
            frozenset(entry.method for entry in served),
            frozenset((entry.site.callee, entry.site.is_twice) for entry in served),
            frozenset((name, (n.eps, n.weight_offset)) for name, n in norms.items()),
        )
        results = [result for *_, result in rewrites(stock, plan)]
        moves = [
            m for r in results for m in r.moves if r.scope.may_hold(m.conditions, block)
        ]
        parts = [move.module or "mx.fast.rms_norm" for move in moves]
        parts += sorted(str(callee) for callee, _ in plan.callees)
        return Fusion(
            fused_class(stock, plan),
            [entry.use for entry in served if entry.use],
            [(block[m.module], norms[m.module]) for m in moves if m.module],
            f"{'norm_rope_qk' if moves else 'rope_qk'}: {', '.join(dict.fromkeys(parts))}",
            [result.diff for result in results],
        )


def _fixed_arguments(
    block: Module, scope: Scope, arguments: list[ast.expr], keywords: list[ast.keyword]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The values of arguments that are the same in every call."""
    try:
        rest = tuple(scope.settled_value(argument, block) for argument in arguments)
        options = {str(k.arg): scope.settled_value(k.value, block) for k in keywords}
        # A copy, and one that holds only literals.
        return ast.literal_eval(repr((rest, options)))  # type: ignore[no-any-return]
    except (LookupError, SyntaxError, ValueError):
        raise LeftAlone("its other arguments may differ from call to call") from None


def _is_rope_function(value: Any, name: str) -> bool:
    return (
        callable(value) and not inspect.isclass(value) and bool(ROPE_NAME.search(name))
    )


@functools.cache
def _rotating_methods(
    stock: type, ropes: frozenset[str]
) -> list[tuple[type, str, FunctionType]]:
    """The methods that can run, and that name a RoPE module or function."""
    found, hidden = [], set()
    for cls, name, method in methods(stock):
        inner = inspect.unwrap(method)
        used = inner.__code__.co_names
        if name not in hidden and any(
            n in ropes or _is_rope_function(inner.__globals__.get(n), n) for n in used
        ):
            found.append((cls, name, method))
        if not {"super", name} <= set(used):
            hidden.add(name)
    return found


@functools.cache
def _sites(
    stock: type, method: FunctionType, ropes: frozenset[str]
) -> tuple[Scope, list[Site]]:
    def may_rotate(callee: Callee, _: bool) -> bool:
        module, function = callee
        return module in ropes if module else bool(ROPE_NAME.search(str(function)))

    scope = Scope(stock, method, method_tree(method))
    return scope, gather_sites(scope, may_rotate)


def _is_attention(block: Module, ropes: Mapping[str, Place]) -> bool:
    if any("offset" in parameter_names(rope.module) for rope in ropes.values()):
        return True
    stock = stock_class(type(block))
    return bool(_ATTENTION_NAME.search(stock.__name__)) and (
        bool(ropes or _rotating_methods(stock, frozenset())) or _calls_fast_rope(stock)
    )


@functools.cache
def _calls_fast_rope(stock: type) -> bool:
    steps = (i.argval for *_, m in methods(stock) for i in dis.get_instructions(m))
    return ("fast", "rope") in itertools.pairwise(steps)
