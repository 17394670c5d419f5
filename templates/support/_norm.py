"""Per-head RMSNorm in plain MLX operations. The result stays in float32."""

import functools
import math
import operator

import mlx.core as mx

from ._casts import widen
from ._fusion import fused

# In elements. The longer the input, the more operations a quicker loop is worth.
_SMALL = 2**14
_LARGE = 2**17


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    if mx.default_device().type == mx.gpu:
        return mx.fast.rms_norm(x.astype(mx.float32), weight, eps)
    width = x.shape[-1]
    constants = _constants(width, eps)
    x = widen(x) if x.size >= _SMALL else x
    # MLX's CPU sum is a scalar loop, so first fold a long input to a quarter.
    parts = mx.split(x, math.gcd(width, 4), -1) if x.size >= _SMALL else [x]
    squares = _add_squares(*parts).sum(-1, keepdims=True)
    if x.size < _SMALL:
        return _normalise(x, weight, squares, *constants)
    inverse_rms = _inverse_rms(squares, *constants)
    return (
        _scale(x, weight, inverse_rms) if x.size < _LARGE else x * inverse_rms * weight
    )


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


@fused
def _normalise(
    x: mx.array, weight: mx.array, squares: mx.array, width: mx.array, eps: mx.array
) -> mx.array:
    return _scale(x, weight, _inverse_rms(squares, width, eps))
