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
# In elements. Below this, the extra operations cost more than they save.
_LARGE = 2**14

_UP, _DOWN = mx.array(2.0**112), mx.array(2.0**-112)


def fused(function: F) -> F:
    """Compile without shapes, so that one trace serves every length.

    Only for elementwise code: a slice would raise here, and `mx.take` would go wrong.
    """
    return cast(F, mx.compile(function, shapeless=True))


def is_traced(x: mx.array) -> bool:
    """Whether a transform is recording `x`, while compiling is on."""
    return not can_replay(x) and can_replay(_UP)


def is_slow_cast(dtype: mx.Dtype, size: int) -> bool:
    return _IS_X86 and size >= _LARGE and dtype == mx.float16


def widen(x: mx.array) -> mx.array:
    """`x.astype(mx.float32)`."""
    if not is_slow_cast(x.dtype, x.size):
        return x.astype(mx.float32)
    return _spread_bits(x.view(mx.int16)).view(mx.float32) * _UP


def narrow(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """`x.astype(dtype)`."""
    if x.dtype != mx.float32 or not is_slow_cast(dtype, x.size):
        return x.astype(dtype)
    bits = x.view(mx.int32)
    shrunk = _shrink(x, _subnormal_rounder(bits).view(mx.float32), _UP, _DOWN)
    return _gather_bits(shrunk.view(mx.int32), bits).view(mx.float16)


@fused
def _spread_bits(bits: mx.array) -> mx.array:
    shifted = bits.astype(mx.int32) << 13
    is_finite = (bits & 0x7C00) != 0x7C00
    # The sign spread into three bits that must be 0, or 1 for infinity and NaN.
    return mx.where(is_finite, shifted & ~0x70000000, shifted | 0x70000000)


@fused
def _subnormal_rounder(bits: mx.array) -> mx.array:
    # 0.75 below 2**-14, where its last place is float16's; else 0. A `where` is slower.
    return (((bits & 0x7FFFFFFF) - 0x38800000) >> 31) & 0x3F400000


@fused
def _shrink(x: mx.array, rounder: mx.array, up: mx.array, down: mx.array) -> mx.array:
    # On the way up, whatever float16 cannot hold overflows to infinity.
    return (x + rounder - rounder) * up * down * down


@fused
def _gather_bits(bits: mx.array, signed: mx.array) -> mx.array:
    # To nearest, and a tie to even.
    rounded = (bits + 0xFFF + ((bits >> 13) & 1)) >> 13
    return ((rounded & 0x7FFF) | ((signed >> 16) & 0x8000)).astype(mx.int16)
