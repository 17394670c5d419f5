"""Time and memory over long runs: `python tests/bench/overheads.py`."""

import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx

from ropegen.bench.matrix import SUITE
from ropegen.config.project import Project
from ropegen.emit.loader import scratch_package
from ropegen.emit.render import render_folder

NAME = "d128_long"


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
    project = Project("the suite", Path(), ("metal", "cuda", "cpu"), SUITE)
    with scratch_package(render_folder(project, [NAME])) as load:
        variant: Any = load(NAME)
        x = mx.random.normal((1, 2, 2000, 128))
        token = mx.contiguous(x[:, :, :1])
        mx.eval(variant.rope(x), variant.rope(token))
        long_run("decode step", lambda at: variant.rope(token, at), range(100_000))
        long_run(
            "distinct length",
            lambda n: variant.rope(x[:, :, :n], n),
            range(2000, 0, -1),
        )
        long_run(
            "distinct batch",
            lambda n: variant.rope(x[0, 0, :n, None], n),
            range(2000, 0, -1),
        )


if __name__ == "__main__":
    main()
