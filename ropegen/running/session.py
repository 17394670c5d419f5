"""What `enable` was asked for, and what it has said."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

# Replacements for a module's functions, by name.
Wrappers = dict[str, Callable[..., Any]]


@dataclass
class Session:
    correct: bool = True
    fuse: bool = True
    yarn: float | None = None
    max_len: int | None = None
    has_spoken: bool = False
    # Whether a prompt cache of a corrected model has been loaded.
    has_stamped_caches: bool = False


session = Session()
# Set while this thread loads a model: what is to be said of it.
remarks: contextvars.ContextVar[list[str]] = contextvars.ContextVar("remarks")


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def by_name(*wrappers: Callable[..., Any]) -> Wrappers:
    return {wrapper.__name__: wrapper for wrapper in wrappers}


def model_in(loaded: Any) -> Any:
    """A loader returns a model, or a tuple that starts with one."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


def say(phrases: list[str]) -> None:
    if phrases:
        session.has_spoken = True
        line = " ".join("; ".join(dict.fromkeys(phrases)).split())
        # One write, so that the lines of two threads do not mix.
        print(f"ropegen: {line}\n", end="", file=sys.stderr, flush=True)
