"""Per-head RMSNorm in plain MLX operations. The result stays in float32."""

import functools
import math
import operator

import mlx.core as mx

# In elements. From here on, vectorised passes beat one fused scalar loop.
_LARGE = 2**14


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    if mx.default_device().type == mx.gpu:
        return mx.fast.rms_norm(x.astype(mx.float32), weight, eps)
    width = x.shape[-1]
    constants = (mx.array(1 / width), mx.array(eps, mx.float32))
    if x.size < _LARGE:
        squares = _add_squares(x).sum(-1, keepdims=True)
        normed: mx.array = _scale(x, weight, squares, *constants)
        return normed
    x = x.astype(mx.float32)
    # MLX's CPU sum is a scalar loop, so first fold each row into a quarter of its width.
    folded = _add_squares(*mx.split(x, math.gcd(width, 4), -1))
    inverse_rms: mx.array = _inverse_rms(folded.sum(-1, keepdims=True), *constants)
    return x * inverse_rms * weight


@functools.partial(mx.compile, shapeless=True)
def _add_squares(*parts: mx.array) -> mx.array:
    squares = (mx.square(part.astype(mx.float32)) for part in parts)
    return functools.reduce(operator.add, squares)


@functools.partial(mx.compile, shapeless=True)
def _inverse_rms(squares: mx.array, per_column: mx.array, eps: mx.array) -> mx.array:
    return mx.rsqrt(squares * per_column + eps)


@functools.partial(mx.compile, shapeless=True)
def _scale(
    x: mx.array,
    weight: mx.array,
    squares: mx.array,
    per_column: mx.array,
    eps: mx.array,
) -> mx.array:
    return x.astype(mx.float32) * weight * mx.rsqrt(squares * per_column + eps)
