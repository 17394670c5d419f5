"""Decides what a build writes and deletes, so that a folder stays one unit."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from ropegen.config.project import Backend, Project
from ropegen.emit.folder import Folder
from ropegen.emit.header import is_ours
from ropegen.emit.render import render_folder
from ropegen.errors import InputError

# Shared files are known by name, so that a user's copy of one is never deleted.
# When a release drops one, it goes here.
RETIRED_FILES = {
    "_casts.py",
    "_frozen.py",
    "_fusion.py",
    "_kernel_rules.py",
    "_layouts.py",
    "_norm.py",
    "_portable.py",
    "_rows.py",
    "_table.py",
}


@dataclass(frozen=True)
class Changes:
    # The variants to verify, each with the project that gave it.
    built: dict[str, Project]
    # Their files, and the shared files that the whole folder needs.
    files: dict[str, str]
    # Our files that nothing in the folder will use.
    unused: list[str]
    # The files of variants that the project does not give.
    orphans: list[str]
    # Why each of these orphaned variants cannot be built again.
    unreadable: dict[str, str]


def plan_changes(
    project: Project, names: Sequence[str], folder: Folder, prune: bool = False
) -> Changes:
    """For a build of `names`. With `prune`, the orphans are taken to be going."""
    others, unreadable = {}, {}
    built = dict.fromkeys(names, project)
    for name in folder.variants:
        if name in built or (prune and name not in project.variants):
            continue
        try:
            others[name] = folder.stored_project(name)
        except InputError as error:
            if name in project.variants:
                built[name] = project
            else:
                unreadable[name] = error.message

    def shared(backends: Iterable[Backend]) -> dict[str, str]:
        backends = tuple(dict.fromkeys(backends))
        return render_folder(dataclasses.replace(project, backends=backends), [])

    every_shared = shared(get_args(Backend))
    present = {f: text for f, text in every_shared.items() if f in folder.files}
    needed = shared(b for other in others.values() for b in other.backends)
    is_new_code = bool(folder.outdated(present | needed))
    for name, stored in list(others.items()):
        if is_new_code or not folder.is_one_build(name, stored.backends):
            del others[name]
            built[name] = project if name in project.variants else stored

    # What a user's copy needs is not known, so it keeps whatever is there.
    files = dict(present) if folder.copies else {}
    files |= shared(b for other in others.values() for b in other.backends)
    for name, source in built.items():
        files |= render_folder(source, [name])

    own = folder.variant_files
    unused = [
        file
        for file in sorted(every_shared.keys() | RETIRED_FILES)
        if file not in files and is_ours(file, folder.files.get(file, ""))
    ]
    unused += [
        file for file, name in own.items() if name in built and file not in files
    ]
    orphans = [
        file
        for file, name in own.items()
        if name not in project.variants and not folder.copies_that_use(file)
    ]
    return Changes(built, files, unused, orphans, unreadable)
