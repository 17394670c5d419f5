"""One run of `ropegen add`: what the user asked for, and what they are to be told."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import create_model

from ropegen.config.schema import Table, parse
from ropegen.errors import InputError
from ropegen.models.flags import Flags

WRITE_IT_YOURSELF = "write the variant's table yourself, with inv_freq"


@dataclass(frozen=True)
class Request:
    # How messages name the model's file.
    label: str
    flags: Flags
    # Where the checkpoint's weights are, if they are on this machine.
    folder: Path | None
    notes: list[str] = field(default_factory=list)

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.label}: {problem}")

    def note(self, text: str) -> None:
        if text and text not in self.notes:
            self.notes.append(text)

    def note_followed(self, key: str, library: str | None) -> None:
        """Say that the variant follows a key that the model's code in `library` does not."""
        if library:
            self.note(
                f"{library} ignores {key} here, and this variant follows it; "
                f"to match {library}, pass --ignore {key}"
            )

    def checked(self, path: str, value: Any, annotation: Any) -> Any:
        """`value` as the type `annotation`, or a refusal that names the key at `path`."""
        parent, _, key = path.rpartition(".")
        fields: dict[str, Any] = {key: (annotation, ...)}
        table = create_model("Key", __base__=Table, **fields)
        return getattr(parse(table, {key: value}, self.label, parent), key)
