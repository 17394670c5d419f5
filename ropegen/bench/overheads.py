"""Costs that the main benchmark does not show: `python -m ropegen.bench.overheads`."""

import functools
import resource
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx

from ropegen.bench.matrix import SUITE
from ropegen.config.project import Project
from ropegen.emit.loader import scratch_package
from ropegen.emit.render import render_folder
from ropegen.verify.host.dispatch import record_graph

NAME = "d128_long"


def kernel_call_cost(variant: Any) -> None:
    """The Python time to add one launch to the graph. No kernel runs."""
    q, k, weight = mx.ones((1, 32, 1, 128)), mx.ones((1, 8, 1, 128)), mx.ones(128)
    mx.eval(q, k, weight)
    calls = {
        "rope_qk": functools.partial(variant.rope_qk, q, k),
        "norm_rope_qk": functools.partial(
            variant.norm_rope_qk, q, k, weight, weight, 1e-6
        ),
    }

    def measure(unused: mx.array) -> mx.array:
        for name, call in calls.items():
            offsets = iter(range(variant.MAX_LEN))
            timer = timeit.Timer(functools.partial(_call_at_next, call, offsets))
            seconds = statistics.median(timer.repeat(15, 1000)) / 1000
            print(f"issuing {name} to Metal, at a new offset: {seconds * 1e6:.1f} us")
        return unused

    # While it exports, MLX accepts a Metal kernel even where there is no GPU.
    record_graph(measure, q)


def _call_at_next(call: Callable[..., Any], offsets: Any) -> None:
    call(next(offsets), backend="metal")


def long_run(label: str, step: Callable[[int], Any], values: Iterable[int]) -> None:
    """Time per step and memory, for each fifth of a run."""
    steps = list(values)
    fifth = len(steps) // 5
    for start in range(0, 5 * fifth, fifth):
        began = time.perf_counter()
        for value in steps[start : start + fifth]:
            mx.eval(step(value))
        each = (time.perf_counter() - began) / fifth * 1e6
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak_mb = peak / (1e6 if sys.platform == "darwin" else 1e3)
        print(
            f"{label} {start + fifth}: {each:.0f} us a step, "
            f"{mx.get_active_memory() / 1e6:.1f} MB of arrays, peak process {peak_mb:.0f} MB"
        )


def main() -> None:
    project = Project("the suite", Path(), ("metal",), SUITE)
    with scratch_package(render_folder(project, [NAME])) as load:
        variant: Any = load(NAME)
        kernel_call_cost(variant)
        x = mx.random.normal((1, 2, 2000, 128))
        token = mx.contiguous(x[:, :, :1])
        mx.eval(variant.rope(x), variant.rope(token))
        long_run("decode step", lambda at: variant.rope(token, at), range(100_000))
        long_run(
            "distinct length",
            lambda n: variant.rope(x[:, :, :n], n),
            range(2000, 0, -1),
        )


if __name__ == "__main__":
    main()
