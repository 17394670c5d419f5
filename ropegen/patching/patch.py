"""`ropegen.patch`: reads a model, plans every change, and only then makes them."""

from dataclasses import dataclass, field
from types import ModuleType

from mlx.nn.layers.base import Module

from ropegen.patching.choosing import Chooser
from ropegen.patching.finding import Place, is_rope, places
from ropegen.patching.reading.modules import Reading, read_modules
from ropegen.patching.rewriting.planning import Fusion, Planner
from ropegen.patching.rewriting.swapping import (
    Notes,
    check_calls,
    notes_for,
    swapped_class,
)
from ropegen.patching.runtime.classes import NOTES, become, restore, stock_class
from ropegen.patching.verdicts import LeftAlone


@dataclass
class PatchReport:
    # The paths of the RoPE modules that call a variant.
    swapped: list[str] = field(default_factory=list)
    # RoPE module's path -> why it does not.
    skipped: dict[str, str] = field(default_factory=dict)
    # Attention module's path -> what became one call.
    fused: dict[str, str] = field(default_factory=dict)
    # Attention module's path -> why not.
    unfused: dict[str, str] = field(default_factory=dict)
    # Each rewritten method, as a unified diff.
    diff: str = ""


def first_reason(report: PatchReport) -> str | None:
    """Why the first module that was left alone was."""
    reasons = report.skipped | report.unfused
    return next((f"{path}: {why}" for path, why in reasons.items()), None)


def patch(
    model: Module, *variants: ModuleType, fuse: bool = True, backend: str | None = None
) -> PatchReport:
    """Make `model` rotate with generated code, wherever that gives the same results.

    With no `variants`, those that it needs are built into the user's cache. With some,
    only they are used, and ValueError is raised if none is of use. With `fuse`, each
    attention block's rotations and per-head RMSNorms become one call. `backend` is
    passed to every call. If this raises, the model is unchanged.
    """
    if not isinstance(model, Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    chooser, report = Chooser(variants, backend), PatchReport()
    readings = read_modules(model, chooser.widths)
    notes = _plan_swaps(readings, chooser)

    blocks = [place for place in places(model) if not is_rope(place)]
    fusions: dict[Place, Fusion] = {}
    planner = Planner(readings, notes, chooser)
    for block in blocks if fuse else ():
        try:
            if fusion := planner.plan(block.module):
                fusions[block] = fusion
        except LeftAlone as reason:
            report.unfused[block.path] = str(reason)

    report.swapped = [place.path for place in readings if place in notes]
    report.skipped = {p.path: str(why) for p, why in readings.items() if p not in notes}
    report.fused = {block.path: fusion.summary for block, fusion in fusions.items()}
    report.diff = "".join(dict.fromkeys(d for f in fusions.values() for d in f.diffs))
    if variants and not (notes or fusions):
        why = first_reason(report) or "the model holds no RoPE module"
        raise ValueError(f"nothing was replaced: {why}")

    classes = {place: swapped_class(place.module, notes[place]) for place in notes}
    for block in blocks:
        if stock_class(type(block.module)) is not type(block.module):
            restore(block.module)
    for place, cls in classes.items():
        become(place.module, cls, notes[place])
    for block, fusion in fusions.items():
        for norm, norm_notes in fusion.norms:
            vars(norm)[NOTES] = norm_notes
        become(block.module, fusion.cls, tuple(fusion.shown_calls) or None)
    return report


def _plan_swaps(
    readings: dict[Place, Reading | LeftAlone], chooser: Chooser
) -> dict[Place, Notes]:
    """The modules to swap. A reading that is refused gives way to the reason."""
    by_module: dict[int, Notes] = {}
    # A shared module gets one variant, for a width that was seen if there is one.
    for place in sorted(
        readings, key=lambda p: not getattr(readings[p], "rank_seen", 0)
    ):
        try:
            by_module.setdefault(
                id(place.module), _notes(place, readings[place], chooser)
            )
        except LeftAlone as reason:
            if NOTES in vars(place.module):  # An earlier patch stands.
                by_module.setdefault(id(place.module), vars(place.module)[NOTES])
            else:
                readings[place] = reason
    return {p: by_module[id(p.module)] for p in readings if id(p.module) in by_module}


def _notes(place: Place, reading: Reading | LeftAlone, chooser: Chooser) -> Notes:
    if isinstance(reading, LeftAlone):
        raise reading
    check_calls(place)
    notes = notes_for(place.module, reading, chooser.bind(reading))
    swapped_class(place.module, notes)  # Its class may refuse.
    return notes
