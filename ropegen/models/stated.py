"""Sorts every key in a file that bears on positions by what it states."""

import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import StrictBool

from ropegen.config.schema import spell
from ropegen.models import position_keys as names
from ropegen.models.normalising import declared_keys
from ropegen.models.parts import Part, built_parts, is_wrapper
from ropegen.models.request import Request
from ropegen.models.rotation import Base, Count, Fraction

CONTEXT = "max_position_embeddings"
# Mistral's params.json has a `yarn` table, with names of its own.
YARN_TABLE_KEYS = {
    "beta": "beta_fast",
    "alpha": "beta_slow",
    "apply_scale": "apply_yarn_scaling",
}
SCALING_ALIASES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn"}


@dataclass(frozen=True)
class Entry:
    """A key, by its path in the file, and its value."""

    path: str
    value: Any

    @property
    def key(self) -> str:
        return self.path.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.path} is {reprlib.repr(self.value)}"


@dataclass(frozen=True)
class Stated:
    """What the file says, apart from what any library makes of it."""

    base: Entry | None
    # Whether any key or table gives a base, even one that `--base` replaces.
    has_base: bool
    local_base: Entry | None
    # A base for each layer, with 0 for no rotation.
    layer_bases: Entry | None
    rotated_fraction: Entry | None
    rotated_columns: Entry | None
    # The width of the slice that multi-head latent attention rotates.
    rotated_slice: Entry | None
    # Its value is "half" or "interleaved".
    layout: Entry | None
    # All the scaling tables as one, in transformers' spelling.
    scaling: dict[str, Any]
    # The tables that are for one layer type each.
    layer_tables: list[Entry]
    # Hidden size, heads, head width and context, under their standard names.
    sizes: dict[str, Any]
    # Position keys with no meaning that is common to all models.
    others: list[Entry]


@dataclass
class _Sorter:
    """Gathers entries under what they state."""

    request: Request
    by_meaning: dict[str, list[Entry]] = field(
        default_factory=lambda: defaultdict(list)
    )
    scaling: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))

    def add(self, entry: Entry) -> None:
        key, value = entry.key, entry.value
        if key in names.SCALING_TABLES:
            table = self.request.checked(entry.path, value or {}, dict[str, Any])
            for inner in _entries(table, f"{entry.path}."):
                self._add_from_scaling_table(inner)
        elif key == "yarn" and isinstance(value, dict) and value:
            self.scaling["rope_type"].append(Entry(entry.path, "yarn"))
            for inner in _entries(value, f"{entry.path}."):
                self.scaling[YARN_TABLE_KEYS.get(inner.key, inner.key)].append(inner)
        elif key in (*names.MROPE, "original_max_position_embeddings"):
            self.scaling[key].append(entry)
        else:
            meaning, entry = self._meaning(entry)
            self.by_meaning[meaning].append(entry)

    def _add_from_scaling_table(self, entry: Entry) -> None:
        meaning, checked = self._meaning(entry)
        if isinstance(entry.value, dict):
            self.by_meaning["layer_tables"].append(entry)
        elif meaning != "others":
            self.by_meaning[meaning].append(checked)
            if entry.key in ("rope_theta", "partial_rotary_factor"):
                self.scaling[entry.key] = [checked]
        elif entry.key in ("type", "rope_type"):
            kind = SCALING_ALIASES.get(str(entry.value), entry.value)
            self.scaling["rope_type"].append(replace(entry, value=kind))
        else:
            self.scaling[entry.key].append(entry)

    def _meaning(self, entry: Entry) -> tuple[str, Entry]:
        key, value = entry.key, entry.value
        numbers = {
            "base": (names.BASE, Base),
            "local_base": (names.LOCAL_BASE, Base),
            "rotated_fraction": (names.ROTATED_FRACTION, Fraction),
            "rotated_columns": (names.ROTATED_COLUMNS, Count),
            "rotated_slice": (("qk_rope_head_dim",), Count),
        }
        for meaning, (keys, annotation) in numbers.items():
            if key in keys and not isinstance(value, list):
                value = self.request.checked(entry.path, value, annotation)
                return meaning, replace(entry, value=value)
        if key == "layer_rope_theta" and value:
            bases = self.request.checked(entry.path, value, list[Base | Literal[0]])
            return "layer_bases", replace(entry, value=bases)
        if key in names.IS_INTERLEAVED + names.IS_HALF:
            is_set = self.request.checked(entry.path, value, StrictBool)
            layout = "half" if is_set == (key in names.IS_HALF) else "interleaved"
            return "layout", replace(entry, value=layout)
        if key in names.EMBEDDING_KIND and str(value) in names.KIND_LAYOUTS:
            return "layout", replace(entry, value=names.KIND_LAYOUTS[value])
        return "others", entry

    def settled(self, meaning: str, flag: str) -> Entry | None:
        """The entry that states `meaning`; None if none does, or a flag replaces it."""
        entries = self.by_meaning[meaning]
        if (given := getattr(self.request.flags, flag)) is None:
            return _agreed(entries, self.request, f", or pass {spell(flag)}")
        for entry in entries:
            if entry.value != given:
                self.request.note(f"{spell(flag)} replaces {entry.path}")
        return None

    def merged_scaling(self) -> dict[str, Any]:
        kinds = self.scaling["rope_type"]
        # A scaling is often pasted in beside the "default" that transformers saved.
        self.scaling["rope_type"] = [e for e in kinds if e.value != "default"] or kinds
        agreed = {k: _agreed(found, self.request) for k, found in self.scaling.items()}
        return {key: entry.value for key, entry in agreed.items() if entry}


def read_stated(part: Part, request: Request) -> Stated:
    sorter = _Sorter(request)
    # Some types save their default base beside the table that holds the real one.
    default_base = Entry(
        f"{part.prefix}rope_theta", declared_keys(part.model_type).get("rope_theta")
    )
    for entry in [*_position_entries(part.keys, part.prefix), *_wrappers_entries(part)]:
        if entry != default_base:
            sorter.add(entry)
    return Stated(
        base=sorter.settled("base", "base"),
        has_base=bool(sorter.by_meaning["base"] or sorter.by_meaning["layer_tables"]),
        local_base=sorter.settled("local_base", "base"),
        layer_bases=sorter.settled("layer_bases", "base"),
        rotated_fraction=sorter.settled("rotated_fraction", "rotary_dim"),
        rotated_columns=sorter.settled("rotated_columns", "rotary_dim"),
        rotated_slice=sorter.settled("rotated_slice", "head_dim"),
        layout=sorter.settled("layout", "layout"),
        scaling=sorter.merged_scaling(),
        layer_tables=sorter.by_meaning["layer_tables"],
        sizes=_sizes(part),
        others=[*sorter.by_meaning["others"], *_buried_entries(part)],
    )


def _agreed(entries: list[Entry], request: Request, or_else: str = "") -> Entry | None:
    for other in entries[1:]:
        if other.value != entries[0].value:
            raise request.refusal(
                f"{entries[0]}, but {other}; remove the wrong one{or_else}"
            )
    return entries[0] if entries else None


def _entries(keys: dict[str, Any], prefix: str) -> Iterator[Entry]:
    return (Entry(prefix + k, value) for k, value in keys.items() if value is not None)


def _position_entries(keys: dict[str, Any], prefix: str) -> Iterator[Entry]:
    for entry in _entries(keys, prefix):
        if entry.key in names.ATTENTION_TABLES and isinstance(entry.value, dict):
            yield from _position_entries(entry.value, f"{entry.path}.")
        elif entry.key == "qk_rope_head_dim":
            # Models that can do without MLA leave the key in, or set it to 0.
            if entry.value != 0 and keys.get("use_mla") is not False:
                yield entry
        elif names.bears_on_positions(entry.key):
            yield entry


def _wrappers_entries(part: Part) -> Iterator[Entry]:
    """The position keys beside a text model, less those that a wrapper has a use for."""
    while part.is_text_model and part.wrapper:
        part = part.wrapper
        own = declared_keys(part.model_type) if is_wrapper(part.model_type) else ()
        entries = _position_entries(part.keys, part.prefix)
        yield from (entry for entry in entries if entry.key not in own)


def _buried_entries(part: Part) -> Iterator[Entry]:
    """Position keys in other tables, where nothing says which layers they are for."""

    def search(entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            value = entry.value
            if names.bears_on_positions(entry.key):
                yield entry
            elif names.OTHER_PART.search(entry.key):
                continue
            elif isinstance(value, list):
                tables = {str(i): v for i, v in enumerate(value) if isinstance(v, dict)}
                yield from search(_entries(tables, f"{entry.path}."))
            elif isinstance(value, dict) and not value.get("model_type"):
                yield from search(_entries(value, f"{entry.path}."))

    parts = built_parts(part.model_type)
    return search(
        entry
        for entry in _entries(part.keys, part.prefix)
        if entry.key not in (*parts, *names.ATTENTION_TABLES)
        and not names.bears_on_positions(entry.key)
    )


def _sizes(part: Part) -> dict[str, Any]:
    declared = declared_keys(part.model_type)
    sizes = {}
    for size, aliases in names.SIZES.items():
        # A type that declares an alias gives it its own meaning.
        keys = [size, *(alias for alias in aliases if alias not in declared)]
        if values := [part.keys[k] for k in keys if part.keys.get(k) is not None]:
            sizes[size] = values[0]
    if not (part.is_text_model and part.wrapper):
        return sizes
    outer = _sizes(part.wrapper)
    # Without heads beside it, a wrapper's hidden_size is that of its projector.
    shared = list(outer) if "num_attention_heads" in outer else [CONTEXT]
    return {size: outer[size] for size in shared if size in outer} | sizes
