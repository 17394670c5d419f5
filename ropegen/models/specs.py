"""Turns a model's rotations, and the user's flags, into specs."""

from typing import Any

from ropegen.config.schema import parse
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.models.mrope import read_sections
from ropegen.models.request import Request
from ropegen.models.rotation import Base, Fraction, Model, Rotation
from ropegen.models.scaling import apply_extra_keys, default_max_len, read_scaling


def make_specs(model: Model, request: Request) -> dict[str, Spec]:
    """A spec for each type of layer that rotates."""
    used = {name: r for name, r in model.rotations.items() if r.is_used}
    if not used:
        raise request.refusal(
            "this model has no RoPE in any of its layer_types, "
            "so there is no variant to add"
        )
    max_len = request.flags.max_len or max(_max_len(r, request) for r in used.values())
    return {name: _spec(model, r, max_len, request) for name, r in used.items()}


def changed(spec: Spec, changes: dict[str, Any], request: Request) -> Spec:
    """`spec` with these keys set; None removes one."""
    table = {k: v for k, v in (spec.to_table() | changes).items() if v is not None}
    return parse(Spec, table, request.label)


def rotated_width(rotation: Rotation, request: Request) -> int:
    head_dim = request.flags.head_dim or rotation.head_dim
    fraction = rotation.parameters.get("partial_rotary_factor")
    # Proportional scaling keeps the whole head, and gives the rest zero frequencies.
    if fraction is None or rotation.parameters.get("rope_type") == "proportional":
        fraction = 1
    fraction = request.checked("partial_rotary_factor", fraction, Fraction)
    return rotation.rotary_dim or int(head_dim * fraction)


def _max_len(rotation: Rotation, request: Request) -> int:
    context, parameters = rotation.context, rotation.parameters
    if context is None:
        raise request.refusal("has no max_position_embeddings; pass --max-len")
    if context > POSITION_LIMIT:
        raise request.refusal(
            f"max_position_embeddings: {context} is past the limit of 2**24; "
            "pass --max-len"
        )
    scaling = read_scaling(parameters, context, request)
    return default_max_len(scaling, parameters, context, request)


def _spec(model: Model, rotation: Rotation, max_len: int, request: Request) -> Spec:
    flags, parameters = request.flags, rotation.parameters
    rotary_dim = flags.rotary_dim or rotated_width(rotation, request)
    base = flags.base or parameters.get("rope_theta")
    table = {
        "head_dim": flags.head_dim or rotation.head_dim,
        "rotary_dim": rotary_dim,
        "max_len": max_len,
        "base": request.checked("rope_theta", base, Base),
        "layout": flags.layout or rotation.layout,
        "axes_dims": rotation.axes_dims,
        "scaling": read_scaling(parameters, rotation.context, request),
    }
    if not flags.text_only:
        table |= read_sections(model, parameters, rotary_dim // 2, request)
    spec = parse(Spec, table, request.label)
    return changed(spec, apply_extra_keys(spec, parameters, request), request)
