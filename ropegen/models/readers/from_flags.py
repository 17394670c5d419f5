"""Reads a model whose code we cannot run. Flags must say what its file does not."""

import reprlib

from ropegen.config.schema import spell
from ropegen.models.keys.entries import Entry
from ropegen.models.keys.parts import Part
from ropegen.models.keys.sizes import stated_head_dim, stated_size
from ropegen.models.keys.spellings import CONTEXT
from ropegen.models.layers import LayerRope, Reading
from ropegen.models.request import Request


def read(part: Part, entries: list[Entry], request: Request, why: str) -> Reading:
    """Layers that the file's keys then fill in. `why` says what kept the ports from it."""
    flags, stated = request.flags, {entry.meaning: entry.stated for entry in entries}
    depth, context = (
        stated_size(part, size, request) for size in ("num_hidden_layers", CONTEXT)
    )
    head_dim = flags.head_dim or stated.get("slice") or stated_head_dim(part, request)
    layout = part.record.layout if part.record.file_suffices else None
    needed = (
        [] if layout or stated.keys() & {"is_interleaved", "is_half"} else ["layout"]
    )
    # A file that is silent on its base leaves more to the code than that.
    if not (head_dim and "base" in stated):
        needed += ["head_dim", "rotary_dim", "base"]
    if context is None:
        needed.append("max_len")
    if missing := [key for key in needed if getattr(flags, key) is None]:
        problem = (
            "is missing"
            if part.model_type is None
            else f"ropegen does not know how {reprlib.repr(part.model_type)} rotates ({why})"
        )
        wanted = " ".join(
            f"{spell(key)} {'half|interleaved' if key == 'layout' else 'N'}"
            for key in missing
        )
        raise request.refusal(
            f"model_type: {problem}; see the model's code and pass {wanted}, "
            "or pass --model-type with a known type that rotates the same way"
        )
    assert head_dim
    tables = list(dict.fromkeys(entry.table for entry in entries if entry.table))
    layer_types = request.checked(
        "layer_types", part.keys.get("layer_types"), list[str] | None
    )
    if not layer_types:
        layer_types, depth = (tables, None) if tables else ([""] * (depth or 1), depth)
    layers = [
        LayerRope(
            head_dim,
            layout or "half",
            None,
            context,
            table=name if tables else "",
            index=index if depth else None,
            layer_type=name,
        )
        for index, name in enumerate(layer_types)
        if name in tables or not tables
    ]
    if not layers:
        raise request.no_rope("rope_parameters has a table for none of its layer_types")
    return Reading(layers, depth)
