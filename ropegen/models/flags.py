"""What the user settles on the command line."""

from typing import Annotated, Any

from pydantic import Field

from ropegen.config.schema import Real, Table, parse, spell
from ropegen.config.spec import Spec

SPEC_KEYS = ("head_dim", "rotary_dim", "max_len", "base", "layout")


class Flags(Table):
    head_dim: int | None = None
    rotary_dim: int | None = None
    max_len: int | None = None
    base: float | None = None
    layout: str | None = None
    yarn: Annotated[Real, Field(gt=1, le=2**24)] | None = None
    model_type: str | None = None
    part: str | None = None
    library: str | None = None
    text_only: bool = False
    ignore: tuple[str, ...] = ()
    follow: tuple[str, ...] = ()

    @property
    def change_the_rotation(self) -> bool:
        """Whether the variant is meant to differ from the file's own text model."""
        given = (self.head_dim, self.rotary_dim, self.base, self.layout, self.yarn)
        return any((*given, self.model_type, self.part))

    @classmethod
    def checked(cls, **values: Any) -> "Flags":
        """Each value is held to the limits of the variant key that it sets."""
        widest = {"head_dim": 1024, "max_len": 1}
        for key in SPEC_KEYS:
            if values.get(key) is not None:
                parse(Spec, widest | {key: values[key]}, spell(key))
        parse(cls, {"yarn": values.get("yarn")}, "--yarn")
        return cls(**values)
