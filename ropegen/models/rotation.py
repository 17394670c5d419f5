"""How a model's layers rotate, in the terms of its file."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from ropegen.config.schema import Real, Whole
from ropegen.models.families import Family

Base = Annotated[Real, Field(gt=1, le=1e30)]
Count = Annotated[Whole, Field(ge=1, le=2**40)]
Fraction = Annotated[Real, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Rotation:
    """What one type of layer does."""

    head_dim: int
    layout: str
    # As in transformers' `rope_parameters`: the base, the rotated share, the scaling.
    parameters: dict[str, Any]
    # The model's max_position_embeddings.
    context: int | None
    # The rotated width, where it is given in columns and not as a share.
    rotary_dim: int | None = None
    # The columns of each position axis, where each has a ladder of its own.
    axes_dims: tuple[int, ...] | None = None
    # A file can describe a layer type that the model has no layer of.
    is_used: bool = True

    def with_parameters(self, **parameters: Any) -> "Rotation":
        return replace(self, parameters=self.parameters | parameters)


@dataclass(frozen=True)
class Model:
    """A model, as its code would read its file."""

    # By layer type. A model with one rotation leaves the name empty.
    rotations: dict[str, Rotation]
    family: Family
    # Whose code that is; None if we know of none.
    library: str | None = None
    # The keys that the code reads, of those with no meaning common to all models.
    keys_read: frozenset[str] = frozenset()
    # Its transformers configuration, if it has one.
    config: Any = None
