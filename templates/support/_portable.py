"""The backend that uses plain MLX operations, on any device."""

import mlx.core as mx

from ._arguments import FORWARD, Arrays, Gains, Where
from ._fusion import replayed
from ._layouts import VERY_LARGE, Half, Interleaved, is_small
from ._norm import rms_norm
from ._rows import MAX_REPLAYED_SEQ, Form, RowFinder, Rows
from ._table import FEW_PAIRS, Table

# In elements. From here on, the order of the reads is worth two more operations.
_OUT_OF_CACHE = 2**18


class Portable:
    def __init__(self, table: Table, head_dim: int, layout: str) -> None:
        self._finder = RowFinder(table)
        self._layout = (Half if layout == "half" else Interleaved)(
            head_dim, table.pairs
        )
        self._replay = replayed(self._apply_turns)
        self._replay_all = replayed(self._rotate)
        self._few_positions = FEW_PAIRS // table.pairs

    def rotate(self, xs: Arrays, where: Where, gains: Gains) -> list[mx.array]:
        # Batched decoding rotates q and k apart, so look up and apply in one replay.
        if (
            len(xs) == 1
            and not isinstance(where, int)
            and where.size <= self._few_positions
            and xs[0].shape[-2] == 1
            and xs[0].size < VERY_LARGE
        ):
            return self._replay_all(xs, where, gains)
        return self._rotate(xs, where, gains)

    def _rotate(
        self,
        xs: Arrays,
        where: Where,
        gains: Gains,
        weights: Arrays = (),
        eps: float = 0.0,
    ) -> list[mx.array]:
        # Models pass transposed (batch, seq, heads, dim) arrays. Walk a large one in
        # that order, which also keeps each row in cache while its heads use it.
        is_long = xs[0].size >= _OUT_OF_CACHE
        outputs, previous = [], None
        for index, x in enumerate(xs):
            seq, ndim = x.shape[-2], x.ndim
            if previous != (seq, ndim):
                previous = (seq, ndim)
                form = Form.TOKENS_FIRST if is_long and ndim == 4 else Form.PLAIN
                form = Form.ONE_TOKEN if seq == 1 else form
                rows = self._finder.find(where, seq, ndim, form, gains)
            weight = weights[index] if weights else None
            if form is Form.TOKENS_FIRST:
                swapped = self._apply(x.swapaxes(1, 2), rows, weight, eps)
                outputs.append(swapped.swapaxes(1, 2))
            elif seq <= MAX_REPLAYED_SEQ and is_small(x, rows):
                outputs.append(self._replay(x, rows.turns, form, weight, eps))
            else:
                outputs.append(self._apply(x, rows, weight, eps))
        return outputs

    def norm_rotate(self, arrays: Arrays, where: Where, eps: float) -> list[mx.array]:
        return self._rotate(arrays[:2], where, FORWARD, arrays[2:], eps)

    def rotate_traced(self, xs: Arrays, where: Where, gains: Gains) -> list[mx.array]:
        sizes = [(x.shape[-2], x.ndim) for x in xs]
        found = {
            size: self._finder.find(where, *size, Form.PLAIN, gains)
            for size in set(sizes)
        }
        return [
            self._layout.apply_traced(x, found[size])
            for x, size in zip(xs, sizes, strict=True)
        ]

    def _apply(
        self, x: mx.array, rows: Rows, weight: mx.array | None, eps: float
    ) -> mx.array:
        normed = x if weight is None else rms_norm(x, weight, eps)
        return self._layout.apply(normed, rows, like=x)

    def _apply_turns(
        self,
        x: mx.array,
        turns: mx.array,
        form: Form,
        weight: mx.array | None,
        eps: float,
    ) -> mx.array:
        return self._apply(x, Rows(turns, form), weight, eps)
