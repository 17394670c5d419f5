"""One variant's rotation: checks a call, picks the backend and runs it."""

import functools
import re
from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx

from ._arguments import (
    FORWARD,
    Arrays,
    Gains,
    Where,
    checked_offset,
    checked_positions,
    checked_shape,
    checked_weight,
)
from ._fusion import is_traced
from ._kernel import Kernel
from ._kernel_rules import traced_norm_rotation, traced_rotation
from ._portable import Portable
from ._table import Table

# Before 0.32.5, `mx.vmap` raises on a custom kernel even if it has a rule.
_MLX_VERSION = tuple(map(int, re.findall(r"\d+", cast(Any, mx).__version__)[:3]))
_KERNELS_CAN_BE_TRACED = _MLX_VERSION >= (0, 32, 5)


class Rotation:
    def __init__(
        self,
        table: Table,
        *,
        head_dim: int,
        layout: str,
        attention_factor: float = 1.0,
        kernels: Sequence[Kernel] = (),
    ) -> None:
        self._table, self._head_dim = table, head_dim
        self._inverse = (attention_factor**-2, -(attention_factor**-2))
        self._portable = Portable(table, head_dim, layout)
        self._kernels = {kernel.backend: kernel for kernel in kernels}
        runnable = (k for k in kernels if getattr(mx, k.backend).is_available())
        self._gpu_kernel = next(runnable, None)

    def rotate(
        self,
        xs: Arrays,
        offset: int | mx.array,
        positions: mx.array | None,
        backend: str | None,
        inverse: bool = False,
    ) -> list[mx.array]:
        where = self._locate(xs, offset, positions)
        gains = self._inverse if inverse else FORWARD
        return self._rotate(self._kernel(backend), xs, where, gains)

    def norm_rotate(
        self,
        xs: Arrays,
        weights: tuple[mx.array | None, mx.array | None],
        eps: float,
        offset: int | mx.array,
        positions: mx.array | None,
        backend: str | None,
    ) -> list[mx.array]:
        where = self._locate(xs, offset, positions)
        arrays = [*xs, *[checked_weight(weight, self._head_dim) for weight in weights]]
        eps = float(eps)
        if not eps >= 0:
            raise ValueError(f"eps must be zero or positive, not {eps!r}")
        kernel = self._kernel(backend)
        is_empty = not (xs[0].size and xs[1].size)
        if not is_empty and not is_traced(arrays, where):
            return (kernel or self._portable).norm_rotate(arrays, where, eps)
        stepwise = functools.partial(self._norm_then_rotate, kernel, eps=eps)
        if is_empty or kernel is None or not _KERNELS_CAN_BE_TRACED:
            return stepwise(arrays, where)
        fused = functools.partial(kernel.norm_rotate, eps=eps)
        return traced_norm_rotation(fused, stepwise, arrays, where)

    def _locate(
        self, xs: Arrays, offset: int | mx.array, positions: mx.array | None
    ) -> Where:
        shapes = [checked_shape(x, self._head_dim) for x in xs]
        if positions is None:
            return checked_offset(offset, shapes, self._table.max_len)
        return checked_positions(positions, shapes, self._table.axes)

    def _kernel(self, backend: str | None) -> Kernel | None:
        """None stands for the portable path."""
        if backend is None:
            if self._gpu_kernel and mx.default_device().type == mx.gpu:
                return self._gpu_kernel
            return None
        if backend != "mlx" and backend not in self._kernels:
            raise ValueError(
                f"backend must be one of {['mlx', *self._kernels]}, not {backend!r}; "
                'to get "metal" or "cuda", add it to `backends` and run `ropegen build`'
            )
        return self._kernels.get(backend)

    def _rotate(
        self, kernel: Kernel | None, xs: Arrays, where: Where, gains: Gains
    ) -> list[mx.array]:
        if not (xs[0].size and xs[-1].size):
            return [
                self._rotate(kernel, [x], where, gains)[0] if x.size else x for x in xs
            ]
        if not is_traced(xs, where):
            return (kernel or self._portable).rotate(xs, where, gains)
        if kernel is None or not _KERNELS_CAN_BE_TRACED:
            return self._portable.rotate_traced(xs, where, gains)
        again = functools.partial(self._rotate, kernel)
        return traced_rotation(kernel.rotate, again, xs, where, gains)

    def _norm_then_rotate(
        self, kernel: Kernel | None, arrays: Arrays, where: Where, eps: float
    ) -> list[mx.array]:
        q, k, q_weight, k_weight = arrays
        normed = [
            mx.fast.rms_norm(x.astype(mx.float32), weight, eps)
            for x, weight in [(q, q_weight), (k, k_weight)]
        ]
        q_out, k_out = self._rotate(kernel, normed, where, FORWARD)
        return [q_out.astype(q.dtype), k_out.astype(k.dtype)]
