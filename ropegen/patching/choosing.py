"""Picks the variant for a rotation: one of those given, or one from the cache."""

from collections.abc import Sequence
from typing import Any

from ropegen.cache import cached_variant
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.patching.reading.modules import Reading
from ropegen.patching.runtime.calls import Binding, Guarded
from ropegen.patching.verdicts import LeftAlone


class Chooser:
    def __init__(self, given: Sequence[Any], backend: str | None) -> None:
        if backend not in (None, "mlx", "cpu", "metal", "cuda"):
            raise ValueError(f"no backend {backend!r}; use mlx, cpu, metal or cuda")
        for variant in given:
            _check_given(variant, backend)
        self._given = {variant: Spec.model_validate(variant.SPEC) for variant in given}
        self._backend = backend
        self._cached: dict[Spec, Any] = {}
        self._matches: dict[Reading, Any] = {}

    @property
    def widths(self) -> list[int]:
        return [spec.head_dim for spec in self._given.values()]

    def bind(self, reading: Reading, takes_angles: bool = False) -> Binding:
        """With `takes_angles`, the caller supplies them, so any frequencies will do."""
        spec = reading.spec
        if not self._given:
            if spec not in self._cached:
                self._cached[spec] = cached_variant(spec, self._backend)
            variant = self._cached[spec]
        elif takes_angles:
            variant = self._same_pairs(spec)
        else:
            if reading not in self._matches:
                self._matches[reading] = self._best_match(reading)
            variant = self._matches[reading]
        pads = bool(self._given) and _may_pad(reading)
        rope = variant.RoPE(any_width=True) if pads else variant.rope
        # Each with the index of its offset.
        calls = [(rope, 1), (variant.rope_qk, 2), (variant.norm_rope_qk, 5)]
        limits = reading.takes_any_rank, reading.takes_row_offsets
        rope, rope_qk, norm_rope_qk = (
            call if all(limits) else Guarded(call, index, *limits)
            for call, index in calls
        )
        return Binding(
            rope, rope_qk, norm_rope_qk, variant.HEAD_DIM, self._backend, reading.widens
        )

    def _best_match(self, reading: Reading) -> Any:
        width = reading.spec.head_dim
        mismatches = {
            v: reading.record.mismatch(spec) for v, spec in self._given.items()
        }
        alike = [variant for variant, mismatch in mismatches.items() if mismatch < 1]
        if not alike:
            raise LeftAlone(f"it rotates differently from {_listed(mismatches)}")
        lasting = [v for v in alike if self._given[v].position_limit == POSITION_LIMIT]
        if not lasting:
            raise LeftAlone(
                f"the frequencies of {_listed(alike)} depend on the length, so nothing "
                "past max_len is right, where the stock model carries on"
            )
        best = min(
            lasting, key=lambda v: (width != v.HEAD_DIM, -v.MAX_LEN, mismatches[v])
        )
        if width != best.HEAD_DIM and not _may_pad(reading):
            raise LeftAlone(
                f"its heads have {width} columns, unlike {_listed(lasting)}"
            )
        return best

    def _same_pairs(self, wanted: Spec) -> Any:
        keys = {"head_dim", "rotary_dim", "layout"}
        for variant, spec in self._given.items():
            if spec.model_dump(include=keys) == wanted.model_dump(include=keys):
                return variant
        raise LeftAlone(
            f"no variant has {wanted.layout} heads of {wanted.head_dim} columns"
        )


def _may_pad(reading: Reading) -> bool:
    return reading.rotator.is_single and reading.takes_any_width


def _listed(variants: Any) -> str:
    return ", ".join(variant.__name__ for variant in variants)


def _check_given(variant: Any, backend: str | None) -> None:
    if not hasattr(variant, "SPEC"):
        raise TypeError(
            f"{variant!r} is no generated module; "
            "call patch(model) or patch(model, generated.NAME)"
        )
    if not hasattr(variant, "POSITION_LIMIT"):
        raise ValueError(
            f"{variant.__name__} is from an earlier release, and is wrong past its "
            "max_len; run `ropegen build`"
        )
    if backend is not None and backend not in variant.BACKENDS:
        raise ValueError(
            f"{variant.__name__} has no {backend} backend; "
            "add it to `backends` and run `ropegen build`"
        )
