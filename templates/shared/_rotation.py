"""Takes a call from a variant's public function to the backend that runs it."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import mlx.core as mx

from . import _arguments
from ._arguments import ArgumentTypeError, ArgumentValueError
from ._backend import MLX_VERSION, Backend
from ._call import Call, Offsets, Place, Positions, Rotate, Tables, Variant
from ._plain import rotate_plainly
from ._replay import Inputs, replayed

STAMP = ""

# MLX keeps a function's traces for as long as it lives, so all are dropped at this many.
_MAX_PLANS = 256

Entry: TypeAlias = Literal[
    "rope", "inverse", "shift", "norm_rope", "rope_qk", "norm_rope_qk"
]
Source: TypeAlias = Literal["int", "offset", "positions", "cos_sin"]
_PLACES: Mapping[Source, Callable[..., Place]] = {
    "offset": Offsets,
    "positions": Positions,
    "cos_sin": Tables,
}


class _Request(NamedTuple):
    """All of a call but its arrays."""

    entry: Entry
    source: Source
    seq_axis: int
    eps: float
    weight_offset: float

    @property
    def x_count(self) -> int:
        return 2 if self.entry.endswith("_qk") else 1

    @property
    def has_norm(self) -> bool:
        return self.entry.startswith("norm_")


@dataclass(frozen=True, slots=True)
class _Plan:
    """How to run every call that is like an earlier one."""

    # Takes the xs, any norm weights, and then the arrays that place the tokens.
    run: Callable[[Inputs], Any]
    # Turns an int offset into those last arrays.
    place: Callable[[int], Inputs]


class _Recent(threading.local):
    """What is kept between calls: for each thread, as MLX's traces and lazy arrays are."""

    def __init__(self, place: Callable[..., Inputs]) -> None:
        # Every layer asks for the same offset.
        self.place = functools.lru_cache(maxsize=1)(place)
        self.plans: dict[object, _Plan] = {}


class Rotation:
    def __init__(self, variant: Variant, backends: Mapping[str, Backend]) -> None:
        if MLX_VERSION < (0, 32, 2):
            version = ".".join(map(str, MLX_VERSION))
            raise ImportError(f"this code needs MLX 0.32.2 or newer, not {version}")
        self.variant, self._backends = variant, backends
        self._recent = _Recent(self._place)

    def run(
        self,
        entry: Entry,
        arrays: Inputs,
        offset: Any,
        positions: Any,
        cos_sin: Any,
        seq_axis: int,
        backend: str | None,
        eps: float = 0.0,
        weight_offset: float = 0.0,
    ) -> Any:
        """The rotated x, or a pair. `arrays` are the xs, and then any norm weights.

        Decoding pays for each line here, in every layer.
        """
        source: Source = "int"
        places: Inputs = ()
        if cos_sin is not None:
            if not isinstance(cos_sin, (tuple, list)) or len(cos_sin) != 2:
                raise ArgumentTypeError("cos_sin must be a pair of arrays, (cos, sin)")
            source, places = "cos_sin", tuple(cos_sin)
        elif positions is not None:
            source, places = "positions", (positions,)
        elif type(offset) is not int:
            if isinstance(offset, mx.array):
                source, places = "offset", (offset,)
            else:
                offset = _arguments.checked_int(self.variant, offset, 1)
        shape = getattr(arrays[0], "shape", None)
        # A longer k reaches an int's limit sooner, and a replay would not check that.
        k_shape = not places and len(arrays) > 1 and getattr(arrays[1], "shape", None)
        device = backend or mx.default_device().type is mx.gpu
        key = (shape, k_shape, device, entry, source, seq_axis, eps, weight_offset)
        plan = self._recent.plans.get(key)
        if plan is None:
            request = _Request(entry, source, seq_axis, eps, weight_offset)
            plan = self._plan(request, arrays[: request.x_count], backend)
            self._recent.plans[key] = plan
        return plan.run(arrays + (places or plan.place(offset)))

    def _plan(self, request: _Request, xs: Inputs, name: str | None) -> _Plan:
        recent, backend = self._recent, self._backend(name)
        if len(recent.plans) >= _MAX_PLANS:
            recent.plans.clear()
        sizes = [self._sizes(x, request.seq_axis) for x in xs]
        if not request.eps >= 0:
            raise ArgumentValueError(f"eps must be zero or positive, not {request.eps}")
        seq = max(seq for _, seq in sizes)
        place: Callable[[int], Inputs] = functools.partial(recent.place, backend, seq)
        if seq == 1:  # Quicker still, and one token's rows are small enough to keep.
            place = functools.lru_cache(maxsize=1)(place)

        def using(rotate: Rotate) -> Callable[[Inputs], Any]:
            return functools.partial(self._apply, request, rotate)

        if backend is None:
            return _Plan(using(functools.partial(rotate_plainly, self.variant)), place)
        return _Plan(replayed(using(backend.forward), using(backend.rotate)), place)

    def _backend(self, name: str | None) -> Backend | None:
        """None stands for the plain form."""
        if name is None:
            return next((b for b in self._backends.values() if b.is_default()), None)
        if name != "mlx" and name not in self._backends:
            raise ArgumentValueError(
                f"backend must be one of {['mlx', *self._backends]}, not {name!r}; "
                "to get another, add it to `backends` and run `ropegen build`"
            )
        return self._backends.get(name)

    def _sizes(self, x: Any, seq_axis: int) -> tuple[int, int]:
        return _arguments.batch_and_seq(self.variant, x, seq_axis)

    def _place(self, backend: Backend | None, seq: int, offset: int) -> Inputs:
        offset = _arguments.checked_int(self.variant, offset, seq)
        if backend is None:
            return (mx.array([offset]),)
        return (backend.start(offset), *backend.rows(offset, seq))

    def _apply(self, request: _Request, rotate: Rotate, inputs: Inputs) -> Any:
        """Check `inputs`, and rotate them."""
        xs = inputs[: request.x_count]
        sizes = {self._sizes(x, request.seq_axis) for x in xs}
        call = self._call(request, sizes, inputs)
        if len(sizes) == 1 and all(x.size for x in xs):
            outputs = rotate(call)
        else:
            outputs = [(rotate(c) if c.xs[0].size else c.xs)[0] for c in call.split()]
        ys = tuple(
            _arguments.from_four_axes(y, x.shape, request.seq_axis)
            for y, x in zip(outputs, xs, strict=True)
        )
        return ys if request.x_count == 2 else ys[0]

    def _call(
        self, request: _Request, sizes: set[tuple[int, int]], inputs: Inputs
    ) -> Call:
        variant, count, seq_axis = self.variant, request.x_count, request.seq_axis
        first_place = 2 * count if request.has_norm else count
        xs, weights = inputs[:count], inputs[count:first_place]
        given = inputs[first_place:]
        if request.source == "int":
            place: Place = Offsets(given[0])
        else:
            for batch, seq in sizes:
                unchecked = _PLACES[request.source](*given)
                place = _arguments.checked_place(variant, unchecked, batch, seq)
        # Every table holds the attention factor once, and so does a rotated input.
        power = {"shift": -1, "inverse": -2}.get(request.entry, 0)
        return Call(
            xs=[_arguments.to_four_axes(x, seq_axis) for x in xs],
            weights=_arguments.checked_weights(variant, weights, like=xs[0]),
            place=place,
            rows=given[len(place) :],
            is_tokens_first=seq_axis % xs[0].ndim != xs[0].ndim - 2,
            gain=variant.attention_factor**power,
            is_reversed=request.entry == "inverse",
            eps=request.eps,
            weight_offset=request.weight_offset,
        )

    def repeat(self, offset: Any, x: Any, seq_axis: int) -> mx.array:
        """Positions that put every token of a row of `x` at that row's offset."""
        batch, seq = self._sizes(x, seq_axis)
        if not isinstance(offset, mx.array):
            offset = mx.array(_arguments.checked_int(self.variant, offset, 1))
        _arguments.checked_place(self.variant, Offsets(offset), batch, seq)
        return mx.broadcast_to(offset.reshape(offset.size, 1), (offset.size, seq))

    def cos_sin(self, positions: mx.array) -> Tables:
        _arguments.check_array(positions, "positions", "numbers")
        *_, batch, seq = (1, 1, *positions.shape)
        place = _arguments.checked_place(self.variant, Positions(positions), batch, seq)
        return self.variant.look_up(place[0])
