"""What every variant's two `nn.Module` classes share."""

import contextlib
import traceback
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import mlx.core as mx
from mlx.nn.layers.base import Module

STAMP = ""

# float32 `pow` gives frequencies this close; rounding to float16 moves them by 1e-4.
_FLOAT32_NOISE = 4e-6


def _check_options(given: Mapping[str, Any], built: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if key not in built:
            raise TypeError(f"unknown argument {key!r}; use one of {', '.join(built)}")
        if value is not None and not _is_same(value, built[key]):
            raise ValueError(
                f"this variant was built for {key} {built[key]!r}, not {value!r}; "
                "import or build the variant that matches"
            )


def _is_same(value: Any, built: Any) -> bool:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and isinstance(built, list):
        return len(value) == len(built) and all(map(_is_same, value, built))
    if isinstance(value, int | float) and isinstance(built, float):
        return abs(value - built) <= _FLOAT32_NOISE * abs(built) + 1e-37
    return bool(value == built)


class RoPEBase(Module):
    # Class attributes, so that instances pickle and all layers share one table.
    _rotation: ClassVar[Any]
    _built: ClassVar[Mapping[str, Any]]

    def __init__(
        self,
        dims: int | None = None,
        traditional: bool | None = None,
        base: float | None = None,
        scale: float | None = None,
        *,
        any_width: bool = False,
    ) -> None:
        """With `any_width`, inputs may have any width from the rotated one up."""
        cast(Any, super()).__init__()
        given = {"dims": dims, "traditional": traditional, "base": base, "scale": scale}
        _check_options(given, self._built)
        self.dims, self.traditional = self._built["dims"], self._built["traditional"]
        self.base, self.scale = self._built["base"], self._built["scale"]
        self._any_width = any_width

    def __bool__(self) -> bool:
        # A module is a dict, and one without arrays would be falsy.
        return True

    def __call__(
        self,
        x: mx.array,
        offset: int | mx.array = 0,
        *,
        positions: mx.array | None = None,
        inverse: bool = False,
        backend: str | None = None,
    ) -> mx.array:
        entry, rotation = "inverse" if inverse else "rope", self._rotation
        if not (
            self._any_width and rotation.variant.head_dim != x.shape[-1] >= self.dims
        ):
            y: mx.array = rotation.run(
                entry, (x,), offset, positions, None, -2, backend
            )
            return y
        tail = rotation.variant.head_dim - self.dims
        padding = mx.zeros((*x.shape[:-1], tail), x.dtype)
        head = mx.concatenate([x[..., : self.dims], padding], -1)
        head = rotation.run(entry, (head,), offset, positions, None, -2, backend)
        return mx.concatenate([head[..., : self.dims], x[..., self.dims :]], -1)


class FrozenFrequencies(Module):
    """A module whose `inv_freq` loads from checkpoints but is never trained or cast."""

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
            if key in self and _is_cast_of(self[key], value):
                return
            value = value.astype(mx.float32)
            self._on_new_frequencies(value)
        super().__setitem__(key, value)

    def _on_new_frequencies(self, inv_freq: mx.array) -> None:
        raise NotImplementedError


def _is_cast_of(own: mx.array, value: mx.array) -> bool:
    # A float16 checkpoint, such as ESM-2's, has the very values that `set_dtype` makes,
    # and MLX has no hook, so only the call stack tells the two apart.
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    if value.dtype != mx.float32 and Module.apply.__code__ in callers:
        return True
    try:
        return value is not own and bool(mx.array_equal(value, own.astype(mx.bfloat16)))
    except ValueError:  # Under `mx.compile` or `mx.vmap` it has no value yet.
        return value.dtype == mx.bfloat16


class RotaryEmbeddingBase(FrozenFrequencies):
    _rotation: ClassVar[Any]
    _built: ClassVar[Mapping[str, Any]]

    def __init__(self, dim: int | None = None, **options: Any) -> None:
        cast(Any, super()).__init__()
        _check_options({"head_dim": dim}, self._built)
        _check_options(options, self._built)
        self.inv_freq = mx.array(self._built["inv_freq"])

    def _on_new_frequencies(self, inv_freq: mx.array) -> None:
        # None while there is no value to check, as under `mx.compile`.
        self._matches: bool | None = None
        with contextlib.suppress(ValueError):
            self._matches = _is_same(inv_freq, self._built["inv_freq"])

    def __call__(
        self,
        q: mx.array,
        k: mx.array,
        offset: int | mx.array = 0,
        *,
        positions: mx.array | None = None,
        backend: str | None = None,
    ) -> tuple[mx.array, mx.array]:
        q, k = self._rotation.run(
            "rope_qk", (q, k), offset, positions, None, -2, backend
        )
        if self._matches:
            return q, k
        if self._matches is None:
            built = mx.array(self._built["inv_freq"])
            matches = mx.allclose(self.inv_freq, built, _FLOAT32_NOISE, 1e-37)
            return mx.where(matches, q, mx.nan), mx.where(matches, k, mx.nan)
        raise ValueError(
            "the loaded inv_freq is not the one that this variant's tables were built "
            "from. To follow it, put this in the variant's configuration in place of "
            "base and scaling, and run `ropegen build`:\n"
            f"inv_freq = {self.inv_freq.tolist()}"
        )
