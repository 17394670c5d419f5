"""Tells MLX's own functions, and others that only compute, from all the rest."""

import functools
import math
from typing import Any

import mlx.core as mx

NATIVE: type = type(mx.add)

_PURE_MODULES = {"mlx.core", "mlx.core.fast", "math", "itertools", "_operator"}
# MLX's functions that do something which a graph does not show.
_OPAQUE = """async_eval checkpoint compile custom_function eval load metal_kernel
    cuda_kernel stop_gradient stream""".split()  # noqa: SIM905


def is_pure_builtin(value: Any) -> bool:
    return (
        callable(value)
        and getattr(value, "__name__", None) not in _OPAQUE
        and getattr(value, "__module__", None) in _PURE_MODULES
        and not hasattr(value, "__code__")
    )


def is_fast_rope(value: Any) -> bool:
    """A profiler may have wrapped `mx.fast.rope`. A wrapper that changes it does not count."""
    return value is mx.fast.rope and (type(value) is NATIVE or _rotates_as_mlx(value))


@functools.lru_cache(maxsize=8)
def _rotates_as_mlx(rope: Any) -> bool:
    x, angles = mx.array([[[1.0, 1.0, 0.0, 0.0]]]), (1000, 10)
    y = rope(x, 4, traditional=False, base=1e4, scale=1.0, offset=1000)
    expected = [*map(math.cos, angles), *map(math.sin, angles)]
    try:
        return bool(mx.allclose(y, mx.array(expected), atol=1e-3))
    except RuntimeError:  # It only marks a graph, for a device that is not there.
        return True
