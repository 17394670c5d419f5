"""Gives a fast forward function its traces, and its rules for MLX's transforms."""

import abc
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ._rotation import Arrays, Call, Rotate

STAMP = ""


class Backend(abc.ABC):
    @abc.abstractmethod
    def is_default(self) -> bool:
        """Whether this backend is the one for the default device."""

    @abc.abstractmethod
    def forward(self, call: Call) -> Arrays:
        """The call's results. Nothing here has to support a transform."""

    def rows(self, offset: int, seq: int) -> Arrays:
        """What `forward` would like looked up ahead, for all calls at this offset."""
        return ()

    def is_worth_a_trace(self, arrays: Arrays) -> bool:
        """`arrays` are the xs, then any norm weights."""
        return True

    def replayable(self, apply: Callable[..., Any]) -> tuple[Any, Any]:
        """A function that replays `apply`, and one that traces it for given inputs.

        A replay skips all the Python, the checks included. It needs no rules, since MLX
        never replays for a transform's arrays. For those, or with no trace, it raises.
        """
        blanks: list[mx.array | None] = []

        @mx.compile
        def replay(*inputs: Any) -> Any:
            if not blanks:
                raise LookupError("no trace fits")
            return apply(self.forward, *inputs)

        def trace(*inputs: mx.array | None) -> None:
            blanks[:] = [x if x is None else mx.zeros(x.shape, x.dtype) for x in inputs]
            try:
                replay(*blanks)
            finally:
                blanks.clear()

        return replay, trace

    def rotate(self, plain: Rotate, call: Call) -> Arrays:
        """`forward`, with the rules of `plain`, its equal."""
        count, first_place = len(call.xs), len(call.xs) + len(call.weights)

        def on(arrays: Arrays) -> Call:
            xs, weights = arrays[:count], arrays[count:first_place]
            return call._replace(xs=xs, weights=weights, where=arrays[first_place:])

        def plainly(*arrays: mx.array) -> Arrays:
            return plain(on(arrays))

        def vjp(arrays: list[mx.array], seeds: list[mx.array], _: Arrays) -> Arrays:
            places = arrays[first_place:]
            if mx.issubdtype(places[0].dtype, mx.floating):
                # Lazy, so computed only if the caller asked for it.
                by_place = mx.vjp(plainly, arrays, seeds)[1][first_place:]
            else:
                by_place = [mx.zeros_like(place) for place in places]
            return [*self.pull_back(plain, on(arrays), seeds), *by_place]

        def jvp(arrays: list[mx.array], tangents: Any) -> Arrays:
            pairs = zip(arrays, tangents, strict=True)
            filled = [mx.zeros_like(array) if t is None else t for array, t in pairs]
            return mx.jvp(plainly, arrays, filled)[1]

        def vmap(arrays: Arrays, axes: Any) -> tuple[Arrays, list[int]]:
            return mx.vmap(plainly, tuple(axes))(*arrays), [0] * count

        function: Any = mx.custom_function(lambda arrays: [*self.forward(on(arrays))])
        function.vjp(vjp)
        function.jvp(jvp)
        function.vmap(vmap)
        outputs: Arrays = function([*call.xs, *call.weights, *call.where])
        return outputs

    def pull_back(self, plain: Rotate, call: Call, seeds: Arrays) -> Arrays:
        """The gradients of the xs and the weights. A rotation's transpose reverses it."""
        back = call._replace(xs=seeds, weights=(), gain=-call.gain)
        if not call.weights:
            return self.rotate(plain, back)

        def normalise(*arrays: mx.array) -> Arrays:
            wide = [array.astype(mx.float32) for array in arrays]
            # Contiguous, because MLX's Metal kernel cannot read a reversed weight.
            scales = [call.weight_offset + mx.contiguous(w) for w in wide[len(seeds) :]]
            pairs = zip(wide, scales, strict=False)
            return [mx.fast.rms_norm(x, scale, call.eps) for x, scale in pairs]

        back = back._replace(xs=[seed.astype(mx.float32) for seed in seeds])
        unturned = [*self.rotate(plain, back)]
        return mx.vjp(normalise, [*call.xs, *call.weights], unturned)[1]
