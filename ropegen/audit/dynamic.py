"""Dynamic NTK scaling, for a port that drops it. No variant's tables can follow a length."""

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from ropegen.config.scalings import Dynamic
from ropegen.config.spec import Spec


class DynamicRoPE(Module):
    """Past the trained length, the base grows with the length of each row's text."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        assert isinstance(spec.scaling, Dynamic)
        self.dims, self.base = spec.rotary_dim, spec.base
        self.traditional = spec.layout == "interleaved"
        self.factor = spec.scaling.factor
        self.trained = spec.scaling.original_max_position_embeddings

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        offsets: list[int] = np.ravel(offset).tolist()
        base, *others = {self._base_at(x, at) for at in offsets}
        if others:  # mx.fast.rope takes one base, and a short text must keep its own.
            return mx.concatenate([*map(self, mx.split(x, len(x)), offsets)])
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=base,
            scale=1,
            offset=offset,
        )

    def _base_at(self, x: mx.array, offset: int) -> float:
        excess = max(offset + x.shape[-2] - self.trained, 0) / self.trained
        growth = 1 + self.factor * excess
        return float(self.base * growth ** (self.dims / (self.dims - 2)))
