"""Reads one of diffusers' transformers, in which each position axis has its own ladder."""

from typing import Annotated

from pydantic import Field

from ropegen.config.spec import Width
from ropegen.models.keys.entries import Entry
from ropegen.models.keys.parts import Part
from ropegen.models.layers import Count, LayerRope, Reading
from ropegen.models.model_types.record import Diffusion
from ropegen.models.request import Request

Lengths = Annotated[tuple[Count, ...], Field(min_length=1)]


def read(
    part: Part, defaults: Diffusion, entries: list[Entry], request: Request
) -> Reading:
    key = "attention_head_dim"
    head_dim = request.checked(key, part.keys.get(key), Width | None)
    head_dim = request.flags.head_dim or head_dim
    stated = [entry.stated for entry in entries if entry.meaning == "axes_dims"]
    head_dim = head_dim or sum(next(iter(stated), defaults.axes_dims)) or 128
    spatial = 2 * (head_dim // 6)
    axes_dims = defaults.axes_dims or (head_dim - 2 * spatial, spatial, spatial)
    key = defaults.max_len_key or "max_len"
    lengths = part.keys.get(defaults.max_len_key) or defaults.max_len
    lengths = request.checked(key, lengths, Count | Lengths)
    context = lengths if isinstance(lengths, int) else max(lengths)
    layer = LayerRope(
        head_dim, "interleaved", defaults.base, context, ladder={"axes_dims": axes_dims}
    )
    return Reading([layer], library="diffusers")
