"""How a checkpoint rotates: the one reading that `add`, `audit` and `run` share.

    >>> checkpoint = read_checkpoint({"model_type": "llama", "rope_theta": 5e5})
    >>> group = checkpoint.group_of(0)
    >>> group.spec.base, str(group.origins["base"]), str(group.origins["head_dim"])
    (500000.0, 'rope_theta', 'the default in transformers')

The steps: find the text model in the file, and list its position keys (`keys/`); have
one implementation say how its layers rotate (`readers/`, with `model_types/`); follow the keys
that only some other implementation reads (`keys/evidence.py`); make the specs (`specs/`).
"""

import math
import reprlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ropegen.config.schema import spell
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.models.flags import Flags
from ropegen.models.keys.entries import Entry, position_entries
from ropegen.models.keys.evidence import Evidence
from ropegen.models.keys.parts import Part, find_part
from ropegen.models.keys.paths import Keys, edited, matches, walk
from ropegen.models.keys.sizes import head_origin
from ropegen.models.keys.spellings import CONTEXT, TRAINED_LENGTH
from ropegen.models.layers import SLIDING, LayerRope, Origin, Reading
from ropegen.models.model_types.table import MODEL_TYPES
from ropegen.models.quiet import quietly
from ropegen.models.readers import from_diffusers, from_flags, from_transformers
from ropegen.models.readers.from_ports import Ports
from ropegen.models.request import WRITE_IT_YOURSELF, NoRope, Request
from ropegen.models.source import Source, load
from ropegen.models.specs.layer_spec import layer_spec
from ropegen.models.specs.scalings import length_note, reach, softmax_factor
from ropegen.ports.libraries import NotBuilt

__all__ = ["Checkpoint", "LayerGroup", "NoRope", "Origin", "read_checkpoint"]

STATED_VALUES = ("head_dim", "rotary_dim", "base", "layout", "scaling")


@dataclass(frozen=True)
class LayerGroup:
    """Layers that rotate alike."""

    spec: Spec
    layers: tuple[int, ...]
    # What the model multiplies its softmax scale by, as part of its scaling.
    softmax_factor: float
    # The model's max_position_embeddings.
    context: int | None
    # The rotation as a table of transformers' rope_parameters.
    parameters: dict[str, Any]
    # For each of `STATED_VALUES`.
    origins: dict[str, Origin]


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    # The text model's type, and the keys that lead to its table in the file.
    model_type: str | None
    text_path: tuple[str, ...]
    # Whose code gave the reading; None if the file's keys and the flags did.
    library: str | None
    # By layer type. A model with one rotation leaves the name empty.
    groups: dict[str, LayerGroup]
    layer_count: int | None
    notes: list[str]

    def group_of(self, layer: int) -> LayerGroup | None:
        """None if that layer has no RoPE."""
        groups = list(self.groups.values())
        if len(groups) == 1 and not groups[0].layers:  # The file does not count them.
            return groups[0]
        return next((group for group in groups if layer in group.layers), None)


def read_checkpoint(
    model: str | Path | Keys | Source,
    flags: Flags = Flags(),  # noqa: B008 (it is frozen)
    *,
    label: str = "config.json",
) -> Checkpoint:
    """`model` is what `add` takes, or a file's keys. Raises InputError, such as NoRope."""
    if isinstance(model, dict):
        model = Source(label, label, model)
    request = Request(model if isinstance(model, Source) else load(str(model)), flags)
    with quietly():
        file = _without_ignored(request)
        part = find_part(file, request)
        entries = position_entries(part, request)
        ports = Ports(part, file, entries, request)
        reading = _read(part, entries, ports, request)
        layers = Evidence(part, entries, reading, ports, request).settled_layers()
    groups = _groups(_with_flags(layers, request), part, reading, request)
    depth, notes = reading.layer_count, request.notes
    return Checkpoint(
        request.source,
        part.model_type,
        part.path,
        reading.library,
        groups,
        depth,
        notes,
    )


def _without_ignored(request: Request) -> Keys:
    file = request.source.keys
    for flag in ("ignore", "follow"):
        for name in getattr(request.flags, flag):
            paths = [
                path for path, _ in walk(request.source.keys) if matches(name, path)
            ]
            if not paths:
                raise request.refusal(f"--{flag}: there is no key {name!r}; check it")
            for path in paths if flag == "ignore" else []:
                file = edited(file, path, None)
    return file


def _read(part: Part, entries: list[Entry], ports: Ports, request: Request) -> Reading:
    record, name = part.record, reprlib.repr(part.model_type)
    if not record.has_rope:
        raise request.no_rope(f"model_type is {name}")
    if record.obstacle:
        raise request.refusal(
            f"model_type: {name} {record.obstacle}; {WRITE_IT_YOURSELF}"
        )
    if record.diffusion:
        return from_diffusers.read(part, record.diffusion, entries, request)
    has_axes = any(entry.meaning == "axes_dims" for entry in entries)
    is_diffusers = part.keys.keys() & {
        "_class_name",
        "_diffusers_version",
        "in_channels",
    }
    if is_diffusers and not (has_axes or part.keys.get("model_type") or part.wrapper):
        classes = ", ".join(name for name, r in MODEL_TYPES.items() if r.diffusion)
        raise request.refusal(
            f"_class_name: ropegen does not know how this diffusers model rotates; pass the folder of a "
            f"pipeline's transformer, or --model-type with a class that rotates the same "
            f"way ({classes}); else write the variant's table yourself, with axes_dims"
        )
    request.note(record.note)
    if reading := from_transformers.read(part, entries, request):
        return reading
    if part.is_vision_tower:
        raise request.refusal(
            f"model_type: ropegen does not know how the vision tower {name} shares its "
            "pairs between rows and columns; pass --model-type with one that rotates the "
            "same way, such as qwen2_5_vl_vision or pixtral, or write the variant's "
            "table yourself, with axes_dims"
        )
    try:
        return ports.read()
    except NotBuilt as reason:
        return from_flags.read(part, entries, request, str(reason))


def _with_flags(layers: list[LayerRope], request: Request) -> list[LayerRope]:
    flags, changed = request.flags, []
    given = {name: v for name in STATED_VALUES if (v := getattr(flags, name, None))}
    origins = {name: Origin(spell(name), value) for name, value in given.items()}
    given = {
        "columns" if name == "rotary_dim" else name: v for name, v in given.items()
    }
    if flags.yarn and any(layer.scaling or layer.ladder for layer in layers):
        raise request.refusal(
            "--yarn: this model already has a scaling, or frequencies that YaRN cannot "
            "stretch; drop the flag"
        )
    for layer in layers:
        layer = replace(layer, origins=layer.origins | origins, **given)
        # As in transformers, sliding layers with a RoPE of their own see no long text.
        has_own = layer.table or any(other.base != layer.base for other in layers)
        if flags.yarn and not (layer.layer_type == SLIDING and has_own):
            yarn = {
                "rope_type": "yarn",
                "factor": flags.yarn,
                TRAINED_LENGTH: layer.context,
            }
            layer = replace(layer, scaling=yarn)
            layer = layer.with_origin(Origin("--yarn", flags.yarn), "scaling")
        changed.append(layer)
    return changed


def _groups(
    layers: list[LayerRope], part: Part, reading: Reading, request: Request
) -> dict[str, LayerGroup]:
    named = _named(layers)
    reaches = [reach(members[0], request) for members in named.values()]
    longest = max(filter(None, reaches), default=None)
    max_len = request.flags.max_len or longest
    if max_len is None or max_len > POSITION_LIMIT:
        problem = (
            "is missing" if max_len is None else f"{max_len} is past the limit of 2**24"
        )
        raise request.refusal(f"{CONTEXT}: {problem}; pass --max-len")
    groups = {}
    for name, members in named.items():
        layer = members[0]
        spec = layer_spec(layer, max_len, part.record, request)
        request.note(length_note(spec))
        if origin := head_origin(part, layer.head_dim):
            layer = layer.with_origin(origin, "head_dim")
        layer = layer.with_origin(Origin(None, None, reading.library), *STATED_VALUES)
        groups[name] = LayerGroup(
            spec,
            tuple(each.index for each in members if each.index is not None),
            softmax_factor(layer, spec),
            layer.context,
            _parameters(layer),
            {key: layer.origins[key] for key in STATED_VALUES},
        )
    specs = [group.spec for group in groups.values()]
    if (
        longest
        and max_len > longest
        and all(spec.axes_dims is None for spec in specs)
        and not part.record.is_vision_tower
    ):
        request.note(_overreach_note(layers, max_len, longest))
    return groups


def _named(layers: list[LayerRope]) -> dict[str, list[LayerRope]]:
    """Group the layers by table, or failing that, by type, by base, or by number."""
    distinct = [a for i, a in enumerate(layers) if layers.index(a) == i]
    namings = (
        [layer.table for layer in layers],
        [layer.layer_type for layer in layers],
        [f"theta_{layer.base:.0f}" if layer.base else "" for layer in layers],
        [f"layer_{distinct.index(layer)}" for layer in layers],
    )
    for names in namings:
        named: dict[str, list[LayerRope]] = {name: [] for name in sorted(names)}
        for name, layer in zip(names, layers, strict=True):
            named[name].append(layer)
        if all(layer == members[0] for members in named.values() for layer in members):
            break
    return named


def _parameters(layer: LayerRope) -> Keys:
    table = {"rope_type": "default", "rope_theta": layer.base} | layer.scaling
    if layer.rotary_dim != layer.head_dim:
        share = layer.columns / layer.head_dim if layer.columns else layer.share
        table["partial_rotary_factor"] = share
    if layer.sections:
        table["mrope_section"] = list(layer.sections)
    return table | ({"mrope_interleaved": True} if layer.axes == "interleaved" else {})


def _overreach_note(layers: list[LayerRope], max_len: int, longest: int) -> str:
    if any(
        layer.kind == "dynamic" and "alpha" not in layer.scaling for layer in layers
    ):
        return ""
    note = (
        f"--max-len {max_len} extends nothing: the model was trained for {longest} "
        "positions, and its frequencies stay the same"
    )
    if any(layer.scaling or layer.ladder for layer in layers):
        return note
    return f"{note}; to stretch them, pass --yarn {math.ceil(max_len / longest)}"
