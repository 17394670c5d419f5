"""Makes a copy of a model's folder that shares nothing writable with it."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from ropegen.emit.writer import locked
from ropegen.errors import InputError

# Linux's request for a copy-on-write clone. Python names it from 3.12 on.
_FICLONE = 0x40049409


@contextlib.contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then becomes `target` by one rename."""
    place = target.resolve()
    if place == Path.cwd():
        raise InputError("--fix: that is the working folder; name a new one")
    # One name for every try, so that the next clears what a killed one has left.
    unfinished = place.with_name(f".{place.name}.unfinished")
    place.parent.mkdir(parents=True, exist_ok=True)
    with locked(place.parent):
        if place.exists() and any(place.iterdir()):
            raise InputError(
                f"--fix: {target} exists already; name a new or empty folder"
            )
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        try:
            yield unfinished
            unfinished.rename(place)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def copy_folder(folder: Path, target: Path, skipped: Collection[Path]) -> None:
    """Links become what they lead to. Hidden files, such as git's, are left out."""
    target.mkdir(exist_ok=True)
    # A link that leads back up would never end.
    skipped = {*skipped, folder.resolve(), target.resolve()}
    for path in folder.iterdir():
        if path.name.startswith(".") or path in skipped:
            continue
        if not path.is_dir():
            copy_file(path, target / path.name)
        elif path.resolve() not in skipped:
            copy_folder(path, target / path.name, skipped)


def copy_file(file: Path, target: Path) -> None:
    """A clone takes no room until either file is written to."""
    if file.is_file() and _cloned(file.resolve(), target):
        target.chmod(target.stat().st_mode | 0o200)  # A cache's files may be read-only.
    else:
        shutil.copyfile(file, target)


def _cloned(file: Path, target: Path) -> bool:
    if sys.platform == "darwin":
        clonefile = ctypes.CDLL(None).clonefile
        return bool(clonefile(os.fsencode(file), os.fsencode(target), 0) == 0)
    with file.open("rb") as old, target.open("wb") as new, contextlib.suppress(OSError):
        fcntl.ioctl(new, _FICLONE, old.fileno())
        return True
    return False
