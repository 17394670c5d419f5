"""What a fast backend is: a forward function, with rules for MLX's transforms."""

import abc
import re
from typing import Any, cast

import mlx.core as mx

from ._call import Arrays, Call, Variant
from ._plain import norm_scale, rotate_plainly

STAMP = ""

MLX_VERSION = tuple(map(int, re.findall(r"\d+", cast(Any, mx).__version__)[:3]))


class Backend(abc.ABC):
    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    @abc.abstractmethod
    def is_default(self) -> bool:
        """Whether this backend is the one for the default device."""

    @abc.abstractmethod
    def forward(self, call: Call) -> Arrays:
        """The call's results. Nothing here has to support a transform."""

    def start(self, offset: int) -> mx.array:
        """An int offset, as `Offsets` holds it."""
        return mx.array([offset])

    def rows(self, offset: int, seq: int) -> Arrays:
        """What `forward` would like looked up ahead, for all calls at this offset."""
        return ()

    def rotate(self, call: Call) -> Arrays:
        """`forward`, with the rules of the plain form, its equal."""
        count, first_place = len(call.xs), len(call.xs) + len(call.weights)

        def on(arrays: Arrays) -> Call:
            xs, weights = arrays[:count], arrays[count:first_place]
            place = type(call.place)(*arrays[first_place:])
            return call._replace(xs=xs, weights=weights, place=place)

        def plainly(*arrays: mx.array) -> Arrays:
            return rotate_plainly(self.variant, on(arrays))

        def vjp(arrays: list[mx.array], seeds: list[mx.array], _: Arrays) -> Arrays:
            places = arrays[first_place:]
            if mx.issubdtype(places[0].dtype, mx.floating):
                # Lazy, so computed only if the caller asked for it.
                by_place = mx.vjp(plainly, arrays, seeds)[1][first_place:]
            else:
                by_place = [mx.zeros_like(place) for place in places]
            return [*self.pull_back(on(arrays), seeds), *by_place]

        def jvp(arrays: list[mx.array], tangents: Any) -> Arrays:
            pairs = zip(arrays, tangents, strict=True)
            filled = [mx.zeros_like(array) if t is None else t for array, t in pairs]
            return mx.jvp(plainly, arrays, filled)[1]

        def vmap(arrays: Arrays, axes: Any) -> tuple[Arrays, list[int]]:
            return mx.vmap(plainly, tuple(axes))(*arrays), [0] * count

        function: Any = mx.custom_function(
            lambda arrays: [*self.forward(opaque(on(arrays)))]
        )
        function.vjp(vjp)
        function.jvp(jvp)
        function.vmap(vmap)
        outputs: Arrays = function([*call.xs, *call.weights, *call.place])
        return outputs

    def pull_back(self, call: Call, seeds: Arrays) -> Arrays:
        """The gradients of the xs and the weights."""
        back = call._replace(xs=seeds, weights=(), is_reversed=not call.is_reversed)
        if not call.weights:
            return self.rotate(back)

        # MLX's own norm, since on a GPU its gradient is one kernel.
        def normalise(*arrays: mx.array) -> Arrays:
            floats = [array.astype(mx.float32) for array in arrays]
            xs, weights = floats[: len(seeds)], floats[len(seeds) :]
            # Contiguous, because MLX's Metal kernel cannot read a reversed weight.
            scales = (norm_scale(mx.contiguous(w), call.weight_offset) for w in weights)
            pairs = zip(xs, scales, strict=True)
            return [mx.fast.rms_norm(x, scale, call.eps) for x, scale in pairs]

        back = back._replace(xs=[seed.astype(mx.float32) for seed in seeds])
        unturned = [*self.rotate(back)]
        return mx.vjp(normalise, [*call.xs, *call.weights], unturned)[1]


def opaque(call: Call) -> Call:
    """Before 0.32.5, `mx.jvp` also follows what a custom function computes, and fails."""
    if MLX_VERSION >= (0, 32, 5):
        return call
    xs, weights, place = (
        [*map(mx.stop_gradient, arrays)]
        for arrays in (call.xs, call.weights, call.place)
    )
    return call._replace(xs=xs, weights=weights, place=type(call.place)(*place))
