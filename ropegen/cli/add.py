"""`ropegen add`. It imports what it needs when it runs, so that `--help` is quick."""

import importlib.util
from pathlib import Path
from typing import Any

import click

from ropegen.cli.options import config_option
from ropegen.errors import InputError


@click.command()
@click.argument("model")
@config_option
@click.option("--name", help="The variant's name.  [default: from MODEL]")
@click.option(
    "--max-len",
    type=float,
    metavar="N",
    help="Positions to support.  [default: the model's context]",
)
@click.option(
    "--yarn",
    type=float,
    metavar="FACTOR",
    help="Extend a model that has no scaling to FACTOR times its context.",
)
@click.option(
    "--layout",
    type=click.Choice(["half", "interleaved"]),
    help="How columns pair up.  [default: the model type's]",
)
@click.option("--head-dim", type=float, metavar="N", help="Override the head's width.")
@click.option(
    "--rotary-dim", type=float, metavar="N", help="Override how many columns rotate."
)
@click.option("--base", type=float, help="Override the frequency base.")
@click.option(
    "--model-type",
    metavar="TYPE",
    help="Read the model as this transformers type or diffusers class.",
)
@click.option(
    "--part",
    metavar="KEY",
    help="Read this nested configuration.  [default: the text model]",
)
@click.option(
    "--text-only",
    is_flag=True,
    help="Leave out M-RoPE's axes, which text does not need.",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="KEY",
    help="Read the file without this key. Repeat it for more.",
)
@click.option(
    "--follow",
    multiple=True,
    metavar="KEY",
    help="Give this key its usual meaning, though no known code reads it. Repeatable.",
)
@click.option(
    "--library",
    type=click.Choice(["mlx_lm", "mlx_vlm"]),
    help="Ask this port alone how it reads the file.  [default: both]",
)
def add(model: str, config_path: Path | None, name: str | None, **flags: Any) -> None:
    """Add a model's variants to the configuration.

    MODEL is a config.json, a folder (a model's, a LoRA adapter's or a diffusers
    pipeline's) or a Hugging Face id.
    """
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            "`ropegen add` needs transformers; install ropegen's `hf` extra, ropegen[hf]"
        )

    from ropegen.config import project as config
    from ropegen.models import report, variant_tables
    from ropegen.models.checkpoint import read_checkpoint
    from ropegen.models.flags import Flags

    overrides = Flags.checked(**flags)
    path = config_path or config.nearest_pyproject() or Path(config.PYPROJECT)
    checkpoint = read_checkpoint(model, overrides)
    groups = variant_tables.name_variants(name, checkpoint)
    specs = {variant: group.spec for variant, group in groups.items()}
    added = variant_tables.add_variants(path, specs, origin=checkpoint.source.name)
    for variant, group in groups.items():
        outcome = "added to" if variant in added else "already in"
        click.echo(f"{variant}: {outcome} {path} ({group.spec.describe()})")
        for line in report.origin_lines(group, checkpoint):
            click.echo(f"  {line}")
    notes = checkpoint.notes
    if (
        checkpoint.library not in (None, "diffusers")
        and not overrides.change_the_rotation
    ):
        notes = [*notes, *report.port_notes(checkpoint)]
    for note in notes:
        click.echo(f"note: {note}")
    if added:
        click.echo("Run `ropegen build` to generate the code.")
