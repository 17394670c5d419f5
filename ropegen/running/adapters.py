"""Keeps an adapter with the rotation that it was trained under.

`--yarn` is recorded in the header of the adapter's weights. Every trainer saves those
with `mx.save_safetensors`, and the record then stays with each checkpoint and copy.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ropegen.running import prompt_caches
from ropegen.running.models import live_models, loaded_as
from ropegen.running.session import remarks, session
from ropegen.running.shadowing import standard_library_first


def recording(save: Callable[..., None]) -> Callable[..., None]:
    """A replacement for `mx.save_safetensors`."""

    @functools.wraps(save)
    def save_safetensors(file: Any, arrays: Any, metadata: Any = None) -> None:
        if yarn := _yarn_of(arrays):
            from ropegen.models.source import YARN_RECORD

            metadata = (metadata or {}) | {YARN_RECORD: str(yarn)}
        save(file, arrays, metadata)

    return save_safetensors


def _yarn_of(arrays: dict[str, Any]) -> float | None:
    """The factor of the model whose weights these are."""
    from mlx.utils import tree_flatten

    models = [(model, loaded.yarn) for model, loaded in live_models()]
    if not any(yarn for _, yarn in models):
        return None
    owners = []
    for model, yarn in models:
        weights: Any = dict(tree_flatten(model.parameters()))
        if arrays.keys() <= weights.keys():
            owners.append((any(weights[k] is arrays[k] for k in arrays), yarn))
    return max(owners, key=lambda owner: owner[0], default=(False, None))[1]


def follow(model: Any, weights: Path) -> bool:
    """Give a model the rotation of the adapter in that file. Whether that changed it."""
    if not (loaded := loaded_as(model)):
        return False
    with standard_library_first():
        from ropegen.models.source import ADAPTER, Source, as_source, load_file

    settings = weights.with_name(ADAPTER)
    adapter = Source(ADAPTER, ADAPTER, {}, file=settings)
    if settings.is_file():
        adapter = load_file(str(settings))
    source = as_source(loaded.keys).adapted(adapter, weights)
    prompt_caches.note_adapter(model, str(weights.parent))
    yarn = source.yarn
    if source.keys == loaded.keys and yarn in (None, loaded.yarn, session.yarn):
        return False
    trained = f"the adapter was trained with --yarn {yarn or 0:g}"
    if yarn and (session.yarn not in (None, yarn) or not session.correct):
        flag = f"--yarn {session.yarn:g}" if session.correct else "--no-correct"
        remarks.get().append(f"{trained}, but {flag} stands")
        return False
    correction = loaded.plan(source)
    # A file that states the same scaling needs no more.
    is_lost = not correction or (
        correction.remedy.checkpoint.yarn and not correction.yarn
    )
    if yarn and is_lost:
        raise ValueError(
            f"{weights}: {trained}, which this model cannot be given; check that it is "
            "the adapter's base model, or pass --no-correct to go on without"
        )
    if not (correction and correction.is_needed):
        return False
    correction.transplant(model)
    loaded.record(model, correction)
    return True
