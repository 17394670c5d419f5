"""Shows that a helper applies a rotation, for calls of the kind that it really gets.

The helper runs sealed, so it is pure. Its graph is linear in the heads, and has no
threshold. And on small random arrays it equals a variant's formula.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.config.spec import Spec
from ropegen.patching.reading.arguments import Call
from ropegen.patching.reading.graphs import Function, Graph, trace
from ropegen.patching.reading.kinds import Kind, Shapes, find_kind
from ropegen.patching.reading.sealing import Seal
from ropegen.patching.reading.specs import make_spec, with_sections
from ropegen.patching.reading.tables import (
    Columns,
    Markers,
    Pair,
    first_of_pair,
    sealed_function,
)
from ropegen.patching.refusal import LeftAlone
from ropegen.verify.forms import Place
from ropegen.verify.oracle import Oracle

_NO_ROTATION = (
    "it does not mix each column in place with one partner, alike for every head"
)
# A power of two, so that a float32 angle there is exactly that many times the frequency.
_FAR = 4096


class NoHelper(LeftAlone):
    """It returns nothing of its arguments' shapes, so it was only named like a helper."""


@dataclass(frozen=True)
class Reading:
    """The variant's call that equals some code. Two that are equal can share a launch."""

    spec: Spec
    source: Place
    # Indices into the call's arrays: of the heads, and of the offset or positions.
    rotated: tuple[int, ...] = (0,)
    where: int | tuple[Columns, Columns] | Markers = 1
    seq_axis: int = -2
    # Of each result; None for its input's.
    dtypes: tuple[mx.Dtype | None, ...] = field(default=(None,), compare=False)
    # Whether the stock code is a kernel of its own.
    has_kernel: bool = field(default=False, compare=False)

    def resized(self, call: Call) -> "Reading":
        """For another call of the kind that was read."""
        shape, where = call.arrays[self.rotated[0]].shape, self.where
        rows = shape[0], shape[self.seq_axis]
        if isinstance(where, Markers):
            return replace(self, where=where.resized(call, *rows))
        if isinstance(where, tuple):
            cos, sin = (table.resized(call.arrays, *rows) for table in where)
            return replace(self, where=(cos, sin))
        return self


def kind_of(call: Call, seal: Seal) -> Kind:
    """Raises LeftAlone. It evaluates nothing."""
    if object in call.scalars():
        raise LeftAlone("one of its arguments is neither an array nor a plain value")
    for array in (a for a in call.arrays if type(a) is not int):
        if not (
            array.size
            and (_is_float(array) or _is_whole(array) or array.dtype == mx.complex64)
        ):
            raise LeftAlone(f"it is given an array of {array.size} {array.dtype}")
    rotated = _rotated(call, _traced(call, seal))

    def traced(shapes: Shapes) -> Graph:
        graph = _traced(call.resized(shapes), seal)
        if [shape for _, shape, _ in graph.outputs] != [shapes[n] for n in rotated]:
            raise NoHelper
        return graph

    return find_kind(traced, call.shapes(), rotated, seal.mentioned_numbers())


def read_helper(call: Call, kind: Kind, seal: Seal) -> Reading:
    """Raises LeftAlone. `seal` is left with all that the answer depends on."""
    trial = _Trial(call.resized(kind.sample), seal)
    reason = LeftAlone(_NO_ROTATION)

    def holds_at_another_size(reading: Reading) -> bool:
        """One size cannot show how a table's place in its argument moves."""
        if not (kind.free and isinstance(reading.where, tuple)):
            return True
        other = call.resized(kind.another)
        with contextlib.suppress(ValueError):
            return _Trial(other, seal).confirms(reading.resized(other))
        return False

    for axis in trial.head_axes:
        try:
            for reading in trial.candidates(axis):
                if trial.confirms(reading) and holds_at_another_size(reading):
                    return replace(reading, has_kernel=seal.avoided_kernel)
        except LeftAlone as error:  # It may not take several heads on that axis.
            reason = error
    raise reason


def _as_arrays(call: Call) -> list[mx.array]:
    return [mx.array(0) if type(a) is int else a for a in call.arrays]


def _traced(call: Call, seal: Seal) -> Graph:
    def checked(*arrays: mx.array) -> Sequence[mx.array]:
        outputs = sealed_function(call, seal)(*arrays)
        if not (outputs and all(isinstance(y, mx.array) for y in outputs)):
            raise NoHelper
        return outputs

    return trace(checked, _as_arrays(call))


def _rotated(call: Call, graph: Graph) -> tuple[int, ...]:
    """The arrays that it returns changed, if its graph could be their rotation."""
    like, rotated = _as_arrays(call), tuple[int, ...]()
    for name, shape, _ in graph.outputs:
        reached = sorted(graph.sources.get(name, set()) - {*rotated})
        alike = [n for n in reached if like[n].shape == shape]
        if not alike or len(shape) < 3 or not _is_float(like[alike[0]]):
            raise NoHelper
        rotated += (alike[0],)
    if len(rotated) > 2:
        raise LeftAlone("it rotates more than two arrays")
    graph.check_smooth()
    graph.check_linear(rotated)
    graph.check_exact_angles()
    return rotated


class _Trial:
    def __init__(self, call: Call, seal: Seal) -> None:
        self._call, self._seal = call, seal
        self._function = sealed_function(call, seal)
        self._like, self._graph = _as_arrays(call), _traced(call, seal)
        self._rotated = _rotated(call, self._graph)
        self._others = [n for n in range(len(self._like)) if n not in self._rotated]
        self._probes = self._random(mx.float32)
        self._find_axes()

    def _random(
        self, dtype: mx.Dtype | None = None, reach: int = 100
    ) -> list[mx.array]:
        """An array for each argument. `dtype` replaces those of the floats."""

        def draw(index: int, like: mx.array) -> mx.array:
            key = mx.random.key(index)
            if not mx.issubdtype(like.dtype, mx.inexact):
                # No two are equal, so that an axis along which they differ shows.
                order = mx.random.permutation(like.size, key=key).reshape(like.shape)
                return (reach // 7 + order * (1 + reach // like.size)).astype(
                    like.dtype
                )
            values = mx.random.uniform(-1, 1, (2, *like.shape), key=key)
            if like.dtype == mx.complex64:
                return values[0] + 1j * values[1]
            return values[0].astype(dtype or like.dtype)

        return [draw(*entry) for entry in enumerate(self._like)]

    def _with_heads(self, heads: Sequence[mx.array]) -> list[mx.array]:
        given = dict(zip(self._rotated, heads, strict=False))
        return [given.get(index, probe) for index, probe in enumerate(self._probes)]

    def _find_axes(self) -> None:
        """The tables differ along the tokens and perhaps the batch, and nowhere else."""
        ones = [mx.ones(self._like[index].shape) for index in self._rotated]
        y = self._function(*self._with_heads(ones))[0]
        self._shape, axes = y.shape, range(y.ndim - 1)
        self._varying = [n for n in axes if (y.max(n) != y.min(n)).any()]
        single = [n for n in axes[1:] if y.shape[n] == 1]
        match self._varying:
            case [] | [0] if single:
                tokens = single[-1]
            case [] if len(y) == 1:
                tokens = 0
            case [tokens] | [0, tokens]:
                pass
            case _:
                raise LeftAlone(_NO_ROTATION)
        self._seq_axis = tokens - y.ndim
        self._rows = len(y) if tokens and 0 in self._varying else 1, y.shape[tokens]
        shared = (n for n in axes if n not in self._varying)
        self.head_axes = sorted(shared, key=lambda n: (y.shape[n], n), reverse=True)

    def candidates(self, axis: int) -> Iterator[Reading]:
        """What it may be, the cheapest first. Marked heads are tried on `axis`."""
        sizes = [
            size if n in self._varying else 1 for n, size in enumerate(self._shape)
        ]
        sizes[-1] = self._shape[-1]
        spec = self._pairs(tuple(sizes))
        origin = "", self._seal.summary()
        markers = Markers(spec, self._rotated, self._rows, origin, tuple(sizes), axis)
        dtypes = tuple(dtype for *_, dtype in self._graph.outputs)
        reading = Reading(
            spec, "tables", self._rotated, markers, self._seq_axis, dtypes
        )
        if len(self._others) == 1 and _is_whole(self._like[self._others[0]]):
            with contextlib.suppress(LeftAlone):
                yield self._by_positions(reading, markers, *self._others)
        if views := self._views(markers):
            yield replace(reading, where=views)
        if int not in map(type, self._call.arrays):
            yield replace(reading, where=replace(markers, is_true_rotation=True))
            yield reading

    def _pairs(self, shape: tuple[int, ...]) -> Spec:
        """The layout shows in where column 0 goes, and the width in what does not stay."""
        width = shape[-1]

        def moved(head: mx.array) -> Any:
            x = mx.broadcast_to(head.astype(mx.float32), shape)
            y = self._function(*self._with_heads([x, x]))[0]
            if y.shape != shape:
                raise LeftAlone(_NO_ROTATION)
            return np.flatnonzero(np.array((y != x).reshape(-1, width).any(0)))

        match [column for column in moved(mx.arange(width) == 0) if column]:
            case [1]:
                last = int(moved(mx.ones(width)).max(initial=0))
                return make_spec(width, last // 2 * 2 + 2, "interleaved")
            case [partner]:
                return make_spec(width, 2 * int(partner), "half")
        raise LeftAlone(_NO_ROTATION)

    def _views(self, markers: Markers) -> tuple[Columns, Columns] | None:
        """Give each entry of the arguments its own number, and see where those end up."""
        numbered, starts, count = list(self._probes), {}, 1
        for index in (n for n in self._others if _is_float(self._like[n])):
            starts[index], count = count, count + self._like[index].size
            numbers = mx.arange(starts[index], count).astype(mx.float32)
            numbered[index] = numbers.reshape(self._like[index].shape)
        if not starts or count > 2**24:
            return None
        tables = np.array(mx.stack([*markers.tables(self._function, numbered)]))
        is_first = first_of_pair(markers.spec)
        if np.array_equal(tables[..., is_first], tables[..., ~is_first]):
            tables = tables[..., is_first]
        for_cos, for_sin = (
            [_columns(n, self._like[n].size, table - at) for n, at in starts.items()]
            for table in tables
        )
        cos, sin = next(filter(None, for_cos), None), next(filter(None, for_sin), None)
        return (cos, sin) if cos and sin else None

    def _by_positions(self, reading: Reading, markers: Markers, index: int) -> Reading:
        """It makes its own angles. Its frequencies show at positions 1 and `_FAR`."""
        like, is_first = self._like[index], first_of_pair(markers.spec)
        is_offset = index == self._call.offset
        axes = len(like) if like.ndim == 3 else 1

        def turns(position: int, axis: int) -> Any:
            at = np.full(like.shape, position)
            if axes > 1:
                at[np.arange(axes) != axis] = 0
            arrays = [*self._probes]
            arrays[index] = mx.array(at).astype(like.dtype)
            cos, sin = markers.tables(self._function, arrays)
            if np.ptp(np.hypot(cos, sin)[..., is_first]) > 1e-5:
                raise LeftAlone("its gain is not the same for every token")
            return (np.array(cos[0, 0], float) + 1j * np.array(sin[0, 0]))[is_first]

        near, far = (
            np.angle([turns(position, axis) for axis in range(axes)])
            for position in (1, _FAR)
        )
        whole_turns = np.round((near * _FAR - far) / math.tau)
        by_axis = ((far + math.tau * whole_turns) / _FAR).astype(np.float32)
        pair_axes, gain = np.abs(by_axis).argmax(0), float(abs(turns(0, 0)[0]))
        shape = markers.spec.head_dim, markers.spec.rotary_dim, markers.spec.layout
        # The last bits depend on the device's sin, and must not make another variant.
        inv_freq = by_axis[pair_axes, np.arange(len(pair_axes))].tolist()
        spec = make_spec(
            *shape, inv_freq=inv_freq, attention_factor=None if gain == 1 else gain
        )
        spec = with_sections(spec, pair_axes, axes) if axes > 1 else spec
        source: Place = "offset" if is_offset else "positions"
        return replace(reading, spec=spec, source=source, where=index)

    def confirms(self, reading: Reading) -> bool:
        """On random arrays of the real dtypes."""
        reaches = [100] if reading.source == "tables" else [100, 2**18]
        if not all(self._fits(reading, self._function, reach) for reach in reaches):
            return False
        if self._seal.avoided_kernel and not self._fits(reading, self._unsealed, 100):
            raise LeftAlone("its kernel and its portable code rotate differently")
        return True

    def _unsealed(self, *arrays: mx.array) -> Any:
        arguments, options = self._call.with_arrays(arrays)
        try:
            mx.eval(result := self._call.callee(*arguments, **options))
        except (
            RuntimeError
        ):  # There is no device for the kernel, so it decides nothing.
            return self._function(*arrays)
        return result if isinstance(result, tuple) else [result]

    def _fits(self, reading: Reading, function: Function, reach: int) -> bool:
        arrays = self._random(reach=reach)
        noise = 8 * self._graph.precision
        if isinstance(reading.where, Markers):
            tables = reading.where.tables(self._function, arrays)
        elif isinstance(reading.where, tuple):
            tables = reading.where[0].view(arrays), reading.where[1].view(arrays)
        elif found := _exact_tables(reading, arrays[reading.where], self._rows):
            # A float32 angle is out by a share of its size, and more so in a kernel.
            tables, angles = found
            noise += (2e-5 if function == self._unsealed else 5e-7) * angles
        else:
            return False
        results = zip(self._rotated, function(*arrays), strict=True)
        is_right = functools.partial(_is_rotation, reading, tables, noise)
        return all(is_right(arrays[index], y) for index, y in results)


def _is_float(array: mx.array) -> bool:
    return array.dtype in (mx.float32, mx.float16, mx.bfloat16)


def _is_whole(array: mx.array) -> bool:
    return array.dtype in (mx.int32, mx.int64, mx.uint32)


def _columns(argument: int, size: int, entries: Any) -> Columns | None:
    """The view of an argument that holds the entries with these flat indices."""
    batch, seq, count = entries.shape
    if entries.min() < 0 or entries.max() >= size or size % batch:
        return None
    first = int(entries[0, 0, 0])
    width = int(entries[0, 1, 0]) - first if seq > 1 else size // batch
    step = int(entries[0, 0, 1]) - first if count > 1 else 1
    if min(width, step) < 1 or size % (batch * width):
        return None
    (row, column), length = divmod(first, width), size // (batch * width)
    rows = None if length == seq else (row, row + seq)
    columns = None if width == count else (column, column + step * count, step)
    found = Columns(argument, (batch, length, width), rows, columns)
    flat = {argument: np.arange(size)}
    return found if np.array_equal(found.view(flat), entries) else None  # type: ignore[arg-type]


def _exact_tables(
    reading: Reading, where: mx.array, rows: tuple[int, int]
) -> tuple[Pair, Any] | None:
    """The spec's cos and sin, and the largest angle; None if a variant reads no such shape."""
    at, oracle = np.array(where), Oracle(reading.spec)
    if reading.source == "offset":
        at = at.reshape(-1, 1) + np.arange(rows[1]) if at.ndim < 2 else at[None, None]
    if at.ndim > 3 or (1, 1, *at.shape)[-2:] != rows:
        return None
    at = at.reshape(-1, *rows)
    angles = np.moveaxis(at[oracle.pair_axes], 0, -1) * oracle.inv_freq
    cos, sin = (mx.array(oracle.attention_factor * f(angles)) for f in (np.cos, np.sin))
    return (cos, sin), float(np.abs(angles).max())


def _is_rotation(
    reading: Reading, tables: Pair, noise: float, x: mx.array, y: mx.array
) -> bool:
    """Whether `y` is `x * cos + rotate_half(x) * sin`, or its interleaved twin."""
    spec, (batch, seq, _) = reading.spec, tables[0].shape
    has_batch = reading.seq_axis != -x.ndim
    if x.shape[reading.seq_axis] != seq or x.shape[-1] != spec.head_dim:
        return False
    if batch != 1 and not (has_batch and len(x) == batch):
        return False
    x, y = (
        a.astype(mx.float32)
        .swapaxes(reading.seq_axis, -2)
        .reshape(batch, -1, seq, a.shape[-1])
        for a in (x, y)
    )
    is_first = first_of_pair(spec)
    first, second = np.flatnonzero(is_first), np.flatnonzero(~is_first)
    order = mx.array(np.argsort([*first, *second]))
    cos, sin = (table[:, None].astype(mx.float32) for table in tables)
    if cos.shape[-1] == spec.pairs:
        cos, sin = (mx.tile(table, 2)[..., order] for table in (cos, sin))
    partner = mx.concatenate([-x[..., mx.array(second)], x[..., mx.array(first)]], -1)
    head, tail = x[..., : spec.rotary_dim], x[..., spec.rotary_dim :]
    expected = mx.concatenate([head * cos + partner[..., order] * sin, tail], -1)
    size = mx.maximum(mx.abs(cos).max(), mx.abs(sin).max())
    return bool(mx.abs(y - expected).max() <= noise * size)
