"""Fused loops, and conversions to and from float32 that are quick for float16 on x86.

There MLX converts float16 one element at a time, in software. The integer arithmetic
here gives the same bits and vectorises. It rests on one fact: shifted left by 13, a
float16's magnitude bits are the float32 of its value times 2**-112.
"""

import os
from collections.abc import Callable
from typing import TypeVar, cast

import mlx.core as mx

from ._replay import can_replay

STAMP = ""

F = TypeVar("F", bound=Callable[..., mx.array])

_IS_X86 = os.uname().machine == "x86_64"
# In elements. From here on, a faster loop is worth a few more operations.
LARGE = 2**14
# In elements. MLX would not reuse such temporaries, and page faults double the time.
HUGE = 3 * 2**20

UP, _DOWN = mx.array(2.0**112), mx.array(2.0**-112)


def fused(function: F) -> F:
    """For code that may run outside a replay. One trace serves every length.

    Only for elementwise code: a slice would raise here, and `mx.take` would go wrong.
    """
    return cast(F, mx.compile(function, shapeless=True))


def is_traced(*arrays: mx.array) -> bool:
    """Whether a transform is recording one of `arrays`, while compiling is on."""
    return not can_replay(*arrays) and can_replay(UP)


def as_words(*arrays: mx.array) -> list[mx.array]:
    """Views with wider elements, since MLX pastes one element at a time."""
    fits = all(x.shape[-1] * x.itemsize % 8 == 0 for x in arrays)
    is_wider = fits and arrays[0].size >= LARGE
    return [x.view(mx.uint64 if is_wider else x.dtype) for x in arrays]


def is_slow_cast(dtype: mx.Dtype, size: int) -> bool:
    return _IS_X86 and size >= LARGE and dtype == mx.float16


def unpack(x: mx.array) -> mx.array:
    """A float16 `x` in float32, and still to be multiplied by `UP`."""
    bits = x.view(mx.int16)
    shifted, is_finite = bits.astype(mx.int32) << 13, (bits & 0x7C00) != 0x7C00
    # The sign spread into three bits that must be 0, or 1 for infinity and NaN.
    spread = mx.where(is_finite, shifted & ~0x70000000, shifted | 0x70000000)
    return spread.view(mx.float32)


def widen(x: mx.array) -> mx.array:
    """`x.astype(mx.float32)`."""
    return unpack(x) * UP if is_slow_cast(x.dtype, x.size) else x.astype(mx.float32)


def narrow(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """`x.astype(dtype)`."""
    if x.dtype != mx.float32 or not is_slow_cast(dtype, x.size):
        return x.astype(dtype)
    # Shrinking to a subnormal would round 11 bits away, and rounding twice is wrong.
    # All that matters is whether any of them is set, so the bit above records that.
    bits = x.view(mx.int32)
    x = ((bits | ((bits & 0x7FF) + 0x7FF)) & ~0x7FF).view(mx.float32)
    # On the way up, whatever float16 cannot hold overflows to infinity.
    bits = (x * UP * _DOWN * _DOWN).view(mx.int32)
    # To nearest, and a tie to even.
    rounded = ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13).astype(mx.int16)
    sign = (bits >> 16).astype(mx.int16) & -0x8000
    return ((rounded & 0x7FFF) | sign).view(mx.float16)
