"""Reading and replacing users' files."""

import os
import shutil
import tempfile
from pathlib import Path

from ropegen.errors import InputError

MAX_INPUT_BYTES = 16_000_000


def read_input(path: Path) -> bytes:
    """A configuration or `config.json`, refused if it is past the size limit."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from None
    if len(data) > MAX_INPUT_BYTES:
        raise InputError(
            f"{path}: larger than the 16 MB limit; check that it is the right file"
        )
    return data


def stage(path: Path, data: bytes, previous: Path) -> None:
    """Write, right through to the disk, a file that is to replace `previous`."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if previous.exists():
        shutil.copymode(previous, path)


def replace_file(target: Path, data: bytes, like: Path) -> None:
    """Swap the whole file at once, so that a full disk or Ctrl-C leaves the old one."""
    with tempfile.TemporaryDirectory(prefix=".ropegen-", dir=target.parent) as folder:
        staged = Path(folder, target.name)
        stage(staged, data, previous=like)
        os.replace(staged, target)
