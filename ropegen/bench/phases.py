"""Finds where a fused call would slow a model down: in decoding, or in prefill."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.bench.axial import spread, table_helper
from ropegen.bench.contenders import OURS, Call, Where, fast_rope, normed
from ropegen.bench.matrix import DECODE, PREFILL
from ropegen.bench.measure import chained, places, text_inputs, timed_rounds
from ropegen.config.spec import Spec
from ropegen.verify.case import EPS
from ropegen.verify.oracle import Oracle

SECONDS_PER_PHASE = 0.6
# Ours is clearly slower if it loses by this factor in three rounds out of four.
MARGIN = 1.05


def time_phases(variant: Any, spec: Spec, source: str, norm: bool) -> dict[str, float]:
    """Our time over stock's, for each phase in which ours is clearly slower."""
    slower = {}
    for phase, workload in {"decode": DECODE, "prefill": PREFILL}.items():
        workload = replace(workload, seq=min(workload.seq, spec.position_limit))
        q, k, weight = text_inputs(workload, spec.head_dim, mx.bfloat16)
        ours, stock = _rivals(variant, spec, source, workload.seq, weight, norm)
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


def _rivals(
    variant: Any, spec: Spec, source: str, seq: int, weight: mx.array, norm: bool
) -> tuple[Call, Call]:
    """Our call, and stock's rotation. A model makes its tables once for all layers."""
    positions = mx.broadcast_to(mx.arange(seq) % spec.max_len, (spec.axes, 1, seq))
    positions = positions if spec.axes > 1 else positions[0]
    tables = [spread(spec, table) for table in variant.cos_sin(positions)]
    mx.eval(positions, tables)
    options: dict[str, Any] = {
        "positions": positions if source == "positions" else None,
        "cos_sin": tables if source == "tables" else None,
    }

    def ours(q: mx.array, k: mx.array, at: Where) -> Any:
        if norm:
            return variant.norm_rope_qk(q, k, weight, weight, EPS, at, **options)
        return variant.rope_qk(q, k, at, **options)

    if source == "offset":
        rope = fast_rope(Oracle(spec))
        return ours, lambda q, k, at: (rope(q, at), rope(k, at))
    helper = mx.compile(lambda x, *tables: table_helper(spec, x, *tables))
    return ours, lambda q, k, _: (helper(q, *tables), helper(k, *tables))
