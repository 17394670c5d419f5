"""`ropegen add`. It imports what it needs when it runs, so that `--help` is quick."""

import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ropegen.cli.options import config_option, hide_torch, yarn_option
from ropegen.errors import InputError

if TYPE_CHECKING:
    from ropegen.models.checkpoint import Checkpoint, LayerGroup
    from ropegen.models.flags import Flags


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
@yarn_option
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
    help="Read the file for this port.  [default: the first that knows its type]",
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

    hide_torch()
    from ropegen.config import project as config
    from ropegen.models import variant_tables
    from ropegen.models.checkpoint import read_checkpoint
    from ropegen.models.flags import Flags
    from ropegen.models.specs.scalings import length_note

    overrides = Flags.checked(**flags)
    path = config_path or config.nearest_pyproject() or Path(config.PYPROJECT)
    checkpoint = read_checkpoint(model, overrides)
    groups = variant_tables.name_variants(name, checkpoint)
    specs = {variant: group.spec for variant, group in groups.items()}
    added = variant_tables.add_variants(path, specs, origin=checkpoint.source.name)
    for variant, group in groups.items():
        outcome = "added to" if variant in added else "already in"
        click.echo(f"{variant}: {outcome} {path} ({group.spec.describe()})")
        for line in _origin_lines(group, checkpoint):
            click.echo(f"  {line}")
    notes = checkpoint.notes + [length_note(group.spec) for group in groups.values()]
    for note in dict.fromkeys(filter(None, notes + _port_notes(checkpoint, overrides))):
        click.echo(f"note: {note}")
    if added:
        click.echo("Run `ropegen build` to generate the code.")


def _origin_lines(group: "LayerGroup", checkpoint: "Checkpoint") -> Iterator[str]:
    from ropegen.audit.findings import name_layers

    stated, defaults = [], []
    for name, origin in group.origins.items():
        if not origin.is_default:
            stated.append(f"{name} ({origin.key})")
        elif name != "scaling" or group.spec.scaling:
            defaults.append(name)
    if stated:
        yield f"stated: {', '.join(stated)}"
    if defaults:
        yield f"defaults of {checkpoint.library or 'ropegen'}: {', '.join(defaults)}"
    if 0 < len(group.layers) < (checkpoint.layer_count or 0):
        yield f"for {name_layers(set(group.layers))}"
    if (factor := group.softmax_factor) != 1:
        yield f"the model must also multiply its softmax scale by {factor:.6g}"


def _port_notes(checkpoint: "Checkpoint", flags: "Flags") -> list[str]:
    """How the port in use rotates otherwise."""
    from ropegen.audit.findings import examine
    from ropegen.models.quiet import quietly
    from ropegen.ports.libraries import LIBRARIES, UnknownType, title

    if flags.change_the_rotation or checkpoint.library in (None, "diffusers"):
        return []
    for library in [flags.library] if flags.library else LIBRARIES:
        with quietly(), suppress(UnknownType):
            keys = checkpoint.source.keys
            finding = examine(checkpoint, library, keys, is_length_given=True)
            return [
                f"{title(library)} differs at {fault.layers[0].path} in {fault}; "
                "`ropegen audit` says more"
                for fault in finding.faults
            ]
    return []
