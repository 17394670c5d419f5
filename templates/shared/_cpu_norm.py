"""Per-head RMSNorm on a CPU. The result stays in float32."""

import functools
import math
import operator

import mlx.core as mx

from ._cpu_loops import fused, widen

STAMP = ""

# In elements. The longer the input, the more operations a quicker loop is worth.
_SMALL = 2**14
_LARGE = 2**17
# MLX adds up in one scalar loop, which is slow, and drifts past the bound if it is long.
_MAX_RUN = 64


def rms_norm(x: mx.array, weight: mx.array, eps: float, offset: float) -> mx.array:
    width, is_small = x.shape[-1], x.size < _SMALL
    constants = _constants(width, eps)
    weight = offset + weight.astype(mx.float32) if offset else weight
    x = x if is_small else widen(x)
    folds = 1 if is_small and width <= _MAX_RUN else math.gcd(width, 4)
    squares = _add_squares(*mx.split(x, folds, -1))
    if squares.shape[-1] > _MAX_RUN:
        padded = mx.pad(squares, [(0, 0)] * 3 + [(0, -squares.shape[-1] % 32)])
        squares = mx.unflatten(padded, -1, (-1, 32)).sum(-1)
    squares = squares.sum(-1, keepdims=True)
    if is_small:
        return _normalise(x, weight, squares, *constants)
    inverse_rms = _inverse_rms(squares, *constants)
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


@fused
def _normalise(
    x: mx.array, weight: mx.array, squares: mx.array, width: mx.array, eps: mx.array
) -> mx.array:
    return _scale(x, weight, _inverse_rms(squares, width, eps))
