"""Turns a layer's rotation into a spec."""

from typing import Annotated, Any

from pydantic import Field

from ropegen.config.schema import parse
from ropegen.config.spec import Section, Spec
from ropegen.models.keys.paths import Keys
from ropegen.models.layers import LayerRope
from ropegen.models.model_types.record import ModelType
from ropegen.models.request import Request
from ropegen.models.specs.scalings import extra_key_changes, read_scaling

Sections = Annotated[tuple[Section, ...], Field(min_length=2, max_length=8)]


def layer_spec(
    layer: LayerRope, max_len: int, record: ModelType, request: Request
) -> Spec:
    def parsed(table: Keys) -> Spec:
        given = {key: value for key, value in table.items() if value is not None}
        return parse(Spec, given, request.source.label)

    if not layer.share:
        raise request.no_rope("partial_rotary_factor is 0")
    table: Keys = {
        "head_dim": layer.head_dim,
        "rotary_dim": layer.rotary_dim,
        "max_len": max_len,
        "layout": layer.layout,
        "base": None if "inv_freq" in layer.ladder else layer.base,
    }
    if layer.kind not in record.reads:  # Its own scaling is left to its `spec_changes`.
        table["scaling"] = read_scaling(layer, request)
    if not request.flags.text_only:
        table |= _sections(layer, request)
    spec = parsed(table | layer.ladder)
    spec = parsed(spec.to_table() | extra_key_changes(spec, layer.scaling, request))
    return parsed(spec.to_table() | record.spec_changes(spec, layer, request))


def _sections(layer: LayerRope, request: Request) -> dict[str, Any]:
    """The variant keys that give each pair of M-RoPE its position axis."""
    pairs = layer.rotary_dim // 2
    if layer.axes is None and layer.sections is None:
        return {}
    if layer.axes == "alternating":
        return {
            "sections": [pairs - pairs // 2, pairs // 2],
            "sections_interleaved": True,
        }
    if layer.axes in ("other", None) or layer.sections is None:
        raise request.refusal(
            "mrope_section: ropegen cannot assign this model's pairs to position axes; "
            "pass --text-only for a variant that is right for text"
        )
    sections = list(request.checked("mrope_section", layer.sections, Sections))
    if sum(sections) != pairs and (layer.axes == "chunked" or len(sections) != 3):
        raise request.refusal(
            f"mrope_section: {sections} must add up to {pairs}, the number of rotated "
            "pairs; correct it, or pass --text-only"
        )
    if sum(sections) != pairs:
        # The later axes take turns while they last, and the first takes the rest.
        later = [min(sections[axis], len(range(axis, pairs, 3))) for axis in (1, 2)]
        sections = [pairs - sum(later), *later]
    return {"sections": sections, "sections_interleaved": layer.axes == "interleaved"}
