"""Seeded random calls that owe nothing to the verifier's own cases."""

import random

import mlx.core as mx
import numpy as np
from support import DTYPES, draw

from ropegen.verify.case import Case

ENTRIES = [
    "rope",
    "inverse",
    "gradient",
    "rope_qk",
    "norm_rope",
    "norm_rope_qk",
    "RoPE",
    "RotaryEmbedding",
    "shift",
]


def unseen_calls(spec, seed, has_large, count=54):
    pick = random.Random(seed)
    for index in range(count):
        is_large = has_large and index % 11 == 10
        batch, seq = pick.choice([1, 2, 9, 17]), pick.choice([1, 1, 2, 5, 33, 140])
        if is_large:
            batch, seq = 2, pick.choice([1, 7, 300])
        elif seq > 5:
            batch = min(batch, 2)
        size = pick.choice([2**14, 2**17, 2**18]) if is_large else 0
        yield _call(pick, spec, ENTRIES[index % len(ENTRIES)], batch, seq, size)


def _call(pick, spec, entry, batch, seq, size):
    is_module, dim = entry.startswith("Ro"), spec.head_dim
    dtype, seq_axis = pick.choice(DTYPES), -2 if is_module else pick.choice([-2, -2, 1])

    def strided(*shape, dtype=mx.float32):
        order = (
            pick.sample(range(len(shape)), len(shape)) if pick.random() < 0.6 else None
        )
        values = draw(*shape, dtype=dtype, seed=pick.randrange(99))
        if order:
            values = mx.contiguous(values.transpose(order)).transpose(
                np.argsort(order).tolist()
            )
        return values[..., ::-1] if pick.random() < 0.2 else values

    def heads():
        count = size // (batch * seq * dim) + pick.choice([1, 2, 6])
        counts = [count] if size else pick.choice([[], [count], [count], [2, count]])
        middle = (seq, *counts) if seq_axis == 1 else (*counts, seq)
        return strided(batch, *middle, dim, dtype=dtype)

    def places(*shape):
        return (strided(*shape) * pick.choice([3, 300, 70_000, 6e6])).astype(mx.int32)

    def tables(width):
        own = pick.choice([dtype, mx.float32])
        return strided(rows, seq, width, dtype=own), strided(rows, seq, width)

    rows = pick.choice([1, batch])
    axes = [spec.axes] if spec.axes > 1 and pick.random() < 0.7 else []
    forms = [
        lambda: {"offset": pick.choice([0, 7, 127, 4999, -70_000, 2**24 - seq])},
        lambda: {"offset": places(rows)},
        lambda: {"positions": places(*axes, rows, seq).T.astype(mx.int64).T},
        lambda: {"positions": places(*axes, rows, seq) / 7},
        lambda: {"cos_sin": tables(spec.pairs)},
        lambda: {"cos_sin": tables(spec.rotary_dim)},
    ]
    options = pick.choice(forms[: 2 if entry == "shift" else 4 if is_module else 6])()
    is_pair = entry in ("gradient", "rope_qk", "norm_rope_qk", "RotaryEmbedding")
    inputs = tuple(heads() for _ in range(1 + is_pair))
    if entry.startswith("norm"):
        options["weights"] = tuple(strided(dim, dtype=dtype) for _ in inputs)
        options["weight_offset"] = pick.choice([0.0, 1.0])
    return Case("unseen", entry, inputs, seq_axis=seq_axis, **options)
