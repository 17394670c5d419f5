"""Runs the benchmark from start to finish."""

import dataclasses
import importlib.util
import json
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import track

from ropegen.bench import report
from ropegen.bench.host import host_costs
from ropegen.bench.matrix import cells
from ropegen.bench.measure import Result, errors_by_position, measure
from ropegen.config.project import Project
from ropegen.emit.loader import scratch_package
from ropegen.emit.render import render_folder
from ropegen.errors import InputError

# A first run on a CPU spends most of this waiting for MLX to compile its loops.
QUICK_SECONDS = 40


def run(
    project: Project,
    names: Sequence[str],
    entries: tuple[str, ...],
    full: bool,
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    check_destinations(json_path, plot_path)
    specs = {name: project.variants[name] for name in names}
    with scratch_package(render_folder(project, names)) as load:
        chosen = cells(specs, entries, full)
        if not chosen:
            raise InputError(
                "no workload fits these variants and entry points; drop --entry"
            )
        label = f"Timing on {report.device_name()}"
        # Redrawn only between cases, so that drawing does not disturb a timing.
        progress = track(
            chosen, label, console=Console(stderr=True), auto_refresh=False
        )
        deadline = time.monotonic() + QUICK_SECONDS
        results: list[Result] = []
        for cell in progress:
            if results and not full and time.monotonic() > deadline:
                print(
                    f"Stopped after {len(results)} of {len(chosen)} cases, to stay under a minute."
                )
                break
            results.append(measure(cell, load(cell.variant), specs[cell.variant]))
        name = max(names, key=lambda name: specs[name].max_len)
        accuracy = {
            "variant": name,
            "curves": errors_by_position(load(name), specs[name]),
        }
    with_metal = dataclasses.replace(project, backends=("metal",))
    with scratch_package(render_folder(with_metal, [name])) as load:
        costs = host_costs(load(name))
    report.print_table(results)
    report.print_host_costs(name, costs)
    try:
        if json_path:
            json_path.write_text(
                json.dumps(report.as_json(results, accuracy, costs), indent=1)
            )
        if plot_path:
            report.plot(results, accuracy, plot_path)
    except OSError as error:
        raise InputError(
            f"{error.filename}: {error.strerror}; choose another file"
        ) from None


def check_destinations(json_path: Path | None, plot_path: Path | None) -> None:
    """Refuse now what would otherwise fail after minutes of timing."""
    for path in filter(None, (json_path, plot_path)):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{path}: give a file name in a folder that exists")
    if plot_path and plot_path.suffix not in (".png", ".svg", ".pdf"):
        raise InputError(
            f"{plot_path}: --plot needs a name ending in .png, .svg or .pdf"
        )
    if plot_path and not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib; install ropegen's `plot` extra")
