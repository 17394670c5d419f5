"""Rotary position embeddings for MLX. Each public module is one variant."""

# Private, so that no variant's name can clash with them.
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from types import ModuleType as _Module


def __getattr__(name: str) -> _Module:
    """Import a variant on first use, so that `package.variant` just works."""
    if not name.isidentifier() or not _find_spec(f".{name}", __name__):
        raise AttributeError(f"{__name__} has no variant {name!r}; run `ropegen build`")
    return _import_module(f".{name}", __name__)
