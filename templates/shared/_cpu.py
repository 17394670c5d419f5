"""The `cpu` backend: MLX operations, in the forms that a CPU runs fastest."""

import contextlib
import itertools
from collections.abc import Sequence

import mlx.core as mx

from ._backend import Backend, opaque
from ._call import Arrays, Call, Variant
from ._cpu_layouts import Half, Interleaved, Layout
from ._cpu_loops import is_slow_cast, is_traced
from ._cpu_norm import rms_norm
from ._cpu_rows import RowFinder
from ._plain import rotate_plainly

STAMP = ""

# In elements. Past this, a replay would fuse a norm's loops, which are quicker apart.
_MAX_TRACED_NORM = 2**17
# In elements. From here on, the order of the reads is worth a few more operations.
_OUT_OF_CACHE = 2**18
# In elements. MLX would not reuse such temporaries, and page faults double the time.
_HUGE = 2**22
# In tokens. A longer call's rows are not kept. These take 10 MiB for 64 pairs.
_MAX_KEPT = 8192

_SECOND_STREAM = mx.new_thread_local_stream(mx.cpu)


class _Loops(Backend):
    def __init__(self, variant: Variant, layout: Layout, finder: RowFinder) -> None:
        super().__init__(variant)
        self._layout, self._finder = layout, finder

    def is_default(self) -> bool:
        return mx.default_device().type == mx.cpu

    def forward(self, call: Call) -> Arrays:
        if self.variant.is_wide(call.place):
            return rotate_plainly(self.variant, call)
        rows = self._layout.with_gain(self._rows_for(call), call.gain, call.is_reversed)
        pairs = list(itertools.zip_longest(call.xs, call.weights))
        seq, is_long = call.xs[0].shape[2], call.xs[0].size >= _OUT_OF_CACHE
        # Models pass transposed (batch, seq, heads, dim) arrays. Walk a large one in
        # that order, which also keeps each row in cache while its heads use it.
        if seq == 1 or not (is_long or call.is_tokens_first):
            return [self._rotate(x, weight, rows, call) for x, weight in pairs]
        rows = [r.swapaxes(1, 2) for r in rows]
        outputs = []
        for index, (x, weight) in enumerate(pairs):
            # A stream has one thread, so a large k goes on another, beside q.
            is_beside = index and x.size >= _OUT_OF_CACHE
            with mx.stream(_SECOND_STREAM) if is_beside else contextlib.nullcontext():
                outputs.append(
                    self._rotate_in_parts(x.swapaxes(1, 2), weight, rows, call)
                )
        return [y.swapaxes(1, 2) for y in outputs]

    def _rows_for(self, call: Call) -> Arrays:
        return call.rows or self._finder.find(call.place, call.xs[0].shape[2])

    def _rotate_in_parts(
        self, x: mx.array, weight: mx.array | None, rows: Arrays, call: Call
    ) -> mx.array:
        """`x` has its tokens on axis 1."""
        columns = x.shape[3] if call.weights else 2 * rows[0].shape[3]
        has_temporaries = x.dtype != mx.float32 or not self._layout.is_fused
        limit = _HUGE // 2 if is_slow_cast(x.dtype, x.size) else _HUGE
        if not has_temporaries or x.size * columns < limit * x.shape[3]:
            return self._rotate(x, weight, rows, call)
        output, step = mx.zeros_like(x), max(1, _OUT_OF_CACHE * x.shape[1] // x.size)
        for start in range(0, x.shape[1], step):
            part = slice(None), slice(start, start + step)
            output[part] = self._rotate(x[part], weight, [r[part] for r in rows], call)
        return output

    def _rotate(
        self, x: mx.array, weight: mx.array | None, rows: Arrays, call: Call
    ) -> mx.array:
        if weight is None:
            return self._layout.apply(x, rows, like=x)
        normed = rms_norm(x, weight, call.eps, call.weight_offset)
        return self._layout.apply(normed, rows, like=x)


class Cpu(_Loops):
    """Under a transform MLX fuses nothing, and other forms are then 3 times as quick."""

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
        finder = RowFinder(variant, table, digit_bits, pair_axes, fused.prepare)
        super().__init__(variant, fused, finder)
        self._unfused = _Loops(variant, unfused, finder)

    def is_worth_a_replay(self, x: mx.array, has_norm: bool) -> bool:
        return not (has_norm and x.size >= _MAX_TRACED_NORM)

    def rows(self, offset: int, seq: int) -> Arrays:
        return self._finder.run_from(offset, seq) if 0 < seq <= _MAX_KEPT else ()

    def rotate(self, call: Call) -> Arrays:
        if not self.variant.is_wide(call.place):
            # Here, so that the gradient finds them ready.
            call = call._replace(rows=self._rows_for(opaque(call)))
        if is_traced(call.xs[0]):
            return self._unfused.rotate(call)
        return super().rotate(call)

    def pull_back(self, call: Call, seeds: Arrays) -> Arrays:
        return self._unfused.pull_back(call, seeds)
