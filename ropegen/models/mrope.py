"""Turns a model's M-RoPE into a variant's `sections`."""

from typing import Annotated, Any

from pydantic import Field, StrictBool

from ropegen.config.spec import Section
from ropegen.models.position_keys import HAS_AXES
from ropegen.models.request import Request
from ropegen.models.rotation import Model

Sections = Annotated[tuple[Section, ...], Field(min_length=3, max_length=3)]


def read_sections(
    model: Model, parameters: dict[str, Any], pairs: int, request: Request
) -> dict[str, Any]:
    """The variant keys that give each pair its position axis."""
    given = parameters.get("mrope_section")
    axes = _axes(model, parameters, request)
    stated = [key for key in ("mrope_section", *HAS_AXES) if parameters.get(key)]
    if axes == "other" or (stated and axes is None):
        key = stated[0] if stated else "mrope_section"
        raise request.refusal(
            f"{key}: ropegen cannot assign this model's pairs to position axes; "
            "pass --text-only for a variant that is right for text"
        )
    if axes is None:
        return {}
    if axes == "alternating":
        return {
            "sections": [pairs - pairs // 2, pairs // 2],
            "sections_interleaved": True,
        }
    given = model.family.default_sections if given is None else given
    sections = list(request.checked("mrope_section", given, Sections))
    if sum(sections) != pairs and axes == "chunked":
        raise request.refusal(
            f"mrope_section: {sections} must add up to {pairs}, the number of rotated "
            "pairs; correct it, or pass --text-only"
        )
    if sum(sections) != pairs:
        # The later axes take turns while they last, and the first takes the rest.
        later = [min(sections[axis], len(range(axis, pairs, 3))) for axis in (1, 2)]
        sections = [pairs - sum(later), *later]
    return {"sections": sections, "sections_interleaved": axes == "interleaved"}


def _axes(model: Model, parameters: dict[str, Any], request: Request) -> str | None:
    """How the axes share the pairs: as the file says, or else as the model type does."""
    usual = model.family.axes
    for key in ("mrope_interleaved", "interleaved"):
        if parameters.get(key) is None:
            continue
        is_interleaved = request.checked(key, parameters[key], StrictBool)
        stated = "interleaved" if is_interleaved else "chunked"
        if usual in ("chunked", "interleaved") or parameters.get("mrope_section"):
            if usual in ("other", "alternating"):
                break
            if stated != usual:
                request.note_followed(key, model.library)
            return stated
        if is_interleaved and usual is None:
            raise request.refusal(
                f"{key} is set, but there is no mrope_section; add one, or pass "
                f"--ignore {key}, with --layout interleaved if that is what it means"
            )
    return usual
