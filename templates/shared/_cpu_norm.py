"""Per-head RMSNorm on a CPU. The result stays in float32."""

import functools
import operator

import mlx.core as mx

from ._cpu_loops import fused, is_slow_cast, widen

STAMP = ""

# In elements. From here on, two of MLX's own loops beat one fused, which is scalar.
_LARGE = 2**17
# MLX adds up in one scalar loop, which is slow, and drifts past the bound if it is long.
_MAX_RUN = 64


def rms_norm(x: mx.array, weight: mx.array, eps: float, offset: float) -> mx.array:
    width = x.shape[-1]
    weight = offset + weight.astype(mx.float32) if offset else weight
    x = widen(x) if is_slow_cast(x.dtype, x.size) else x
    folds = max(n for n in (1, 2, 4) if n == 1 or (width % n == 0 and width >= 16 * n))
    squares = _add_squares(*mx.split(x, folds, -1))
    if (run := width // folds) > _MAX_RUN:
        squares = (
            mx.pad(squares, [(0, 0)] * 3 + [(0, -run % 16)]) if run % 16 else squares
        )
        squares = mx.unflatten(squares, -1, (-1, 16)).sum(-1)
    total = squares.sum(-1, keepdims=True)
    # `contiguous` stops a replay from fusing the root into every element's loop.
    inverse_rms = mx.contiguous(_inverse_rms(total, *_constants(width, eps)))
    if x.size < _LARGE:
        return _scale(x, weight, inverse_rms)
    return x * inverse_rms * weight


@functools.lru_cache(maxsize=16)
def _constants(width: int, eps: float) -> tuple[mx.array, mx.array]:
    """As arrays: each new Python number would mean another trace and another compile."""
    return mx.array(width, mx.float32), mx.array(eps, mx.float32)


@fused
def _add_squares(*parts: mx.array) -> mx.array:
    squares = (mx.square(part.astype(mx.float32)) for part in parts)
    return functools.reduce(operator.add, squares)


@fused
def _inverse_rms(squares: mx.array, width: mx.array, eps: mx.array) -> mx.array:
    return mx.rsqrt(squares / width + eps)


@fused
def _scale(x: mx.array, weight: mx.array, inverse_rms: mx.array) -> mx.array:
    return x * inverse_rms * weight
