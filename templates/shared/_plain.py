"""The `mlx` backend: a call in plain MLX operations, which any transform can follow."""

import mlx.core as mx

from ._call import Arrays, Call, Offsets, Positions, Tables, Variant

STAMP = ""


def rotate_plainly(variant: Variant, call: Call) -> Arrays:
    first, second = _tables_by_side(variant, call)
    xs = list(call.xs)
    for index, weight in enumerate(call.weights):
        x = xs[index].astype(mx.float32)
        factor = inverse_rms(sum_in_runs(x * x), variant.head_dim, call.eps)
        xs[index] = x * factor * norm_scale(weight, call.weight_offset)
    pairs = zip(xs, call.xs, strict=True)
    return [variant.turn(x, first, second).astype(like.dtype) for x, like in pairs]


def _tables_by_side(variant: Variant, call: Call) -> tuple[Tables, Tables]:
    """What multiplies into the first column of each pair, and into the second."""
    match call.place:
        case Offsets(starts):
            starts = (starts[0] if starts.ndim == 2 else starts).reshape(1, -1, 1)
            tables = variant.look_up(starts + mx.arange(call.xs[0].shape[2]))
        case Positions(values):
            tables = variant.look_up(values)
        case Tables():
            tables = call.place
    cos, sin = (table[:, None].astype(mx.float32) for table in tables)
    if call.gain != 1:
        cos, sin = cos * call.gain, sin * call.gain
    if call.is_reversed:
        sin = -sin
    if not variant.is_wide(call.place):
        return Tables(cos, sin), Tables(cos, sin)
    cosines, sines = variant.sides(cos), variant.sides(sin)
    first, second = map(Tables, cosines, sines[::-1] if call.is_reversed else sines)
    return first, second


def sum_in_runs(terms: mx.array, longest: int = 16) -> mx.array:
    """Each head's sum. One long float32 sum would drift past the error bound."""
    while (count := terms.shape[-1]) > longest:
        if count % 16:
            terms = mx.pad(terms, [(0, 0)] * 3 + [(0, -count % 16)])
        terms = mx.unflatten(terms, -1, (-1, 16)).sum(-1)
    return terms.sum(-1, keepdims=True)


def inverse_rms(
    squares: mx.array, width: int | mx.array, eps: float | mx.array
) -> mx.array:
    return mx.rsqrt(squares / width + eps)


def norm_scale(weight: mx.array, offset: float) -> mx.array:
    return offset + weight.astype(mx.float32) if offset else weight
