"""Rotations by several axes, beside the chain of operations that models use for them."""

from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.bench.contenders import FLOOR, OURS, Call
from ropegen.bench.matrix import Cell
from ropegen.config.spec import Spec
from ropegen.generic import rotate_half
from ropegen.verify.case import DTYPES, EPS, Case
from ropegen.verify.oracle import Oracle

CHAIN = "chain"
GRID_WIDTH = 64


def spread(spec: Spec, table: mx.array) -> mx.array:
    """A table with a value for each pair, as one with a value for each column."""
    return mx.tile(table, 2) if spec.layout == "half" else mx.repeat(table, 2, -1)


def table_helper(spec: Spec, x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    """`x * cos + rotate_half(x) * sin`, as models write it."""
    head = x[..., : spec.rotary_dim].astype(mx.float32)
    if spec.layout == "half":
        partners = rotate_half(head)
    else:
        partners = mx.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
    y = (head * cos + partners * sin).astype(x.dtype)
    if spec.rotary_dim == spec.head_dim:
        return y
    return mx.concatenate([y, x[..., spec.rotary_dim :]], -1)


def axial_contenders(
    cell: Cell, variant: Any, spec: Spec
) -> tuple[Case, dict[str, Call]]:
    """Inputs, as the case that ours must pass, and each contender.

    All take (batch, seq, heads, head_dim). As in the models, a diffusion block is given
    its tables, and a vision tower's stock layer the angles.
    """
    seq, dtype = cell.workload.seq, DTYPES[cell.dtype]
    heads, is_diffusion = cell.workload.width, cell.entry == "norm_rope_qk"
    shape = (1, seq, heads, spec.head_dim)
    if is_diffusion:
        q, k = (mx.random.normal(shape).astype(dtype) for _ in "qk")
    else:
        packed = mx.random.normal((1, seq, 3, *shape[2:])).astype(dtype)
        q, k = packed[:, :, 0], packed[:, :, 1]
    weight = mx.random.uniform(0.5, 1.5, (spec.head_dim,)).astype(dtype)
    place = mx.arange(seq)
    grid = [place * 0] * (spec.axes - 2) + [place // GRID_WIDTH, place % GRID_WIDTH]
    positions = mx.stack(grid)[:, None]
    tables = variant.cos_sin(positions)
    angles = mx.array(Oracle(spec).angles((1, 1, 1), np.array(positions)))
    kept = [spread(spec, table)[:, :, None] for table in tables]
    two = mx.array(2, dtype)
    mx.eval(q, k, weight, tables, angles, kept)

    def chain(x: mx.array, angles: mx.array) -> mx.array:
        if is_diffusion:
            return table_helper(spec, mx.fast.rms_norm(x, weight, EPS), *kept)
        waves = (spread(spec, t)[:, :, None] for t in (angles.cos(), angles.sin()))
        return table_helper(spec, x, *waves)

    def ours(q: mx.array, k: mx.array, _: object) -> Any:
        if is_diffusion:
            return variant.norm_rope_qk(
                q, k, weight, weight, EPS, cos_sin=tables, seq_axis=1
            )
        return variant.rope_qk(q, k, cos_sin=tables, seq_axis=1)

    # The angles are an argument, or the compiler would keep their cos and sin.
    compiled = mx.compile(lambda q, k, angles: (chain(q, angles), chain(k, angles)))
    calls: dict[str, Call] = {
        OURS: ours,
        CHAIN: lambda q, k, _: (chain(q, angles), chain(k, angles)),
        f"{CHAIN}, compiled": lambda q, k, _: compiled(q, k, angles),
        FLOOR: lambda q, k, _: (q * two, k * two),
    }
    weights = (weight, weight) if is_diffusion else ()
    name, qk = cell.workload.name, (q, k)
    return Case(name, "rope_qk", qk, weights=weights, cos_sin=tables, seq_axis=1), calls
