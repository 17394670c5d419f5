"""Finds where a fused call would slow a model down: in decoding, or in prefill."""

import importlib
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.bench.axial import spread, table_helper
from ropegen.bench.contenders import OURS, Call, fast_rope, normed
from ropegen.bench.matrix import DECODE, PREFILL
from ropegen.bench.measure import chained, places, text_inputs, timed_rounds
from ropegen.config.spec import Spec
from ropegen.verify.case import EPS
from ropegen.verify.oracle import Oracle

SECONDS_PER_PHASE = 0.6
# Ours is clearly slower if it loses by this factor in three rounds out of four.
MARGIN = 1.05


def time_phases(
    variant: Any, spec: Spec, source: str, norm: bool, has_kernel: bool = False
) -> dict[str, float]:
    """Our time over stock's, for each phase in which ours is clearly slower.

    With `has_kernel`, stock is mlx-vlm's own kernel.
    """
    slower = {}
    for phase, workload in {"decode": DECODE, "prefill": PREFILL}.items():
        workload = replace(workload, seq=min(workload.seq, spec.position_limit))
        q, k, weight = text_inputs(workload, spec.head_dim, mx.bfloat16)
        positions, tables = _places(variant, spec, workload.seq)
        options: Any = {
            "positions": {"positions": positions},
            "tables": {"cos_sin": tables},
        }
        ours = _ours(variant, weight if norm else None, options.get(source, {}))
        rival = _mlx_vlms_kernel if has_kernel else _stock
        stock = rival(spec, source, positions, tables)
        calls = {OURS: ours, "stock": normed(stock, weight) if norm else stock}
        # MLX compiles at the first call, and ropegen replays from the second.
        for call in [*calls.values()] * 2:
            mx.eval(call(q, k, 0))
        at = places(workload, spec.max_len)
        times = timed_rounds(calls, (q, k), at, chained, SECONDS_PER_PHASE, least=1)
        ratios = np.divide(times[OURS], times["stock"])
        if np.quantile(ratios, 0.25) > MARGIN:
            slower[phase] = float(np.median(ratios))
    return slower


def _places(variant: Any, spec: Spec, seq: int) -> tuple[mx.array, list[mx.array]]:
    """Positions and their tables, which a model makes once for all its layers."""
    positions = mx.broadcast_to(mx.arange(seq) % spec.max_len, (spec.axes, 1, seq))
    positions = positions if spec.axes > 1 else positions[0]
    tables = [spread(spec, table) for table in variant.cos_sin(positions)]
    mx.eval(positions, tables)
    return positions, tables


def _ours(variant: Any, weight: mx.array | None, options: dict[str, Any]) -> Call:
    if weight is None:
        return lambda q, k, at: variant.rope_qk(q, k, at, **options)
    return lambda q, k, at: variant.norm_rope_qk(
        q, k, weight, weight, EPS, at, **options
    )


def _stock(spec: Spec, source: str, _: mx.array, tables: list[mx.array]) -> Call:
    if source == "offset":
        rope = fast_rope(Oracle(spec))
        return lambda q, k, at: (rope(q, at), rope(k, at))
    helper = mx.compile(lambda x, *tables: table_helper(spec, x, *tables))
    return lambda q, k, _: (helper(q, *tables), helper(k, *tables))


def _mlx_vlms_kernel(
    spec: Spec, source: str, positions: mx.array, tables: list[mx.array]
) -> Call:
    """Through the functions that its models call. The angles do not bear on the time."""
    port = importlib.import_module("mlx_vlm.models.rope_utils")
    options = {
        "mrope_section": [spec.pairs, 0, 0],
        "style": (
            "sectioned_half_split" if spec.layout == "half" else "sectioned_even_odd"
        ),
    }
    if source != "tables":
        module = port.MRoPERotaryEmbedding(spec.rotary_dim, **options)
        return lambda q, k, _: module.apply_rotary(q, k, positions)
    by_axis = [mx.stack([table] * 3) for table in tables]
    mx.eval(by_axis)
    return lambda q, k, _: port.apply_multimodal_rotary_pos_emb(
        q, k, *by_axis, **options
    )
