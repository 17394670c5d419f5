"""`ropegen audit`. It imports what it needs when it runs, so that `--help` is quick."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ropegen.cli.options import hide_torch, max_len_option, yarn_option
from ropegen.errors import InputError

if TYPE_CHECKING:
    from ropegen.audit.verdicts import Audit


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
    help="Write a corrected copy of the model's folder, and audit that.",
)
@click.option(
    "--in-place",
    is_flag=True,
    help="Correct the model's own config.json, and keep the old one beside it.",
)
@yarn_option
@max_len_option
@click.option("--ignore", multiple=True, metavar="KEY", help="As in `ropegen add`.")
@click.option("--follow", multiple=True, metavar="KEY", help="As in `ropegen add`.")
def audit(
    model: str, json_path: Path | None, fix: Path | None, in_place: bool, **given: Any
) -> None:
    """Check that mlx-lm and mlx-vlm rotate a model as its checkpoint says.

    MODEL is a config.json, a model's or an adapter's folder, or a Hugging Face id. The
    exit status is 0 if they do, 1 if one does not, and 2 if nothing could be compared.
    """
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            "`ropegen audit` needs mlx-lm or mlx-vlm; install the one you use"
        )
    if fix and in_place:
        raise InputError(
            "--fix writes a copy, and --in-place does not; pass one of them"
        )
    hide_torch()

    from ropegen.audit import report
    from ropegen.audit.verdicts import Audit
    from ropegen.models.flags import Flags
    from ropegen.models.source import FILES

    flags = Flags.checked(**given)
    try:
        result = Audit.of(model, flags)
    except InputError as error:
        raise InputError(report.offering_only(report.FLAGS, error.message)) from None
    if json_path and (
        json_path.name in FILES
        or json_path.resolve() == Path(result.source.label).resolve()
    ):
        raise InputError(f"--json: {json_path} is a model's own file; name another")
    if (fix or in_place) and not result.remedies:
        click.echo("Wrote nothing, since no port could be compared.\n")
    elif fix or in_place:
        try:
            model = _mend(result, fix) or model
        except OSError as error:
            flag = "--fix" if fix else "--in-place"
            raise InputError(f"{flag}: {error}; nothing was changed") from None
        result = Audit.of(model, flags.model_copy(update={"yarn": None}))
    click.echo(report.report(result, model))
    if json_path:
        try:
            json_path.write_text(json.dumps(result.to_json(), indent=1))
        except OSError as error:
            raise InputError(f"--json: {json_path}: {error.strerror}") from None
    sys.exit(result.status)


def _mend(audit: "Audit", target: Path | None) -> str | None:
    """With no `target`, in place. Returns the model to audit next, if it is another."""
    from ropegen.audit import fixing
    from ropegen.audit.advice import command, program
    from ropegen.models.source import load_file

    source, (keys, changed) = audit.source, fixing.mended(audit)
    change = f"setting {', '.join(changed) or 'no keys'} in config.json"
    caches = " Make any saved prompt caches again." if changed else ""
    if target is None and not changed:
        click.echo(f"Left {source.file} as it is, since no key would help.\n")
    elif target is None:
        kept = fixing.write_in_place(source, keys)
        click.echo(f"Mended the model, {change}. The old file is {kept}.{caches}\n")
    else:
        folder = str(fixing.write_copy(source, keys, target))
        click.echo(f"Wrote {target}, {change}.{caches}\n")
        if source.adapter:
            remedy = next(iter(audit.remedies.values()))
            adapted = load_file(str(target)).adapted(load_file(folder))
            click.echo(
                "It holds the base model and the adapter. Load the two together:\n"
            )
            click.echo(f"{command(*program(remedy, adapted))}\n")
        return folder
    return None
