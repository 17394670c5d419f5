"""Per-head RMSNorm on a CPU. The result stays in float32."""

import functools
import operator

import mlx.core as mx

from ._cpu_loops import fused, is_slow_cast, widen
from ._plain import inverse_rms, norm_scale, sum_in_runs

STAMP = ""

# In elements. From here on, two of MLX's own loops beat one fused, which is scalar.
_LARGE = 2**17
# MLX adds up in one scalar loop, which is slow, and drifts past the bound if it is long.
_MAX_RUN = 64


def rms_norm(x: mx.array, weight: mx.array, eps: float, offset: float) -> mx.array:
    width = x.shape[-1]
    weight = norm_scale(weight, offset)
    x = widen(x) if is_slow_cast(x.dtype, x.size) else x
    folds = max(n for n in (1, 2, 4) if n == 1 or (width % n == 0 and width >= 16 * n))
    total = sum_in_runs(_add_squares(*mx.split(x, folds, -1)), _MAX_RUN)
    # `contiguous` stops a replay from fusing the root into every element's loop.
    factor = mx.contiguous(_inverse_rms(total, *_constants(width, eps)))
    if x.size < _LARGE:
        return _scale(x, weight, factor)
    return x * factor * weight


@functools.lru_cache(maxsize=16)
def _constants(width: int, eps: float) -> tuple[mx.array, mx.array]:
    """As arrays: each new Python number would mean another trace and another compile."""
    return mx.array(width, mx.float32), mx.array(eps, mx.float32)


@fused
def _add_squares(*parts: mx.array) -> mx.array:
    squares = (mx.square(part.astype(mx.float32)) for part in parts)
    return functools.reduce(operator.add, squares)


_inverse_rms = fused(inverse_rms)


@fused
def _scale(x: mx.array, weight: mx.array, factor: mx.array) -> mx.array:
    return x * factor * weight
