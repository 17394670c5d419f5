"""The `cpu` backend: MLX operations, in the forms that a CPU runs fastest."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from ._backend import Backend
from ._cpu_layouts import Half, Interleaved
from ._cpu_norm import rms_norm
from ._cpu_rows import RowFinder
from ._rotation import Arrays, Call, Pair

STAMP = ""

# In elements. Up to here, a replay saves more than MLX's own fusing costs.
_MAX_TRACED = 2**17
# In elements. From here on, the order of the reads is worth a few more operations.
_OUT_OF_CACHE = 2**18
# In tokens. A longer call's rows are not kept. These take 12 MiB for 64 pairs.
_MAX_KEPT = 8192


class Cpu(Backend):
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
        self._layout = kind(head_dim, table.shape[1])
        self._finder = RowFinder(
            table, look_up, limit, digit_bits, shares, self._layout.prepare
        )

    def is_default(self) -> bool:
        return mx.default_device().type == mx.cpu

    def is_worth_a_trace(self, x: mx.array) -> bool:
        return x.size < _MAX_TRACED

    def rows(self, offset: int, seq: int) -> Arrays:
        return self._finder.run_from(offset, seq) if 0 < seq <= _MAX_KEPT else ()

    def forward(self, call: Call) -> Arrays:
        seq, is_long = call.xs[0].shape[2], call.xs[0].size >= _OUT_OF_CACHE
        rows = call.rows or [self._finder.find(call.where, seq)]
        if call.gain != 1:
            rows = [self._finder.with_gain(rows[0], call.gain)]
        if len(rows) == 1 and not self.is_worth_a_trace(call.xs[0]):
            rows = self._layout.prepare(rows[0])
        # Models pass transposed (batch, seq, heads, dim) arrays. Walk a large one in
        # that order, which also keeps each row in cache while its heads use it.
        if seq == 1 or not (is_long or call.seq_axis not in (-2, 2)):
            return self._rotate(call, rows)
        swapped = call._replace(xs=[x.swapaxes(1, 2) for x in call.xs])
        outputs = self._rotate(swapped, [r.swapaxes(1, 2) for r in rows])
        return [y.swapaxes(1, 2) for y in outputs]

    def _rotate(self, call: Call, rows: Arrays) -> Arrays:
        xs = list(call.xs)
        for index, weight in enumerate(call.weights):
            xs[index] = rms_norm(xs[index], weight, call.eps, call.weight_offset)
        pairs = zip(xs, call.xs, strict=True)
        return [self._layout.apply(x, rows, like) for x, like in pairs]
