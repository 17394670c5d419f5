"""Each reader says how one kind of implementation would rotate a model's layers."""

import reprlib

from ropegen.models.keys.entries import Entry
from ropegen.models.keys.parts import Part
from ropegen.models.layers import Reading
from ropegen.models.model_types.table import MODEL_TYPES
from ropegen.models.readers import from_diffusers, from_flags, from_transformers
from ropegen.models.readers.from_ports import Ports
from ropegen.models.request import WRITE_IT_YOURSELF, Request
from ropegen.ports.libraries import NotBuilt

DIFFUSERS_KEYS = {"_class_name", "_diffusers_version", "in_channels"}
WRITE_THE_AXES = "write the variant's table yourself, with axes_dims"


def read(part: Part, entries: list[Entry], ports: Ports, request: Request) -> Reading:
    """The reading of the first implementation that knows the model's type."""
    record, name = part.record, reprlib.repr(part.model_type)
    if not record.has_rope:
        raise request.no_rope(f"model_type is {name}")
    if problem := record.obstacle:
        raise request.refusal(f"model_type: {name} {problem}; {WRITE_IT_YOURSELF}")
    if record.diffusion:
        return from_diffusers.read(part, record.diffusion, entries, request)
    is_typed = part.keys.get("model_type") or part.wrapper
    has_axes = any(entry.meaning == "axes_dims" for entry in entries)
    if DIFFUSERS_KEYS & part.keys.keys() and not (is_typed or has_axes):
        classes = ", ".join(key for key, each in MODEL_TYPES.items() if each.diffusion)
        raise request.refusal(
            "_class_name: ropegen does not know how this diffusers model rotates; pass "
            "the folder of a pipeline's transformer, or --model-type with a class that "
            f"rotates the same way ({classes}); else {WRITE_THE_AXES}"
        )
    request.note(record.note)
    if reading := from_transformers.read(part, entries, request):
        return reading
    if part.is_vision_tower:
        raise request.refusal(
            f"model_type: ropegen does not know how the vision tower {name} shares its "
            "pairs between rows and columns; pass --model-type with one that rotates the "
            f"same way, such as qwen2_5_vl_vision or pixtral, or {WRITE_THE_AXES}"
        )
    try:
        return ports.read()
    except NotBuilt as reason:
        return from_flags.read(part, entries, request, str(reason))
