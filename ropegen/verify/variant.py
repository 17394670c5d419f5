"""Verifies one variant: every case, on every backend that it has."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from ropegen.verify.case import Case
from ropegen.verify.cases import cases, huge_case, large_cases
from ropegen.verify.compare import Mismatch, References
from ropegen.verify.forms import EVERY_FORM, Form
from ropegen.verify.host.emulator import Host, uncompiled
from ropegen.verify.host.program import KernelFault, is_installed
from ropegen.verify.interface import check_interface
from ropegen.verify.transforms import transform_checks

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
    forms: Collection[Form] | None = None,
) -> Report:
    """Run the text in `files`. Without `spec` and `backends`, the module gives them.

    With `forms`, calls of any other form are neither compiled nor checked.
    """
    files = {
        file: text for file, text in files.items() if variant_of(file) in (name, None)
    }
    with contextlib.ExitStack() as stack:
        load = stack.enter_context(scratch_package(files))
        with _blame(name, "mlx", "import"):
            variant: Any = load(name)
            spec = spec or parse(Spec, variant.SPEC, "SPEC")
            backends = variant.BACKENDS[1:] if backends is None else backends
            verifier = _Verifier(variant, name, spec, forms or EVERY_FORM)
            verifier.check_interface()
        hosts = {
            backend: stack.enter_context(Host(backend, compiler))
            for backend in backends
            if backend in GPU_NAMES and not getattr(mx, backend).is_available()
        }
        # Start the compilers first, so that they work while the other backends run.
        for backend, host in hosts.items():
            with host.collecting(), uncompiled(), _blame(name, backend, "launch"):
                verifier.launch_each_kernel(backend)
        places = {}
        for backend in sorted(["mlx", *backends], key=hosts.__contains__):
            places[backend] = verifier.check_backend(backend, hosts.get(backend))
        verifier.check_default_backend()
    in_order = {backend: places[backend] for backend in ["mlx", *backends]}
    return Report(spec, verifier.worst_error, in_order)


class _Verifier:
    def __init__(
        self, variant: Any, name: str, spec: Spec, forms: Collection[Form]
    ) -> None:
        self._variant, self._name, self._spec, self._forms = variant, name, spec, forms
        self._references = References(spec)
        self.cases, self.worst_error = self._wanted(cases(spec)), 0.0

    def _wanted(self, every: Iterable[Case]) -> list[Case]:
        return [case for case in every if case.form in self._forms]

    def _transform_checks(self, backend: str) -> Iterator[tuple[str, Any]]:
        return transform_checks(self._variant, backend, self._references, self._forms)

    def check_interface(self) -> None:
        check_interface(self._variant, self._references.oracle)

    def check_default_backend(self) -> None:
        with uncompiled():
            self._check(None, self.cases[:1])

    def launch_each_kernel(self, backend: str) -> None:
        """Makes the calls that checking will make, and ignores the results."""
        for case in self.cases:
            case.run(self._variant, backend)
        for _, check in self._transform_checks(backend):
            with contextlib.suppress(Mismatch):
                check()

    def check_backend(self, backend: str, host: Host | None) -> str:
        """Returns where it ran."""
        if backend == "mlx":
            self._check_all(backend)
            return "GPU" if mx.default_device().type == mx.gpu else "CPU"
        if backend == "cpu":
            with mx.stream(mx.cpu):
                with uncompiled():
                    self._check_all(backend)
                    self._check(backend, self._wanted(large_cases(self._spec)))
                    self._check_huge()
                self._check_fused()
            return "CPU"
        with uncompiled() if host else mx.stream(mx.gpu):
            self._check_all(backend)
        if host and not host.launches:
            with _blame(self._name, backend, "launch"):
                raise Mismatch("the module never launched its kernel")
        return "host emulation" if host else GPU_NAMES[backend]

    def _check_huge(self) -> None:
        """Its heads are all alike, since the oracle would take seconds over them."""
        case, heads = huge_case(self._spec)
        q, k = case.inputs
        many = mx.broadcast_to(q, (1, heads, *q.shape[2:]))
        with _blame(self._name, "cpu", case.name):
            q, k = dataclasses.replace(case, inputs=(many, k)).run(self._variant, "cpu")
            self._references.check(case, [q[:, :1], k])
            if q.shape != many.shape or not (q == q[:, :1]).all():
                raise Mismatch("equal heads give different results")

    def _check_fused(self) -> None:
        """A replay and a gradient alone, as MLX runs g++ for each loop that it fuses."""
        if not is_installed("g++"):
            return
        given = next(case for case in cases(self._spec) if case.cos_sin)
        gradient = dataclasses.replace(given, entry="gradient")
        # MLX loads a cached loop even while another process is still writing it.
        with FileLock(Path(tempfile.gettempdir(), f"ropegen-{os.getuid()}.lock")):
            self._check("cpu", self._wanted([self.cases[0], gradient]))

    def _check_all(self, backend: str) -> None:
        self._check(backend, self.cases)
        for label, check in self._transform_checks(backend):
            with _blame(self._name, backend, label):
                check()

    def _check(self, backend: str | None, chosen: Sequence[Case]) -> None:
        for case in chosen:
            with _blame(self._name, backend or "mlx", case.name):
                outputs = case.run(self._variant, backend)
                self._references.check(case, outputs)
            # In half precision, the rounding of the output hides everything else.
            if all(y.dtype == mx.float32 for y in outputs):
                error = self._references.error(case, outputs)
                self.worst_error = max(self.worst_error, error)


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
                "(with flags: name only the others, or --backend mlx)."
            )
        raise VerificationError(
            f"{name} failed on backend {backend}, case {case!r}: {reason}\n{advice}"
        ) from error
