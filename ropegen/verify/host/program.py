"""Compiles kernel source for the host, with the system's C++ compiler."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ropegen.emit.paths import TEMPLATES
from ropegen.emit.render import ENVIRONMENT
from ropegen.errors import VerificationError
from ropegen.verify.host.dispatch import Source

HOST_HEADERS = TEMPLATES / "host"
# Metal is C++14. The traps need no run-time library, so they are always on.
_LANGUAGE_FLAGS = ("-std=c++14", "-w", "-I", str(HOST_HEADERS))
TRAP_FLAGS = (
    "-fsanitize=alignment,bounds,integer-divide-by-zero,signed-integer-overflow",
    "-fsanitize-undefined-trap-on-error",
)

_CRASHES = {
    signal.SIGALRM: "it did not finish",
    signal.SIGSEGV: "it read or wrote outside a buffer",
    signal.SIGBUS: "it read or wrote outside a buffer",
    signal.SIGILL: "it made a misaligned access, overran a local array or overflowed",
    signal.SIGTRAP: "it made a misaligned access, overran a local array or overflowed",
}


class KernelFault(Exception):
    """Kernel source that does not compile, or that misbehaves when it runs."""


def is_installed(compiler: str) -> bool:
    """A Mac without developer tools has stand-ins that open an install dialog."""
    path = shutil.which(compiler)
    if path and sys.platform == "darwin" and path.startswith("/usr/bin/"):
        tools = subprocess.run(["xcode-select", "-p"], capture_output=True, check=False)
        return tools.returncode == 0
    return bool(path)


def find_compiler(backend: str) -> list[str]:
    """The command that compiles for the host: `CXX`, or the system's compiler."""
    chosen = os.environ.get("CXX")
    for command in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if command and is_installed(command[0]):
            return [*command, *TRAP_FLAGS]
    raise VerificationError(
        f"cannot verify the {backend} backend: there is no {backend} GPU here and no C++ "
        f"compiler{f' at CXX={chosen}' if chosen else ''}. Install one (`apt install "
        f"g++`, or `xcode-select --install` on a Mac), or remove {backend!r} from "
        "`backends`, or pass --no-verify"
    )


class Program:
    """An executable that can run any of `sources`, which share a header.

    It compiles in the background.
    """

    def __init__(
        self,
        command: Sequence[str],
        backend: str,
        sources: Sequence[Source],
        path: Path,
    ) -> None:
        self.sources = list(sources)
        template = ENVIRONMENT.get_template("host/program.cpp.jinja")
        self._path, cpp = path, path.with_suffix(".cpp")
        cpp.write_text(
            template.render(backend=backend, sources=sources), encoding="utf-8"
        )
        with path.with_suffix(".log").open("wb") as log:
            self._compiler = subprocess.Popen(
                [*command, *_LANGUAGE_FLAGS, cpp, "-o", path], stdout=log, stderr=log
            )

    def wait(self) -> int:
        return self._compiler.wait()

    def run(self, request: bytes) -> bytes:
        if self.wait():
            log = self._path.with_suffix(".log").read_text("utf-8", "replace")
            errors = [line for line in log.splitlines() if "error" in line]
            reason = errors[0].partition("error")[2].lstrip(": ") if errors else log
            raise KernelFault(f"the kernel does not compile: {reason}")
        done = subprocess.run(
            [self._path], input=request, capture_output=True, check=False
        )
        if done.returncode:
            reason = done.stderr.decode(errors="replace")[:2000]
            crash = _CRASHES.get(-done.returncode, f"exit status {done.returncode}")  # type: ignore[call-overload]
            raise KernelFault(f"the kernel failed: {reason or crash}")
        return done.stdout
