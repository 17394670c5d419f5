"""Decides what to expect of each module that seems to rotate. It changes no model."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

from mlx.nn.layers.base import Module

from ropegen.patching.modules import (
    ROPE_NAME,
    Place,
    is_module,
    is_only_read,
    is_rope,
    methods,
    places,
)
from ropegen.patching.notes import NOTES, PINNED, Form, Notes, slower_than_stock
from ropegen.patching.reading.fast_rope import FastRope, read_module
from ropegen.patching.reading.norms import is_norm
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.report import NO_ROTATION, Callee, Entry
from ropegen.patching.rewriting.candidates import HEADS_NAME
from ropegen.patching.rewriting.methods import (
    Layout,
    Rewritten,
    install_class,
    install_swap,
    rewrite_class,
)
from ropegen.patching.rewriting.sites import Site
from ropegen.patching.source import mentions
from ropegen.patching.variants import Chooser

_ATTENTION_NAME = re.compile("Attention|Attn|MLA")
_NO_CALL = "none of its calls hands q or k to a RoPE module or to a helper"
_ONLY_READ = "the model reads its settings, and never calls it"


class Planner:
    def __init__(
        self, variants: tuple[Any, ...], backend: str | None, fuse: bool
    ) -> None:
        self._variants, self._backend, self._fuse = variants, backend, fuse
        self._chooser = Chooser(variants, backend)
        self._rewrite = functools.cache(rewrite_class)
        # By each module's id.
        self.entries: dict[int, Entry] = {}
        self.diffs: dict[str, None] = {}

    def plan(self, model: Module) -> None:
        found = list(places(model))
        ropes = [
            p
            for p in found
            if p.holders and is_rope(p.module, p.path.rpartition(".")[2])
        ]
        blocks = [place for place in found if place not in ropes and self._fuse]
        for place in (*ropes, *blocks):
            if id(place.module) not in self.entries:
                plan = self._rope if place in ropes else self._block
                self.entries[id(place.module)] = plan(place)
            self.entries[id(place.module)].paths.append(place.path)
        for place in ropes:
            self._finish_rope(place)
        for place in blocks:  # One that only hands tables down does not rotate.
            entry = self.entries[id(place.module)]
            for holder in place.holders if entry.callees else ():
                self.entries[id(holder)].reason = None

    def _notes(self, module: Module, prepare_class: Any) -> Notes:
        earlier = _earlier_chooser(module)
        if earlier and self._variants:
            return Notes(Chooser(self._variants, self._backend, earlier), prepare_class)
        return Notes(self._chooser, prepare_class)

    def _rope(self, place: Place) -> Entry:
        module, entry = place.module, Entry(is_rope=True, reason=NO_ROTATION)
        cls, call = type(module), inspect.unwrap(type(module).__call__)
        is_own = hasattr(inspect.getmodule(cls), "SPEC")
        if not ({"fast", "rope"} <= _mentioned(cls) or is_own or _does_nothing(call)):
            self._add_calls(place, entry, Layout(is_rope=True))
            return entry
        try:
            read_module(module)  # So that a class that is refused is not touched.
            install_swap(cls)  # The guard must know the class as it will be.
            entry.notes = self._notes(module, functools.partial(install_swap, cls))
            entry.notes.rope = read_module(module)
            entry.callees[""] = Callee("rope")
        except LeftAlone as reason:
            entry.notes, entry.callees[""] = None, Callee(reason)
        return entry

    def _finish_rope(self, place: Place) -> None:
        """After the blocks, so that a module shares the variant that has their norms."""
        entry = self.entries[id(place.module)]
        if (
            entry.notes
            and entry.notes.rope
            and not entry.callers
            and is_only_read(place)
        ):
            entry.notes, entry.callees[""] = None, Callee(LeftAlone(_ONLY_READ))
        if entry.notes and entry.notes.rope:
            entry.notes.has_norms = any(
                c.notes and c.notes.has_norms for c, _ in entry.callers
            )
            form = Form("offset", False, False)
            entry.callees[""] = _expect(
                entry.notes, entry.notes.rope, place.holders[0], form
            )

    def _block(self, place: Place) -> Entry:
        block, entry = place.module, Entry(is_rope=False)
        children = {n: c for n, c in block.items() if is_module(c)}
        ropes = frozenset(
            name for name, child in children.items() if is_rope(child, name)
        )
        entry.norms = [n for n in children if "norm" in n and HEADS_NAME.search(n)]
        holds_one = any(
            self.entries[id(children[name])].callees
            for name in ropes & _mentioned(type(block))
        )
        names_one = ropes or any(map(ROPE_NAME.search, _mentioned(type(block))))
        if holds_one or (names_one and _ATTENTION_NAME.search(type(block).__name__)):
            entry.reason = _NO_CALL
        if hidden := [name for name in children if hasattr(type(block), name)]:
            entry.reason = entry.reason and f"its class hides its module {hidden[0]}"
        else:
            self._add_calls(place, entry, Layout(ropes, frozenset(children) - ropes))
        return entry

    def _add_calls(self, place: Place, entry: Entry, layout: Layout) -> None:
        module, cls = place.module, type(place.module)
        results = self._rewrite(cls, layout)
        refusals = (
            str(result) for result in results.values() if isinstance(result, LeftAlone)
        )
        if entry.reason:
            entry.reason = next(refusals, entry.reason)
        # Each function, with the name of the method that leads to it.
        rewritten = {
            r: name
            for (_, name), result in results.items()
            for r in _with_followed(result)
        }
        sites = [
            (result, site)
            for result in rewritten
            for site in result.sites
            if result.scope.may_hold(site.conditions, module)
        ]
        if not sites:
            entry.reason = None if rewritten and not entry.is_rope else entry.reason
            return
        notes = self._notes(module, functools.partial(install_class, cls, layout))
        norms = {site: _norms_of(module, result, site) for result, site in sites}
        notes.has_norms = any(norms.values())
        followed = {
            r.function.__name__ for result in rewritten for r in result.followed
        }
        for result, site in sorted(
            sites, key=lambda e: (e[1].is_paired, len(norms[e[1]]))
        ):
            callee = entry.callees[site.name] = self._callee(
                place, notes, site, norms[site]
            )
            callee.is_pending |= not _may_run(cls, rewritten[result])
            callee.is_followed = site.name.rpartition(".")[2] in followed
            if callee.module:
                callee.module.callers.append((entry, site.name))
        if any(isinstance(callee.outcome, str) for callee in entry.callees.values()):
            entry.notes = notes
            self.diffs |= dict.fromkeys(result.diff for result in rewritten)

    def _callee(
        self, place: Place, notes: Notes, site: Site, norms: list[str]
    ) -> Callee:
        module = dict.get(place.module, site.name.partition(".")[0])
        inner = self.entries.get(id(module))
        form = Form("offset", site.is_paired or site.takes_both, bool(norms))
        if inner and inner.notes and inner.notes.rope and "." not in site.name:
            callee = _expect(notes, inner.notes.rope, place.module, form)
        elif inner and "" in inner.callees:
            callee = Callee(inner.callees[""].outcome)
        elif site.launches_a_kernel:
            callee = Callee(LeftAlone("it launches a kernel of its own"))
        else:
            callee = Callee(self._given_fit(place) or form.name, is_pending=True)
        callee.norms, callee.module = norms, inner
        return callee

    def _given_fit(self, place: Place) -> LeftAlone | None:
        """A refusal, if the block states a width for its heads that no given variant has."""
        block = next(
            (m for m in (place.module, *place.holders) if "head_dim" in vars(m)), None
        )
        widths = {spec.head_dim for spec in self._chooser.given.values()}
        if block is None or not widths or _earlier_chooser(place.module):
            return None
        if any(
            type(value) is int and value in widths for value in vars(block).values()
        ):
            return None
        return LeftAlone(
            f"its heads have {block.head_dim} columns, unlike the variants"
        )


def _earlier_chooser(module: Module) -> Chooser | None:
    """That of the program's last `patch`. What `ropegen run` chose does not last."""
    notes = vars(module).get(NOTES) if PINNED in vars(module) else None
    return notes.chooser if notes else None


def _expect(notes: Notes, rope: FastRope, block: Module, form: Form) -> Callee:
    """Choose now, for the width that the block states. A call with another chooses again."""
    stated = vars(block).get("head_dim")
    given = [spec.head_dim for spec in notes.chooser.given.values()]
    widths = [
        w
        for w in (stated, rope.dims, *given)
        if type(w) is int and w >= (rope.dims or 0)
    ]
    if not widths:
        return Callee(form.name, is_pending=True)
    reasons = []
    for width in widths:
        try:
            slower = notes.choose(rope.spec(width), form, rope.variant).slower
        except LeftAlone as reason:
            reasons.append(reason)
            continue
        if len(slower) == 2:
            return Callee(slower_than_stock(slower))
        return Callee(
            form.name, remark=str(slower_than_stock(slower)) if slower else None
        )
    return Callee(reasons[0])


def _norms_of(block: Module, rewritten: Rewritten, site: Site) -> list[str]:
    """Those that will wait for this call or its partner."""
    names = []
    for norm in rewritten.norms:
        layer = dict.get(block, norm.layer)
        if (
            any(taker.name == site.name for taker, _ in norm.takers)
            and rewritten.scope.may_hold(norm.conditions, block)
            and (norm.layer is None or (is_module(layer) and is_norm(layer)))
        ):
            names.append(norm.layer or "mx.fast.rms_norm")
    return names if len(names) > (site.is_paired or site.takes_both) else []


def _with_followed(result: Rewritten | LeftAlone) -> Iterator[Rewritten]:
    if isinstance(result, Rewritten):
        yield result
        for inner in result.followed:
            yield from _with_followed(inner)


def _does_nothing(call: Any) -> bool:
    return inspect.isfunction(call) and not call.__code__.co_names


def _may_run(cls: type, name: str) -> bool:
    """Whether calling the module may lead to this method."""
    return name == "__call__" or name in _mentioned(cls)


@functools.cache
def _mentioned(cls: type) -> set[str]:
    return set().union(
        *(mentions(inspect.unwrap(m).__code__) for *_, m in methods(cls))
    )
