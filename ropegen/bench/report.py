"""Benchmark results as a table, as JSON and as a plot."""

import platform
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import mlx.core as mx
from rich.console import Console
from rich.table import Table

from ropegen.bench.contenders import FAST, FLOOR, OURS
from ropegen.bench.host import K_HEADS, Q_HEADS, HostCost
from ropegen.bench.measure import Result

_SUMMARY_LABELS = {
    "geomean_vs_fast_rope": f"Geometric mean over {FAST}",
    "geomean_vs_fastest_peer": "Geometric mean over the fastest peer",
    "worst_vs_fastest_peer": "Worst case over the fastest peer",
    "axial_geomean_vs_fastest_peer": "Axial cases, geometric mean over the fastest peer",
}


def device_name() -> str:
    name = mx.device_info().get("device_name") or platform.machine()
    kind = "GPU" if mx.default_device().type == mx.gpu else "CPU"
    return f"{kind} ({name}), MLX {mx.__version__}"  # type: ignore[attr-defined]


def summary(results: Sequence[Result]) -> dict[str, float]:
    """Axial cases stand apart, since `mx.fast.rope` cannot serve them."""
    text = [r for r in results if r.stock == FAST]
    axial = [r.speedup(r.fastest_peer) for r in results if r.stock != FAST]
    figures = {"axial_geomean_vs_fastest_peer": geometric_mean(axial)} if axial else {}
    if text:
        best = [r.speedup(r.fastest_peer) for r in text]
        figures["geomean_vs_fast_rope"] = geometric_mean(r.speedup(FAST) for r in text)
        figures["geomean_vs_fastest_peer"] = geometric_mean(best)
        figures["worst_vs_fastest_peer"] = min(best)
    return figures


def _print(
    left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    table = Table(*left, box=None, pad_edge=False)
    for heading in right:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    # Wide enough that no figure is ever cut short.
    Console(width=300).print(table)


def print_table(results: Sequence[Result]) -> None:
    rows = (
        [
            *(r.cell.variant, r.cell.entry, r.cell.workload.name, r.cell.dtype),
            r.fastest_peer,
            f"{r.microseconds[OURS]:.1f}",
            f"{r.speedup(r.stock):.2f}x",
            f"{r.speedup(r.fastest_peer):.2f}x",
            f"{1 / r.speedup(FLOOR):.2f}x",
            f"{r.errors[OURS]:.0e}",
            f"{r.errors[r.stock]:.0e}",
        ]
        for r in results
    )
    figures = ("us", "vs stock", "vs best", "of floor", "error", "stock's error")
    _print(("variant", "entry", "workload", "dtype", "best peer"), figures, rows)
    print(f"\n{len(results)} cases on {device_name()}.")
    for key, value in summary(results).items():
        print(f"{_SUMMARY_LABELS[key]}: {value:.2f}x")


def print_host_costs(name: str, costs: Sequence[HostCost]) -> None:
    print(
        f"\nIssuing one token of {name} to Metal, for {Q_HEADS} + {K_HEADS} heads. No kernel was run."
    )
    rows = (
        [
            *(cost.entry, cost.offset, f"{cost.microseconds:.2f}"),
            f"{cost.microseconds / cost.bare_microseconds:.2f}x",
            *map(str, (cost.launches, cost.bindings, cost.threads)),
        ]
        for cost in costs
    )
    figures = ("host us", "of a bare launch", "launches", "bindings", "threads")
    _print(("entry", "offset"), figures, rows)


def as_json(
    results: Sequence[Result], accuracy: dict[str, Any], costs: Sequence[HostCost]
) -> dict[str, Any]:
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
        "metal_host_costs": [asdict(cost) for cost in costs],
    }


def plot(results: Sequence[Result], accuracy: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    speed, error = figure.subplots(1, 2)
    figure.suptitle(device_name())
    rows = list(dict.fromkeys(result.cell.workload.name for result in results))
    for shift, label in [(-0.15, "stock"), (0.15, "the fastest peer")]:
        ratios = [r.speedup(r.stock if shift < 0 else r.fastest_peer) for r in results]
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
