"""Picks the variant for a rotation: one of those given, or one from the cache."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ropegen import cache
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.patching.refusal import LeftAlone
from ropegen.verify.forms import Place
from ropegen.verify.oracle import Oracle

# How far float32 leaves a base from its value, and a list of frequencies from its formula.
_BASE_NOISE, _LIST_NOISE = 2e-7, 5e-6


@dataclass(frozen=True)
class Choice:
    variant: Any
    backend: str | None
    # "decode" or "prefill" -> its time over stock's, where it was measured to be slower.
    slower: dict[str, float]


class Chooser:
    def __init__(
        self,
        given: tuple[Any, ...],
        backend: str | None,
        earlier: "Chooser | None" = None,
    ) -> None:
        """`earlier` is that of an earlier patch, which serves what `given` cannot."""
        if backend not in (None, "mlx", "cpu", "metal", "cuda"):
            raise ValueError(f"no backend {backend!r}; use mlx, cpu, metal or cuda")
        for variant in given:
            _check_given(variant, backend)
        self.given = {variant: Spec.model_validate(variant.SPEC) for variant in given}
        self.backend, self._earlier = backend, earlier if given else None

    def __reduce__(self) -> tuple[Any, ...]:
        names = [variant.__name__ for variant in self.given]
        return _by_names, (names, self.backend, self._earlier)

    def choose(self, spec: Spec, source: Place, norm: bool, has_kernel: bool) -> Choice:
        """Raises LeftAlone, or the cache's errors."""
        if not self.given:
            form: Any = {"source": source, "norm": norm, "has_kernel": has_kernel}
            variant = cache.cached_variant(spec, self.backend, **form)
            slower = {} if self.backend else cache.slower_phases(spec, **form)
            return Choice(variant, self.backend, slower)
        try:
            return Choice(self._best_match(spec, source), self.backend, {})
        except LeftAlone:
            if self._earlier is None:
                raise
            return self._earlier.choose(spec, source, norm, has_kernel)

    def _best_match(self, wanted: Spec, source: Place) -> Any:
        alike = [v for v, spec in self.given.items() if _agrees(spec, wanted, source)]
        if not alike:
            raise LeftAlone(f"it rotates differently from {_listed(self.given)}")
        lasting = [
            v for v in alike if v.POSITION_LIMIT == POSITION_LIMIT or source == "tables"
        ]
        if not lasting:
            raise LeftAlone(
                f"the frequencies of {_listed(alike)} depend on the length, so nothing "
                "past max_len is right, where the stock model carries on"
            )
        fitting = [
            variant for variant in lasting if wanted.head_dim == variant.HEAD_DIM
        ]
        if not fitting:
            raise LeftAlone(
                f"its heads have {wanted.head_dim} columns, unlike {_listed(lasting)}"
            )
        return max(fitting, key=lambda variant: variant.MAX_LEN)


def _by_names(
    names: list[str], backend: str | None, earlier: Chooser | None
) -> Chooser:
    return Chooser(tuple(map(importlib.import_module, names)), backend, earlier)


def _agrees(spec: Spec, wanted: Spec, source: Place) -> bool:
    if (spec.rotary_dim, spec.layout) != (wanted.rotary_dim, wanted.layout):
        return False
    if source == "tables":
        return True
    ours, theirs = Oracle(spec), Oracle(wanted)
    has_axes = wanted.axes == 1 or (
        spec.axes == wanted.axes and np.array_equal(ours.pair_axes, theirs.pair_axes)
    )
    return has_axes and np.allclose(
        [*ours.inv_freq, ours.attention_factor],
        [*theirs.inv_freq, theirs.attention_factor],
        rtol=_LIST_NOISE if spec.inv_freq or wanted.inv_freq else _BASE_NOISE,
        atol=0,
    )


def _listed(variants: Any) -> str:
    return ", ".join(variant.__name__ for variant in variants)


def _check_given(variant: Any, backend: str | None) -> None:
    if not hasattr(variant, "SPEC"):
        raise TypeError(
            f"{variant!r} is no generated module; "
            "call patch(model) or patch(model, generated.NAME)"
        )
    if not hasattr(variant, "ArgumentError"):
        raise ValueError(
            f"{variant.__name__} is from an earlier release; run `ropegen build`"
        )
    if backend is not None and backend not in variant.BACKENDS:
        raise ValueError(
            f"{variant.__name__} has no {backend} backend; "
            "add it to `backends` and run `ropegen build`"
        )
