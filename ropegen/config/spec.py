"""A variant's parameters, frozen and validated."""

import keyword
import re
import reprlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from ropegen.config.scalings import (
    AttentionFactor,
    Dynamic,
    LongRope,
    Scaling,
    parse_scaling,
)
from ropegen.config.schema import Real, Table, Whole

MAX_VARIANTS = 256
DEFAULT_BASE = 10000.0
# From here on, float32 cannot hold every whole number.
POSITION_LIMIT = 2**24
# Past this many radians, float64 can no longer vouch for the accuracy bound.
MAX_ANGLE = 2**28

Width = Annotated[Whole, Field(ge=2, le=1024, multiple_of=2)]
Section = Annotated[Whole, Field(ge=0)]


class Spec(Table):
    """One `[tool.ropegen.variants.NAME]` table."""

    head_dim: Width
    max_len: Annotated[Whole, Field(ge=1, le=POSITION_LIMIT)]
    base: Annotated[Real, Field(gt=1, le=1e30)] = DEFAULT_BASE
    layout: Literal["half", "interleaved"] = "half"
    rotary_dim: Width = Field(default_factory=lambda keys: keys.get("head_dim", 2))
    scaling: Annotated[Scaling | None, BeforeValidator(parse_scaling)] = None
    inv_freq: Annotated[tuple[Real, ...], Field(max_length=512)] | None = None
    attention_factor: AttentionFactor | None = None
    sections: (
        Annotated[tuple[Section, ...], Field(min_length=1, max_length=8)] | None
    ) = None
    sections_interleaved: StrictBool = False
    axes_dims: (
        Annotated[tuple[Width, ...], Field(min_length=1, max_length=8)] | None
    ) = None

    @property
    def pairs(self) -> int:
        return self.rotary_dim // 2

    @property
    def axes(self) -> int:
        """How many positions a token has."""
        return len(self.sections or self.axes_dims or [0])

    @property
    def position_limit(self) -> int:
        """Valid positions are smaller in size than this.

        It is `max_len` where a longer text would take other frequencies.
        """
        depends_on_length = isinstance(self.scaling, Dynamic) or (
            isinstance(self.scaling, LongRope)
            and self.max_len <= self.scaling.original_max_position_embeddings
        )
        return self.max_len if depends_on_length else POSITION_LIMIT

    @model_validator(mode="after")
    def _check_axes_dims(self) -> "Spec":
        if self.axes_dims is None:
            return self
        for key in ("scaling", "inv_freq", "sections"):
            if getattr(self, key) is not None:
                raise ValueError(
                    f"axes_dims gives each axis its pairs and frequencies, so it cannot "
                    f"go with {key}; remove one, or use inv_freq with sections"
                )
        if sum(self.axes_dims) != self.rotary_dim:
            raise ValueError(
                f"axes_dims add up to {sum(self.axes_dims)} columns; make that "
                f"{self.rotary_dim}, or set rotary_dim to their sum"
            )
        return self

    @model_validator(mode="after")
    def _check_keys_agree(self) -> "Spec":
        if self.rotary_dim > self.head_dim:
            raise ValueError(
                f"rotary_dim {self.rotary_dim} must be at most head_dim {self.head_dim}"
            )
        if self.inv_freq is not None and (
            "base" in self.model_fields_set or self.scaling
        ):
            raise ValueError("inv_freq replaces base and scaling; remove it or them")
        if self.attention_factor is not None and self.inv_freq is None:
            raise ValueError(
                "attention_factor goes with inv_freq; with a scaling, put it in that table"
            )
        if isinstance(self.scaling, Dynamic) and self.pairs == 1:
            raise ValueError("dynamic scaling needs a rotary_dim of 4 or more")
        per_pair = {"inv_freq": self.inv_freq}
        if isinstance(self.scaling, LongRope):
            per_pair["scaling.short_factor"] = self.scaling.short_factor
            per_pair["scaling.long_factor"] = self.scaling.long_factor
        for key, values in per_pair.items():
            if values is not None and len(values) != self.pairs:
                raise ValueError(
                    f"{key} has {len(values)} entries; give {self.pairs}, "
                    f"one for each pair of rotary_dim {self.rotary_dim}"
                )
        if self.sections is None and self.sections_interleaved:
            raise ValueError("sections_interleaved needs sections; add them")
        if self.sections is not None and sum(self.sections) != self.pairs:
            raise ValueError(
                f"sections add up to {sum(self.sections)}; make that {self.pairs}, "
                f"the number of pairs in rotary_dim {self.rotary_dim}"
            )
        return self

    def to_table(self) -> dict[str, Any]:
        """The keys that give this spec again, with its defaults spelt out."""
        unused = {"base"} if self.inv_freq is not None else set()
        if not self.sections_interleaved:
            unused.add("sections_interleaved")
        return self.model_dump(mode="json", exclude_none=True, exclude=unused)

    def describe(self, in_full: bool = False) -> str:
        """The parameters on one line, with long lists only counted."""

        def show(key: str, value: Any) -> str:
            if isinstance(value, dict) and in_full:
                return f"{key}=({' '.join(show(*entry) for entry in value.items())})"
            if isinstance(value, dict):
                return f"{key}={value['rope_type']}"
            if isinstance(value, list) and key not in ("sections", "axes_dims"):
                return f"{key}=[{len(value)} values]"
            return f"{key}={str(value).replace(' ', '')}"

        return " ".join(show(*entry) for entry in self.to_table().items())


def check_names(names: Iterable[str]) -> None:
    """Raise ValueError unless the names can all be modules of one package."""
    folded: dict[str, str] = {}
    for name in names:
        if name.startswith("_"):
            raise ValueError(
                f"variant name {reprlib.repr(name)} could clash with a support module; "
                "start it with a letter"
            )
        if not re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII):
            raise ValueError(
                f"variant name {reprlib.repr(name)} is not an identifier; use up to 100 "
                "ASCII letters, digits and underscores, starting with a letter"
            )
        if keyword.iskeyword(name):
            raise ValueError(f"variant name {name!r} is a Python keyword; rename it")
        if (other := folded.setdefault(name.lower(), name)) != name:
            raise ValueError(
                f"variant names {other!r} and {name!r} differ only in case, "
                "so they are one file on a Mac; rename one"
            )
    if len(folded) > MAX_VARIANTS:
        raise ValueError(f"{len(folded)} variants; keep to {MAX_VARIANTS} or fewer")
