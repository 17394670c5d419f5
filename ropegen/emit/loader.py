"""Imports generated text as a throwaway package."""

import contextlib
import importlib
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType


@contextlib.contextmanager
def scratch_package(files: Mapping[str, str]) -> Iterator[Callable[[str], ModuleType]]:
    """Yields a function that imports one of `files` by its module name.

    The copy keeps stale bytecode out of the result, and new bytecode out of the folder.
    """
    package = f"_ropegen_{uuid.uuid4().hex}"
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, package)
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        sys.path.append(root)
        try:
            yield lambda name: importlib.import_module(f"{package}.{name}")
        finally:
            sys.path.remove(root)
            for name in [name for name in sys.modules if name.startswith(package)]:
                del sys.modules[name]
