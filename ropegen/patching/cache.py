"""Variants built on demand, and kept in the user's cache folder.

An entry is a generated folder, named for everything that went into it. It appears by
one rename, once it is verified, and holds a digest of the text that passed.
"""

import functools
import hashlib
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import mlx.core as mx
import platformdirs

from ropegen.config.project import Backend, Project
from ropegen.config.spec import Spec
from ropegen.emit.paths import PACKAGE, TEMPLATES
from ropegen.errors import InputError, VerificationError

_VARIANT = "cached"
_DIGEST_FILE = "verified"
_BUILDER = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve()"

# Entries are imported as this module's subpackages, so pickle finds them in any process.
__path__: list[str] = []


def cache_folder() -> Path:
    """The folder in ROPEGEN_CACHE, or else ropegen's among the user's caches."""
    folder = os.environ.get("ROPEGEN_CACHE") or platformdirs.user_cache_dir("ropegen")
    return Path(folder).expanduser().absolute()


def best_backend() -> str:
    """The fastest backend for the default device."""
    if mx.default_device().type == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def cached_variant(spec: Spec, backend: str | None = None) -> ModuleType:
    """The variant for `spec`, with code for `backend`, verified on this machine.

    Raises VerificationError if it cannot be built, and InputError if it cannot be kept.
    """
    backend = backend or best_backend()
    if backend not in get_args(Backend):
        raise ValueError(f"no backend {backend!r}; use mlx, cpu, metal or cuda")
    request = {
        "spec": spec.to_table(),
        "backends": [] if backend == "mlx" else [backend],
        "device": mx.default_device().type.name,
    }
    key = _key(request)
    if not _is_verified(cache_folder() / key):
        key = _build_elsewhere(request)
    return importlib.import_module(f"{__name__}.{key}.{_VARIANT}")


def _key(request: dict[str, Any]) -> str:
    # A pass on the host's emulator says nothing of a GPU that shares the home folder.
    machine = [platform.machine(), mx.metal.is_available(), mx.cuda.is_available()]
    versions = [mx.__version__, _source_digest()]  # type: ignore[attr-defined]
    inputs = json.dumps([request, machine, versions])
    return f"v{hashlib.sha256(inputs.encode()).hexdigest()[:24]}"


@functools.cache
def _source_digest() -> str:
    """Unlike the version number, this follows an install from git or a checkout."""
    return _digest({*PACKAGE.rglob("*.py"), *TEMPLATES.rglob("*.*")})


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        if path.suffix != ".pyc" and not path.name.startswith("."):
            digest.update(b"%s\0%s\0" % (os.fsencode(path.name), path.read_bytes()))
    return digest.hexdigest()


def _is_verified(entry: Path) -> bool:
    """False too for an entry that was edited, or that a cache cleaner has thinned."""
    try:
        return (entry / _DIGEST_FILE).read_bytes() == _digest(
            entry.glob("*.*")
        ).encode()
    except OSError:
        return False


class _EntryFinder:
    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, key = name.rpartition(".")
        if package != __name__ or not _is_verified(entry := cache_folder() / key):
            return None
        return importlib.util.spec_from_file_location(name, entry / "__init__.py")


sys.meta_path.append(_EntryFinder)


def _build_elsewhere(request: dict[str, Any]) -> str:
    """Build in another process, and return the entry's key.

    Verifying changes MLX's global state, and a faulty kernel may crash. Neither must
    reach the program, whose other threads may be serving requests.
    """
    done = subprocess.run(
        [sys.executable, "-c", _BUILDER, *map(str, sys.path)],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode == 0:
        return done.stdout.split()[-1]
    error = InputError if done.returncode == InputError.exit_code else VerificationError
    raise error(done.stderr.strip() or f"the build ended with status {done.returncode}")


def _serve() -> None:
    """The other process. It makes the key again, since ropegen may have been upgraded."""
    request = json.load(sys.stdin)
    mx.set_default_device(getattr(mx, request["device"]))
    key = _key(request)
    try:
        _build(cache_folder() / key, Spec(**request["spec"]), request["backends"])
    except (InputError, VerificationError) as error:
        print(error.message, file=sys.stderr)
        sys.exit(error.exit_code)
    print(key)


def _build(entry: Path, spec: Spec, backends: list[Backend]) -> None:
    from ropegen.emit.render import render_folder
    from ropegen.emit.writer import locked
    from ropegen.verify.variant import verify_variant

    cache = entry.parent
    scratch = cache / ".ropegen-building"
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(cache):
            if _is_verified(entry):
                return
            project = Project("the model", entry, tuple(backends), {_VARIANT: spec})
            files = render_folder(project, [_VARIANT])
            verify_variant(files, _VARIANT, backends, spec)
            for remains in (scratch, entry):
                shutil.rmtree(remains, ignore_errors=True)
            scratch.mkdir()
            for name, text in files.items():
                (scratch / name).write_bytes(text.encode())
            (scratch / _DIGEST_FILE).write_text(_digest(scratch.iterdir()))
            scratch.rename(entry)
    except OSError as error:
        raise InputError(
            f"{cache}: cannot write the cache: {error.strerror}; "
            "fix that, or set ROPEGEN_CACHE to another folder"
        ) from None
