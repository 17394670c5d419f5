"""Per-head RMSNorm on a CPU. The result stays in float32."""

import functools
import operator

import mlx.core as mx

from ._cpu_loops import is_slow_cast, widen
from ._plain import inverse_rms, norm_scale, sum_in_runs

STAMP = ""

# In elements. Up to here, taking the root for each element beats one more operation.
_TINY = 2**12
# In elements. From here on, two of MLX's own loops beat one fused, which is scalar.
_LARGE = 2**17
# MLX adds up in one scalar loop, which is slow, and drifts past the bound if it is long.
_MAX_RUN = 64


def rms_norm(x: mx.array, weight: mx.array, eps: float, offset: float) -> mx.array:
    width = x.shape[-1]
    x = widen(x) if is_slow_cast(x.dtype, x.size) else x
    folds = max(n for n in (1, 2, 4) if n == 1 or (width % n == 0 and width >= 16 * n))
    squares = (part.astype(mx.float32).square() for part in mx.split(x, folds, -1))
    total = sum_in_runs(functools.reduce(operator.add, squares), _MAX_RUN)
    factor = inverse_rms(total, width, eps)
    scale = norm_scale(weight, offset).astype(mx.float32)
    if x.size < _LARGE:
        return x * scale * (factor if x.size <= _TINY else mx.contiguous(factor))
    x = x.astype(mx.float32)
    for multiplier in (factor, scale):
        x = _apart(x) * _apart(mx.broadcast_to(multiplier, x.shape))
    return x


def _apart(x: mx.array) -> mx.array:
    """`x`, as a view that a replay fuses nothing across."""
    return x.view(mx.uint32).view(mx.float32)
