"""The `cpu` backend: MLX operations, in the forms that a CPU runs fastest."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence

import mlx.core as mx

from ._backend import Backend, opaque
from ._call import Arrays, Call, Variant
from ._cpu_layouts import Half, Interleaved, Layout
from ._cpu_loops import HUGE, as_words, is_traced
from ._cpu_norm import rms_norm
from ._cpu_rows import RowFinder

STAMP = ""

# In elements. From here on, the order of the reads is worth a few more operations.
_OUT_OF_CACHE = 2**18
# How much of a huge input is rotated at a time.
_PART_BYTES = 2**20
# In tokens. A longer call's rows are not kept. These take 10 to 12 MiB for 64 pairs.
_MAX_KEPT = 8192

_new_stream = functools.cache(lambda: mx.new_stream(mx.cpu))


@contextlib.contextmanager
def _second_stream() -> Iterator[None]:
    """A stream has one thread, so a large k goes on another, beside q.

    MLX never ends a stream's thread, so only the main thread gets this one. Unlike
    `mx.stream`, this leaves alone the default device, which all threads share.
    """
    first = mx.default_stream(mx.cpu)
    if threading.current_thread() is threading.main_thread():
        mx.set_default_stream(_new_stream())
    try:
        yield
    finally:
        mx.set_default_stream(first)


class _Loops(Backend):
    def __init__(self, variant: Variant, layout: Layout, finder: RowFinder) -> None:
        super().__init__(variant)
        self._layout, self._finder = layout, finder

    def is_default(self) -> bool:
        return mx.default_device().type == mx.cpu

    def forward(self, call: Call) -> Arrays:
        rows = self._rows_for(call)
        pairs = list(itertools.zip_longest(call.xs, call.weights))
        seq, is_long = call.xs[0].shape[2], call.xs[0].size >= _OUT_OF_CACHE
        # Models pass transposed (batch, seq, heads, dim) arrays. Walk a large one in
        # that order, which also keeps each row in cache while its heads use it.
        if seq == 1 or not (is_long or call.is_tokens_first):
            return [self._rotate(x, weight, rows, call) for x, weight in pairs]
        rows = [r.swapaxes(1, 2) for r in rows]
        outputs = []
        for index, (x, weight) in enumerate(pairs):
            is_beside = index and x.size >= _OUT_OF_CACHE
            with _second_stream() if is_beside else contextlib.nullcontext():
                outputs.append(
                    self._rotate_in_parts(x.swapaxes(1, 2), weight, rows, call)
                )
        return [y.swapaxes(1, 2) for y in outputs]

    def _rows_for(self, call: Call) -> Arrays:
        if self.variant.is_wide(call.place):
            cos, sin = (table[:, None].astype(mx.float32) for table in call.place)
            rows = self._layout.wide_rows(cos, sin, call.is_reversed)
        else:
            rows = call.rows or self._finder.find(call.place, call.xs[0].shape[2])
            rows = self._layout.reversed_rows(*rows[:2]) if call.is_reversed else rows
        return rows if call.gain == 1 else [row * call.gain for row in rows[:2]]

    def _rotate_in_parts(
        self, x: mx.array, weight: mx.array | None, rows: Arrays, call: Call
    ) -> mx.array:
        """`x` has its tokens on axis 1."""
        columns = x.shape[3] if call.weights else 2 * self.variant.pairs
        has_copy = call.weights and x.dtype != mx.float32
        is_direct = self._layout.is_direct(x, rows) and not has_copy
        if is_direct or x.size * columns < HUGE * x.shape[3]:
            return self._rotate(x, weight, rows, call)
        (output,) = as_words(mx.zeros_like(x))
        step = max(1, _PART_BYTES * x.shape[1] // x.nbytes)
        for start in range(0, x.shape[1], step):
            part = slice(None), slice(start, start + step)
            turned = self._rotate(x[part], weight, [r[part] for r in rows], call)
            output[part] = turned.view(output.dtype)
        return output.view(x.dtype)

    def _rotate(
        self, x: mx.array, weight: mx.array | None, rows: Arrays, call: Call
    ) -> mx.array:
        if weight is None:
            return self._layout.apply(x, rows, x.dtype)
        normed = rms_norm(x, weight, call.eps, call.weight_offset)
        return self._layout.apply(normed, rows, x.dtype)


class Cpu(_Loops):
    """Under a gradient MLX fuses nothing, so recorded arrays take other forms."""

    def __init__(
        self,
        variant: Variant,
        table: mx.array,
        digit_bits: Sequence[int],
        pair_axes: Sequence[int] = (),
    ) -> None:
        kind = Half if variant.layout == "half" else Interleaved
        fused = kind(variant.head_dim, variant.pairs, is_fused=True)
        unfused = kind(variant.head_dim, variant.pairs, is_fused=False)
        finder = RowFinder(variant, table, digit_bits, pair_axes, fused.rows)
        super().__init__(variant, fused, finder)
        self._traced = _Loops(variant, unfused, finder)

    def rows(self, offset: int, seq: int) -> Arrays:
        return self._finder.run_from(offset, seq) if 0 < seq <= _MAX_KEPT else ()

    def rotate(self, call: Call) -> Arrays:
        if not (call.rows or self.variant.is_wide(call.place)):
            # Here, so that the gradient finds them ready.
            rows = self._finder.find(opaque(call).place, call.xs[0].shape[2])
            call = call._replace(rows=rows)
        if is_traced(*call.xs, *call.weights, *call.place):
            return self._traced.rotate(call)
        return super().rotate(call)

    def pull_back(self, call: Call, seeds: Arrays) -> Arrays:
        return self._traced.pull_back(call, seeds)
