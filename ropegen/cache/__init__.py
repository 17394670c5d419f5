"""Variants built on demand, and kept in the user's cache folder.

A child process builds, verifies and times each one. Verifying changes MLX's
process-wide settings and a faulty kernel may crash, and neither must reach the program,
which may be in the middle of a forward pass.
"""

import contextlib
import functools
import importlib
import json
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import get_args

import mlx.core as mx

from ropegen.cache import entries
from ropegen.cache.entries import Request
from ropegen.config.project import Backend
from ropegen.config.spec import Spec
from ropegen.emit.paths import PACKAGE
from ropegen.errors import InputError, VerificationError
from ropegen.verify.forms import Place

BUILD_SECONDS = 300
# A failure may have been the machine's, such as a lack of memory, so it expires.
RETRY_SECONDS = 24 * 3600

# The child starts with the standard library alone, and adds this very ropegen and the
# folders of installed packages. So no file of the user's project can shadow an import.
_LAUNCHER = """
import site, sys
sys.path.append(sys.argv[1]); import ropegen; sys.path.pop()
for folder in sys.argv[2:]: site.addsitedir(folder)
from ropegen.cache import builder
builder.main()
"""


def best_backend() -> str:
    """The fastest backend for the default device."""
    if mx.default_device().type == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def cached_variant(
    spec: Spec,
    backend: str | None = None,
    *,
    source: Place = "offset",
    norm: bool = False,
    has_kernel: bool = False,
) -> ModuleType:
    """The variant for `spec`, verified on this machine for calls with that `source`.

    With `norm`, it is also verified with the norm. `has_kernel` says that it would replace
    a kernel of mlx-vlm's. Raises VerificationError if the variant cannot be built, and
    InputError if it cannot be kept.
    """
    request = _request(spec, backend, source, norm, has_kernel)
    return _load(entries.cache_folder(), request)[0]


def slower_phases(
    spec: Spec, *, source: Place, norm: bool, has_kernel: bool = False
) -> dict[str, float]:
    """Our time over stock's, for "decode" and "prefill", where ours is clearly slower."""
    request = _request(spec, None, source, norm, has_kernel)
    return dict(_load(entries.cache_folder(), request)[1])


def _request(
    spec: Spec, backend: str | None, source: Place, norm: bool, has_kernel: bool
) -> Request:
    backend = backend or best_backend()
    if backend not in get_args(Backend):
        raise ValueError(f"no backend {backend!r}; use mlx, cpu, metal or cuda")
    if source == "tables":
        # The caller brings the angles, so one entry serves every set of frequencies.
        columns = spec.model_dump(include={"head_dim", "rotary_dim", "layout"})
        spec = Spec(**columns, max_len=1024)
    device = mx.default_device().type.name
    rival = getattr(sys.modules.get("mlx_vlm"), "__version__", "") if has_kernel else ""
    form = {"source": source, "norm": norm, "mlx_vlm": rival}
    return Request.model_validate(
        {"spec": spec, "backend": backend, "device": device} | form
    )


@functools.cache
def _load(folder: Path, request: Request) -> tuple[ModuleType, dict[str, float]]:
    entry = folder / request.key()
    if not entries.is_verified(entry):
        entry = _build_unless_failed(entry, request)
    name = f"{entries.__name__}.{entry.name}.{entries.VARIANT}"
    slower = json.loads((entry / entries.TIMING_FILE).read_bytes())
    return importlib.import_module(name), slower


def _build_unless_failed(entry: Path, request: Request) -> Path:
    record = entry.with_suffix(".failed")
    advice = f"To try this build again before a day has passed, delete {record}"
    with contextlib.suppress(OSError):
        if time.time() - record.stat().st_mtime < RETRY_SECONDS:
            raise VerificationError(f"{record.read_text('utf-8')}\n{advice}")
    try:
        return _build(entry.parent, request)
    except VerificationError as error:
        with contextlib.suppress(OSError):
            record.write_text(error.message, "utf-8")
        raise VerificationError(f"{error.message}\n{advice}") from None


def _build(folder: Path, request: Request) -> Path:
    sys.stderr.write(
        f"ropegen is building and verifying {request.backend} code for heads of "
        f"{request.spec.head_dim} columns; later runs will find it in {folder}\n"
    )
    installed = [path for path in sys.path if any(Path(path).glob("*.dist-info"))]
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _LAUNCHER, PACKAGE.parent, *installed],
            input=request.to_json(),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=BUILD_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise VerificationError(f"the build took over {BUILD_SECONDS} s") from None
    if done.returncode == 0:
        return folder / done.stdout.split()[-1]
    error = InputError if done.returncode == InputError.exit_code else VerificationError
    raise error(done.stderr.strip() or f"the build ended with status {done.returncode}")
