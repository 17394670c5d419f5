"""What a key does to a layer, in the models that read it as most do."""

from dataclasses import replace

from ropegen.models.keys import spellings as names
from ropegen.models.keys.entries import Entry
from ropegen.models.layers import SLIDING, LayerRope
from ropegen.models.model_types.record import ModelType
from ropegen.models.specs.scalings import standard_part, takes

# The name, in `LayerRope.values`, of what each meaning sets.
SETS = {
    **dict.fromkeys(["base", "local_base", "layer_bases"], "base"),
    **dict.fromkeys(["share", "columns"], "rotary_dim"),
    **dict.fromkeys(["is_interleaved", "is_half"], "layout"),
    "slice": "head_dim",
    "scaling": "scaling",
}


def has_meaning(entry: Entry) -> bool:
    if entry.meaning == "detail" and takes(entry.kind, entry.key):
        return True
    is_plain = entry.meaning in ("unknown", "detail")
    return not is_plain or entry.key in names.MROPE + names.HAS_AXES


def is_for(entry: Entry, layer: LayerRope) -> bool:
    """Whether the key could be about this layer."""
    if entry.table and layer.table and entry.table != layer.table:
        return False
    return entry.meaning != "detail" or entry.kind == layer.kind


def is_set_by(entry: Entry, layer: LayerRope) -> bool:
    """Whether following the key sets this layer. Sliding ones often have their own RoPE."""
    is_sliding = layer.layer_type == SLIDING
    if entry.meaning == "local_base":
        return is_sliding
    is_global = entry.meaning in ("base", "scaling") and not entry.table
    base = layer.origins.get("base")
    is_local = layer.table or (base and str(base.key).endswith(names.LOCAL_BASE))
    return is_for(entry, layer) and not (is_global and is_sliding and is_local)


def is_satisfied(entry: Entry, layer: LayerRope, record: ModelType) -> bool:
    """Whether the layer already rotates as the key says."""
    if entry.meaning == "scaling":
        # transformers may rename a scaling, but it keeps the factor.
        factor = layer.scaling.get("factor")
        is_same = entry.stated.get("factor", factor) == factor
        return is_for(entry, layer) and layer.kind != "default" and is_same
    is_known = entry.meaning == "detail" or has_meaning(entry)
    changed = is_known and applied(entry, layer, record)
    return is_for(entry, layer) and bool(changed and changed.values == layer.values)


def followed(entry: Entry, layer: LayerRope, record: ModelType) -> LayerRope | None:
    return applied(entry, layer, record) if is_set_by(entry, layer) else layer


def applied(entry: Entry, layer: LayerRope, record: ModelType) -> LayerRope | None:
    """The layer as the key has it; None if that leaves it no RoPE."""
    stated = entry.stated
    match entry.meaning:
        case "base" | "local_base":
            return replace(layer, base=stated)
        case "layer_bases":
            base = dict(enumerate(stated)).get(layer.index or 0, layer.base)
            return replace(layer, base=base) if base else None
        case "share" if layer.kind == "proportional" or record.stops_slow_pairs:
            if stated == layer.scaling.get("partial_rotary_factor", 1):
                return layer
            table = {"rope_type": "proportional"} | layer.scaling
            return replace(layer, scaling=table | {"partial_rotary_factor": stated})
        case "share":
            return replace(layer, share=stated, columns=None) if stated else None
        case "columns":
            return replace(layer, columns=stated)
        case "slice":
            return replace(layer, head_dim=stated, columns=None, share=1)
        case "is_interleaved" | "is_half":
            is_half = stated == (entry.meaning == "is_half")
            return replace(layer, layout="half" if is_half else "interleaved")
        case "has_rope":
            return layer if stated else None
        case "axes_dims":
            return replace(layer, ladder={"axes_dims": tuple(filter(None, stated))})
        case "scaling":
            # The extra keys of rope_scaling and rope_parameters have entries of their own.
            is_standard = any(key in names.SCALING_TABLES for key in entry.path)
            scaling = standard_part(stated) if is_standard else stated
            return replace(layer, scaling=scaling)
    if entry.key in names.MROPE + names.HAS_AXES:
        return _with_axes(entry, layer)
    return replace(layer, scaling=layer.scaling | {entry.key: stated})


def _with_axes(entry: Entry, layer: LayerRope) -> LayerRope:
    if entry.key in names.HAS_AXES:
        return replace(layer, axes=layer.axes or "other") if entry.value else layer
    if layer.axes in ("other", "alternating"):
        return layer
    if entry.key == "mrope_section":
        return replace(layer, sections=entry.value)
    if entry.value or layer.axes or layer.sections:
        return replace(layer, axes="interleaved" if entry.value else "chunked")
    return layer


def says_nothing(entry: Entry) -> bool:
    """Whether a key of unknown meaning has a value that leaves any rotation as it is."""
    key, value = entry.key, entry.value
    if entry.meaning == "detail" and key in (names.TRAINED_LENGTH, names.CONTEXT):
        return not takes(entry.kind, key)
    if value == 1 and value is not True and key.endswith(("factor", "ratio", "scale")):
        return not has_meaning(entry) or key == "attn_factor"
    if has_meaning(entry):
        return False
    if value is False:
        return bool(names.ADDITION_WORD.search(key) or not names.ROPE_WORD.search(key))
    return value in ([], {}, "default", names.USUAL_TUNING.get(key))
