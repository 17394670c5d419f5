"""`ropegen audit`. It imports what it needs when it runs, so that `--help` is quick."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

import click

from ropegen.cli.options import hide_torch, max_len_option, yarn_option
from ropegen.errors import InputError


@click.command()
@click.argument("model")
@click.option(
    "--library",
    type=click.Choice(["mlx_lm", "mlx_vlm"]),
    help="Audit this library's port alone.  [default: each that is installed]",
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the findings in this file.",
)
@click.option(
    "--fix",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write a corrected model folder, and audit that.",
)
@yarn_option
@max_len_option
@click.option("--ignore", multiple=True, metavar="KEY", help="As in `ropegen add`.")
@click.option("--follow", multiple=True, metavar="KEY", help="As in `ropegen add`.")
def audit(model: str, json_path: Path | None, fix: Path | None, **given: Any) -> None:
    """Check that mlx-lm and mlx-vlm rotate a model as its checkpoint says.

    MODEL is a config.json, a model's or an adapter's folder, or a Hugging Face id. The
    exit status is 0 if they do, 1 if one does not, and 2 if nothing could be compared.
    """
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            "`ropegen audit` needs mlx-lm or mlx-vlm; install the one you use"
        )
    hide_torch()

    from ropegen.audit import report
    from ropegen.audit.fixing import write_fixed
    from ropegen.audit.verdicts import Audit
    from ropegen.models.flags import Flags

    flags = Flags.checked(**given)
    try:
        result = Audit.of(model, flags)
    except InputError as error:
        raise InputError(report.offering_only(report.FLAGS, error.message)) from None
    label = result.checkpoint.source.label
    if json_path and json_path.resolve() == Path(label).resolve():
        raise InputError(f"--json: {json_path} is the model's own file; name another")
    if fix and result.remedies:
        added = ", ".join(write_fixed(result, fix)) or "no keys"
        click.echo(f"Wrote {fix}, adding {added} to config.json. Its own audit:\n")
        model = str(fix)
        result = Audit.of(model, flags.model_copy(update={"yarn": None}))
    click.echo(report.report(result, model))
    if json_path:
        try:
            json_path.write_text(json.dumps(result.to_json(), indent=1))
        except OSError as error:
            raise InputError(f"--json: {json_path}: {error.strerror}") from None
    sys.exit(result.status)
