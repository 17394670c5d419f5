"""Conversions to and from float32, with a quicker way for float16 on x86 CPUs.

There MLX converts float16 one element at a time, in software. The integer arithmetic
here gives the same bits and vectorises. It rests on one fact: shifted left by 13, a
float16's magnitude bits are the float32 of its value times 2**-112.
"""

import os

import mlx.core as mx

from ._fusion import fused

_IS_X86 = os.uname().machine == "x86_64"
# In elements. Below this, the extra operations cost more than they save.
_LARGE = 2**14

_UP, _DOWN = mx.array(2.0**112), mx.array(2.0**-112)


def is_slow_cast(dtype: mx.Dtype, size: int) -> bool:
    if not (_IS_X86 and size >= _LARGE and dtype == mx.float16):
        return False
    return mx.default_device().type == mx.cpu


def widen(x: mx.array) -> mx.array:
    """`x.astype(mx.float32)`, for an array that no transform is recording."""
    if not is_slow_cast(x.dtype, x.size):
        return x.astype(mx.float32)
    return _spread_bits(x.view(mx.int16)).view(mx.float32) * _UP


def narrow(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """`x.astype(dtype)`, for an array that no transform is recording."""
    if x.dtype != mx.float32 or not is_slow_cast(dtype, x.size):
        return x.astype(dtype)
    bits = _gather_bits(_round_bits(_shrink(x, _UP, _DOWN).view(mx.int32)))
    return bits.view(mx.float16)


@fused
def _spread_bits(bits: mx.array) -> mx.array:
    shifted = bits.astype(mx.int32) << 13
    is_finite = (bits & 0x7C00) != 0x7C00
    # The sign spread into three bits that must be 0, or 1 for infinity and NaN.
    return mx.where(is_finite, shifted & ~0x70000000, shifted | 0x70000000)


@fused
def _shrink(x: mx.array, up: mx.array, down: mx.array) -> mx.array:
    # On the way up, whatever float16 cannot hold overflows to infinity.
    return x * up * down * down


@fused
def _round_bits(bits: mx.array) -> mx.array:
    # To nearest, and a tie to even.
    return bits + 0xFFF + ((bits >> 13) & 1)


@fused
def _gather_bits(bits: mx.array) -> mx.array:
    return (((bits >> 13) & 0x7FFF) | ((bits >> 16) & 0x8000)).astype(mx.int16)
