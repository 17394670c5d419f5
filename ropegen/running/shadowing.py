"""Keeps a script's neighbours, such as a secrets.py, out of ropegen's own imports."""

import contextlib
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator


@contextlib.contextmanager
def standard_library_first() -> Iterator[None]:
    """Does nothing unless the script's folder holds a namesake of a standard module."""
    folder = sys.path[0]
    names = {module.name for module in pkgutil.iter_modules([folder or "."])}
    names &= sys.stdlib_module_names
    if not names or folder == sysconfig.get_path("stdlib"):
        yield
        return
    theirs = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
    path = list(sys.path)
    sys.path[:] = [entry for entry in path if entry != folder]
    try:
        yield
    finally:
        sys.path[:] = path
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(theirs)
