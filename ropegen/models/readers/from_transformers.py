"""Reads a model whose type transformers knows, as transformers' code would."""

import reprlib
from dataclasses import replace
from typing import Any

from ropegen.config.spec import DEFAULT_BASE
from ropegen.models.keys import spellings as names
from ropegen.models.keys.entries import Entry, own_table
from ropegen.models.keys.parts import Part
from ropegen.models.keys.paths import Keys, dotted, walk
from ropegen.models.keys.sizes import size_entries, stated_head_dim
from ropegen.models.keys.spellings import TRAINED_LENGTH
from ropegen.models.keys.transformers_config import config_class, declared_keys
from ropegen.models.layers import Count, LayerCount, LayerRope, Reading, Share
from ropegen.models.model_types.record import LayerRule, ModelType
from ropegen.models.request import WRITE_IT_YOURSELF, Request
from ropegen.models.specs.scalings import standard_part

LIBRARY = "transformers"
WITHOUT_ATTENTION = ("linear_attention", "conv", "mamba", "recurrent")
# Patches along one side of an image. Larger images work too.
TOWER_CONTEXT = 1024


def read(part: Part, entries: list[Entry], request: Request) -> Reading | None:
    """None if transformers does not know the type, or we have not read its code."""
    if config_class(part.model_type) is None:
        return None
    config = replace(part, keys=_standard_keys(part, entries, request)).config(request)
    record, rule = part.record, part.record.rotates
    if record.layout is None:
        _check_for_rope(config, request)
        return None
    _check_layout(part, entries, request)
    depth = getattr(config, record.depth_key, None)
    depth = request.checked(record.depth_key, depth, LayerCount | None)
    layer_types = dict(enumerate(getattr(config, "layer_types", None) or []))
    tables = _tables(config, record, entries, request)
    layers = []
    for index in range(depth or 1):
        layer_type = layer_types.get(index, "")
        name = "" if "" in tables else record.table_of(layer_type)
        if layer_type in WITHOUT_ATTENTION or name not in tables:
            continue
        if rule is None or _holds(rule, config, index):
            own = config.per_layer_config[index] if config.is_heterogeneous else config
            layer = _layer(own, tables[name], name, record, request)
            layer = replace(layer, index=depth and index, layer_type=layer_type)
            layers.append(record.layer_changes(layer, config, part.keys))
    if not layers:
        key = rule.key if rule else "layer_types"
        raise request.no_rope(f"{key} is {reprlib.repr(getattr(config, key, None))}")
    return Reading(layers, depth, LIBRARY, config)


def _check_layout(part: Part, entries: list[Entry], request: Request) -> None:
    is_stated = any(e.meaning in ("is_interleaved", "is_half") for e in entries)
    is_doubtful = part.has_metas_keys and part.record.layout == "half"
    if is_doubtful and not (is_stated or request.flags.layout):
        raise request.refusal(
            "dim and n_heads are Meta's keys, whose code pairs neighbouring columns, "
            f"unlike transformers' {part.model_type}; pass --layout interleaved, or "
            "--layout half if the weights were reordered for transformers"
        )


def _holds(rule: LayerRule, config: Any, index: int) -> bool:
    try:
        return bool(rule.holds(getattr(config, rule.key), index, config))
    except IndexError:  # A list for each layer may be shorter than the model.
        return False


def _own_head_width(part: Part, request: Request) -> Keys:
    """A stand-in's default width says nothing of this model's heads."""
    if (head_dim := stated_head_dim(part, request)) is None:
        return {}
    return {"qk_rope_head_dim" if part.record.rotates_slice else "head_dim": head_dim}


def _standard_keys(part: Part, entries: list[Entry], request: Request) -> Keys:
    """The part's keys, with one scaling table and the sizes under their usual names."""
    keys = part.keys | {size: e.value for size, e in size_entries(part).items()}
    if part.is_stand_in and not part.record.is_vision_tower:
        keys = _own_head_width(part, request) | keys
    table = own_table(entries, part)
    if TRAINED_LENGTH in table and TRAINED_LENGTH in declared_keys(part.model_type):
        # Else the type's default would replace the one in the table.
        keys[TRAINED_LENGTH] = table[TRAINED_LENGTH]
    if any(entry.table for entry in entries if entry.is_own) or not table:
        return keys
    is_newer = keys.get("rope_parameters") and not keys.get("rope_scaling")
    keys = {key: keys[key] for key in keys if key not in names.SCALING_TABLES}
    return keys | {"rope_parameters" if is_newer else "rope_scaling": table}


def _tables(
    config: Any, record: ModelType, entries: list[Entry], request: Request
) -> dict[str, Any]:
    """rope_parameters by layer type, or under "" if one table serves all."""
    if base := record.fixed_base:
        return {"": {"rope_theta": getattr(config, str(base), base)}}
    parameters = getattr(config, "rope_parameters", None) or {}
    tables = {k: v for k, v in parameters.items() if isinstance(v, dict)}
    used = set(map(record.table_of, getattr(config, "layer_types", None) or []))
    for entry in entries:
        if entry.table and entry.is_own and not (used and entry.table in tables):
            raise request.refusal(
                f"{dotted(entry.path)}: its table matches no layer_types, or a flat "
                f"rope_scaling hides it; remove one, or {WRITE_IT_YOURSELF}"
            )
    return tables or {"": parameters}


def _layer(
    config: Any, table: Keys, name: str, record: ModelType, request: Request
) -> LayerRope:
    def count(key: str, annotation: Any = Count | None) -> Any:
        return request.checked(key, getattr(config, key, None), annotation)

    # The older types, with a fixed base, have no head_dim key.
    head_dim = None if record.fixed_base else count("head_dim")
    if record.rotates_slice:
        head_dim = count("qk_rope_head_dim") or head_dim
    if not head_dim:
        heads = count("num_attention_heads") or count("num_heads", Count)
        head_dim = count("hidden_size", Count) // heads
    # A tower's rope_type is "axial", and its record says what that means.
    is_axial = record.is_vision_tower and table.get("rope_type") == "axial"
    scaling = {} if is_axial else standard_part(table)
    kind, share = scaling.get("rope_type"), table.get("partial_rotary_factor")
    context = TOWER_CONTEXT if record.is_vision_tower else count(names.CONTEXT)
    if kind == "dynamic":
        scaling[TRAINED_LENGTH] = context
    if kind == "yarn" and name:
        # transformers looks for this key beside the layer types' tables, not in them.
        scaling["truncate"] = config.rope_parameters.get("truncate", True)
    # Older releases of transformers fix a tower's base in its code.
    base = table.get("rope_theta", DEFAULT_BASE if record.is_vision_tower else None)
    if record.width_key != "partial_rotary_factor" or kind == "proportional":
        share = 1
    share = request.checked("partial_rotary_factor", share, Share | None)
    assert record.layout
    return LayerRope(
        head_dim,
        record.layout,
        base,
        context,
        columns=count("rotary_dim") if record.width_key == "rotary_dim" else None,
        share=record.default_share if share is None else share,
        scaling=scaling,
        scales_softmax=record.scales_softmax,
        axes=record.axes,
        sections=record.axes and table.get("mrope_section", record.sections),
        table=name,
    )


def _check_for_rope(config: Any, request: Request) -> None:
    """Refuse a type whose code we have not read, unless flags could describe its RoPE."""
    model_type, keys = config.model_type, config.to_dict()
    if not _mentions_rope(keys):
        raise request.no_rope(f"model_type is {model_type!r}")
    parts = [key for key in config.sub_configs if key not in names.ATTENTION_TABLES]
    if parts := [key for key in parts if _mentions_rope(keys[key])]:
        raise request.refusal(
            f"{model_type!r} has RoPE in its parts; "
            f"choose one with --part {' or --part '.join(parts)}"
        )


def _mentions_rope(keys: Any) -> bool:
    stated = ((path[-1], v) for path, v in walk(keys) if v and "label2id" not in path)
    words = (value if key in names.EMBEDDING_KIND else key for key, value in stated)
    return any(names.ROPE_WORD.search(str(word)) for word in words)
