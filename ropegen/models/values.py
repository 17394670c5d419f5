"""The numbers that a variant is computed from, checked under the file's own names."""

from typing import Annotated

from pydantic import Field

from ropegen.config.scalings import AttentionFactor
from ropegen.config.schema import Real, Table, Whole, parse
from ropegen.errors import InputError
from ropegen.models.flags import Flags
from ropegen.models.identifying import BY_HAND
from ropegen.models.layers import Layers
from ropegen.models.scaling import BLOCK

Count = Annotated[Whole, Field(ge=1, le=2**40)]

IN_BLOCK = (
    "rope_theta",
    "partial_rotary_factor",
    "alpha",
    "short_mscale",
    "long_mscale",
)


class Values(Table):
    rope_theta: Annotated[Real, Field(gt=1, le=1e30)]
    max_position_embeddings: Count
    hidden_size: Count
    num_attention_heads: Count
    head_dim: Count | None
    qk_rope_head_dim: Count | None
    rotary_dim: Count | None
    partial_rotary_factor: Annotated[Real, Field(ge=0, le=1)] | None
    alpha: Annotated[Real, Field(ge=0, le=1e12)] | None
    short_mscale: AttentionFactor | None
    long_mscale: AttentionFactor | None


def read_values(layers: Layers, flags: Flags, label: str) -> Values:
    if any(isinstance(value, dict) for value in layers.parameters.values()):
        raise InputError(
            f"{label}: {BLOCK}: its tables match no layer_types; {BY_HAND}"
        )
    keys = {
        key: (
            layers.parameters.get(key)
            if key in IN_BLOCK
            else getattr(layers.config, key, None)
        )
        for key in Values.model_fields
    }
    keys["rope_theta"] = flags.base or keys["rope_theta"]
    if keys["max_position_embeddings"] is None:
        if flags.max_len is None:
            raise InputError(f"{label}: has no max_position_embeddings; pass --max-len")
        keys["max_position_embeddings"] = flags.max_len
    return parse(Values, keys, label)
