"""How a model's layers rotate, in the terms of its file."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from ropegen.config.schema import Real, Whole

MAX_LAYERS = 4096
Base = Annotated[Real, Field(gt=1, le=1e30)]
Count = Annotated[Whole, Field(ge=1, le=2**40)]
LayerCount = Annotated[Whole, Field(ge=1, le=MAX_LAYERS)]
Share = Annotated[Real, Field(ge=0, le=1)]

SLIDING = "sliding_attention"
# Each part of a rotation that a key can state, and the fields of `LayerRope` that hold it.
FIELDS = {
    "head_dim": (),
    "rotary_dim": ("columns",),
    "base": ("base",),
    "layout": ("layout",),
    "scaling": ("scaling",),
    "axes": ("axes", "sections", "ladder"),
}


@dataclass(frozen=True)
class Origin:
    """Where a value came from: a key of the file, a flag, or else a library."""

    key: str | None
    value: Any = None
    library: str | None = None

    @property
    def is_default(self) -> bool:
        return self.key is None

    def __str__(self) -> str:
        return self.key or f"the default in {self.library or 'ropegen'}"


@dataclass(frozen=True)
class LayerRope:
    """One layer's RoPE. Layers that rotate alike, and have one name, are equal."""

    head_dim: int
    layout: str
    base: Any
    # The model's max_position_embeddings.
    context: int | None
    # The rotated width is given in columns, or else as a share of the head.
    columns: int | None = None
    share: float = 1
    # In transformers' spelling, and empty if there is none.
    scaling: dict[str, Any] = field(default_factory=dict)
    # Whether YaRN's mscale_all_dim also sets the softmax scale, as in DeepSeek.
    scales_softmax: bool = False
    # How M-RoPE's position axes share the pairs, and how many each takes.
    axes: str | None = None
    sections: Any = None
    # Variant keys that replace the base's one ladder: inv_freq or axes_dims.
    ladder: dict[str, Any] = field(default_factory=dict)
    # The name of its own table in rope_parameters, if there are several.
    table: str = ""
    # None if the number of layers is unknown.
    index: int | None = field(default=None, compare=False)
    layer_type: str = field(default="", compare=False)
    # As measured in a port.
    softmax_scale: float | None = field(default=None, compare=False)
    # By the names in `FIELDS`.
    origins: dict[str, Origin] = field(default_factory=dict, compare=False)

    @property
    def rotary_dim(self) -> int:
        return self.columns or int(self.head_dim * self.share)

    @property
    def kind(self) -> Any:
        return self.scaling.get("rope_type", "default")

    @property
    def values(self) -> dict[str, Any]:
        axes = (self.axes, self.sections, self.ladder)
        return {name: getattr(self, name) for name in FIELDS} | {"axes": axes}

    def with_origin(self, origin: Origin, *names: str) -> "LayerRope":
        """The first origin of a value stays."""
        return replace(self, origins=dict.fromkeys(names, origin) | self.origins)


@dataclass(frozen=True)
class Reading:
    """What one implementation makes of a file."""

    # Only those that rotate.
    layers: list[LayerRope]
    layer_count: int | None = None
    # Whose code that is; None if we know of none.
    library: str | None = None
    # Its transformers configuration, if it has one.
    config: Any = None
