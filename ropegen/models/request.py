"""One reading of a file: what the user asked for, and what they are to be told."""

import functools
from dataclasses import dataclass, field
from typing import Any

from pydantic import create_model

from ropegen.config.schema import Table, parse
from ropegen.errors import InputError
from ropegen.models.flags import Flags
from ropegen.models.source import Source

WRITE_IT_YOURSELF = "write the variant's table yourself, with inv_freq"


class NoRope(InputError):
    """The model has no rotary embedding."""


@dataclass(frozen=True)
class Request:
    source: Source
    flags: Flags
    notes: list[str] = field(default_factory=list)

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.source.label}: {problem}")

    def no_rope(self, cause: str, advice: str = "") -> NoRope:
        return NoRope(f"{self.source.label}: {cause}, so it has no RoPE{advice}")

    def note(self, text: str) -> None:
        if text and text not in self.notes:
            self.notes.append(text)

    def checked(self, path: str, value: Any, annotation: Any) -> Any:
        """`value` as the type `annotation`, or a refusal that names the key at `path`."""
        parent, _, key = path.rpartition(".")
        table = parse(_table(key, annotation), {key: value}, self.source.label, parent)
        return getattr(table, key)


@functools.cache
def _table(key: str, annotation: Any) -> type[Table]:
    fields: dict[str, Any] = {key: (annotation, ...)}
    return create_model("Key", __base__=Table, **fields)
