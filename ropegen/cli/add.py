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
    from ropegen.models import editing, naming, source, variants
    from ropegen.models.flags import Flags
    from ropegen.models.request import Request

    overrides = Flags.checked(**flags)
    path = config_path or config.nearest_pyproject() or Path(config.PYPROJECT)
    found = source.load(model)
    request = Request(found.label, overrides, found.folder)
    by_layer_type = variants.read_specs(found.keys, request)
    specs = naming.name_variants(name, found.name, by_layer_type)
    added = editing.add_variants(path, specs, origin=found.name)
    for variant, spec in specs.items():
        outcome = "added to" if variant in added else "already in"
        click.echo(f"{variant}: {outcome} {path} ({spec.describe()})")
    for note in request.notes:
        click.echo(f"note: {note}")
    if added:
        click.echo("Run `ropegen build` to generate the code.")
