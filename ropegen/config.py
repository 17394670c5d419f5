"""Turns a TOML file into a validated project."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from pydantic import Field, StrictStr, field_validator

from ropegen.errors import InputError
from ropegen.files import read_input
from ropegen.schema import Table, parse
from ropegen.spec import Spec, check_names

PYPROJECT = "pyproject.toml"

Backend = Literal["metal", "cuda"]


class Settings(Table):
    """The `[tool.ropegen]` table."""

    output: Annotated[StrictStr, Field(min_length=1)] = "generated"
    backends: tuple[Backend, ...] = ("metal",)
    variants: dict[str, Spec] = Field(default_factory=dict)

    @field_validator("output")
    @classmethod
    def _check_output(cls, output: str) -> str:
        if "\0" in output:
            raise ValueError("holds a NUL character; give a folder's path")
        return output

    @field_validator("variants", mode="before")
    @classmethod
    def _check_names(cls, variants: Any) -> Any:
        if isinstance(variants, dict):
            check_names(variants)
        return variants


@dataclass(frozen=True)
class Project:
    """What to build and where. `source` names the configuration in messages."""

    source: str
    output: Path
    backends: tuple[Backend, ...]
    variants: dict[str, Spec]
    from_flags: bool = False


def nearest_pyproject() -> Path | None:
    """The `pyproject.toml` in the working folder or the closest one above it."""
    here = Path.cwd()
    candidates = (folder / PYPROJECT for folder in [here, *here.parents])
    return next((path for path in candidates if path.is_file()), None)


def table_path(path: Path) -> tuple[str, ...]:
    """The keys under which a file holds ropegen's settings."""
    return ("tool", "ropegen") if path.name == PYPROJECT else ()


def parse_settings(data: bytes, path: Path) -> Settings:
    """The settings in `data`, the content of `path`; the defaults if it has none."""
    try:
        table = tomli.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: broken TOML: {error}; fix the syntax") from None
    if not table_path(path) and "tool" in table:
        raise InputError(
            f"{path}: tool: only {PYPROJECT} takes the tool.ropegen prefix; "
            "write [variants.NAME] here"
        )
    for key in table_path(path):
        if isinstance(table, dict):
            table = table.get(key, {})
    return parse(Settings, table, str(path), ".".join(table_path(path)))


def load(path: Path | None) -> Project:
    """The project in `path`, or in the nearest `pyproject.toml`."""
    path = path or nearest_pyproject()
    if path is None:
        raise InputError(
            f"no {PYPROJECT} here or above; run `ropegen add MODEL` to make one, "
            "or pass --config FILE"
        )
    settings = parse_settings(read_input(path), path)
    if not settings.variants:
        table = ".".join([*table_path(path), "variants", "NAME"])
        raise InputError(
            f"{path}: no variants; add a [{table}] table with head_dim and max_len, "
            "or run `ropegen add MODEL`"
        )
    output = path.parent / settings.output
    backends = tuple(dict.fromkeys(settings.backends))
    return Project(str(path), output, backends, settings.variants)
