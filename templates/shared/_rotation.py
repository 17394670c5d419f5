"""Checks a call, picks its backend and runs it."""

import functools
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

_FLOATS = (mx.float32, mx.float16, mx.bfloat16)
_MAX_REPLAYS = 256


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
    eps: float
    weight_offset: float

    def split(self) -> list["Call"]:
        """A call for each of `xs`."""
        return [
            self._replace(xs=[x], weights=self.weights[index : index + 1], rows=())
            for index, x in enumerate(self.xs)
        ]


Rotate: TypeAlias = Callable[[Call], Arrays]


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
        # For each thread, as MLX's traces and lazy arrays are.
        self._thread = threading.local()

    def run(
        self,
        xs: Arrays,
        offset: int | mx.array,
        positions: mx.array | None,
        cos_sin: Pair | None,
        seq_axis: int,
        backend: str | None,
        gain: float = 1.0,
        weights: Sequence[mx.array | None] = (),
        eps: float = 0.0,
        weight_offset: float = 0.0,
    ) -> Any:
        """The rotated `xs`, as a tuple. A call like an earlier one replays its trace."""
        where: Any
        if cos_sin is not None:
            form, where = "cos_sin", cos_sin
        elif positions is not None:
            form, where = "positions", (positions,)
        else:
            form, where = "offset", (offset,)
        options = (len(xs), len(weights), seq_axis, gain, eps, weight_offset)
        key = None
        try:
            q, at = xs[0], where[0]
            kind = at.shape if type(at) is mx.array else type(at)
            device = backend or mx.default_device().type is mx.gpu
            key = (q.shape, xs[-1].shape, q.dtype, form, kind, device, options)
            replay, place, seq = self._thread.replays[key]
        except (AttributeError, LookupError, TypeError):
            pass  # A new call, or a bad one, whose fault the checks will name.
        else:
            return replay(*xs, *weights, *(place(at, seq) if kind is int else where))
        if not isinstance(where, tuple | list) or (
            form == "cos_sin" and len(where) != 2
        ):
            raise TypeError("cos_sin must be a pair of arrays, (cos, sin)")
        return self._run_new(key, backend, form, options, [*xs, *weights, *where])

    def _run_new(
        self, key: Any, name: str | None, form: str, options: Any, inputs: list[Any]
    ) -> Any:
        backend, (count, _, seq_axis, *_) = self._backend(name), options
        seq = max(self._shape(x, seq_axis)[1] for x in inputs[:count])
        # Every layer asks for the same offset, so keep the last one's arrays.
        keep = functools.lru_cache(maxsize=1)(functools.partial(self._place, backend))
        place = vars(self._thread).setdefault("places", {}).setdefault(backend, keep)
        if form == "offset" and not isinstance(inputs[-1], mx.array):
            key = key if type(inputs[-1]) is int else None
            offset = self._checked_int(inputs.pop(), seq)
            form, inputs = "placed", [*inputs, *place(offset, seq)]
        apply = functools.partial(self._apply, form, *options)
        if backend is None:
            return apply(self.plain, *inputs)
        ruled = functools.partial(backend.rotate, self.plain)
        if key is None or not backend.is_worth_a_trace(inputs[0]):
            return apply(ruled, *inputs)
        replay = backend.trace(apply, ruled, inputs)
        replays = vars(self._thread).setdefault("replays", {})
        if len(replays) >= _MAX_REPLAYS:
            replays.clear()
        replays[key] = replay, place, seq
        return replay(*inputs)

    def _place(self, backend: Any, offset: int, seq: int) -> Arrays:
        start = mx.array([self._checked_int(offset, seq)])
        return (start, *(backend.rows(offset, seq) if backend else ()))

    def _apply(
        self,
        form: str,
        count: int,
        weight_count: int,
        seq_axis: int,
        gain: float,
        eps: float,
        weight_offset: float,
        rotate: Rotate,
        *inputs: Any,
    ) -> tuple[mx.array, ...]:
        """Check `inputs`, which are the xs, the weights and then their places."""
        xs, where = inputs[:count], inputs[count + weight_count :]
        weights = [self._checked_weight(w) for w in inputs[count:][:weight_count]]
        if not eps >= 0:
            raise ValueError(f"eps must be zero or positive, not {eps!r}")
        shapes = {self._shape(x, seq_axis) for x in xs}
        where, rows = (where[:1], where[1:]) if form == "placed" else (where, ())
        for batch, seq in shapes:
            checked = self._checked_where(form, where, batch, seq)
        views = [_to_four_axes(x, seq_axis) for x in xs]
        call = Call(views, weights, checked, rows, seq_axis, gain, eps, weight_offset)
        if len(shapes) == 1 and all(x.size for x in xs):
            outputs = rotate(call)
        else:
            outputs = [(rotate(c) if c.xs[0].size else c.xs)[0] for c in call.split()]
        pairs = zip(outputs, xs, strict=True)
        return tuple(_from_four_axes(y, x.shape, seq_axis) for y, x in pairs)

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
        if seq_axis == -1 or not -x.ndim <= operator.index(seq_axis) < x.ndim - 1:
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
            shapes = [(*shape, self.pairs) for shape in tokens]
            _check_array(at, "cos", "floats", shapes)
            _check_array(where[1], "sin", "floats", [where[0].shape])
        elif form == "positions":
            by_axis = [(self.axes, *shape) for shape in tokens[1:] if self.axes > 1]
            _check_array(at, "positions", "numbers", tokens + by_axis)
        else:
            _check_array(at, "offset", "integers", [(), (1,), (batch,)])
            return [where[0].reshape(-1)]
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
    return x.reshape(len(x) if axis else 1, -1, *x.shape[-2:]) if x.size else x


def _from_four_axes(y: mx.array, shape: tuple[int, ...], seq_axis: int) -> mx.array:
    if seq_axis % len(shape) == len(shape) - 2:
        return y.reshape(shape)
    swapped = list(shape)
    swapped[seq_axis], swapped[-2] = shape[-2], shape[seq_axis]
    return y.reshape(swapped).swapaxes(seq_axis, -2)


def _normalise(x: mx.array, eps: float) -> mx.array:
    # Added up in runs of 32, because one long float32 sum drifts past the error bound.
    width = x.shape[-1]
    squares = mx.pad(x * x, [(0, 0)] * 3 + [(0, -width % 32)]) if width % 32 else x * x
    total = mx.unflatten(squares, -1, (-1, 32)).sum(-1).sum(-1, keepdims=True)
    return x * mx.rsqrt(total / width + eps)
