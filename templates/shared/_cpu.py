"""The `cpu` backend: MLX operations, in the forms that a CPU runs fastest."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from ._backend import Backend
from ._cpu_layouts import Half, Interleaved, Layout
from ._cpu_loops import is_traced
from ._cpu_norm import rms_norm
from ._cpu_rows import RowFinder
from ._rotation import Arrays, Call, Pair, Rotate

STAMP = ""

# In elements. Past this, a replay would fuse a norm's loops, which are quicker apart.
_MAX_TRACED_NORM = 2**17
# In elements. From here on, the order of the reads is worth a few more operations.
_OUT_OF_CACHE = 2**18
# In tokens. A longer call's rows are not kept. These take 10 MiB for 64 pairs.
_MAX_KEPT = 8192


class _Loops(Backend):
    def __init__(self, layout: Layout, finder: RowFinder) -> None:
        self._layout, self._finder = layout, finder

    def is_default(self) -> bool:
        return mx.default_device().type == mx.cpu

    def forward(self, call: Call) -> Arrays:
        rows = self._layout.with_gain(self._rows_for(call), call.gain)
        seq, is_long = call.xs[0].shape[2], call.xs[0].size >= _OUT_OF_CACHE
        # Models pass transposed (batch, seq, heads, dim) arrays. Walk a large one in
        # that order, which also keeps each row in cache while its heads use it.
        if seq == 1 or not (is_long or call.seq_axis not in (-2, 2)):
            return self._rotate(call, rows)
        swapped = call._replace(xs=[x.swapaxes(1, 2) for x in call.xs])
        outputs = self._rotate(swapped, [r.swapaxes(1, 2) for r in rows])
        return [y.swapaxes(1, 2) for y in outputs]

    def _rows_for(self, call: Call) -> Arrays:
        return call.rows or self._finder.find(call.where, call.xs[0].shape[2])

    def _rotate(self, call: Call, rows: Arrays) -> Arrays:
        xs = list(call.xs)
        for index, weight in enumerate(call.weights):
            xs[index] = rms_norm(xs[index], weight, call.eps, call.weight_offset)
        pairs = zip(xs, call.xs, strict=True)
        return [self._layout.apply(x, rows, like) for x, like in pairs]


class Cpu(_Loops):
    """Under a transform MLX fuses nothing, and other forms are then 3 times as quick."""

    def __init__(
        self,
        table: mx.array,
        look_up: Callable[[mx.array], Pair],
        head_dim: int,
        layout: str,
        limit: int,
        digit_bits: Sequence[int],
        shares: mx.array | None = None,
    ) -> None:
        kind = Half if layout == "half" else Interleaved
        fused, unfused = (kind(head_dim, table.shape[1], f) for f in (True, False))
        finder = RowFinder(table, look_up, limit, digit_bits, shares, fused.prepare)
        super().__init__(fused, finder)
        self._unfused = _Loops(unfused, finder)

    def is_worth_a_trace(self, arrays: Arrays) -> bool:
        is_large_norm = len(arrays) > 2 and arrays[0].size >= _MAX_TRACED_NORM
        return not (is_large_norm or is_traced(arrays[0]))

    def rows(self, offset: int, seq: int) -> Arrays:
        return self._finder.run_from(offset, seq) if 0 < seq <= _MAX_KEPT else ()

    def rotate(self, plain: Rotate, call: Call) -> Arrays:
        # Here, so that the gradient finds them ready.
        call = call._replace(rows=self._rows_for(call))
        if is_traced(call.xs[0]):
            return self._unfused.rotate(plain, call)
        return super().rotate(plain, call)

    def pull_back(self, plain: Rotate, call: Call, seeds: Arrays) -> Arrays:
        return self._unfused.pull_back(plain, call, seeds)
