"""Dynamic NTK scaling, for a port that drops it. No variant's tables can follow a length."""

from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.config.scalings import Dynamic
from ropegen.config.spec import Spec


class DynamicRoPE(Module):
    """Past the trained length, the base grows with the length of each row's text."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        assert isinstance(spec.scaling, Dynamic)
        self.dims, self.traditional = spec.rotary_dim, spec.layout == "interleaved"
        self.trained = spec.scaling.original_max_position_embeddings
        self.growth = spec.base, spec.scaling.factor / self.trained

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        excess = x.shape[-2] - self.trained
        if isinstance(offset, mx.array):
            return _by_row(x, offset, excess, self.dims, self.traditional, *self.growth)
        base = _grown(*self.growth, max(offset + excess, 0), self.dims)
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=base,
            scale=1,
            offset=offset,
        )


def _grown(base: float, rate: float, excess: Any, dims: int) -> Any:
    """The base for a text that is `excess` tokens longer than the trained length."""
    return base * (1 + rate * excess) ** (dims / (dims - 2))


@mx.compile
def _by_row(
    x: mx.array,
    offset: mx.array,
    excess: int,
    dims: int,
    traditional: bool,
    base: float,
    rate: float,
) -> mx.array:
    """`mx.fast.rope` takes one base, and a short text in a batch must keep its own."""
    offset = offset.reshape(-1, *[1] * (x.ndim - 1))
    bases = _grown(base, rate, mx.maximum(offset + excess, 0), dims)
    positions = offset + mx.arange(x.shape[-2])[:, None]
    angles = positions * bases ** (-mx.arange(0, dims, 2) / dims)
    cos, sin, axis = mx.cos(angles), mx.sin(angles), -1 if traditional else -2
    pairs = mx.unflatten(x[..., :dims], -1, (-1, 2) if traditional else (2, -1))
    a, b = (part.squeeze(axis) for part in mx.split(pairs, 2, axis))
    turned = mx.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return mx.concatenate([turned.astype(x.dtype), x[..., dims:]], -1)
