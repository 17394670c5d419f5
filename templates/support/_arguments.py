"""Checks a call's arguments, so that every backend refuses the same things."""

import operator
from collections.abc import Sequence
from typing import TypeAlias

import mlx.core as mx

Arrays: TypeAlias = Sequence[mx.array]

# Where the tokens are. An int, or an array of shape (1 or batch,), is the position of
# each row's first token. An array of shape (1 or axes, 1 or batch, seq) places them all.
Where: TypeAlias = int | mx.array

# Multipliers for cos and sin: (1, 1) rotates, and (1, -1) turns the other way.
Gains: TypeAlias = tuple[float, float]
FORWARD: Gains = (1.0, 1.0)

_FLOATS = frozenset({mx.float32, mx.float16, mx.bfloat16})


def batch_size(shape: tuple[int, ...]) -> int:
    """A (seq, head_dim) input counts as a batch of one."""
    return shape[0] if len(shape) > 2 else 1


def _check_float(array: mx.array, name: str) -> None:
    if not isinstance(array, mx.array):
        raise TypeError(f"{name} must be an mx.array, not {type(array).__name__}")
    if array.dtype not in _FLOATS:
        raise ValueError(
            f"{name} must be float32, float16 or bfloat16, not {array.dtype}"
        )


def _check_integer(array: mx.array, name: str) -> None:
    if not isinstance(array, mx.array):
        raise TypeError(f"{name} must be an mx.array, not {type(array).__name__}")
    if not mx.issubdtype(array.dtype, mx.integer):
        raise ValueError(f"{name} must hold integers, not {array.dtype}")


def checked_shape(x: mx.array, head_dim: int) -> tuple[int, ...]:
    _check_float(x, "the input")
    shape: tuple[int, ...] = x.shape
    if len(shape) < 2 or shape[-1] != head_dim:
        raise ValueError(
            f"the input must have shape (..., seq, {head_dim}), not {shape}"
        )
    return shape


def checked_weight(weight: mx.array | None, head_dim: int) -> mx.array:
    if weight is None:
        return mx.ones(head_dim)
    _check_float(weight, "a norm weight")
    if weight.shape != (head_dim,):
        raise ValueError(
            f"a norm weight must have shape ({head_dim},), not {weight.shape}"
        )
    return weight


def checked_offset(
    offset: int | mx.array, shapes: Sequence[tuple[int, ...]], max_len: int
) -> Where:
    if type(offset) is not int:
        if isinstance(offset, mx.array):
            return _checked_offset_array(offset, shapes)
        if isinstance(offset, bool) or not hasattr(offset, "__index__"):
            raise TypeError(
                f"offset must be an int or an mx.array of integers, not {offset!r}"
            )
        offset = operator.index(offset)
    for shape in shapes:
        last = offset + shape[-2] - 1
        if shape[-2] and (last >= max_len or offset <= -max_len):
            raise ValueError(
                f"positions {offset} to {last} pass this variant's limit, "
                f"abs(position) < MAX_LEN = {max_len}; raise its max_len to "
                f"{max(last, -offset) + 1} or more and run `ropegen build`"
            )
    return offset


def _checked_offset_array(
    offset: mx.array, shapes: Sequence[tuple[int, ...]]
) -> mx.array:
    _check_integer(offset, "offset")
    if offset.ndim == 0:
        return offset.reshape(1)
    for shape in shapes:
        if offset.shape != (batch_size(shape),):
            raise ValueError(
                f"offset must have shape () or ({batch_size(shape)},) for an input of "
                f"shape {shape}, not {offset.shape}"
            )
    return offset


def checked_positions(
    positions: mx.array, shapes: Sequence[tuple[int, ...]], axes: int | None
) -> mx.array:
    _check_integer(positions, "positions")
    for shape in shapes:
        batch, seq = batch_size(shape), shape[-2]
        allowed = [(seq,), (batch, seq), *([(axes, batch, seq)] if axes else [])]
        if positions.shape not in allowed:
            raise ValueError(
                f"positions must have shape {' or '.join(map(str, allowed))} for an "
                f"input of shape {shape}, not {positions.shape}"
            )
    return positions.reshape((1, 1, *positions.shape)[-3:])
