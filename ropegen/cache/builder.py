"""The child process, which makes one entry of the cache."""

import json
import shutil
import sys
from pathlib import Path

import mlx.core as mx

from ropegen.bench.phases import time_phases
from ropegen.cache import best_backend, entries
from ropegen.cache.entries import VARIANT, Request
from ropegen.config.project import Project
from ropegen.emit.loader import scratch_package
from ropegen.emit.render import render_folder
from ropegen.emit.writer import locked
from ropegen.errors import InputError, VerificationError
from ropegen.verify.forms import Form
from ropegen.verify.variant import verify_variant


def main() -> None:
    """Reads a request, and prints its entry's key, which an upgrade may have changed."""
    request = Request(**json.load(sys.stdin))
    mx.set_default_device(getattr(mx, request.device))
    folder = entries.cache_folder()
    entry = folder / request.key()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # One build at a time, which also keeps them from disturbing each other's timing.
        with locked(folder):
            if not entries.is_verified(entry):
                _build(entry, request)
    except OSError as error:
        print(
            f"{folder}: cannot write the cache: {error.strerror}; "
            "fix that, or set ROPEGEN_CACHE to another folder",
            file=sys.stderr,
        )
        sys.exit(InputError.exit_code)
    except (InputError, VerificationError) as error:
        sys.exit(error.message)
    print(entry.name)


def _verified_files(request: Request) -> dict[str, str]:
    spec, backends = request.spec, (
        () if request.backend == "mlx" else (request.backend,)
    )
    project = Project("the model", Path(), backends, {VARIANT: spec})
    files = render_folder(project, [VARIANT])
    forms = [Form(request.source, has_norm) for has_norm in {False, request.norm}]
    verify_variant(files, VARIANT, backends, spec, forms=forms)
    slower = {}
    if request.backend == best_backend():
        with scratch_package(files) as load:
            form = request.source, request.norm, bool(request.mlx_vlm)
            slower = time_phases(load(VARIANT), spec, *form)
    return files | {entries.TIMING_FILE: json.dumps(slower)}


def _build(entry: Path, request: Request) -> None:
    scratch = entry.with_name(".ropegen-building")
    for remains in (scratch, entry):
        shutil.rmtree(remains, ignore_errors=True)
    scratch.mkdir()  # First, so that a read-only cache is refused before the work.
    for name, text in _verified_files(request).items():
        (scratch / name).write_bytes(text.encode())
    (scratch / entries.DIGEST_FILE).write_text(entries.digest(scratch.iterdir()))
    scratch.rename(entry)
    entry.with_suffix(".failed").unlink(missing_ok=True)
