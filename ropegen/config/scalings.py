"""The keys of each `scaling` table, named as transformers names them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, model_validator

from ropegen.config.schema import Positive, Real, Table, Whole, suggest

Length = Annotated[Whole, Field(ge=2, le=2**31)]
AttentionFactor = Annotated[Real, Field(ge=0.01, le=100)]
MScale = Annotated[Real, Field(ge=0, le=10)]
Factors = Annotated[tuple[Positive, ...], Field(max_length=512)]


class Linear(Table):
    rope_type: Literal["linear"]
    factor: Positive


class Dynamic(Table):
    rope_type: Literal["dynamic"]
    factor: Positive
    # transformers reads the trained length from the model's max_position_embeddings.
    original_max_position_embeddings: Length


class Llama3(Table):
    rope_type: Literal["llama3"]
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Length

    @model_validator(mode="after")
    def _check_band(self) -> "Llama3":
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor must be at least low_freq_factor")
        return self


class Yarn(Table):
    rope_type: Literal["yarn"]
    factor: Positive | None = None
    original_max_position_embeddings: Length
    attention_factor: AttentionFactor | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: MScale | None = None
    mscale_all_dim: MScale | None = None
    truncate: StrictBool = True


class LongRope(Table):
    rope_type: Literal["longrope"]
    factor: Positive | None = None
    original_max_position_embeddings: Length
    attention_factor: AttentionFactor | None = None
    short_factor: Factors
    long_factor: Factors


class Proportional(Table):
    rope_type: Literal["proportional"]
    factor: Positive = 1.0
    partial_rotary_factor: Annotated[Real, Field(ge=0, le=1)] = 1.0


Scaling = Linear | Dynamic | Llama3 | Yarn | LongRope | Proportional

SCALINGS: dict[str, type[Scaling]] = {
    "linear": Linear,
    "dynamic": Dynamic,
    "llama3": Llama3,
    "yarn": Yarn,
    "longrope": LongRope,
    "proportional": Proportional,
}


def parse_scaling(table: Any) -> Scaling | None:
    """The scaling that a table describes; None for transformers' "default"."""
    if table is None or isinstance(table, Scaling):
        return table
    if not isinstance(table, Mapping):
        raise ValueError('must be a table such as { rope_type = "linear", factor = 2 }')
    keys = dict(table)
    # Older config.json files, which people copy from, spell it `type`.
    kind = keys.setdefault("rope_type", keys.get("type"))
    if keys.pop("type", kind) != kind:
        raise ValueError("type and rope_type disagree; keep rope_type alone")
    if keys == {"rope_type": "default"}:
        return None
    if not isinstance(kind, str) or kind not in SCALINGS:
        problem = (
            "rope_type is missing" if kind is None else f"unknown rope_type {kind!r}"
        )
        raise ValueError(f"{problem}; {suggest(kind, list(SCALINGS))}")
    return SCALINGS[kind].model_validate(keys)
