"""Verifies one variant: every case, on every backend that it has."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from filelock import FileLock

from ropegen.config.schema import parse
from ropegen.config.spec import Spec
from ropegen.emit.loader import scratch_package
from ropegen.emit.plan import variant_of
from ropegen.errors import InputError, VerificationError
from ropegen.verify.cases import Case, cases, large_cases
from ropegen.verify.compare import Mismatch, References
from ropegen.verify.host.emulator import Host
from ropegen.verify.host.program import KernelFault
from ropegen.verify.oracle import Oracle

GPU_NAMES = {"metal": "Metal GPU", "cuda": "CUDA GPU"}


@dataclass(frozen=True)
class Report:
    spec: Spec
    worst_error: float
    # Where each backend ran.
    places: dict[str, str]


def verify_variant(
    files: Mapping[str, str],
    name: str,
    backends: Sequence[str] | None = None,
    spec: Spec | None = None,
    compiler: Sequence[str] | None = None,
) -> Report:
    """Run the text in `files`. Without `spec` and `backends`, the module gives them."""
    files = {
        file: text for file, text in files.items() if variant_of(file) in (name, None)
    }
    with contextlib.ExitStack() as stack:
        load = stack.enter_context(scratch_package(files))
        with _blame(name, "mlx", "import"):
            variant: Any = load(name)
            spec = spec or parse(Spec, variant.SPEC, "SPEC")
            backends = variant.BACKENDS[1:] if backends is None else backends
            _check_interface(variant, spec)
        hosts = {
            backend: stack.enter_context(Host(backend, compiler))
            for backend in backends
            if not getattr(mx, backend).is_available()
        }
        references, common = References(spec), cases(spec)
        worst = 0.0

        def check(module: Any, backend: str, chosen: Sequence[Case]) -> None:
            nonlocal worst
            for case in chosen:
                with _blame(name, backend, case.name):
                    outputs = case.run(module, backend)
                    references.check(case, outputs)
                # In half precision, the rounding of the output hides everything else.
                if outputs[0].dtype == mx.float32:
                    worst = max(worst, references.error(case, outputs))

        # Start the compilers first, so that they work while the portable path runs.
        for backend, host in hosts.items():
            with host.collecting(), _blame(name, backend, "launch"):
                for case in common:
                    case.run(variant, backend)
        with _compiler_cache_lock():
            check(variant, "mlx", common[:1])
        with _unfused(files, name) as unfused:
            check(unfused, "mlx", [*common, *large_cases(spec)])
        places = {"mlx": "GPU" if mx.default_device().type == mx.gpu else "CPU"}
        for backend in backends:
            with contextlib.nullcontext() if backend in hosts else mx.stream(mx.gpu):
                check(variant, backend, common)
            if backend in hosts and not hosts[backend].launches:
                with _blame(name, backend, "launch"):
                    raise Mismatch("the module never launched its kernel")
            places[backend] = (
                "host emulation" if backend in hosts else GPU_NAMES[backend]
            )
    return Report(spec, worst, places)


def _check_interface(variant: Any, spec: Spec) -> None:
    for key in ("head_dim", "rotary_dim", "max_len", "layout"):
        if (found := getattr(variant, key.upper())) != getattr(spec, key):
            raise Mismatch(f"{key.upper()} is {found!r}, not {getattr(spec, key)!r}")
    stored = variant.RotaryEmbedding().inv_freq
    if not mx.allclose(stored, mx.array(Oracle(spec).inv_freq), rtol=1e-6, atol=1e-37):
        raise Mismatch("inv_freq is not the configuration's")
    for offset in (spec.max_len, -spec.max_len):
        with contextlib.suppress(ValueError):
            variant.rope(mx.zeros((1, spec.head_dim)), offset, backend="mlx")
            raise Mismatch(f"offset {offset} is past the limit, but did not raise")


@contextlib.contextmanager
def _blame(name: str, backend: str, case: str) -> Iterator[None]:
    """Whatever the code under test raises is a failed verification."""
    try:
        yield
    except Exception as error:
        is_ours = isinstance(error, Mismatch | KernelFault | InputError)
        reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
        advice = "If the files were edited, `ropegen build` restores them."
        if backend != "mlx":
            advice += (
                f" To go on without this backend, remove {backend!r} from `backends` "
                "(with flags: --backend none)."
            )
        raise VerificationError(
            f"{name} failed on backend {backend}, case {case!r}: {reason}\n{advice}"
        ) from error


@contextlib.contextmanager
def _unfused(files: Mapping[str, str], name: str) -> Iterator[Any]:
    """A second copy of the variant, which runs the same graphs an operation at a time."""
    with scratch_package(files) as load:
        fusion: Any = load("_fusion")
        if mx.default_device().type == mx.cpu:
            fusion.compile_graph = lambda function, **_: function
        yield load(name)


def _compiler_cache_lock() -> FileLock:
    """MLX loads a cached CPU loop even while another process is still writing it."""
    return FileLock(Path(tempfile.gettempdir(), f"ropegen-{os.getuid()}.lock"))
