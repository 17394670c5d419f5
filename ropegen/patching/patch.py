"""`ropegen.patch`: plans every change, and only then makes them."""

import functools
from types import ModuleType

from mlx.nn.layers.base import Module

from ropegen.cache import best_backend
from ropegen.installation import warn_of_hidden_cuda
from ropegen.patching.modules import places
from ropegen.patching.notes import NOTES, PINNED
from ropegen.patching.planning import Planner
from ropegen.patching.report import PatchReport, fill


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
    warn_of_hidden_cuda()
    report = patch_unpinned(model, variants, fuse, backend)
    for place in places(model):
        vars(place.module)[PINNED] = True
    return report


def is_pinned(model: Module) -> bool:
    """Whether the program has patched any of it, which `ropegen run` must not undo."""
    return any(PINNED in vars(place.module) for place in places(model))


def patch_unpinned(
    model: Module,
    variants: tuple[ModuleType, ...] = (),
    fuse: bool = True,
    backend: str | None = None,
) -> PatchReport:
    planner = Planner(variants, backend, fuse)
    planner.plan(model)
    report = PatchReport(diff="".join(planner.diffs), backend=backend or best_backend())
    entries = [e for e in planner.entries.values() if e.callees or e.reason]
    (refresh := functools.partial(fill, report, entries))()
    if variants and not (report.swapped or report.fused):
        why = report.first_reason or "the model holds no RoPE module"
        raise ValueError(f"nothing was replaced: {why}")

    for place in places(model):
        entry = planner.entries.get(id(place.module))
        if entry and entry.notes and entry.is_served:
            entry.notes.prepare_class()
            entry.notes.on_news = refresh
            vars(place.module)[NOTES] = entry.notes
        else:
            vars(place.module).pop(NOTES, None)
    return report
