"""What is known of each model that mlx-lm or mlx-vlm has loaded, and its correction."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ropegen.running import prompt_caches
from ropegen.running.session import remarks, session
from ropegen.running.shadowing import standard_library_first

if TYPE_CHECKING:
    from ropegen.audit.correcting import Correction
    from ropegen.models.source import Source

# By each model's id, oldest first. A model is a dict, so it cannot be a key itself.
_loaded: dict[int, tuple["weakref.ref[Any]", "Loaded"]] = {}


@dataclass
class Loaded:
    port: str
    folder: Any
    # Its config.json, and the keys that the program sets in place of the file's.
    keys: dict[str, Any]
    chosen: dict[str, Any]
    has_own_classes: bool = False
    # The configuration that the program was given, and may save.
    config: dict[str, Any] = field(default_factory=dict)
    correction: "Correction | None" = None

    @property
    def yarn(self) -> float | None:
        return self.correction.yarn if self.correction else None

    def plan(self, source: "Source | None" = None) -> "Correction | None":
        """None where the stock model is to run. `source` stands for the file."""
        if not session.correct:
            return None
        try:
            if self.has_own_classes:
                raise ValueError("the program builds the model from classes of its own")
            with standard_library_first():
                from ropegen.models.source import as_source
                from ropegen.running.planning import plan

                return plan(self.port, as_source(source or self.keys), self.chosen)
        except Exception as error:  # noqa: BLE001 - the stock model goes on.
            remarks.get().append(f"did not correct the rotation: {error}")
            return None

    def finish(self, model: Any, correction: "Correction | None") -> None:
        """For a model that was built from the correction's keys."""
        if correction:
            correction.apply(model)
        key = id(model)
        _loaded[key] = weakref.ref(model, lambda _: _loaded.pop(key, None)), self
        self.record(model, correction)

    def record(self, model: Any, correction: "Correction | None") -> None:
        """Note the rotation that the model now has, wherever it must not get lost."""
        self.correction = correction
        prompt_caches.stamp(model, correction, str(self.folder))
        if correction:
            remarks.get().extend(correction.remarks(self.chosen))
            correction.remedy.make_fit_to_save(self.config)


def loaded_as(model: Any) -> Loaded | None:
    return _loaded.get(id(model), (None, None))[1]


def live_models() -> Iterator[tuple[Any, Loaded]]:
    """The newest first."""
    for reference, loaded in reversed([*_loaded.values()]):
        if (model := reference()) is not None:
            yield model, loaded
