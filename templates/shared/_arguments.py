"""Checks a caller's arguments, and gives them the shapes that `Call` has."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import mlx.core as mx

from ._call import Arrays, Offsets, Place, Positions, Tables, Variant

STAMP = ""

_FLOATS = (mx.float32, mx.float16, mx.bfloat16)


class ArgumentError(Exception):
    """An argument that the variant does not take."""


class ArgumentValueError(ArgumentError, ValueError):
    pass


class ArgumentTypeError(ArgumentError, TypeError):
    pass


def batch_and_seq(variant: Variant, x: Any, seq_axis: Any) -> tuple[int, int]:
    """An input's sizes. With its tokens on axis 0, it is a batch of one."""
    check_array(x, "the input", "floats")
    if x.ndim < 2 or x.shape[-1] != variant.head_dim:
        raise ArgumentValueError(
            f"the input must have shape (..., seq, {variant.head_dim}), not {x.shape}"
        )
    if not isinstance(seq_axis, int):
        raise ArgumentTypeError(f"seq_axis must be an int, not {seq_axis!r}")
    if seq_axis == -1 or not -x.ndim <= seq_axis < x.ndim - 1:
        raise ArgumentValueError(
            f"seq_axis must be an axis of {x.shape} but its last, not {seq_axis}"
        )
    return x.shape[0] if seq_axis % x.ndim else 1, x.shape[seq_axis]


def checked_weights(variant: Variant, weights: Sequence[Any], like: mx.array) -> Arrays:
    """None becomes ones, in a dtype that lets one launch serve q and k."""
    given = [weight for weight in weights if weight is not None]
    for weight in given:
        check_array(weight, "a norm weight", "floats", [(variant.head_dim,)])
    if len(given) == len(weights):
        return given
    ones = mx.array([1.0] * variant.head_dim, given[0].dtype if given else like.dtype)
    return [ones if weight is None else weight for weight in weights]


def checked_int(variant: Variant, offset: Any, seq: int) -> int:
    if isinstance(offset, bool) or not hasattr(offset, "__index__"):
        raise ArgumentTypeError(f"offset must be an int or an mx.array, not {offset!r}")
    first = operator.index(offset)
    last = first + max(seq, 1) - 1
    if first <= -variant.limit or last >= variant.limit:
        advice = "; its frequencies depend on the length, so raise its max_len"
        raise ArgumentValueError(
            f"positions {first} to {last} pass this variant's limit, abs(position) "
            f"< {variant.limit}{advice if variant.limit < 2**24 else ''}"
        )
    return first


def checked_place(variant: Variant, place: Place, batch: int, seq: int) -> Place:
    tokens = [(seq,), (1, seq), (batch, seq)]
    match place:
        case Offsets(starts):
            check_array(starts, "offset", "integers", [(), (1,), (batch,)])
            return place
        case Positions(values):
            axes = variant.axes
            by_axis = [(axes, 1, seq), (axes, batch, seq)] if axes > 1 else []
            check_array(values, "positions", "numbers", tokens + by_axis)
        case Tables(cos, sin):
            widths = (variant.pairs, 2 * variant.pairs)
            shapes = [(*shape, width) for width in widths for shape in tokens]
            check_array(cos, "cos", "floats", shapes)
            check_array(sin, "sin", "floats", [cos.shape])
    return type(place)(*(a.reshape((1, 1, *a.shape)[-3:]) for a in place))


def check_array(
    array: Any,
    name: str,
    holds: Literal["floats", "integers", "numbers"],
    shapes: Sequence[tuple[int, ...]] = (),
) -> None:
    if not isinstance(array, mx.array):
        kind = type(array).__name__
        raise ArgumentTypeError(f"{name} must be an mx.array, not {kind}")
    is_float, is_int = array.dtype in _FLOATS, mx.issubdtype(array.dtype, mx.integer)
    if not ((is_float and holds != "integers") or (is_int and holds != "floats")):
        floats = "float32, float16 or bfloat16"
        wanted = {"floats": floats, "numbers": f"integers, {floats}"}.get(holds, holds)
        raise ArgumentValueError(f"{name} must hold {wanted}, not {array.dtype}")
    if shapes and array.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ArgumentValueError(f"{name} must have shape {allowed}, not {array.shape}")


def to_four_axes(x: mx.array, seq_axis: int) -> mx.array:
    """A view of `x` as (batch, heads, seq, head_dim)."""
    axis = seq_axis % x.ndim
    x = x if axis == x.ndim - 2 else x.swapaxes(axis, -2)
    # With a -1 in the shape, MLX would add an operation even where nothing changes.
    heads = math.prod(x.shape[1 if axis else 0 : -2])
    return x.reshape(len(x) if axis else 1, heads, *x.shape[-2:])


def from_four_axes(y: mx.array, shape: tuple[int, ...], seq_axis: int) -> mx.array:
    if seq_axis % len(shape) == len(shape) - 2:
        return y.reshape(shape)
    swapped = list(shape)
    swapped[seq_axis], swapped[-2] = shape[-2], shape[seq_axis]
    return y.reshape(swapped).swapaxes(seq_axis, -2)
