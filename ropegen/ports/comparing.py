"""The one comparison of a port's measured rotation with a spec."""

import math
from dataclasses import dataclass

import numpy as np

from ropegen.config.scalings import Dynamic, LongRope
from ropegen.config.spec import Spec
from ropegen.emit.frequencies import frequencies, pair_axes
from ropegen.ports.measuring import ANGLE_NOISE, Floats, Rotation, noise


@dataclass(frozen=True)
class Difference:
    # Such as "layout", "rotated width", "base", "scaling" or "attention factor".
    what: str
    port: str
    checkpoint: str

    def is_of_frequencies(self) -> bool:
        return self.what.startswith(("base", "scaling", "frequency", "rotated width"))

    def __str__(self) -> str:
        return f"the {self.what} is {self.port} there and {self.checkpoint} here"


def differences(rotation: Rotation, spec: Spec) -> list[Difference]:
    """How they differ within `spec.max_len` tokens. M-RoPE run on one axis does not."""
    found = []
    if rotation.layout != spec.layout and spec.pairs > 1:
        found.append(Difference("layout", rotation.layout, spec.layout))
    if rotation.rotary_dim != spec.rotary_dim:
        widths = map(str, (rotation.rotary_dim, spec.rotary_dim))
        return [*found, Difference("rotated width", *widths)]
    if not _has_frequencies(rotation, spec):
        found += _frequency_differences(rotation, spec)
    factors = rotation.attention_factor, float(frequencies(spec).attention_factor)
    if not is_close(*factors):
        found.append(Difference("attention factor", *(f"{f:.5g}" for f in factors)))
    axes = rotation.pair_axes or (), tuple(pair_axes(spec))
    if axes[0] and spec.axes > 1 and axes[0] != axes[1]:
        found.append(Difference("position axes", *("".join(map(str, a)) for a in axes)))
    return found


def is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=ANGLE_NOISE)


def inv_freq(spec: Spec) -> Floats:
    return np.array(frequencies(spec).inv_freq, float)


def ladder_base(inv_freq: Floats) -> float | None:
    """The base, to four digits, if each frequency is the same share of the one before."""
    if len(inv_freq) < 2 or (inv_freq <= 0).any():
        return None
    steps = np.log(inv_freq[:-1] / inv_freq[1:])
    is_even = np.ptp(steps) < 0.01 * abs(steps.mean())
    return float(f"{np.exp(steps.mean() * len(inv_freq)):.4g}") if is_even else None


def _turns_at(rotation: Rotation, inv_freq: Floats, max_len: int) -> bool:
    """`inv_freq` is one set, or a set for each measured position below `max_len`."""
    is_inside = rotation.positions < max(max_len, 2)
    angles = rotation.positions[is_inside, None] * inv_freq
    residue = np.angle(rotation.turns[is_inside] * np.exp(-1j * angles))
    return bool((abs(residue) <= noise(angles)).all())


def _has_frequencies(rotation: Rotation, spec: Spec) -> bool:
    """Dynamic scaling follows each text's length. LongRoPE may, or may keep to one set."""
    choices = [] if isinstance(spec.scaling, Dynamic) else [inv_freq(spec)]
    if isinstance(spec.scaling, Dynamic | LongRope):
        lengths = rotation.positions[rotation.positions < max(spec.max_len, 2)] + 1
        choices.append(np.array([inv_freq(for_length(spec, n)) for n in lengths]))
    return any(_turns_at(rotation, choice, spec.max_len) for choice in choices)


def for_length(spec: Spec, length: float) -> Spec:
    return spec.model_copy(update={"max_len": int(length)})


def _frequency_differences(rotation: Rotation, spec: Spec) -> list[Difference]:
    """In terms of the base and the scaling, or else of the pair that is furthest off."""
    is_dynamic = isinstance(spec.scaling, Dynamic)
    theirs = rotation.inv_freq
    ours = inv_freq(for_length(spec, 1) if is_dynamic else spec)
    ratios = theirs.clip(1e-30) / ours.clip(1e-30)
    scaling = their_scaling = "none"
    if spec.scaling:
        factor = f" by {spec.scaling.factor:.4g}" if spec.scaling.factor else ""
        scaling = their_scaling = spec.scaling.rope_type + factor
    if base := ladder_base(theirs):
        their_scaling = (
            "none" if is_close(theirs[0], 1) else f"linear by {1 / theirs[0]:.4g}"
        )
    elif growth := ladder_base(ratios):  # One scaling on two bases.
        base = float(f"{spec.base * growth:.4g}")
    found = []
    if base and not math.isclose(base, spec.base, rel_tol=1e-3):
        found.append(Difference("base", f"{base:.10g}", f"{spec.base:.10g}"))
    if is_dynamic and not _turns_at(rotation, theirs, spec.max_len):
        their_scaling = scaling if found else "another that follows the length"
    if their_scaling != scaling:
        found.append(Difference("scaling", their_scaling, scaling))
    if found and spec.inv_freq is None:
        return found
    pair = abs(np.log(ratios)).argmax()
    values = (f"{each[pair]:.4g}" for each in (theirs, ours))
    return [Difference(f"frequency of pair {pair}", *values)]
