"""Benchmark results as a table, as JSON and as a plot."""

import platform
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from rich.console import Console
from rich.table import Table

from ropegen.bench.contenders import FAST, FLOOR, OURS
from ropegen.bench.measure import Result


def device_name() -> str:
    name = mx.device_info().get("device_name") or platform.machine()
    kind = "GPU" if mx.default_device().type == mx.gpu else "CPU"
    return f"{kind} ({name}), MLX {mx.__version__}"  # type: ignore[attr-defined]


def summary(results: Sequence[Result]) -> dict[str, float]:
    fast = [result.speedup(FAST) for result in results]
    best = [result.speedup(result.fastest_peer) for result in results]
    return {
        "geomean_vs_fast_rope": statistics.geometric_mean(fast),
        "geomean_vs_fastest_peer": statistics.geometric_mean(best),
        "worst_vs_fastest_peer": min(best),
    }


def print_table(results: Sequence[Result]) -> None:
    table = Table("variant", "entry", "workload", "dtype", box=None, pad_edge=False)
    for heading in ("us", "vs fast", "vs best", "of floor", "error", "fast's error"):
        table.add_column(heading, justify="right")
    table.add_column("best peer")
    for result in results:
        cell = result.cell
        table.add_row(
            *(cell.variant, cell.entry, cell.workload.name, cell.dtype),
            f"{result.microseconds[OURS]:.1f}",
            f"{result.speedup(FAST):.2f}x",
            f"{result.speedup(result.fastest_peer):.2f}x",
            f"{1 / result.speedup(FLOOR):.2f}x",
            f"{result.errors[OURS]:.0e}",
            f"{result.errors[FAST]:.0e}",
            result.fastest_peer,
        )
    # Wide enough that no figure is ever cut short.
    Console(width=300).print(table)
    fast, best, worst = summary(results).values()
    print(
        f"\n{len(results)} cases on {device_name()}. Geometric mean: {fast:.2f}x {FAST}, "
        f"{best:.2f}x the fastest peer. Worst case: {worst:.2f}x the fastest peer."
    )


def as_json(results: Sequence[Result], accuracy: dict[str, Any]) -> dict[str, Any]:
    cases = [
        {
            "variant": result.cell.variant,
            "entry": result.cell.entry,
            "workload": result.cell.workload.name,
            "dtype": result.cell.dtype,
            "median_microseconds": result.microseconds,
            "worst_error": result.errors,
        }
        for result in results
    ]
    return {
        "device": device_name(),
        **summary(results),
        "cases": cases,
        "accuracy": accuracy,
    }


def plot(results: Sequence[Result], accuracy: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    speed, error = figure.subplots(1, 2)
    figure.suptitle(device_name())
    rows = list(dict.fromkeys(result.cell.workload.name for result in results))
    for shift, label in [(-0.15, FAST), (0.15, "the fastest peer")]:
        ratios = [r.speedup(FAST if label == FAST else r.fastest_peer) for r in results]
        heights = [rows.index(r.cell.workload.name) + shift for r in results]
        speed.scatter(ratios, heights, s=14, alpha=0.7, label=f"over {label}")
    speed.axvline(1, color="grey", linewidth=1)
    speed.set_xscale("log", base=2)
    speed.xaxis.set_major_formatter("{x:g}x")
    speed.set_yticks(range(len(rows)), rows)
    speed.invert_yaxis()
    speed.set(title="Speed-up, a dot for each case")
    speed.legend(
        loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=2, frameon=False
    )

    curves = dict(accuracy["curves"])
    positions = curves.pop("position")
    for (name, errors), colour in zip(curves.items(), ["C2", "C0", "C3"], strict=True):
        error.loglog(positions, errors, label=name, color=colour)
    error.set(title=f"Worst float32 error, {accuracy['variant']}", xlabel="position")
    error.legend(frameon=False)
    figure.savefig(path, dpi=110)
