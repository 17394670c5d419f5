"""How a checkpoint rotates: the one reading that `add`, `audit` and `run` share.

    >>> checkpoint = read_checkpoint({"model_type": "llama", "rope_theta": 5e5})
    >>> group = checkpoint.group_of(0)
    >>> group.spec.base, str(group.origins["base"]), str(group.origins["head_dim"])
    (500000.0, 'rope_theta', 'the default in transformers')

1. Find the text model in the file, and list its position keys (`keys/`).
2. Have one implementation say how its layers rotate (`readers/`, with `model_types/`).
3. Follow the keys that only some other implementation reads (`keys/evidence.py`).
4. Group the layers that rotate alike, and make each group's spec (`specs/`).
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ropegen.config.schema import spell
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.errors import InputError
from ropegen.models import readers
from ropegen.models.flags import Flags
from ropegen.models.keys.entries import position_entries
from ropegen.models.keys.evidence import Evidence
from ropegen.models.keys.parts import Part, find_part
from ropegen.models.keys.paths import Keys, edited, matches, walk
from ropegen.models.keys.sizes import head_origin
from ropegen.models.keys.spellings import CONTEXT, TRAINED_LENGTH
from ropegen.models.layers import SLIDING, Base, LayerRope, Origin, Reading
from ropegen.models.quiet import quietly
from ropegen.models.readers.from_ports import Ports
from ropegen.models.request import NoRope, Request
from ropegen.models.source import Source, as_source
from ropegen.models.specs.layer_spec import layer_spec
from ropegen.models.specs.scalings import reach, softmax_factor

__all__ = ["Checkpoint", "LayerGroup", "NoRope", "Origin", "read_checkpoint"]

STATED_VALUES = ("head_dim", "rotary_dim", "base", "layout", "scaling")
YARN_ORIGINS = YARN_FLAG, ADAPTERS_YARN = "--yarn", "the adapter's record of --yarn"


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
    # The keys that stand because the port in use reads them.
    port_keys: list[str]

    @property
    def yarn(self) -> Origin | None:
        """The flag, or the adapter's record of it, that has extended the model."""
        origins = (group.origins["scaling"] for group in self.groups.values())
        return next((origin for origin in origins if origin.key in YARN_ORIGINS), None)

    def group_of(self, layer: int) -> LayerGroup | None:
        """None if that layer has no RoPE."""
        groups = list(self.groups.values())
        if len(groups) == 1 and not groups[0].layers:  # The file does not count them.
            return groups[0]
        return next((group for group in groups if layer in group.layers), None)


def read_checkpoint(
    model: str | Path | Keys | Source,
    flags: Flags = Flags(),  # noqa: B008 (it is frozen)
) -> Checkpoint:
    """Raises InputError, such as NoRope."""
    request = Request(as_source(model), flags)
    with quietly():
        file = _without_ignored(request)
        part = find_part(file, request)
        entries = position_entries(part, request)
        ports = Ports(part, file, entries, request)
        reading = readers.read(part, entries, ports, request)
        evidence = Evidence(part, entries, reading, ports, request)
        layers = evidence.settled_layers()
    groups = _groups(_with_flags(layers, request), part, reading, request)
    return Checkpoint(
        request.source,
        part.model_type,
        part.path,
        reading.library,
        groups,
        reading.layer_count,
        request.notes,
        evidence.port_keys,
    )


def _without_ignored(request: Request) -> Keys:
    file, flags = request.source.keys, request.flags
    for name in flags.ignore + flags.follow:
        paths = [path for path, _ in walk(request.source.keys) if matches(name, path)]
        flag = "--ignore" if name in flags.ignore else "--follow"
        if not paths:
            raise request.refusal(f"{flag}: there is no key {name!r}; check it")
        for path in paths if name in flags.ignore else []:
            file = edited(file, path, None)
    return file


def _with_flags(layers: list[LayerRope], request: Request) -> list[LayerRope]:
    for name in STATED_VALUES:
        if value := getattr(request.flags, name, None):
            given = {"columns" if name == "rotary_dim" else name: value}
            origin = Origin(spell(name), value)
            layers = [replace(lay, **given).with_origin(origin, name) for lay in layers]
    if factor := request.flags.yarn:
        return _with_yarn(layers, Origin(YARN_FLAG, factor), request)
    factor = request.source.yarn
    in_the_file = [lay.scaling.get("factor") for lay in layers if lay.kind == "yarn"]
    if factor and factor not in in_the_file:
        return _with_yarn(layers, Origin(ADAPTERS_YARN, factor), request)
    return layers


def _with_yarn(
    layers: list[LayerRope], origin: Origin, request: Request
) -> list[LayerRope]:
    """As in transformers, sliding layers that have a RoPE of their own stay as they are."""
    is_one_rope = all(
        layer.base == layers[0].base and not layer.table for layer in layers
    )
    extended = [layer for layer in layers if is_one_rope or layer.layer_type != SLIDING]
    if not extended or any(layer.scaling or layer.ladder for layer in layers):
        remedy = "drop the flag" if origin.key == YARN_FLAG else "check its base model"
        raise request.refusal(
            f"{origin}: this model already has a scaling, or no layer that YaRN could "
            f"extend; {remedy}"
        )
    trained = {TRAINED_LENGTH: layers[0].context}
    yarn = {"rope_type": "yarn", "factor": origin.value} | trained
    kept = [lay for lay in layers if not is_one_rope and lay.layer_type == SLIDING]
    return kept + [
        replace(lay, scaling=yarn).with_origin(origin, "scaling") for lay in extended
    ]


def _groups(
    layers: list[LayerRope], part: Part, reading: Reading, request: Request
) -> dict[str, LayerGroup]:
    named = _named(layers, request)
    reaches = [reach(members[0], request) for members in named.values()]
    longest = max(filter(None, reaches), default=None)
    max_len = request.flags.max_len or longest
    if max_len is None or max_len > POSITION_LIMIT:
        problem = "is past the limit of 2**24" if max_len else "is missing"
        raise request.refusal(f"{CONTEXT}: {problem}; pass --max-len")
    groups = {}
    for name, members in named.items():
        layer = members[0]
        spec = layer_spec(layer, max_len, part.record, request)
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
    if longest and max_len > longest:
        _note_overreach(layers, math.ceil(max_len / longest), longest, part, request)
    return groups


def _named(layers: list[LayerRope], request: Request) -> dict[str, list[LayerRope]]:
    """Group the layers by table, or failing that, by type, by base, or by number."""
    bases = [request.checked("rope_theta", layer.base, Base) for layer in layers]
    distinct = [a for i, a in enumerate(layers) if layers.index(a) == i]
    namings = (
        [layer.table for layer in layers],
        [layer.layer_type for layer in layers],
        [f"theta_{base:.0f}" for base in bases],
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


def _note_overreach(
    layers: list[LayerRope], factor: int, longest: int, part: Part, request: Request
) -> None:
    """Images have no trained length, and dynamic scaling does follow --max-len."""
    is_dynamic = any(
        lay.kind == "dynamic" and "alpha" not in lay.scaling for lay in layers
    )
    if is_dynamic or part.record.is_vision_tower or "axes_dims" in layers[0].ladder:
        return
    note = f"--max-len extends nothing: the model is made for {longest} positions"
    with suppress(InputError):  # The flag is only offered if it would work.
        trial = replace(request, notes=[])
        extended = _with_yarn(layers, Origin(YARN_FLAG, factor), trial)
        layer_spec(extended[-1], 1, part.record, trial)
        note += f"; to stretch its frequencies, pass --yarn {factor}"
    request.note(note)
