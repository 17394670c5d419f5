"""Times hand-written blocks over 300 growing lengths, patched and stock, in turns.

python tests/patching/growing_lengths.py

Every call has a length that the block has not seen, and only the first is not counted.
"""

import functools
import statistics
import time

import mlx.core as mx
from mlx import nn

import ropegen
from ropegen import rotate_half
from ropegen.patching.reading import recall

LENGTHS, ROUNDS = 300, 3


def by_tables(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def by_angles(x, angles):
    return by_tables(x, angles.cos(), angles.sin()).astype(x.dtype)


def by_offset(x, offset):
    width, positions = x.shape[-1], mx.arange(offset, offset + x.shape[-2])
    angles = positions[:, None] * 1e4 ** (-mx.arange(0, width, 2) / width)
    return by_angles(x, mx.concatenate([angles, angles], -1))


class Attention(nn.Module):
    def __init__(self, helper):
        super().__init__()
        self.apply_rope = helper

    def __call__(self, q, k, *where):
        q = self.apply_rope(q, *where)
        k = self.apply_rope(k, *where)
        return q, k


def arguments(helper, heads, length, width, dtype):
    q, k = (mx.full((1, heads, length, width), value, dtype) for value in (1, 2))
    table = mx.full((length, width), 0.5, dtype if helper is by_tables else mx.float32)
    where = {by_tables: [table, -table], by_angles: [table], by_offset: [7]}[helper]
    mx.eval(q, k, where)
    return q, k, *where


def one_round(helper, heads, first, width, dtype):
    """The ratios of the total times, and of the peaks of memory."""
    recall._helpers.clear()
    blocks = Attention(helper), Attention(helper)
    ropegen.patch(blocks[0])
    inputs = functools.partial(arguments, helper, heads, width=width, dtype=dtype)
    seconds, peaks = [0, 0], [0, 0]
    for length in range(first, first + LENGTHS + 1):
        given = inputs(length)
        for index in (length % 2, 1 - length % 2):
            mx.reset_peak_memory()
            start = time.perf_counter()
            mx.eval(blocks[index](*given))
            if length > first:
                seconds[index] += time.perf_counter() - start
                peaks[index] = max(peaks[index], mx.get_peak_memory())
    return seconds[0] / seconds[1], peaks[0] / peaks[1], seconds[1] / LENGTHS


def main():
    sizes = [
        (4, 1, 64, mx.float32),
        (16, 1, 128, mx.bfloat16),
        (16, 2048, 128, mx.bfloat16),
    ]
    for heads, first, width, dtype in sizes:
        for helper in (by_tables, by_angles, by_offset):
            rounds = [
                one_round(helper, heads, first, width, dtype) for _ in range(ROUNDS)
            ]
            times, peaks, stock = zip(*rounds, strict=True)
            print(
                f"{heads} heads of {width}, {dtype}, from {first} tokens, {helper.__name__}: "
                f"{statistics.median(times):.2f} of stock's time (first round {times[0]:.2f}), "
                f"{max(peaks):.2f} of its peak memory; stock takes {min(stock) * 1e3:.2f} ms"
            )


if __name__ == "__main__":
    main()
