"""Why something is left alone, and a cache of what was found out or refused."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

_Finding = TypeVar("_Finding")


class LeftAlone(Exception):
    """Why a part of a model stays as it is."""


class Verdicts:
    """Findings and refusals by key, since a model's layers are mostly alike."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def recall(self, key: Any, find: Callable[[], _Finding]) -> _Finding:
        if key not in self._known:
            try:
                self._known[key] = find()
            except LeftAlone as reason:
                self._known[key] = reason
        if isinstance(finding := self._known[key], LeftAlone):
            raise finding
        return cast(_Finding, finding)
