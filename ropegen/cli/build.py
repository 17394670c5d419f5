"""`ropegen build`, `verify` and `list`."""

from pathlib import Path
from typing import Any

import click

from ropegen.cli.options import config_option
from ropegen.errors import InputError


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@config_option
@click.option(
    "--check", is_flag=True, help="Write nothing; exit 1 if a file is out of date."
)
@click.option(
    "--prune", is_flag=True, help="Also delete generated files that nothing gives."
)
@click.option("--no-verify", is_flag=True, help="Skip verification.")
@click.option(
    "--head-dim",
    type=float,
    multiple=True,
    metavar="N",
    help="Build from flags, with no configuration. Repeatable.",
)
@click.option(
    "--max-len",
    type=float,
    multiple=True,
    metavar="N",
    help="Positions to specialise for. Repeatable.",
)
@click.option("--base", type=float, help="The frequency base.  [default: 10000]")
@click.option(
    "--layout",
    type=click.Choice(["half", "interleaved"]),
    help="How columns pair up.  [default: half]",
)
@click.option(
    "--rotary-dim", type=float, metavar="N", help="Columns that rotate.  [default: all]"
)
@click.option(
    "--name", help="Name a single variant.  [default: rope_d<head dim>_l<max len>]"
)
@click.option(
    "--backend",
    type=click.Choice(["metal", "cuda", "cpu", "mlx", "none"]),
    multiple=True,
    metavar="[metal|cuda|cpu|mlx]",
    help="Emit code for this; mlx is always there. Repeatable.  [default: metal, cpu]",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The output folder.  [default: generated, or the configuration's]",
)
def build(
    names: tuple[str, ...],
    config_path: Path | None,
    check: bool,
    prune: bool,
    no_verify: bool,
    out: Path | None,
    **flags: Any,
) -> None:
    """Render the variants, verify them, then write them."""
    import dataclasses

    from ropegen.config import project as config
    from ropegen.config.schema import spell

    if check and prune:
        raise InputError(
            "--check writes nothing, so it cannot --prune; drop one of them"
        )
    given = {key: value for key, value in flags.items() if value not in (None, ())}
    if given and config_path:
        flag = spell(next(iter(given)))
        raise InputError(f"{flag} builds without a configuration; drop it or --config")
    if given:
        project = config.from_flags(
            flags["head_dim"],
            flags["max_len"],
            {
                key: given[key]
                for key in ("base", "layout", "rotary_dim")
                if key in given
            },
            flags["name"],
            flags["backend"],
        )
    else:
        project = config.load(config_path)
    project = dataclasses.replace(project, output=out or project.output)
    chosen = config.select(project.variants, names, project.source)

    from ropegen.cli import folders

    if check:
        folders.check(project, chosen)
    else:
        folders.build(project, chosen, prune=prune, verify=not no_verify)


@click.command()
@click.argument(
    "folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path)
)
@config_option
def verify(folder: Path | None, config_path: Path | None) -> None:
    """Run a generated folder's files, as they are, against the references."""
    from ropegen.cli import folders
    from ropegen.config import project as config

    folders.verify(folder or config.output_folder(config_path))


@click.command("list")
@config_option
def list_variants(config_path: Path | None) -> None:
    """Show the variants, their table sizes, and whether each is up to date."""
    from ropegen.cli import folders
    from ropegen.config import project as config

    folders.list_variants(config.load(config_path))
