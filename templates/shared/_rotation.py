"""Checks a call, picks its backend and runs it."""

import functools
import math
import operator
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, cast

import mlx.core as mx

STAMP = ""

Arrays: TypeAlias = Sequence[mx.array]
Pair: TypeAlias = tuple[mx.array, mx.array]
# The number of xs, then `Call`'s fields from seq_axis on. A named tuple is slow to make.
Options: TypeAlias = tuple[Any, ...]

_FLOATS = (mx.float32, mx.float16, mx.bfloat16)
_MAX_TRACES = 256


class Call(NamedTuple):
    """A checked call, in the one form that every backend takes."""

    # One or two of (batch, heads, seq, head_dim), alike in batch and seq.
    xs: Arrays
    # A norm weight for each, or none at all.
    weights: Arrays
    # [offsets], of shape (batch,); [positions], of shape (axes, batch, seq); or
    # [cos, sin], of shape (batch, seq, pairs). An axes or batch of 1 broadcasts.
    where: Arrays
    # Whatever the backend has already looked up for `where`.
    rows: Arrays
    seq_axis: int
    # Scales the rotation. A negative one also reverses it.
    gain: float
    eps: float = 0.0
    weight_offset: float = 0.0

    def split(self) -> list["Call"]:
        """A call for each of `xs`."""
        return [
            self._replace(xs=[x], weights=self.weights[index : index + 1], rows=())
            for index, x in enumerate(self.xs)
        ]


Rotate: TypeAlias = Callable[[Call], Arrays]


class _Recent(threading.local):
    """What is kept between calls: for each thread, as MLX's traces and lazy arrays are."""

    def __init__(self, place: Callable[..., Arrays]) -> None:
        # Every layer asks for the same offset.
        self.place = functools.lru_cache(maxsize=1)(place)
        self.traces: dict[object, tuple[Any, ...]] = {}
        self.misses = 0


@dataclass
class Rotation:
    """One variant's rotation. `look_up` and `turn` are its plain form."""

    look_up: Callable[[mx.array], Pair]
    turn: Callable[[mx.array, mx.array, mx.array], mx.array]
    head_dim: int
    pairs: int
    axes: int
    limit: int
    inverse_gain: float
    backends: Mapping[str, Any]

    def __post_init__(self) -> None:
        version = cast(Any, mx).__version__
        if [*map(int, re.findall(r"\d+", version)[:3])] < [0, 32, 5]:
            raise ImportError(f"this code needs MLX 0.32.5 or newer, not {version}")
        self._no_weight = mx.array([1.0] * self.head_dim)
        self._recent = _Recent(self._place)

    def run(
        self,
        arrays: Sequence[Any],
        offset: Any,
        positions: Any,
        cos_sin: Any,
        backend: str | None,
        options: Options,
    ) -> Any:
        """The rotated x, or a pair. `arrays` are the xs, then any norm weights."""
        if cos_sin is not None:
            is_sequence = isinstance(cos_sin, (tuple, list))
            form, where = "cos_sin", cos_sin if is_sequence and cos_sin else [cos_sin]
        elif positions is not None:
            form, where = "positions", (positions,)
        else:
            form, where = "int" if type(offset) is int else "offset", (offset,)
        # Decoding pays for each line here, so a call like an earlier one is replayed.
        key = None
        try:
            device = backend or mx.default_device().type is mx.gpu
            key = (arrays[0].shape, form, device, options)
            replay, place, _ = self._recent.traces[key]
            return replay(*arrays, *(place(offset) if form == "int" else where))
        except (AttributeError, LookupError, TypeError, ValueError):
            pass  # A new call, one under a transform, or one that the checks refuse.

        chosen, recent = self._backend(backend), self._recent
        count, seq_axis, *_ = options
        shapes = {self._shape(x, seq_axis) for x in arrays[:count]}
        place = functools.partial(recent.place, chosen, max(seq for _, seq in shapes))
        if form in ("int", "offset") and not isinstance(offset, mx.array):
            key = key if form == "int" else None
            form, where = "int", place(self._checked_int(offset, 1))
        apply = functools.partial(self._apply, form, len(arrays), options)
        if chosen is None:
            return apply(self.plain, *arrays, *where)
        outputs = apply(functools.partial(chosen.rotate, self.plain), *arrays, *where)
        # MLX keeps a function's traces for as long as it lives, so drop them at times.
        recent.misses += 1
        if recent.misses % _MAX_TRACES == 0:
            recent.traces.clear()
        if key and len(shapes) == 1 and chosen.is_worth_a_trace(arrays):
            if key not in recent.traces:
                replay, trace = chosen.replayable(apply)
                recent.traces[key] = replay, place, trace
            recent.traces[key][-1](*arrays, *where)
        return outputs

    def _place(self, backend: Any, seq: int, offset: int) -> Arrays:
        start = mx.array([self._checked_int(offset, seq)])
        return (start, *(backend.rows(offset, seq) if backend else ()))

    def _apply(
        self,
        form: str,
        first_place: int,
        options: Options,
        rotate: Rotate,
        *inputs: Any,
    ) -> Any:
        """Check `inputs`, which are the xs, the weights and then their places."""
        count, seq_axis, *_ = options
        xs, where = inputs[:count], inputs[first_place:]
        weights = [self._checked_weight(w) for w in inputs[count:first_place]]
        shapes = {self._shape(x, seq_axis) for x in xs}
        where, rows = (where[:1], where[1:]) if form == "int" else (where, ())
        for batch, seq in shapes:
            checked = self._checked_where(form, where, batch, seq)
        views = [_to_four_axes(x, seq_axis) for x in xs]
        call = Call(views, weights, checked, rows, *options[1:])
        if not call.eps >= 0:
            raise ValueError(f"eps must be zero or positive, not {call.eps!r}")
        if len(shapes) == 1 and all(x.size for x in xs):
            outputs = rotate(call)
        else:
            outputs = [(rotate(c) if c.xs[0].size else c.xs)[0] for c in call.split()]
        pairs = zip(outputs, xs, strict=True)
        ys = tuple(_from_four_axes(y, x.shape, seq_axis) for y, x in pairs)
        return ys if count == 2 else ys[0]

    def plain(self, call: Call) -> list[mx.array]:
        """The `mlx` backend, and what the others' rules are derived from."""
        at = call.where[0]
        if at.ndim == 1:
            at = at[None, :, None] + mx.arange(call.xs[0].shape[2])
        cos, sin = call.where if len(call.where) == 2 else self.look_up(at)
        cos, sin = (table[:, None].astype(mx.float32) for table in (cos, sin))
        if call.gain != 1:
            cos, sin = cos * abs(call.gain), sin * call.gain
        xs = list(call.xs)
        for index, weight in enumerate(call.weights):
            scale = call.weight_offset + weight.astype(mx.float32)
            xs[index] = _normalise(xs[index].astype(mx.float32), call.eps) * scale
        pairs = zip(xs, call.xs, strict=True)
        return [self.turn(x, cos, sin).astype(like.dtype) for x, like in pairs]

    def cos_sin(self, positions: mx.array) -> Pair:
        _check_array(positions, "positions", "numbers")
        *_, batch, seq = (1, 1, *positions.shape)
        return self.look_up(*self._checked_where("positions", [positions], batch, seq))

    def repeat(self, offset: int | mx.array, x: mx.array, seq_axis: int) -> mx.array:
        """Positions that put every token of a row of `x` at that row's offset."""
        batch, seq = self._shape(x, seq_axis)
        if not isinstance(offset, mx.array):
            offset = mx.array(self._checked_int(offset, 1))
        (offsets,) = self._checked_where("offset", [offset], batch, seq)
        return mx.broadcast_to(offsets[:, None], (len(offsets), seq))

    def _backend(self, name: str | None) -> Any:
        """None stands for the plain form."""
        if name is None:
            return next((b for b in self.backends.values() if b.is_default()), None)
        if name != "mlx" and name not in self.backends:
            raise ValueError(
                f"backend must be one of {['mlx', *self.backends]}, not {name!r}; "
                "to get another, add it to `backends` and run `ropegen build`"
            )
        return self.backends.get(name)

    def _shape(self, x: mx.array, seq_axis: int) -> tuple[int, int]:
        """An input's batch and seq. With its tokens on axis 0, it is a batch of one."""
        _check_array(x, "the input", "floats")
        if x.ndim < 2 or x.shape[-1] != self.head_dim:
            raise ValueError(
                f"the input must have shape (..., seq, {self.head_dim}), not {x.shape}"
            )
        if not isinstance(seq_axis, int):
            raise TypeError(f"seq_axis must be an int, not {seq_axis!r}")
        if seq_axis == -1 or not -x.ndim <= seq_axis < x.ndim - 1:
            raise ValueError(
                f"seq_axis must be an axis of {x.shape} but its last, not {seq_axis}"
            )
        return x.shape[0] if seq_axis % x.ndim else 1, x.shape[seq_axis]

    def _checked_weight(self, weight: mx.array | None) -> mx.array:
        weight = self._no_weight if weight is None else weight
        _check_array(weight, "a norm weight", "floats", [(self.head_dim,)])
        return weight

    def _checked_int(self, offset: Any, seq: int) -> int:
        if isinstance(offset, bool) or not hasattr(offset, "__index__"):
            raise TypeError(f"offset must be an int or an mx.array, not {offset!r}")
        first, last = operator.index(offset), operator.index(offset) + max(seq, 1) - 1
        if first <= -self.limit or last >= self.limit:
            advice = "; its frequencies depend on the length, so raise its max_len"
            raise ValueError(
                f"positions {first} to {last} pass this variant's limit, abs(position) "
                f"< {self.limit}{advice if self.limit < 2**24 else ''}"
            )
        return first

    def _checked_where(self, form: str, where: Any, batch: int, seq: int) -> Arrays:
        at, tokens = where[0], [(seq,), (1, seq), (batch, seq)]
        if form == "cos_sin":
            if len(where) != 2:
                raise TypeError("cos_sin must be a pair of arrays, (cos, sin)")
            shapes = [(*shape, self.pairs) for shape in tokens]
            _check_array(at, "cos", "floats", shapes)
            _check_array(where[1], "sin", "floats", [where[0].shape])
        elif form == "positions":
            by_axis = [(self.axes, *shape) for shape in tokens[1:] if self.axes > 1]
            _check_array(at, "positions", "numbers", tokens + by_axis)
        else:
            _check_array(at, "offset", "integers", [(), (1,), (batch,)])
            return [at.reshape(at.size)]
        return [array.reshape((1, 1, *array.shape)[-3:]) for array in where]


def _check_array(array: Any, name: str, holds: str, shapes: Any = None) -> None:
    if not isinstance(array, mx.array):
        raise TypeError(f"{name} must be an mx.array, not {type(array).__name__}")
    is_float, is_int = array.dtype in _FLOATS, mx.issubdtype(array.dtype, mx.integer)
    if not ((is_float and holds != "integers") or (is_int and holds != "floats")):
        floats = "float32, float16 or bfloat16"
        wanted = {"floats": floats, "numbers": f"integers, {floats}"}.get(holds, holds)
        raise ValueError(f"{name} must hold {wanted}, not {array.dtype}")
    if shapes and array.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} must have shape {allowed}, not {array.shape}")


def _to_four_axes(x: mx.array, seq_axis: int) -> mx.array:
    """A view of `x` as (batch, heads, seq, head_dim)."""
    axis = seq_axis % x.ndim
    x = x if axis == x.ndim - 2 else x.swapaxes(axis, -2)
    # With a -1 in the shape, MLX would add an operation even where nothing changes.
    heads = math.prod(x.shape[1 if axis else 0 : -2])
    return x.reshape(len(x) if axis else 1, heads, *x.shape[-2:])


def _from_four_axes(y: mx.array, shape: tuple[int, ...], seq_axis: int) -> mx.array:
    if seq_axis % len(shape) == len(shape) - 2:
        return y.reshape(shape)
    swapped = list(shape)
    swapped[seq_axis], swapped[-2] = shape[-2], shape[seq_axis]
    return y.reshape(swapped).swapaxes(seq_axis, -2)


def _normalise(x: mx.array, eps: float) -> mx.array:
    # Added up in runs of 16, because one long float32 sum drifts past the error bound.
    sums = x * x
    while (count := sums.shape[-1]) > 16:
        sums = mx.pad(sums, [(0, 0)] * 3 + [(0, -count % 16)]) if count % 16 else sums
        sums = mx.unflatten(sums, -1, (-1, 16)).sum(-1)
    return x * mx.rsqrt(sums.sum(-1, keepdims=True) / x.shape[-1] + eps)
