"""The only writer of generated folders. It touches no file that lacks our header."""

import contextlib
import fcntl
import os
import shutil
import signal
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ropegen.config.files import stage
from ropegen.emit.header import has_header
from ropegen.emit.plan import KERNEL_SUFFIXES
from ropegen.errors import InputError

SUFFIXES = {".py", *KERNEL_SUFFIXES.values()}
# A folder that is a package already keeps its own.
PACKAGE_FILE = "__init__.py"


@contextlib.contextmanager
def _reporting(folder: Path, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{folder}: cannot {action} the output folder: {error.strerror}; "
            "fix that, or choose another `output` or --out"
        ) from None


def read_folder(folder: Path) -> dict[str, str]:
    """Every source file in the folder, by name, with line ends and any BOM undone."""
    with _reporting(folder, "read"):
        paths = sorted(folder.iterdir()) if folder.exists() else []
        return {
            path.name: path.read_text("utf-8-sig", "replace") if path.is_file() else ""
            for path in paths
            if path.suffix in SUFFIXES
        }


def outdated(on_disk: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    """The wanted files that need writing, each as "missing" or "stale"."""
    return {
        name: "stale" if name in on_disk else "missing"
        for name, text in wanted.items()
        if on_disk.get(name) != text and not _is_users_package_file(name, on_disk)
    }


def _is_users_package_file(name: str, on_disk: Mapping[str, str]) -> bool:
    return name == PACKAGE_FILE and name in on_disk and not has_header(on_disk[name])


def orphans(on_disk: Mapping[str, str], kept: Iterable[str]) -> list[str]:
    """Our files that the configuration no longer gives."""
    return sorted(
        name for name in on_disk.keys() - set(kept) if has_header(on_disk[name])
    )


def refuse_conflicts(
    folder: Path,
    on_disk: Mapping[str, str],
    wanted: Mapping[str, str],
    doomed: list[str],
) -> None:
    """Raise if a wanted file would land on one that we must not replace."""
    changing = {name.lower(): name for name in outdated(on_disk, wanted)}
    for existing, text in on_disk.items():
        name = changing.get(existing.lower())
        if name and not has_header(text):
            raise InputError(
                f"{folder / existing} has no ropegen header, so it will not be overwritten; "
                "move it, or rename the variant, or choose another output folder"
            )
        if name and name != existing and existing not in doomed:
            raise InputError(
                f"{folder / existing} and {name} differ only in case, so they are one "
                "file on a Mac; pass --prune to delete the old one, or rename the variant"
            )


def write(folder: Path, wanted: Mapping[str, str], doomed: list[str]) -> None:
    """Write what has changed and delete `doomed`: all of that, or else none of it."""
    with _reporting(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            # Read again: another build may have finished since this one looked.
            on_disk = read_folder(folder)
            refuse_conflicts(folder, on_disk, wanted, doomed)
            changed = {name: wanted[name] for name in outdated(on_disk, wanted)}
            doomed = [name for name in doomed if has_header(on_disk.get(name, ""))]
            if changed or doomed:
                _replace(folder, changed, doomed)


def _replace(folder: Path, changed: Mapping[str, str], doomed: list[str]) -> None:
    with tempfile.TemporaryDirectory(prefix=".ropegen-", dir=folder) as scratch:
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
