"""What a kernel call costs the host, and what it hands the GPU. No GPU is needed."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import mlx.core as mx

from ropegen.bench.copies import dispatch_count
from ropegen.verify.host.dispatch import metal_dispatch, with_metal_graphs
from ropegen.verify.host.emulator import uncompiled

Q_HEADS, K_HEADS = 32, 8
# As in a model, this many layers share each offset.
LAYERS, STEPS, ROUNDS = 32, 4, 41
OFFSETS: dict[str, Callable[[int], Any]] = {
    "int": int,
    "0-d array": mx.array,
    "vector": lambda offset: mx.array([offset]),
}

Timed = Callable[[Any], object]


@dataclass(frozen=True)
class HostCost:
    entry: str
    offset: str
    microseconds: float
    # Of MLX's own call of the same kernel with its arguments ready, and no checks.
    bare_microseconds: float
    # With the copies that MLX makes of an input.
    launches: int
    bindings: int
    threads: int


def host_costs(variant: Any) -> list[HostCost]:
    """For one token, of a variant whose `metal` backend has not been used yet."""
    pairs = itertools.product(_entries(variant).items(), OFFSETS)
    define, seen = mx.fast.metal_kernel, []

    def recording(**definition: Any) -> Any:
        def launch(**arguments: Any) -> Any:
            seen.append((definition, arguments))
            return define(**definition)(**arguments)  # type: ignore[operator]

        return launch

    def cost(entry: str, call: Timed, form: str) -> HostCost:
        offsets = [OFFSETS[form](step % variant.MAX_LEN) for step in range(STEPS)]
        once = functools.partial(call, offsets[0])
        with mock.patch.object(mx.fast, "metal_kernel", recording), uncompiled():
            with_metal_graphs(once)
        definition, arguments = seen[-1]
        kernel: Any = define(**definition)
        rivals = [call, lambda _: kernel(**arguments)]
        times = with_metal_graphs(lambda: _time(rivals, offsets))
        dispatch = metal_dispatch(definition, arguments)
        bindings = sum(p.is_buffer for p in dispatch.source.parameters)
        count, threads = dispatch_count(lambda: once), math.prod(dispatch.grid)
        return HostCost(entry, form, times[0], times[1], count, bindings, threads)

    return [cost(entry, call, form) for (entry, call), form in pairs]


def _entries(variant: Any) -> dict[str, Timed]:
    q, k = (
        mx.ones((1, n, 1, variant.HEAD_DIM), mx.bfloat16) for n in (Q_HEADS, K_HEADS)
    )
    w = mx.ones(variant.HEAD_DIM, mx.bfloat16)
    mx.eval(q, k, w)
    module, embedding = variant.RoPE(), variant.RotaryEmbedding()
    return {
        "rope_qk": lambda at: variant.rope_qk(q, k, at, backend="metal"),
        "norm_rope_qk": lambda at: variant.norm_rope_qk(
            q, k, w, w, 1e-6, at, backend="metal"
        ),
        "rope": lambda at: variant.rope(q, at, backend="metal"),
        "RoPE": lambda at: module(q, at, backend="metal"),
        "RotaryEmbedding": lambda at: embedding(q, k, at, backend="metal"),
    }


def _time(calls: list[Timed], offsets: list[Any]) -> list[float]:
    """Each call's median, in microseconds, from rounds in which they take turns."""
    steps = [offset for offset in offsets for _ in range(LAYERS)]
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            for offset in steps:
                call(offset)
            times.append((time.perf_counter() - start) / len(steps) * 1e6)
    return [statistics.median(times) for times in samples]
