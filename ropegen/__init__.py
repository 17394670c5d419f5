"""Generates exact, fast and verified rotary position embeddings for MLX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ropegen.generic import RotaryEmbedding, apply_rotary_pos_emb, rotate_half
    from ropegen.patching.patch import patch
    from ropegen.patching.report import PatchReport
    from ropegen.running.hooks import enable

__all__ = [
    "PatchReport",
    "RotaryEmbedding",
    "apply_rotary_pos_emb",
    "enable",
    "patch",
    "rotate_half",
]
_HOMES = {
    "PatchReport": "patching.report",
    "patch": "patching.patch",
    "enable": "running.hooks",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the command line starts without importing MLX.
    if name not in __all__:
        raise AttributeError(f"module 'ropegen' has no attribute {name!r}")
    home = _HOMES.get(name, "generic")
    return getattr(importlib.import_module(f"ropegen.{home}"), name)
