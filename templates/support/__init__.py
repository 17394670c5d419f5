"""Rotary position embeddings for MLX. Each public module is one variant."""

import importlib
import importlib.util
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Import a variant on first use, so that `package.variant` just works."""
    if not name.isidentifier() or not importlib.util.find_spec(f".{name}", __name__):
        raise AttributeError(f"{__name__} has no variant {name!r}; run `ropegen build`")
    return importlib.import_module(f".{name}", __name__)
