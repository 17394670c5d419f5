"""The generic cached module: RoPE for any size, with angles computed at run time."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import mlx.core as mx

from ropegen.emit.paths import shared_module

if TYPE_CHECKING:
    from templates.shared._modules import FrozenFrequencies
else:
    FrozenFrequencies = shared_module("_modules").FrozenFrequencies


def rotate_half(x: mx.array) -> mx.array:
    """`[-x2, x1]`, where `x1` and `x2` are the halves of the last axis."""
    first, second = mx.split(x, 2, axis=-1)
    return mx.concatenate([-second, first], axis=-1)


def apply_rotary_pos_emb(x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    """Rotate `x` by tables of shape `(1, length, dim)`, cut to its length."""
    seq = x.shape[-2]
    if cos.shape[-2] < seq:
        raise ValueError(f"the tables have {cos.shape[-2]} rows, but x has {seq}")
    return x * cos[..., :seq, :] + rotate_half(x) * sin[..., :seq, :]


@dataclass(frozen=True)
class _Cache:
    request: tuple[int, ...]
    inv_freq: mx.array
    cos: mx.array
    sin: mx.array


class RotaryEmbedding(FrozenFrequencies):
    """Rotates `q` and `k`, each `(..., seq, dim)`. Half inputs give float32 results.

    `base` is 10000 unless it, or `inv_freq` in its place, is given. `pair_axes` gives
    each pair's axis in positions of shape `(axes, batch, seq)`. The other options are
    those of a variant.
    """

    def __init__(
        self,
        dim: int,
        *,
        base: float | None = None,
        inv_freq: Sequence[float] | mx.array | None = None,
        layout: str = "half",
        rotary_dim: int | None = None,
        attention_factor: float = 1.0,
        pair_axes: Sequence[int] | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dim = dim
        self.rotary_dim = width = dim if rotary_dim is None else rotary_dim
        if width % 2 or not 0 < width <= dim:
            raise ValueError(
                f"the rotated width must be even and 2 to {dim}, not {width}"
            )
        if layout not in ("half", "interleaved"):
            raise ValueError(f"layout must be 'half' or 'interleaved', not {layout!r}")
        if base is not None and inv_freq is not None:
            raise ValueError("inv_freq replaces base; give one of them")
        if inv_freq is None:
            base = 10000.0 if base is None else base
            inv_freq = [base ** (-column / width) for column in range(0, width, 2)]
        for name, values in {"inv_freq": inv_freq, "pair_axes": pair_axes}.items():
            if values is not None and len(values) != width // 2:
                raise ValueError(
                    f"{name} needs {width // 2} entries, not {len(values)}"
                )
        self.layout, self.attention_factor = layout, attention_factor
        self._pair_axes = mx.array(list(pair_axes)) if pair_axes else None
        self.inv_freq = mx.array(inv_freq, mx.float32)  # type: ignore[arg-type]

    def _on_new_frequencies(self, inv_freq: mx.array) -> None:
        self._cache: _Cache | None = None

    def __call__(
        self,
        q: mx.array,
        k: mx.array,
        *,
        offset: int | mx.array = 0,
        positions: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        for x in (q, k):
            if x.ndim < 2 or x.shape[-1] != self.dim:
                raise ValueError(
                    f"expected shape (..., seq, {self.dim}), not {x.shape}"
                )
        seq = max(q.shape[-2], k.shape[-2])
        if positions is not None:
            cos, sin = self._tables(positions)
        elif isinstance(offset, mx.array):
            cos, sin = self._tables(offset.reshape(-1, 1) + mx.arange(seq))
        else:
            cos, sin = self._cached_tables(offset, seq)
        return self._rotate(q, cos, sin), self._rotate(k, cos, sin)

    def _cached_tables(self, offset: int, seq: int) -> tuple[mx.array, mx.array]:
        # The tables are lazy, and so tied to the thread that made them.
        request, cache = (offset, seq, threading.get_ident()), self._cache
        if not cache or cache.request != request or cache.inv_freq is not self.inv_freq:
            tables = self._tables(mx.arange(offset, offset + seq))
            cache = self._cache = _Cache(request, self.inv_freq, *tables)
        return cache.cos, cache.sin

    def _tables(self, positions: mx.array) -> tuple[mx.array, mx.array]:
        """cos and sin, each `(1 or batch, seq, rotary_dim)`."""
        if positions.ndim < 3:
            per_pair = mx.atleast_2d(positions)[..., None]  # type: ignore[call-overload]
        elif self._pair_axes is None:
            raise ValueError("positions of shape (axes, batch, seq) need pair_axes")
        else:
            per_pair = positions[self._pair_axes].transpose(1, 2, 0)
        angles = per_pair.astype(mx.float32) * self.inv_freq
        angles = mx.concatenate([angles, angles], axis=-1)
        if self.attention_factor == 1:
            return angles.cos(), angles.sin()
        return (
            self.attention_factor * angles.cos(),
            self.attention_factor * angles.sin(),
        )

    def _rotate(self, x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
        if x.ndim == 2:
            return self._rotate(x[None], cos, sin).squeeze(0)
        if len(cos) > 1:
            heads = tuple(range(1, x.ndim - 2))
            cos, sin = mx.expand_dims(cos, heads), mx.expand_dims(sin, heads)
        head = x[..., : self.rotary_dim]
        if self.layout == "half":
            head = apply_rotary_pos_emb(head, cos, sin)
        else:
            head = _regroup(
                apply_rotary_pos_emb(_regroup(head, 2), cos, sin), self.rotary_dim // 2
            )
        if self.rotary_dim == self.dim:
            return head
        return mx.concatenate([head, x[..., self.rotary_dim :]], axis=-1)


def _regroup(x: mx.array, size: int) -> mx.array:
    """Deal the columns out in turn into `size` groups."""
    groups = mx.unflatten(x, -1, (x.shape[-1] // size, size))
    return mx.flatten(groups.swapaxes(-1, -2), -2)
