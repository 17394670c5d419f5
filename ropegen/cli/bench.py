"""The `ropegen bench` command."""

from pathlib import Path

import click

from ropegen.cli.options import config_option
from ropegen.errors import InputError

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
@click.option(
    "--model",
    metavar="MODEL",
    help="Time a whole mlx-lm model, stock beside patched: a folder or a Hugging Face id.",
)
@click.option(
    "--prompt-tokens",
    type=click.IntRange(1, 2**20),
    metavar="N",
    help="With --model.  [default: 512; on a CPU, 8]",
)
@click.option(
    "--decode-tokens",
    type=click.IntRange(1, 2**20),
    metavar="N",
    help="With --model.  [default: 64; on a CPU, 4]",
)
@click.option(
    "--rounds",
    # Fewer than 6 cannot give a 95% interval.
    type=click.IntRange(6, 1000),
    metavar="N",
    help="With --model.  [default: 20]",
)
def bench(
    names: tuple[str, ...],
    config_path: Path | None,
    suite: bool,
    full: bool,
    entries: tuple[str, ...],
    json_path: Path | None,
    plot_path: Path | None,
    model: str | None,
    **sizes: int | None,
) -> None:
    """Time the variants beside their peers, or a model, on the default device."""
    sizes = {key: size for key, size in sizes.items() if size}
    if model is not None:
        if names or config_path or suite or full or entries or plot_path:
            raise InputError(
                "--model times no variants, so it takes no NAME, --config, --suite, "
                "--full, --entry or --plot"
            )
        from ropegen.bench import model as whole_model
        from ropegen.bench.run import check_destinations

        check_destinations(json_path, None)
        whole_model.run(model, json_path, **sizes)
        return
    if sizes:
        raise InputError("--prompt-tokens, --decode-tokens and --rounds need --model")

    from ropegen.bench.matrix import SUITE
    from ropegen.config import project as config

    if suite or not (config_path or config.nearest_pyproject()):
        project = config.Project("the suite", Path(), ("metal", "cuda", "cpu"), SUITE)
    else:
        project = config.load(config_path)
    chosen = config.select(project.variants, names, project.source)

    from ropegen.bench.run import run

    run(project, chosen, entries or ENTRIES, full, json_path, plot_path)
