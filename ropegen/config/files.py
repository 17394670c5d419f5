"""Reading and replacing users' files."""

import os
import shutil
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
