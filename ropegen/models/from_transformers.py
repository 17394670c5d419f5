"""Reads a model whose type transformers knows, as transformers' code would."""

import reprlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ropegen.models import position_keys as names
from ropegen.models.families import FAMILIES, INEXPRESSIBLE, WITHOUT_ROPE, Family
from ropegen.models.normalising import config_class, declared_keys
from ropegen.models.parts import Part
from ropegen.models.quirks import quirks_of
from ropegen.models.request import WRITE_IT_YOURSELF, Request
from ropegen.models.rotation import Count, Model, Rotation
from ropegen.models.scaling import SCALING_TABLE, TRAINED_LENGTH
from ropegen.models.stated import Stated

LIBRARY = "transformers"
# Layers may override these, and one variant cannot serve two values.
PER_LAYER_KEYS = ("head_dim", "qk_rope_head_dim", "hidden_size", "num_attention_heads")


def read_model(part: Part, stated: Stated, request: Request) -> Model | None:
    """None if transformers does not know the type, or we have not read its code."""
    if config_class(part.model_type) is None:
        return None
    config = replace(part, keys=_standard_keys(part, stated)).config(request.label)
    family = FAMILIES.get(config.model_type)
    if family is None:
        _check_for_rope(config, request)
        return None
    switch = family.rope_switch
    if switch and not switch.is_on(value := getattr(config, switch.key)):
        raise request.refusal(
            f"{switch.key} is {reprlib.repr(value)}, so this model has no RoPE "
            "and there is no variant to add"
        )
    request.note(family.note)
    rotations = _rotations(config, family, request)
    rotations = quirks_of(config.model_type).rotations(rotations, config)
    tables = {table.key: table.value for table in stated.layer_tables}
    for name, rotation in rotations.items():
        for key in _unread_parameters(rotation, family, name in tables, request):
            path = f"{name}.{key}" if key in tables.get(name, ()) else key
            request.note_followed(path, LIBRARY)
    keys_read = _keys_read(part, stated, config)
    return Model(rotations, family, LIBRARY, keys_read, config)


def _standard_keys(part: Part, stated: Stated) -> dict[str, Any]:
    """The part's keys, with one scaling table and the sizes under their usual names."""
    keys = part.keys | stated.sizes
    if TRAINED_LENGTH in stated.scaling and TRAINED_LENGTH in declared_keys(
        part.model_type
    ):
        # Else the type's default would replace the one in the table.
        keys[TRAINED_LENGTH] = stated.scaling[TRAINED_LENGTH]
    if stated.layer_tables or stated.scaling.keys() <= {TRAINED_LENGTH}:
        return keys
    is_newer = keys.get("rope_parameters") and not keys.get("rope_scaling")
    table = "rope_parameters" if is_newer else "rope_scaling"
    keys = {key: keys[key] for key in keys if key not in names.SCALING_TABLES}
    return keys | {table: stated.scaling}


def _unread_parameters(
    rotation: Rotation, family: Family, has_own_table: bool, request: Request
) -> Iterator[str]:
    """The parameters that a configuration holds, but its model's code passes over."""
    if not rotation.is_used:
        return
    given = rotation.parameters.get
    kind = given("rope_type")
    is_partial = given("partial_rotary_factor") not in (None, 1)
    sets_width = family.width_key or kind == "proportional" or request.flags.rotary_dim
    if is_partial and not sets_width:
        yield "partial_rotary_factor"
    if kind == "dynamic" and given(TRAINED_LENGTH) not in (None, rotation.context):
        yield TRAINED_LENGTH
    # It looks for this key beside the layer types' tables, not in them.
    if kind == "yarn" and has_own_table and given("truncate") is False:
        yield "truncate"


def _keys_read(part: Part, stated: Stated, config: Any) -> frozenset[str]:
    """A configuration keeps the keys that it has no use for as undeclared attributes."""
    declared = declared_keys(config.model_type)
    keys = {key for key in part.keys if key in declared or key not in vars(config)}
    paths = {part.prefix + key for key in keys}
    per_layer = {
        entry.path
        for entry in stated.others
        if entry.path.startswith(f"{part.prefix}per_layer_config.")
        and entry.key in PER_LAYER_KEYS
    }
    return frozenset(paths | per_layer)


def _check_for_rope(config: Any, request: Request) -> None:
    """Refuse a type that is in no family, unless flags could describe its rotation."""
    model_type, keys = config.model_type, config.to_dict()
    if model_type in INEXPRESSIBLE:
        raise request.refusal(
            f"model_type: {model_type!r} {INEXPRESSIBLE[model_type]}; {WRITE_IT_YOURSELF}"
        )
    if model_type in WITHOUT_ROPE or not _mentions_rope(keys):
        raise request.refusal(
            f"model_type: {model_type!r} has no RoPE, so there is no variant to add"
        )
    if parts := [key for key in config.sub_configs if _mentions_rope(keys[key])]:
        raise request.refusal(
            f"{model_type!r} has RoPE in its parts; "
            f"choose one with --part {' or --part '.join(parts)}"
        )


def _mentions_rope(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return any(
        (item and names.ROPE_WORD.search(key))
        or (key in names.EMBEDDING_KIND and names.ROPE_WORD.search(str(item)))
        or _mentions_rope(item)
        for key, item in value.items()
        if isinstance(key, str) and key != "label2id"
    )


def _rotations(config: Any, family: Family, request: Request) -> dict[str, Rotation]:
    def rotation(parameters: dict[str, Any], layer_type: str | None = None) -> Rotation:
        layer = _layer_config(config, layer_type, request)
        return _rotation(layer, parameters, family, request)

    if family.fixed_base:
        return {"": rotation({"rope_theta": family.fixed_base})}
    parameters = getattr(config, "rope_parameters", None) or {}
    if not config.nested_rope_parameter_keys(parameters):
        return {"": rotation(parameters)}
    rotations = {}
    for name, table in sorted(parameters.items()):
        if isinstance(table, dict):
            is_used = name in config.layer_types
            rotations[name] = replace(rotation(table, name), is_used=is_used)
    return rotations


def _rotation(
    config: Any, parameters: dict[str, Any], family: Family, request: Request
) -> Rotation:
    def count(key: str) -> Any:
        return request.checked(key, getattr(config, key, None), Count | None)

    # The older types, with a fixed base, have no head_dim key.
    head_dim = None if family.fixed_base else count("head_dim")
    fraction = parameters.get("partial_rotary_factor")
    if family.width_key == "qk_rope_head_dim":
        head_dim = count("qk_rope_head_dim") or head_dim
    elif fraction is None and family.default_partial_factor:
        parameters = parameters | {
            "partial_rotary_factor": family.default_partial_factor
        }
    if not head_dim:
        size, heads = (
            request.checked(key, getattr(config, key, None), Count)
            for key in ("hidden_size", "num_attention_heads")
        )
        head_dim = size // heads
    rotary_dim = count("rotary_dim") if family.width_key == "rotary_dim" else None
    if family.width_key == "qk_rope_head_dim":
        rotary_dim = request.flags.head_dim or head_dim
    is_half = family.reads_rope_interleave and not config.rope_interleave
    layout = "half" if is_half else family.layout
    context = count("max_position_embeddings")
    return Rotation(head_dim, layout, parameters, context, rotary_dim)


def _layer_config(config: Any, layer_type: str | None, request: Request) -> Any:
    """The configuration that one type of layer sees, or that all of them do."""
    if not config.is_heterogeneous:
        return config
    layers = [
        layer
        for index, layer in enumerate(config.per_layer_config)
        if layer_type is None or config.layer_types[index] == layer_type
    ] or [config.per_layer_config[0]]
    for key in PER_LAYER_KEYS:
        first = getattr(layers[0], key, None)
        if any(getattr(layer, key, None) != first for layer in layers):
            raise request.refusal(
                f"per_layer_config: {key} differs between layers that share one "
                f"{SCALING_TABLE} table; give each layer type its own in "
                f"rope_parameters, or {WRITE_IT_YOURSELF}"
            )
    return layers[0]
