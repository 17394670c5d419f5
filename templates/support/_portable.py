"""The rotation in plain MLX operations, for any device.

Small inputs pay for each operation and large ones for each pass over memory, so they
take different forms. Only elementwise code is compiled, without shapes: one trace then
serves every length.
"""

import functools

import mlx.core as mx

from ._arguments import Arrays, Gains, Where
from ._rows import RecentRows, Rows, rows_at
from ._table import Table

# In elements. From here on, a faster inner loop is worth a few more operations.
_LARGE = 2**15
# Past this, a float32 copy of the input costs more in page faults than it saves.
_MAX_WIDENED = 2**21


class Portable:
    def __init__(self, table: Table, head_dim: int, layout: str) -> None:
        self._table = table
        self._recent = RecentRows(table)
        self._rotary_dim = 2 * table.pairs
        self._is_partial = self._rotary_dim < head_dim
        self._turn = self._turn_halves if layout == "half" else _turn_neighbours
        self._halves = (2, table.pairs)
        self._signs = mx.array([[-1.0] * table.pairs, [1.0] * table.pairs])

    def rotate(self, xs: Arrays, where: Where, gains: Gains) -> list[mx.array]:
        outputs = []
        known = None
        is_large = xs[0].size >= 8 * _LARGE
        for x in xs:
            ndim, seq = x.ndim, x.shape[-2]
            # Models pass transposed (batch, seq, heads, dim) arrays. Walk them in that
            # order, which also keeps each row in cache while its heads use it.
            tokens_first = is_large and ndim == 4 and seq > 1
            if isinstance(where, int):
                rows = self._recent.get(where, seq, tokens_first, gains)
            elif known != (ndim, seq):
                rows = rows_at(self._table, where, seq, ndim, tokens_first, gains)
                known = (ndim, seq)
            if tokens_first:
                outputs.append(self._apply(x.swapaxes(1, 2), rows).swapaxes(1, 2))
            else:
                outputs.append(self._apply(x, rows))
        return outputs

    def _apply(self, x: mx.array, rows: Rows) -> mx.array:
        if not self._is_partial:
            return self._turn(x, rows)
        output = mx.array(x)
        output[..., : self._rotary_dim] = self._turn(x[..., : self._rotary_dim], rows)
        return output

    def _turn_halves(self, x: mx.array, rows: Rows) -> mx.array:
        if x.size < _LARGE:
            y = mx.unflatten(x, -1, self._halves)
            turned = _mix_complex(y, y[..., ::-1, :], rows.turns, self._signs)
        else:
            wide = x.astype(mx.float32) if x.size <= _MAX_WIDENED else x
            y = mx.unflatten(wide, -1, self._halves)
            turned = _mix_planes(y, y[..., ::-1, :], *rows.planes(self._signs), x)
        return mx.flatten(turned, -2)


def _turn_neighbours(x: mx.array, rows: Rows) -> mx.array:
    """Interleaved pairs already lie in memory as complex numbers."""
    turned: mx.array = _multiply(x.astype(mx.float32).view(mx.complex64), rows.flat())
    return turned.view(mx.float32).astype(x.dtype)


@functools.partial(mx.compile, shapeless=True)
def _mix_complex(
    own: mx.array, partner: mx.array, turns: mx.array, signs: mx.array
) -> mx.array:
    return (own * turns.real + partner * (turns.imag * signs)).astype(own.dtype)


@functools.partial(mx.compile, shapeless=True)
def _mix_planes(
    own: mx.array, partner: mx.array, cos: mx.array, sin: mx.array, like: mx.array
) -> mx.array:
    return (own * cos + partner * sin).astype(like.dtype)


@functools.partial(mx.compile, shapeless=True)
def _multiply(pairs: mx.array, turns: mx.array) -> mx.array:
    return pairs * turns
