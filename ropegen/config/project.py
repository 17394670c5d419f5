"""Turns a TOML file into a validated project."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from pydantic import Field, StrictStr, field_validator

from ropegen.config.files import read_input
from ropegen.config.schema import Table, parse, suggest
from ropegen.config.spec import Spec, check_names
from ropegen.errors import InputError

PYPROJECT = "pyproject.toml"

Backend = Literal["mlx", "metal", "cuda", "cpu"]


class Settings(Table):
    """The `[tool.ropegen]` table."""

    output: Annotated[StrictStr, Field(min_length=1)] = "generated"
    backends: tuple[Backend, ...] = ("metal", "cpu")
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
    return _project(str(path), path.parent, settings)


def _project(
    source: str, root: Path, settings: Settings, from_flags: bool = False
) -> Project:
    # Every variant has the plain form, named or not.
    backends = tuple(b for b in dict.fromkeys(settings.backends) if b != "mlx")
    return Project(
        source, root / settings.output, backends, settings.variants, from_flags
    )


def from_flags(
    head_dims: Sequence[float],
    max_lens: Sequence[float],
    keys: Mapping[str, object],
    name: str | None,
    backends: Sequence[str],
) -> Project:
    """A variant for each pair of a head_dim and a max_len, all with the other `keys`."""
    source = "the command line"
    if not (head_dims and max_lens):
        raise InputError(
            f"{source}: give both --head-dim and --max-len, or use a configuration"
        )
    specs = [
        parse(Spec, {"head_dim": head_dim, "max_len": max_len, **keys}, source)
        for head_dim in dict.fromkeys(head_dims)
        for max_len in dict.fromkeys(max_lens)
    ]
    if name is not None and len(specs) > 1:
        raise InputError(
            f"{source}: --name fits one variant, not {len(specs)}; drop it"
        )
    variants = {
        f"rope_d{spec.head_dim}_l{spec.max_len}" if name is None else name: spec
        for spec in specs
    }
    table: dict[str, object] = {"variants": variants}
    if backends:
        table["backends"] = [backend for backend in backends if backend != "none"]
    return _project(source, Path(), parse(Settings, table, source), from_flags=True)


def select(known: Collection[str], names: Sequence[str], source: str) -> list[str]:
    """The variants that a command was given, or all of them."""
    for name in names:
        if name not in known:
            raise InputError(
                f"{source}: no variant {name!r}; {suggest(name, list(known))}"
            )
    return list(dict.fromkeys(names or known))


def output_folder(path: Path | None) -> Path:
    """Where the generated files are, with or without a configuration."""
    path = path or nearest_pyproject()
    if path is None:
        return Path(Settings().output)
    return path.parent / parse_settings(read_input(path), path).output
