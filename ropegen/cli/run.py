"""`ropegen run`: starts a program in this process, as Python would have."""

import functools
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from ropegen.cli.options import max_len_option, yarn_option
from ropegen.errors import InputError


class Handover(BaseException):
    """Carries a program out of click, which would answer its Ctrl-C and errors for it."""

    def __init__(self, start: Callable[[], object]) -> None:
        self.start = start


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--no-correct", is_flag=True, help="Keep each port's own rotation.")
@click.option("--no-fuse", is_flag=True, help="Only correct; fuse no attention block.")
@yarn_option
@max_len_option
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    program: str,
    arguments: tuple[str, ...],
    no_correct: bool,
    no_fuse: bool,
    **flags: Any,
) -> None:
    """Run PROGRAM, and correct and patch each model that it loads.

    PROGRAM is a Python script, a module, or an installed command such as
    mlx_lm.server. Everything after it is its own.
    """
    from ropegen.running.hooks import enable
    from ropegen.running.session import session

    try:
        enable(correct=not no_correct, fuse=not no_fuse, **flags)
    except ValueError as error:
        raise InputError(str(error)) from None
    # Finding a module imports its package, so the hooks come first.
    try:
        start = _find(program)
    except InputError:
        session.has_spoken = True  # No program ran, so the error is the last line.
        raise
    sys.argv[:] = [program, *arguments]
    raise Handover(start)


def _find(program: str) -> Callable[[], object]:
    from importlib.metadata import entry_points

    for command in entry_points(group="console_scripts", name=program):
        return lambda: sys.exit(command.load()())
    if os.path.isfile(program):
        path = Path(program).absolute()
        try:
            source = path.read_bytes()
        except OSError as error:
            raise InputError(f"{program}: {error.strerror}") from None
        sys.path.insert(0, str(path.resolve().parent))
        return functools.partial(_run_script, str(path), source)
    sys.path.insert(0, os.getcwd())
    if _is_module(program):
        return lambda: runpy.run_module(program, run_name="__main__", alter_sys=True)
    raise InputError(
        f"{program}: no such script, module or Python command in ropegen's environment; "
        "check the name, or install it there. A script needs no `python` before it"
    )


def _is_module(name: str) -> bool:
    if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
        return False
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def _run_script(path: str, source: bytes) -> None:
    # Unlike runpy's, this module stays for the threads and exit hooks that outlive it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path
    exec(compile(source, path, "exec"), vars(main))  # noqa: S102
