"""What `build`, `verify` and `list` do, once their arguments are read."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ropegen.config.project import Project
from ropegen.emit import writer
from ropegen.emit.changes import Changes, plan_changes
from ropegen.emit.folder import PACKAGE_FILE
from ropegen.emit.plan import plan_table, variant_of
from ropegen.errors import InputError, VerificationError

if TYPE_CHECKING:
    from ropegen.verify.variant import Report


def build(project: Project, names: Sequence[str], *, prune: bool, verify: bool) -> None:
    done: dict[str, Project] = {}
    # Round again if another build wrote first: the folder may now hold other variants.
    while True:
        folder = writer.read_folder(project.output)
        changes = plan_changes(project, names, folder, prune)
        for reason in changes.unreadable.values():
            raise InputError(
                f"{reason}; restore the file, or build that variant again by name, "
                "or delete it with --prune"
            )
        doomed = changes.unused + (changes.orphans if prune else [])
        writer.refuse_conflicts(folder, changes.files, doomed)
        for name, source in changes.built.items():
            if done.get(name) != source:
                _vouch_for(name, changes, verify)
                done[name] = source
        if writer.write(folder, changes.files, doomed):
            break
    written = list(folder.outdated(changes.files))
    unchanged = len(changes.files) - len(written)
    click.echo(f"{folder.path}: {len(written)} written, {unchanged} unchanged")
    for file in doomed:
        click.echo(f"deleted {folder.path / file}")
    if changes.orphans and not prune and not project.from_flags:
        click.echo(f"orphaned: {', '.join(changes.orphans)}; --prune deletes them")
    for copy in sorted(
        {c for f in written + doomed for c in folder.copies_that_use(f)}
    ):
        click.echo(
            f"{folder.path / copy} is your own copy, so it was left as it is; files "
            "that it uses have changed, so make it again from the new ones"
        )


def _vouch_for(name: str, changes: Changes, verify: bool) -> None:
    source = changes.built[name]
    spec = source.variants[name]
    if verify:
        from ropegen.verify.variant import verify_variant

        _announce(name, verify_variant(changes.files, name, source.backends, spec))
    else:
        click.echo(f"{name}: {spec.describe()}; not verified (--no-verify)")


def check(project: Project, names: Sequence[str]) -> None:
    folder = writer.read_folder(project.output)
    changes = plan_changes(project, names, folder)
    problems = [
        *folder.outdated(changes.files).items(),
        *((file, "unused") for file in changes.unused + folder.leftovers),
        *((file, "orphaned") for file in changes.orphans),
    ]
    if problems:
        fix = "run `ropegen build`"
        if changes.orphans:
            fix += ", with --prune to delete the orphans"
        lines = [f"  {state}: {folder.path / file}" for file, state in problems]
        raise VerificationError("\n".join([f"out of date; {fix}", *lines]))
    click.echo(f"{folder.path}: up to date")


def verify(path: Path) -> None:
    folder = writer.read_folder(path)
    names = sorted(
        {v for f, v in folder.variant_files.items() if not folder.copies_that_use(f)}
    )
    if not names:
        raise InputError(
            f"{path}: no generated variants; check the path, or run `ropegen build`"
        )
    files = {PACKAGE_FILE: ""} | {
        file: text
        for file, text in folder.files.items()
        if not folder.is_users_package_file(file)  # It is not ours to run.
    }
    from ropegen.verify.variant import verify_variant

    for copy in folder.copies:
        click.echo(f"{path / copy}: your own copy; not verified")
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
    folder = writer.read_folder(project.output)
    changes = plan_changes(project, list(project.variants), folder)
    # None stands for the shared code, without which no variant is up to date.
    stale = {variant_of(file) for file in folder.outdated(changes.files)}
    stale |= {name for file in changes.unused if (name := variant_of(file))}
    present = folder.variants
    names = list(dict.fromkeys([*project.variants, *present]))
    width = max(map(len, names))
    for name in names:
        if name in changes.unreadable:
            click.echo(f"{name:{width}}  {changes.unreadable[name]} (orphaned)")
            continue
        is_configured = name in project.variants
        spec = (project if is_configured else folder.stored_project(name)).variants[
            name
        ]
        is_stale = name in changes.built and stale & {name, None}
        state = (
            "missing" if name not in present else "stale" if is_stale else "up to date"
        )
        size = f"{plan_table(spec).stored_bytes / 1024:.1f} KiB table"
        line = f"{name:{width}}  {size:>16}  {state:10}  {spec.describe()}"
        click.echo(line if is_configured else f"{line} (orphaned)")
