"""Lists every key of a file that bears on positions, with what it usually states."""

import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from ropegen.config.spec import Width
from ropegen.errors import InputError
from ropegen.models.keys import spellings as names
from ropegen.models.keys.parts import Part, built_parts, is_wrapper
from ropegen.models.keys.paths import KeyPath, Keys, dotted, edited, walk
from ropegen.models.keys.transformers_config import declared_keys
from ropegen.models.layers import SLIDING, Base, Count, Origin, Share
from ropegen.models.request import Request

# A port may have to be built for each.
MAX_ENTRIES = 500
AxesDims = Annotated[tuple[Width | Literal[0], ...], Field(min_length=1, max_length=8)]
LayerBases = Annotated[list[Base | Literal[0]], Field(min_length=1)]
# Each meaning's spellings, and the type of their values.
MEANINGS: dict[str, tuple[tuple[str, ...], Any]] = {
    "base": (names.BASE, Base),
    "local_base": (names.LOCAL_BASE, Base),
    "share": (names.ROTATED_FRACTION, Share),
    "columns": (names.ROTATED_COLUMNS, Count),
    "slice": (("qk_rope_head_dim",), Count),
    "is_interleaved": (names.IS_INTERLEAVED, StrictBool),
    "is_half": (names.IS_HALF, StrictBool),
    "layer_bases": (("layer_rope_theta",), LayerBases),
    "axes_dims": (names.AXES_DIMS, AxesDims),
}
# What rope_parameters may hold besides a scaling.
CARRIED_OVER = {
    *(key for spellings, _ in MEANINGS.values() for key in spellings),
    *names.MROPE,
    *names.HAS_AXES,
    *names.BESIDE_THE_ROTATION,
}


@dataclass(frozen=True)
class Entry:
    """A key, by its path in the file, and its value."""

    path: KeyPath
    value: Any
    # What it states to the models that read it, and its value in those terms.
    meaning: str = "unknown"
    stated: Any = None
    # False for a wrapper's key, and for one buried in some other table.
    is_own: bool = True
    # The layer type whose table in rope_parameters it is in.
    table: str = ""
    # For a "detail", the rope_type of the scaling that it is in.
    kind: Any = None

    @property
    def key(self) -> str:
        return dotted(self.path).rpartition(".")[2]

    @property
    def origin(self) -> Origin:
        return Origin(dotted(self.path), self.value)

    def __str__(self) -> str:
        return f"{dotted(self.path)} is {reprlib.repr(self.value)}"


def position_entries(part: Part, request: Request) -> list[Entry]:
    own = _without_replaced_scaling(part.keys, request)
    entries = list(_entries(part, own, part.path, request))
    # Some types save their default base beside the table that holds the real one.
    default = declared_keys(part.model_type).get("rope_theta")
    stale = Origin(dotted((*part.path, "rope_theta")), default)
    if sum(entry.meaning == "base" for entry in entries) > 1:
        entries = [entry for entry in entries if entry.origin != stale]
    entries += _buried_entries(part)
    while part.is_text_model and part.wrapper:
        part = part.wrapper
        used = declared_keys(part.model_type) if is_wrapper(part.model_type) else ()
        keys = {key: value for key, value in part.keys.items() if key not in used}
        found = _entries(part, keys, part.path, request)
        entries += [replace(entry, is_own=False) for entry in found]
    if len(entries) > MAX_ENTRIES:
        raise request.refusal(f"has over {MAX_ENTRIES} position keys; check the file")
    return entries


def _without_replaced_scaling(keys: Keys, request: Request) -> Keys:
    """As in transformers, rope_scaling replaces the whole scaling in rope_parameters."""
    scaling, parameters = (keys.get(name) for name in names.SCALING_TABLES)
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return keys
    is_flat = not any(isinstance(value, dict) for value in scaling.values())
    for path, value in walk(parameters):
        *tables, key = path
        is_replaced = (
            (is_flat and tables != [SLIDING]) or (tables and tables[0] in scaling)
        ) and not isinstance(value, dict)
        if is_replaced and isinstance(key, str) and key not in CARRIED_OVER:
            keys = edited(keys, ("rope_parameters", *path), None)
            if value not in ("default", scaling.get(key)) and key != "type":
                request.note("rope_scaling replaces the scaling in rope_parameters")
    return keys


def own_table(entries: list[Entry], part: Part) -> Keys:
    """The part's rope_scaling and rope_parameters as one table, less any by layer type."""
    table: Keys = {}
    scaling, parameters = ((*part.path, name) for name in names.SCALING_TABLES)
    flat = [entry for entry in entries if entry.is_own and not entry.table]
    # Beside rope_scaling, rope_parameters only supplies what no other key states.
    elsewhere = {entry.key for entry in flat if entry.path[:-1] != parameters}
    for entry in flat:
        place = entry.path[: len(part.path) + 1]
        is_outranked = part.keys.get("rope_scaling") and entry.key in elsewhere
        if place == scaling or (place == parameters and not is_outranked):
            is_whole = entry.meaning == "scaling"
            table |= entry.stated if is_whole else {entry.key: entry.value}
    return table


def _children(keys: Keys, path: KeyPath) -> list[Entry]:
    return [Entry((*path, k), value) for k, value in keys.items() if value is not None]


def _entries(
    part: Part, keys: Keys, path: KeyPath, request: Request
) -> Iterator[Entry]:
    scaling: list[Entry] = []
    for entry in _children(keys, path):
        key, value = entry.key, entry.value
        if key in names.SCALING_TABLES:
            table = request.checked(dotted(entry.path), value or {}, Keys)
            for inner in _children(table, entry.path):
                if isinstance(inner.value, dict):
                    found = _scaling(part, _children(inner.value, inner.path), request)
                    yield from (replace(each, table=inner.key) for each in found)
                else:
                    scaling.append(inner)
        elif key == names.TRAINED_LENGTH:
            scaling.append(entry)
        elif key in names.ATTENTION_TABLES and isinstance(value, dict):
            yield from _entries(part, value, entry.path, request)
        elif table := _other_scaling(entry, keys):
            yield replace(entry, meaning="scaling", stated=table)
        elif key == "qk_rope_head_dim" and (not value or keys.get("use_mla") is False):
            continue  # Models that can do without MLA leave the key in.
        elif names.bears_on_positions(key):
            yield _with_meaning(entry, request)
    yield from _scaling(part, scaling, request)


def _other_scaling(entry: Entry, keys: Keys) -> Keys:
    """Mistral's and Nomic's ways to state a scaling, in transformers' spelling."""
    if entry.key == "yarn" and isinstance(entry.value, dict) and entry.value:
        table = {names.YARN_KEYS.get(k) or k: value for k, value in entry.value.items()}
        return table | {"rope_type": "yarn"}
    if entry.key == "rotary_scaling_factor" and entry.value not in (0, 1):
        trained = {names.TRAINED_LENGTH: keys.get("max_trained_positions", 2048)}
        return {"rope_type": "dynamic", "factor": entry.value} | trained
    return {}


def _scaling(part: Part, found: list[Entry], request: Request) -> Iterator[Entry]:
    """The keys of one scaling, which a file may spread over several tables."""
    aliases = (
        names.TOWER_ALIASES if part.record.is_vision_tower else names.SCALING_ALIASES
    )
    kinds = [
        replace(entry, stated=aliases.get(str(entry.value), entry.value))
        for entry in found
        if entry.key in names.SCALING_KIND
    ]
    # A table may say "default" in one spelling, and name its scaling in the other.
    kinds = [entry for entry in kinds if entry.stated != "default"]
    kind = kinds[0].stated if kinds else "default"
    first = {"rope_type": kinds[0]} if kinds else {}
    details = []
    for entry in found:
        if entry.key not in names.SCALING_KIND:
            entry = _with_meaning(entry, request)
            if entry.meaning != "unknown":
                yield entry
            else:
                detail = replace(entry, meaning="detail", stated=entry.value, kind=kind)
                details.append(detail)
    for entry in kinds + details:
        other = first.setdefault("rope_type" if entry in kinds else entry.key, entry)
        if other.stated != entry.stated:
            raise request.refusal(f"{other}, but {entry}; remove the wrong one")
    if kinds:
        table = {key: entry.stated for key, entry in first.items()}
        yield Entry(kinds[0].path[:-1], table, "scaling", table)
    yield from details


def _with_meaning(entry: Entry, request: Request) -> Entry:
    key, value = entry.key, entry.value
    for meaning, (keys, annotation) in MEANINGS.items():
        if key in keys:
            # A value that does not fit is only a fault if some code reads it.
            with suppress(InputError):
                stated = request.checked(dotted(entry.path), value, annotation)
                return replace(entry, meaning=meaning, stated=stated)
    if key in names.EMBEDDING_KIND and str(value) in names.KINDS_INTERLEAVE:
        stated = names.KINDS_INTERLEAVE[value]
        return replace(entry, meaning="is_interleaved", stated=stated)
    if key in names.EMBEDDING_KIND:
        has_rope = bool(names.ROPE_WORD.search(str(value)))
        return replace(entry, meaning="has_rope", stated=has_rope)
    if key in names.TURNS_ROPE_ON + names.TURNS_ROPE_OFF and value in (True, False):
        has_rope = value == (key in names.TURNS_ROPE_ON)
        return replace(entry, meaning="has_rope", stated=has_rope)
    return entry


def _buried_entries(part: Part) -> Iterator[Entry]:
    """Position keys in other tables, where nothing says which layers they are for."""
    read = (*built_parts(part.model_type), *names.ATTENTION_TABLES)
    found = [(path, value) for path, value in walk(part.keys) if len(path) > 1]
    models = {path[:-1] for path, _ in found if path[-1] == "model_type"}
    for path, value in found:
        *tables, key = map(str, path)
        is_elsewhere = any(path[:end] in models for end in range(len(path))) or any(
            names.bears_on_positions(name) or names.OTHER_PART.search(name)
            for name in tables
        )
        is_buried = tables[0] not in read and not is_elsewhere
        if is_buried and value is not None and names.bears_on_positions(key):
            yield Entry((*part.path, *path), value, is_own=False)
