"""A module whose `inv_freq` loads from checkpoints but is never trained or cast."""

import traceback
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module


class FrozenFrequencies(Module):
    inv_freq: mx.array

    @property
    def _no_grad(self) -> set[str]:
        # Always, even after `unfreeze`: weight decay would shrink the frequencies.
        return {"inv_freq"}

    @_no_grad.setter
    def _no_grad(self, keys: set[str]) -> None:
        pass

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "inv_freq":
            if value.dtype != mx.float32 and _is_cast_in_progress():
                return
            value = value.astype(mx.float32)
            self._on_new_frequencies(value)
        super().__setitem__(key, value)

    def _on_new_frequencies(self, inv_freq: mx.array) -> None:
        raise NotImplementedError


def _is_cast_in_progress() -> bool:
    """Whether `set_dtype` or `apply` is running, here or on a parent module.

    MLX offers no hook, and the values cannot tell: a float16 checkpoint holds the same
    ones that `set_dtype(mx.float16)` makes.
    """
    frames = traceback.walk_stack(None)
    return any(frame.f_code is Module.apply.__code__ for frame, _ in frames)
