"""What every configuration table shares: strict value types and readable errors."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from ropegen.errors import InputError


def _whole_float_to_int(value: object) -> object:
    """Let `1e6` stand for `1000000`."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, Field(strict=True), BeforeValidator(_whole_float_to_int)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Real, Field(gt=0)]


def spell(key: str) -> str:
    """The flag that sets a key."""
    return "--" + key.replace("_", "-")


def suggest(word: object, known: list[str]) -> str:
    """The fix for a misspelt word: its near miss, or else all the choices."""
    near = difflib.get_close_matches(str(word)[:100], known, n=1)
    return f"did you mean {near[0]!r}?" if near else f"use one of {', '.join(known)}"


class Table(BaseModel):
    """A frozen TOML table that refuses unknown keys."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, cls):
            return data
        if not isinstance(data, Mapping):
            raise ValueError(f"must be a table, not {reprlib.repr(data)}")
        known = list(cls.model_fields)
        for key in data:
            if key not in known:
                raise ValueError(
                    f"unknown key {reprlib.repr(key)}; {suggest(key, known)}"
                )
        return data


T = TypeVar("T", bound=Table)


def parse(model: type[T], data: object, source: str, prefix: str = "") -> T:
    """Validate `data`, or raise an error that names `source` and the key."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
    path = [prefix, *map(str, first["loc"])]
    if first["type"] == "missing":
        problem = "is missing; add it"
    elif first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    else:
        rule = first["msg"].replace("Input should", "must").replace("tuple", "list")
        problem = f"{rule.replace('Tuple', 'list')}; got {reprlib.repr(first['input'])}"
    key = ".".join(filter(None, path))
    raise InputError(": ".join(filter(None, [source, key, problem])))
