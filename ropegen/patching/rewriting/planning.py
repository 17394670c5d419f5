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
    is_called,
    possible_sites,
    rotating_methods,
)
from ropegen.patching.rewriting.dataflow import Move, find_moves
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
    # The heads' shape as a trial showed it, or else only the width that is served.
    shape: tuple[int, ...]
    shown: ShownCall | None


@dataclass
class Fusion:
    """All that fusing one block takes."""

    cls: type[Module]
    # The functions of angles that it calls.
    shown_calls: list[ShownCall]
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
        self._ropes = {(id(p.holders[0]), id(p.module)): p for p in readings}
        # A model may keep a RoPE module only to hand it to its blocks.
        self._handed_down = {
            (id(h), id(p.module)) for p in readings for h in p.holders[1:]
        }
        self._functions = FunctionReader(readings, notes, chooser)
        self._verdicts = Verdicts()

    def plan(self, block: Module) -> Fusion | None:
        """None for a module that rotates nothing. Raises LeftAlone."""
        stock = stock_class(type(block))
        keys = {name: (id(block), id(value)) for name, value in block.items()}
        ropes = {n: self._ropes[key] for n, key in keys.items() if key in self._ropes}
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
                    shape, shown = (
                        self._read_call(block, scope, site, ropes[site.callee.module])
                        if site.callee.module
                        else self._functions.read(block, scope, site)
                    )
                except LeftAlone as reason:
                    reasons.append(f"{site.callee}: {reason}")
                else:
                    key = cls.__qualname__, name
                    served.append(_Fusable(key, scope, site, shape, shown))
        if served:
            return self._fusion(block, served)
        own = {n: rope for n, rope in ropes.items() if keys[n] not in self._handed_down}
        if is_idle or not is_attention(block, own):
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
    ) -> tuple[tuple[int, ...], None]:
        """The heads' shape. Raises LeftAlone unless a variant can take the call."""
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
                given == (c.function, c.rest, c.options) for c in notes.shown_calls
            )
        else:
            parameters = parameter_names(rope.module)[1 if site.is_twice else 2 :]
            passed = {*parameters[: len(arguments)], *(k.arg for k in keywords)}
            is_served = passed <= {"offset"} and not site.callee.function
            is_served &= isinstance(notes, OffsetNotes if site.is_twice else PairNotes)
        if not is_served:
            raise LeftAlone("it is called with arguments that no variant takes")
        width = served_width = reading.spec.head_dim
        if not isinstance(notes, PositionNotes):
            served_width = (
                notes if isinstance(notes, OffsetNotes) else notes.binding
            ).head_dim
        if reading.rank_seen and width != served_width:
            raise LeftAlone(
                f"it gets {width} columns, and the variant is for {served_width}"
            )
        return (1,) * ((reading.rank_seen or 1) - 1) + (served_width,), None

    def _fusion(self, block: Module, served: list[_Fusable]) -> Fusion:
        stock, norms = stock_class(type(block)), {}
        layers = {name: None for name, v in block.items() if isinstance(v, Module)}
        # Only layers whose results could wait for a rotation are worth calling.
        for entry in {entry.method: entry for entry in served}.values():
            for move in find_moves(entry.scope, [e.site for e in served], layers):
                name = move.module
                # A norm waits only with four axes, for which its transposes were read.
                if (
                    name
                    and len(entry.shape) in (1, 4)
                    and (
                        notes := read_norm(block[name], entry.shape[-1], self._verdicts)
                    )
                ):
                    norms[name] = notes
        plan = Plan(
            frozenset(entry.method for entry in served),
            frozenset((entry.site.callee, entry.site.is_twice) for entry in served),
            frozenset((name, n.form) for name, n in norms.items()),
        )
        results = [result for *_, result in rewrites(stock, plan)]
        moves = [
            m for r in results for m in r.moves if r.scope.may_hold(m.conditions, block)
        ]
        return Fusion(
            fused_class(stock, plan),
            [entry.shown for entry in served if entry.shown],
            [(block[m.module], norms[m.module]) for m in moves if m.module],
            _summary(stock, served, moves),
            [result.diff for result in results],
        )


def _summary(stock: type, served: list[_Fusable], moves: list[Move]) -> str:
    """What becomes one call, with any condition that could not be shown to hold."""
    has_four_axes = any(len(entry.shape) in (1, 4) for entry in served)
    norms = [move.module or "mx.fast.rms_norm" for move in moves if has_four_axes]
    parts = dict.fromkeys([*norms, *sorted(str(e.site.callee) for e in served)])
    summary = f"{'norm_rope_qk' if norms else 'rope_qk'}: {', '.join(parts)}"
    if all(len(entry.shape) == 1 for entry in served):
        summary += f" (only for heads of {served[0].shape[0]} columns)"
    names = sorted({entry.method[1] for entry in served})
    if not any(is_called(stock, name) for name in names):
        summary += f" (only in {', '.join(names)})"
    return summary
