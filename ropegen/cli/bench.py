"""The `ropegen bench` command."""

from pathlib import Path

import click

from ropegen.cli.options import config_option

ENTRIES = ("rope_qk", "RoPE", "norm_rope_qk", "RotaryEmbedding", "rope", "backward")


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@config_option
@click.option(
    "--suite",
    is_flag=True,
    help="Time a built-in range of variants, not the configured ones.",
)
@click.option(
    "--full", is_flag=True, help="Time every workload in every dtype. Takes minutes."
)
@click.option(
    "--entry",
    "entries",
    type=click.Choice(ENTRIES),
    multiple=True,
    help="Time only this entry point. Repeatable.",
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Save every figure.",
)
@click.option(
    "--plot",
    "plot_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Draw speed and error.",
)
def bench(
    names: tuple[str, ...],
    config_path: Path | None,
    suite: bool,
    full: bool,
    entries: tuple[str, ...],
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    """Time the variants beside their peers, on the default device."""
    from ropegen.bench.matrix import SUITE
    from ropegen.config import project as config

    if suite or not (config_path or config.nearest_pyproject()):
        project = config.Project("the suite", Path(), ("metal", "cuda", "cpu"), SUITE)
    else:
        project = config.load(config_path)
    chosen = config.select(project.variants, names, project.source)

    from ropegen.bench.run import run

    run(project, chosen, entries or ENTRIES, full, json_path, plot_path)
