"""The only writer of generated folders. It touches no file that is not ours."""

import contextlib
import fcntl
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ropegen.config.files import stage
from ropegen.emit.folder import Folder
from ropegen.emit.header import has_header, is_ours
from ropegen.emit.plan import KERNEL_SUFFIXES, variant_of
from ropegen.errors import InputError

SUFFIXES = {".py", *KERNEL_SUFFIXES.values()}
SCRATCH_PREFIX = ".ropegen-"


@contextlib.contextmanager
def _reporting(folder: Path, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{folder}: cannot {action} the output folder: {error.strerror}; "
            "fix that, or choose another `output` or --out"
        ) from None


def read_folder(path: Path) -> Folder:
    """The folder as it is between two builds."""
    with _reporting(path, "read"):
        if not path.exists():
            return Folder(path, {}, [])
        with locked(path):
            return _read(path)


def _read(folder: Path) -> Folder:
    paths = sorted(folder.iterdir())
    files = {
        path.name: path.read_text("utf-8-sig", "replace") if path.is_file() else ""
        for path in paths
        if path.suffix in SUFFIXES
    }
    leftovers = [
        path.name
        for path in paths
        if path.match(f"{SCRATCH_PREFIX}????????")
        and path.is_dir()
        and set(os.listdir(path)) <= {"new", "old"}
    ]
    return Folder(folder, files, leftovers)


def refuse_conflicts(folder: Folder, wanted: dict[str, str], doomed: list[str]) -> None:
    """Raise if a wanted file would land on one that we must not replace."""
    changing = {name.lower(): name for name in folder.outdated(wanted)}
    for existing, text in folder.files.items():
        name = changing.get(existing.lower())
        if name and not is_ours(existing, text):
            why = "is a renamed copy" if has_header(text) else "has no ropegen header"
            raise InputError(
                f"{folder.path / existing} {why}, so it will not be overwritten; "
                "move it, or rename the variant, or choose another output folder"
            )
        if name and name != existing and existing not in doomed:
            raise InputError(
                f"{folder.path / existing} and {name} differ only in case, so they are one "
                "file on a Mac; pass --prune to delete the old one, or rename the variant"
            )


def write(folder: Folder, wanted: dict[str, str], doomed: list[str]) -> bool:
    """Write what has changed and delete `doomed`: all of that, or else none of it.

    False, with nothing done, if the folder has changed since it was read.
    """
    with _reporting(folder.path, "write"):
        folder.path.mkdir(parents=True, exist_ok=True)
        with locked(folder.path):
            now = _read(folder.path)
            if now.files != folder.files:
                return False
            for name in now.leftovers:
                shutil.rmtree(folder.path / name)
            # Shared code goes last, so the next build redoes whatever a killed one left.
            names = sorted(folder.outdated(wanted), key=lambda n: not variant_of(n))
            if names or doomed:
                _replace(folder.path, {name: wanted[name] for name in names}, doomed)
    return True


def _replace(folder: Path, changed: Mapping[str, str], doomed: list[str]) -> None:
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        for name in [*doomed, *changed]:
            if (folder / name).exists():
                shutil.copy2(folder / name, old / name)
        for name, text in changed.items():
            _stage(new / name, text, previous=old / name)
        with _uninterrupted():
            touched = []
            try:
                for name in doomed:
                    (folder / name).unlink()
                    touched.append(name)
                for name in changed:
                    os.replace(new / name, folder / name)
                    touched.append(name)
            except BaseException:
                for name in reversed(touched):
                    if (old / name).exists():
                        os.rename(old / name, folder / name)
                    else:
                        (folder / name).unlink()
                raise


def _stage(path: Path, text: str, previous: Path) -> None:
    stage(path, text.encode(), previous)
    if previous.exists():
        # Python trusts old bytecode if the size and the second of change both match.
        second = int(previous.stat().st_mtime)
        if int(path.stat().st_mtime) <= second:
            os.utime(path, (second + 1, second + 1))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, which leaves no lock file in the user's repository."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and termination until the block is over."""
    held: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {n: signal.signal(n, lambda n, _: held.append(n)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for caught in held:
            signal.raise_signal(caught)
