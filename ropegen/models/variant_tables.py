"""Names variants, and adds their tables to a TOML file, leaving every byte that it has."""

import contextlib
import hashlib
import json
import keyword
import os
import re
import tempfile
import textwrap
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from ropegen.config.files import read_input, replace_file
from ropegen.config.project import parse_settings, table_path
from ropegen.config.spec import Spec, check_names
from ropegen.errors import InputError
from ropegen.models.checkpoint import Checkpoint, LayerGroup


def name_variants(name: str | None, checkpoint: Checkpoint) -> dict[str, LayerGroup]:
    """`NAME` if all layers rotate alike, else `NAME_<layer type>` for each type."""
    if name is None:
        name = _identifier(checkpoint.source.name.rpartition("/")[2])
    first, *others = groups = checkpoint.groups.values()
    named = {f"{name}_{kind}": group for kind, group in checkpoint.groups.items()}
    if all(other.spec.to_table() == first.spec.to_table() for other in others):
        layers = sorted(layer for group in groups for layer in group.layers)
        named = {name: replace(first, layers=tuple(layers))}
    try:
        check_names([name, *named])
    except ValueError as error:
        raise InputError(f"--name: {error}") from None
    return named


def _identifier(text: str) -> str:
    unaccented = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = "_".join(re.findall("[a-z0-9]+", unaccented.lower()))[:60]
    is_usable = name[:1].isalpha() and not keyword.iskeyword(name)
    return name if is_usable else f"model_{name}".rstrip("_")


def add_variants(path: Path, specs: dict[str, Spec], origin: str) -> list[str]:
    """Append the variants that `path` lacks, and return their names."""
    target = Path(os.path.realpath(path))  # A symlink stays one.
    try:
        with _lock(target):
            before = read_input(path) if target.exists() else b""
            new = _missing(specs, parse_settings(before, path).variants, path)
            if new:
                _replace(target, _extended(before, new, origin, path))
    except OSError as error:
        raise InputError(
            f"{path}: cannot write it: {error.strerror}; "
            "check the folder and its permissions, or pass another --config"
        ) from None
    return list(new)


def _lock(target: Path) -> FileLock:
    """The lock file is a temporary one, to keep it out of the user's repository."""
    digest = hashlib.sha256(os.fsencode(target)).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir(), f"ropegen-{os.getuid()}-{digest}.lock"))


def _missing(
    specs: dict[str, Spec], present: dict[str, Spec], path: Path
) -> dict[str, Spec]:
    for name in [name for name in specs if name in present]:
        ours, theirs = specs[name].to_table(), present[name].to_table()
        differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        if differing:
            raise InputError(
                f"{path}: {_table_name(name, path)} exists with other settings "
                f"({', '.join(differing)}); pass another --name, or delete that table"
            )
    try:
        check_names([*present, *specs])
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return {name: spec for name, spec in specs.items() if name not in present}


def _extended(before: bytes, new: dict[str, Spec], origin: str, path: Path) -> bytes:
    """TOML lets a table stand anywhere, and the end is where nothing else must move."""
    lines = [line for item in new.items() for line in _table(*item, origin, path)]
    newline = "\r\n" if b"\r\n" in before else "\n"
    if not before:
        del lines[0]
    elif not before.endswith(b"\n"):
        lines.insert(0, "")
    after = before + newline.join([*lines, ""]).encode()
    with contextlib.suppress(InputError):
        written = parse_settings(after, path).variants
        if all(written[name].to_table() == new[name].to_table() for name in new):
            return after
    raise InputError(
        f"{path}: {'.'.join([*table_path(path), 'variants'])} is written inline, so TOML "
        f"lets nothing be added to it; rewrite it as [{_table_name('NAME', path)}] tables"
    )


def _table_name(name: str, path: Path) -> str:
    return ".".join([*table_path(path), "variants", name])


def _table(name: str, spec: Spec, origin: str, path: Path) -> Iterator[str]:
    keys = spec.to_table()
    scaling = keys.pop("scaling", {})
    yield ""
    yield f"[{_table_name(name, path)}]"
    # Quoted and escaped, so that a newline cannot end the comment.
    yield f"# From {origin!a}"
    yield from _assignments(keys)
    yield from _assignments({f"scaling.{key}": value for key, value in scaling.items()})


def _assignments(keys: dict[str, Any]) -> Iterator[str]:
    for key, value in keys.items():
        text = json.dumps(value)  # Finite numbers, booleans and plain words: TOML too.
        if isinstance(value, list) and len(text) > 60:
            yield f"{key} = ["
            yield from ("    " + row for row in textwrap.wrap(text[1:-1] + ",", 84))
            yield "]"
        else:
            yield f"{key} = {text}"


def _replace(target: Path, data: bytes) -> None:
    if target.exists():
        target.open("ab").close()  # A rename would get past a read-only file.
    replace_file(target, data, like=target)
