"""What `build`, `verify` and `list` do, once their arguments are read."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ropegen import output
from ropegen.config import Project
from ropegen.errors import InputError, VerificationError
from ropegen.header import has_header
from ropegen.plan import file_names, plan_table, variant_of
from ropegen.render import describe, render_support, render_variant

if TYPE_CHECKING:
    from ropegen.verify.variant import Report


def _render(project: Project, names: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The text of the named variants and their support; and every file's name."""
    files = dict(render_support())
    for name in names:
        files |= render_variant(project, name)
    kept = [
        file for name in project.variants for file in file_names(name, project.backends)
    ]
    return files, [*render_support(), *kept]


def build(project: Project, names: Sequence[str], *, prune: bool, verify: bool) -> None:
    on_disk = output.read_folder(project.output)
    files, kept = _render(project, names)
    orphans = output.orphans(on_disk, kept)
    doomed = orphans if prune else []
    output.refuse_conflicts(project.output, on_disk, files, doomed)
    for name in names:
        spec = project.variants[name]
        if verify:
            from ropegen.verify.variant import verify_variant

            own = {file: files[file] for file in file_names(name, project.backends)}
            _announce(
                name,
                verify_variant(
                    {**render_support(), **own}, name, project.backends, spec
                ),
            )
        else:
            click.echo(f"{name}: {describe(spec)}; not verified (--no-verify)")
    changed = output.outdated(on_disk, files)
    output.write(project.output, files, doomed)
    click.echo(
        f"{project.output}: {len(changed)} written, {len(files) - len(changed)} unchanged"
    )
    for name in doomed:
        click.echo(f"deleted {project.output / name}")
    if orphans and not prune and not project.from_flags:
        click.echo(f"orphaned: {', '.join(orphans)}; --prune deletes them")


def check(project: Project, names: Sequence[str]) -> None:
    on_disk = output.read_folder(project.output)
    files, kept = _render(project, names)
    orphans = dict.fromkeys(output.orphans(on_disk, kept), "orphaned")
    problems = output.outdated(on_disk, files) | orphans
    if problems:
        lines = [
            f"  {state}: {project.output / name}" for name, state in problems.items()
        ]
        fix = "ropegen build --prune" if orphans else "ropegen build"
        raise VerificationError("\n".join([f"out of date; run `{fix}`", *lines]))
    click.echo(f"{project.output}: up to date")


def generated_variants(folder: Path) -> tuple[Mapping[str, str], list[str]]:
    """A generated folder's files, and the names of its variants."""
    on_disk = output.read_folder(folder)
    ours = (variant_of(file) for file, text in on_disk.items() if has_header(text))
    names = sorted({name for name in ours if name})
    if not names:
        raise InputError(
            f"{folder}: no generated variants; check the path, or run `ropegen build`"
        )
    if not has_header(on_disk.get(output.PACKAGE_FILE, "")):
        on_disk[output.PACKAGE_FILE] = ""  # The user's own code is not ours to run.
    return on_disk, names


def verify(folder: Path) -> None:
    files, names = generated_variants(folder)
    from ropegen.verify.variant import verify_variant

    failures = []
    for name in names:
        own = {f: text for f, text in files.items() if variant_of(f) in (name, None)}
        try:
            _announce(name, verify_variant(own, name))
        except VerificationError as error:
            failures.append(error.message)
    if failures:
        raise VerificationError("\n".join(failures))


def _announce(name: str, report: "Report") -> None:
    places = ", ".join(
        f"{backend} on {place}" for backend, place in report.places.items()
    )
    click.echo(
        f"{name}: {describe(report.spec)}; worst error {report.worst_error:.1e}; {places}"
    )


def list_variants(project: Project) -> None:
    on_disk = output.read_folder(project.output)
    width = max(map(len, project.variants))
    for name, spec in project.variants.items():
        files, _ = _render(project, [name])
        state = "stale" if output.outdated(on_disk, files) else "up to date"
        state = state if f"{name}.py" in on_disk else "missing"
        size = f"{plan_table(spec).stored_bytes / 1024:.1f} KiB table"
        click.echo(f"{name:{width}}  {size:>16}  {state:10}  {describe(spec)}")
