"""Rules for `mx.grad`, `mx.jvp` and `mx.vmap`, which a bare kernel lacks.

The rules add nodes to the graph, so only a call under a transform is given them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import mlx.core as mx

from ._arguments import Arrays, Gains, Where

Rotate: TypeAlias = Callable[[Arrays, Where, Gains], list[mx.array]]
# Takes q, k and their two weights.
NormRotate: TypeAlias = Callable[[Arrays, Where], list[mx.array]]
Axes: TypeAlias = Sequence[int | None]


def _with_rules(
    arrays: Arrays,
    where: Where,
    *,
    forward: NormRotate,
    vjp: Callable[[Arrays, Where, Arrays], Arrays],
    jvp: Callable[[Arrays, Where, Arrays], Arrays],
    vmap: Callable[[Arrays, Where, Axes, int | None], tuple[Arrays, Axes]],
) -> list[mx.array]:
    """`forward(arrays, where)`, with `where` an input only when it is an array."""

    def locate(places: Arrays) -> Where:
        return places[0] if places else where

    def pull_back(primals: Any, cotangents: Arrays, outputs: Arrays) -> Any:
        values, places = primals
        return vjp(values, locate(places), cotangents), list(map(mx.zeros_like, places))

    def push_forward(primals: Any, tangents: Any) -> Arrays:
        values, places = primals
        pairs = zip(values, tangents[0], strict=True)
        filled = [mx.zeros_like(value) if t is None else t for value, t in pairs]
        return jvp(values, locate(places), filled)

    def vectorise(primals: Any, axes: Any) -> tuple[Arrays, Axes]:
        values, places = primals
        return vmap(values, locate(places), axes[0], axes[1][0] if places else None)

    function = mx.custom_function(
        lambda values, places: forward(values, locate(places))
    )
    function.vjp(pull_back)
    function.jvp(push_forward)
    function.vmap(vectorise)
    outputs: Any = function(list(arrays), [] if isinstance(where, int) else [where])
    return list(outputs)


def traced_rotation(
    forward: Rotate, rotate: Rotate, xs: Arrays, where: Where, gains: Gains
) -> list[mx.array]:
    """`forward`, with rules that call `rotate`, which can itself be transformed.

    A rotation is linear, and its transpose is the rotation by the opposite angle.
    """

    def vmap(
        xs: Arrays, where: Where, axes: Axes, where_axis: int | None
    ) -> tuple[Arrays, Axes]:
        # MLX needs every output mapped, so map every input, on axis 0.
        given = zip([*xs, where], [*axes, where_axis], strict=True)
        count = next(
            cast(mx.array, a).shape[axis] for a, axis in given if axis is not None
        )
        xs = [
            (
                mx.broadcast_to(x, (count, *x.shape))
                if axis is None
                else x.moveaxis(axis, 0)
            )
            for x, axis in zip(xs, axes, strict=True)
        ]
        if where_axis is None:
            # The mapped axis becomes one more axis of heads.
            outputs = rotate([x.moveaxis(0, -3) for x in xs], where, gains)
            return outputs, [x.ndim - 3 for x in xs]
        where = cast(mx.array, where).moveaxis(where_axis, 0)
        return [_rotate_each(rotate, x, where, gains) for x in xs], [0] * len(xs)

    return _with_rules(
        xs,
        where,
        forward=lambda xs, where: forward(xs, where, gains),
        vjp=lambda _, where, grads: rotate(grads, where, (gains[0], -gains[1])),
        jvp=lambda _, where, tangents: rotate(tangents, where, gains),
        vmap=vmap,
    )


def _rotate_each(
    rotate: Rotate, x: mx.array, where: mx.array, gains: Gains
) -> mx.array:
    """Rotate once for each entry along axis 0 of `x` and `where`, as one larger batch."""
    count = len(where)
    batch = x.shape[1] if x.ndim > 3 else 1
    if where.ndim == 2:
        where = mx.broadcast_to(where, (count, batch)).reshape(-1)
    else:
        _, axes, _, seq = where.shape
        where = mx.broadcast_to(where, (count, axes, batch, seq)).swapaxes(0, 1)
        where = where.reshape(axes, -1, seq)
    merged = x.reshape(count * batch, -1, *x.shape[-2:])
    return rotate([merged], where, gains)[0].reshape(x.shape)


def traced_norm_rotation(
    fused: NormRotate, stepwise: NormRotate, arrays: Arrays, where: Where
) -> list[mx.array]:
    """`fused`, with the rules that MLX derives for `stepwise`, its equal."""

    def derive(transform: Any, arrays: Arrays, where: Where, seeds: Arrays) -> Any:
        return transform(lambda *a: stepwise(a, where), list(arrays), list(seeds))[1]

    def vmap(
        arrays: Arrays, where: Where, axes: Axes, where_axis: int | None
    ) -> tuple[Arrays, Axes]:
        if where_axis is None:
            return mx.vmap(lambda *a: stepwise(a, where), tuple(axes))(*arrays), [0, 0]
        return mx.vmap(lambda at, *a: stepwise(a, at), (where_axis, *axes))(
            where, *arrays
        ), [0, 0]

    return _with_rules(
        arrays,
        where,
        forward=fused,
        vjp=functools.partial(derive, mx.vjp),
        jvp=functools.partial(derive, mx.jvp),
        vmap=vmap,
    )
