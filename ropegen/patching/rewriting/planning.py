"""Decides what can be fused in each attention block. It changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlx.nn.layers.base import Module

from ropegen.patching.choosing import Chooser
from ropegen.patching.finding import Place, parameter_names
from ropegen.patching.reading.functions import FunctionReader
from ropegen.patching.reading.modules import Reading
from ropegen.patching.reading.norms import read_norm
from ropegen.patching.rewriting.candidates import (
    is_attention,
    possible_sites,
    rotating_methods,
)
from ropegen.patching.rewriting.dataflow import find_moves
from ropegen.patching.rewriting.methods import Plan, fused_class, rewrites
from ropegen.patching.rewriting.sites import Site
from ropegen.patching.rewriting.swapping import Notes
from ropegen.patching.rewriting.syntax import Scope
from ropegen.patching.runtime.calls import NormNotes, OffsetNotes, PairNotes
from ropegen.patching.runtime.classes import stock_class
from ropegen.patching.runtime.tables import PositionNotes, ShownCall
from ropegen.patching.verdicts import LeftAlone, Verdicts

_NO_PAIR = "no two adjacent calls to a module rotate q and k at the same offset"


class _Fusable(NamedTuple):
    """A site that a variant can take."""

    # Its class's name and its method's.
    method: tuple[str, str]
    scope: Scope
    site: Site
    width: int
    use: ShownCall | None


@dataclass
class Fusion:
    """All that fusing one block takes."""

    cls: type[Module]
    # The functions of angles that it calls.
    uses: list[ShownCall]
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
        self._readings, self._notes = readings, notes
        self._ropes = {id(place.module): place for place in readings}
        self._functions = FunctionReader(readings, notes, chooser)
        self._verdicts = Verdicts()

    def plan(self, block: Module) -> Fusion | None:
        """None for a module that rotates nothing. Raises LeftAlone."""
        stock = stock_class(type(block))
        ropes = {
            n: self._ropes[id(v)] for n, v in block.items() if id(v) in self._ropes
        }
        served, reasons, is_idle = [], [], False
        for cls, name, method in rotating_methods(stock, ropes):
            try:
                scope, sites = possible_sites(stock, method, frozenset(ropes))
            except LeftAlone as reason:
                reasons.append(str(reason))
                continue
            live = [site for site in sites if scope.may_hold(site.conditions, block)]
            is_idle |= bool(sites) and not live
            for site in live:
                try:
                    width, use = (
                        self._read_call(block, scope, site, ropes[site.callee.module])
                        if site.callee.module
                        else self._functions.read(block, scope, site)
                    )
                except LeftAlone as reason:
                    reasons.append(f"{site.callee}: {reason}")
                else:
                    key = cls.__qualname__, name
                    served.append(_Fusable(key, scope, site, width, use))
        if served:
            return self._fusion(block, served)
        if is_idle or not is_attention(block, ropes):
            return None
        skipped = {
            name: rope for name, rope in ropes.items() if rope not in self._notes
        }
        reasons += [f"{name}: {self._why_skipped(p)}" for name, p in skipped.items()]
        raise LeftAlone(next(iter(reasons), _NO_PAIR))

    def _why_skipped(self, rope: Place) -> str:
        reading = self._readings[rope]
        return str(reading) if isinstance(reading, LeftAlone) else "it was not swapped"

    def _read_call(
        self, block: Module, scope: Scope, site: Site, rope: Place
    ) -> tuple[int, None]:
        """The heads' width. Raises LeftAlone unless a variant can take the call."""
        notes, reading = self._notes.get(rope), self._readings[rope]
        if notes is None or isinstance(reading, LeftAlone):
            raise LeftAlone(self._why_skipped(rope))
        arguments, keywords = site.call.args[2:], site.call.keywords
        if isinstance(notes, PositionNotes):
            given = site.callee.function, *scope.fixed_arguments(
                block, arguments[1:], keywords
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
        return width, None

    def _fusion(self, block: Module, served: list[_Fusable]) -> Fusion:
        stock, norms = stock_class(type(block)), {}
        layers = {name: None for name, v in block.items() if isinstance(v, Module)}
        # Only layers whose results could wait for a rotation are worth calling.
        for entry in {entry.method: entry for entry in served}.values():
            for move in find_moves(entry.scope, [e.site for e in served], layers):
                name = move.module
                if name and (
                    notes := read_norm(block[name], entry.width, self._verdicts)
                ):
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
