"""What every variant's two `nn.Module` classes share."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

import mlx.core as mx
from mlx.nn.layers.base import Module

from ._frozen import FrozenFrequencies
from ._rotation import Rotation

# float32 `pow` gives frequencies this close; rounding to float16 moves them by 1e-4.
_FLOAT32_NOISE = 4e-6


def _check_options(given: Mapping[str, Any], built: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if value is not None and value != built.get(key, value):
            raise ValueError(
                f"this variant was built for {key} {built[key]!r}, not {value!r}; "
                "import or build the variant that matches"
            )


class BaseRoPE(Module):
    # Class attributes, so that instances pickle and all layers share one table.
    _rotation: ClassVar[Rotation]
    _spec: ClassVar[Mapping[str, Any]]

    def __init__(self, dims: int | None = None, *, any_width: bool = False) -> None:
        """With `any_width`, inputs may have any width from the rotated one up."""
        cast(Any, super()).__init__()
        # As in `nn.RoPE`, `dims` is the rotated width.
        self.dims = self._spec["rotary_dim"]
        self.traditional = self._spec["layout"] == "interleaved"
        self._any_width = any_width
        if dims != self._spec["head_dim"]:
            _check_options({"rotary_dim": dims}, self._spec)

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
        head_dim, dims = self._spec["head_dim"], self.dims
        if not (self._any_width and head_dim != x.shape[-1] >= dims):
            return self._rotation.rotate((x,), offset, positions, backend, inverse)[0]
        padding = mx.zeros((*x.shape[:-1], head_dim - dims), x.dtype)
        head = mx.concatenate([x[..., :dims], padding], -1)
        head = self._rotation.rotate((head,), offset, positions, backend, inverse)[0]
        return mx.concatenate([head[..., :dims], x[..., dims:]], -1)


class BaseRotaryEmbedding(FrozenFrequencies):
    _rotation: ClassVar[Rotation]
    _spec: ClassVar[Mapping[str, Any]]
    _inv_freq: ClassVar[list[float]]

    def __init__(self, dim: int | None = None, *_: Any, **options: Any) -> None:
        cast(Any, super()).__init__()
        inv_freq = options.pop("inv_freq", None)
        _check_options({**options, "head_dim": dim}, self._spec)
        self.inv_freq = mx.array(self._inv_freq if inv_freq is None else inv_freq)

    def _on_new_frequencies(self, inv_freq: mx.array) -> None:
        self._is_placeholder = False
        try:
            loaded: Any = inv_freq.tolist()
        except ValueError:
            # Under `mx.compile` or `mx.vmap` an argument has no value to check yet.
            self._is_placeholder = self._matches = True
            return
        self._matches = inv_freq.shape == (len(self._inv_freq),) and all(
            abs(value - built) <= _FLOAT32_NOISE * abs(built) + 1e-37
            for value, built in zip(loaded, self._inv_freq, strict=True)
        )

    def __call__(
        self,
        q: mx.array,
        k: mx.array,
        offset: int | mx.array = 0,
        *,
        positions: mx.array | None = None,
        backend: str | None = None,
    ) -> tuple[mx.array, mx.array]:
        if not self._matches:
            raise ValueError(
                "the loaded inv_freq is not the one that this variant's tables were "
                "built from. To follow it, put this in the variant's configuration in "
                "place of base and scaling, and run `ropegen build`:\n"
                f"inv_freq = {self.inv_freq.tolist()}"
            )
        q, k = self._rotation.rotate((q, k), offset, positions, backend)
        if self._is_placeholder:
            built = mx.array(self._inv_freq)
            matches = mx.allclose(self.inv_freq, built, _FLOAT32_NOISE, 1e-37)
            q, k = mx.where(matches, q, mx.nan), mx.where(matches, k, mx.nan)
        return q, k
