"""What `build`, `verify` and `list` do, once their arguments are read."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ropegen.config.project import Project
from ropegen.emit import writer
from ropegen.emit.header import has_header
from ropegen.emit.plan import file_names, plan_table, variant_of
from ropegen.emit.render import render_folder, render_support
from ropegen.errors import InputError, VerificationError

if TYPE_CHECKING:
    from ropegen.verify.variant import Report


def _orphans(project: Project, on_disk: Mapping[str, str]) -> list[str]:
    own = (file_names(name, project.backends) for name in project.variants)
    return writer.orphans(on_disk, itertools.chain(render_support(), *own))


def build(project: Project, names: Sequence[str], *, prune: bool, verify: bool) -> None:
    on_disk = writer.read_folder(project.output)
    files = render_folder(project, names)
    orphans = _orphans(project, on_disk)
    doomed = orphans if prune else []
    writer.refuse_conflicts(project.output, on_disk, files, doomed)
    for name in names:
        spec = project.variants[name]
        if verify:
            from ropegen.verify.variant import verify_variant

            _announce(name, verify_variant(files, name, project.backends, spec))
        else:
            click.echo(f"{name}: {spec.describe()}; not verified (--no-verify)")
    changed = writer.outdated(on_disk, files)
    writer.write(project.output, files, doomed)
    click.echo(
        f"{project.output}: {len(changed)} written, {len(files) - len(changed)} unchanged"
    )
    for name in doomed:
        click.echo(f"deleted {project.output / name}")
    if orphans and not prune and not project.from_flags:
        click.echo(f"orphaned: {', '.join(orphans)}; --prune deletes them")


def check(project: Project, names: Sequence[str]) -> None:
    on_disk = writer.read_folder(project.output)
    files = render_folder(project, names)
    orphans = dict.fromkeys(_orphans(project, on_disk), "orphaned")
    problems = writer.outdated(on_disk, files) | orphans
    if problems:
        lines = [
            f"  {state}: {project.output / name}" for name, state in problems.items()
        ]
        fix = "ropegen build --prune" if orphans else "ropegen build"
        raise VerificationError("\n".join([f"out of date; run `{fix}`", *lines]))
    click.echo(f"{project.output}: up to date")


def generated_variants(folder: Path) -> tuple[Mapping[str, str], list[str]]:
    """A generated folder's files, and the names of its variants."""
    on_disk = writer.read_folder(folder)
    ours = (variant_of(file) for file, text in on_disk.items() if has_header(text))
    names = sorted({name for name in ours if name})
    if not names:
        raise InputError(
            f"{folder}: no generated variants; check the path, or run `ropegen build`"
        )
    if not has_header(on_disk.get(writer.PACKAGE_FILE, "")):
        on_disk[writer.PACKAGE_FILE] = ""  # The user's own code is not ours to run.
    return on_disk, names


def verify(folder: Path) -> None:
    files, names = generated_variants(folder)
    from ropegen.verify.variant import verify_variant

    failures = []
    for name in names:
        try:
            _announce(name, verify_variant(files, name))
        except VerificationError as error:
            failures.append(error.message)
    if failures:
        raise VerificationError("\n".join(failures))


def _announce(name: str, report: "Report") -> None:
    places = ", ".join(
        f"{backend} on {place}" for backend, place in report.places.items()
    )
    click.echo(
        f"{name}: {report.spec.describe()}; worst error {report.worst_error:.1e}; {places}"
    )


def list_variants(project: Project) -> None:
    on_disk = writer.read_folder(project.output)
    width = max(map(len, project.variants))
    for name, spec in project.variants.items():
        files = render_folder(project, [name])
        state = "stale" if writer.outdated(on_disk, files) else "up to date"
        state = state if f"{name}.py" in on_disk else "missing"
        size = f"{plan_table(spec).stored_bytes / 1024:.1f} KiB table"
        click.echo(f"{name:{width}}  {size:>16}  {state:10}  {spec.describe()}")
