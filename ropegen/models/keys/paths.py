"""Finds, changes and removes keys at any depth of a file, and leaves the file as it is."""

import shlex
from collections.abc import Iterator
from typing import Any

Keys = dict[str, Any]
KeyPath = tuple[Any, ...]


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every key, each before the table that holds it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from walk(item, (*path, key))
            yield (*path, key), item
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from walk(item, (*path, index))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def edited(table: Any, path: KeyPath, value: Any) -> Any:
    """A copy with `value` at `path`. None removes the key."""
    if not path:
        return value
    if isinstance(table, list):
        return [
            edited(item, path[1:], value) if index == path[0] else item
            for index, item in enumerate(table)
        ]
    inner = edited(table.get(path[0]) or {}, path[1:], value)
    if inner is None:
        return {key: item for key, item in table.items() if key != path[0]}
    return table | {path[0]: inner}


def matches(name: str, path: KeyPath) -> bool:
    """Whether a flag's KEY names `path`: by its end, or with a leading dot, as a whole."""
    whole = f".{dotted(path)}"
    return whole == name or whole.endswith(f".{name}")


def flag_argument(path: KeyPath, file: Keys) -> str:
    """The KEY that names `path` and no other key of `file`, ready for a shell."""
    name = dotted(path)
    is_shared = any(matches(name, other) and other != path for other, _ in walk(file))
    return shlex.quote(f".{name}" if is_shared else name)
