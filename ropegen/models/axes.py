"""Turns a model's M-RoPE into a variant's `sections`."""

from typing import Annotated, Any

from pydantic import Field

from ropegen.config.schema import Table, parse
from ropegen.config.spec import Section
from ropegen.errors import InputError
from ropegen.models.identifying import TextModel


class _Axes(Table):
    mrope_section: Annotated[tuple[Section, ...], Field(min_length=3, max_length=3)]


def read_sections(
    model: TextModel, parameters: dict[str, Any], pairs: int
) -> dict[str, Any]:
    """The variant keys that give each pair its position axis."""
    family = model.family
    given = parameters.get("mrope_section")
    if family.axes == "other" or (given and family.axes is None):
        raise InputError(
            f"{model.label}: mrope_section: ropegen cannot assign this model's pairs to "
            "position axes; pass --text-only for a variant that is right for text"
        )
    if family.axes is None:
        return {}
    if family.axes == "alternating":
        return {
            "sections": [pairs - pairs // 2, pairs // 2],
            "sections_interleaved": True,
        }
    keys = {"mrope_section": family.default_sections if given is None else given}
    sections = list(parse(_Axes, keys, model.label).mrope_section)
    if sum(sections) != pairs and family.axes == "chunked":
        raise InputError(
            f"{model.label}: mrope_section: {sections} must add up to {pairs}, the "
            "number of rotated pairs; correct it, or pass --text-only"
        )
    if sum(sections) != pairs:
        # The later axes take turns while they last, and the first takes the rest.
        later = [min(sections[axis], len(range(axis, pairs, 3))) for axis in (1, 2)]
        sections = [pairs - sum(later), *later]
    return {"sections": sections, "sections_interleaved": family.axes == "interleaved"}
