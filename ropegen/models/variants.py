"""From a model's `config.json` to the specs of its variants."""

from dataclasses import dataclass

from ropegen.config.scalings import Proportional, Scaling
from ropegen.config.schema import parse
from ropegen.config.spec import Spec
from ropegen.errors import InputError
from ropegen.models.axes import read_sections
from ropegen.models.families import PARTIAL, SLICE
from ropegen.models.flags import Flags
from ropegen.models.identifying import TextModel, identify
from ropegen.models.layers import Layers, layer_groups
from ropegen.models.normalising import quietly
from ropegen.models.quirks import apply_quirk
from ropegen.models.scaling import extended_context, read_scaling
from ropegen.models.source import Source
from ropegen.models.values import Values, read_values


@dataclass(frozen=True)
class Reading:
    # By layer type.
    specs: dict[str, Spec]
    # What the user should know about the choices made.
    notes: list[str]


@dataclass(frozen=True)
class _Rotation:
    """What the file says about one group of layers."""

    layers: Layers
    values: Values
    scaling: Scaling | None


def read(source: Source, flags: Flags) -> Reading:
    with quietly():
        model = identify(source.keys, flags, source.label)
        rotations = {
            name: _rotation(layers, flags, source.label)
            for name, layers in layer_groups(model).items()
        }
    if not rotations:
        raise InputError(
            f"{source.label}: this model has no RoPE in any of its layer_types, "
            "so there is no variant to add"
        )
    max_len = flags.max_len or max(
        _context(r, source.label) for r in rotations.values()
    )
    specs, notes = {}, [model.family.note]
    for name, rotation in rotations.items():
        spec = _spec(model, rotation, flags, max_len)
        specs[name], note = apply_quirk(
            spec, model, rotation.values, flags, source.folder
        )
        notes += [
            note,
            "" if flags.rotary_dim else _unread_width(model, rotation, spec),
        ]
    return Reading(specs, list(dict.fromkeys(filter(None, notes))))


def _rotation(layers: Layers, flags: Flags, label: str) -> _Rotation:
    values = read_values(layers, flags, label)
    scaling = read_scaling(layers.parameters, values.max_position_embeddings, label)
    return _Rotation(layers, values, scaling)


def _context(rotation: _Rotation, label: str) -> int:
    stated = rotation.values.max_position_embeddings
    if stated > 2**24:
        raise InputError(
            f"{label}: max_position_embeddings: {stated} is past the limit of 2**24; "
            "pass --max-len"
        )
    return max(stated, extended_context(rotation.scaling))


def _spec(model: TextModel, rotation: _Rotation, flags: Flags, max_len: int) -> Spec:
    head_dim = flags.head_dim or _head_dim(model, rotation.values)
    rotary_dim = flags.rotary_dim or _rotary_dim(model, rotation, head_dim)
    table = {
        "head_dim": head_dim,
        "rotary_dim": rotary_dim,
        "max_len": max_len,
        "base": rotation.values.rope_theta,
        "layout": flags.layout or _layout(model),
        "scaling": rotation.scaling,
    }
    if not flags.text_only:
        table |= read_sections(model, rotation.layers.parameters, rotary_dim // 2)
    return parse(Spec, table, model.label)


def _layout(model: TextModel) -> str:
    if model.family.reads_rope_interleave and not model.config.rope_interleave:
        return "half"
    return model.family.layout


def _head_dim(model: TextModel, values: Values) -> int:
    if model.config.model_type == "deepseek_v4":
        # Each of its rotations sizes its own slice.
        return int(model.config.head_dim * (values.partial_rotary_factor or 1))
    if model.family.width == SLICE and values.qk_rope_head_dim:
        return values.qk_rope_head_dim
    # The older types, with a fixed base, have no head_dim key.
    stated = None if model.family.fixed_base else values.head_dim
    return stated or values.hidden_size // values.num_attention_heads


def _rotary_dim(model: TextModel, rotation: _Rotation, head_dim: int) -> int:
    family, values = model.family, rotation.values
    factor = values.partial_rotary_factor
    # Proportional scaling keeps the whole head, and gives the rest zero frequencies.
    if family.width == SLICE or isinstance(rotation.scaling, Proportional):
        return head_dim
    if family.width == "rotary_dim":
        return values.rotary_dim or head_dim
    if family.width == PARTIAL:
        return int(
            head_dim * (family.default_partial_factor if factor is None else factor)
        )
    if rotation.scaling and factor not in (None, 1):
        raise InputError(
            f"{model.label}: partial_rotary_factor: transformers cannot run this model "
            "type with it and a scaling; remove it, or pass --rotary-dim"
        )
    return head_dim


def _unread_width(model: TextModel, rotation: _Rotation, spec: Spec) -> str:
    """A note if the file states a rotated width that the model's code does not use."""
    values = rotation.values
    if model.family.width == SLICE or isinstance(rotation.scaling, Proportional):
        return ""
    stated = {
        "rotary_dim": values.rotary_dim,
        PARTIAL: int(spec.head_dim * (values.partial_rotary_factor or 0)),
    }
    for key, width in stated.items():
        if width and width != spec.rotary_dim:
            return (
                f"transformers ignores {key} for this model type, and so does this "
                f"variant; to follow it, pass --rotary-dim {width}"
            )
    return ""
