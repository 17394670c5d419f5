"""A spec's frequencies and attention factor.

They are computed in arbitrary precision: `pow` may differ in its last bit between C
libraries, and a large position would magnify that into a different table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import mpmath

from ropegen.config.scalings import (
    Dynamic,
    Linear,
    Llama3,
    LongRope,
    Proportional,
    Yarn,
)
from ropegen.config.spec import Spec

mp = mpmath.MPContext()
mp.prec = 128

Exact: TypeAlias = Any  # An mpmath number.


@dataclass(frozen=True)
class Frequencies:
    inv_freq: Sequence[Exact]
    attention_factor: Exact = 1
    # Which set a length-dependent scaling took, for the generated header.
    choice: str = ""


def frequencies(spec: Spec) -> Frequencies:
    if spec.inv_freq is not None:
        given = [mp.mpf(value) for value in spec.inv_freq]
        return Frequencies(given, spec.attention_factor or 1)
    if spec.axes_dims is not None:
        ladders = (_ladder(spec.base, columns // 2) for columns in spec.axes_dims)
        return Frequencies([f for ladder in ladders for f in ladder])
    match spec.scaling:
        case None:
            return Frequencies(_ladder(spec.base, spec.pairs))
        case Linear(factor=factor):
            return Frequencies([f / factor for f in _ladder(spec.base, spec.pairs)])
        case Dynamic():
            return _dynamic(spec.scaling, spec)
        case Llama3():
            return _llama3(spec.scaling, spec)
        case Yarn():
            return _yarn(spec.scaling, spec)
        case LongRope():
            return _longrope(spec.scaling, spec)
        case Proportional():
            return _proportional(spec.scaling, spec)


def _ladder(base: Exact, pairs: int) -> list[Exact]:
    return [mp.power(base, mp.mpf(-pair) / pairs) for pair in range(pairs)]


def _extension(scaling: Yarn | LongRope, spec: Spec) -> Exact:
    """How many times the context is extended; without `factor`, up to max_len."""
    implied = mp.mpf(spec.max_len) / scaling.original_max_position_embeddings
    return mp.mpf(scaling.factor or implied)


def _dynamic(scaling: Dynamic, spec: Spec) -> Frequencies:
    trained = scaling.original_max_position_embeddings
    growth = 1 + scaling.factor * mp.mpf(max(spec.max_len - trained, 0)) / trained
    base = spec.base * growth ** (mp.mpf(spec.pairs) / (spec.pairs - 1))
    choice = f"dynamic scaling: the frequencies for a length of {spec.max_len}"
    return Frequencies(_ladder(base, spec.pairs), choice=choice)


def _llama3(scaling: Llama3, spec: Spec) -> Frequencies:
    low, high = mp.mpf(scaling.low_freq_factor), mp.mpf(scaling.high_freq_factor)

    def scaled(f: Exact) -> Exact:
        turns = scaling.original_max_position_embeddings * f / (2 * mp.pi)
        if turns >= high:
            return f
        kept = (turns - low) / (high - low) if turns > low else mp.zero
        return kept * f + (1 - kept) * f / scaling.factor

    return Frequencies([scaled(f) for f in _ladder(spec.base, spec.pairs)])


def _yarn(scaling: Yarn, spec: Spec) -> Frequencies:
    factor = _extension(scaling, spec)

    def pair_turning(turns: float) -> Exact:
        """The fractional pair that makes this many turns in the trained length."""
        period = scaling.original_max_position_embeddings / (turns * 2 * mp.pi)
        return spec.pairs * mp.log(period) / mp.log(spec.base)

    first, last = pair_turning(scaling.beta_fast), pair_turning(scaling.beta_slow)
    if scaling.truncate:
        first, last = mp.floor(first), mp.ceil(last)
    first, last = max(first, mp.zero), min(last, mp.mpf(spec.rotary_dim - 1))
    span = (last - first) or mp.mpf("0.001")

    def scaled(pair: int, f: Exact) -> Exact:
        stretched = min(max((pair - first) / span, mp.zero), mp.one)
        return (1 - stretched) * f + stretched * f / factor

    def magnitude(weight: float) -> Exact:
        return 1 + weight * mp.log(max(factor, 1)) / 10

    implied = magnitude(1)
    if scaling.mscale and scaling.mscale_all_dim:
        implied = magnitude(scaling.mscale) / magnitude(scaling.mscale_all_dim)
    inv_freq = [scaled(*entry) for entry in enumerate(_ladder(spec.base, spec.pairs))]
    return Frequencies(inv_freq, scaling.attention_factor or implied)


def _longrope(scaling: LongRope, spec: Spec) -> Frequencies:
    trained = scaling.original_max_position_embeddings
    is_long = spec.max_len > trained
    divisors = scaling.long_factor if is_long else scaling.short_factor
    implied = mp.sqrt(1 + mp.log(max(_extension(scaling, spec), 1)) / mp.log(trained))
    return Frequencies(
        [f / d for f, d in zip(_ladder(spec.base, spec.pairs), divisors, strict=True)],
        scaling.attention_factor or implied,
        f"longrope scaling: the {'long' if is_long else 'short'} factors",
    )


def _proportional(scaling: Proportional, spec: Spec) -> Frequencies:
    turning = int(scaling.partial_rotary_factor * spec.rotary_dim // 2)
    inv_freq = [f / scaling.factor for f in _ladder(spec.base, spec.pairs)[:turning]]
    return Frequencies(inv_freq + [mp.zero] * (spec.pairs - turning))


def axis_sections(spec: Spec) -> Sequence[int]:
    """How many pairs each position axis turns."""
    widths = spec.axes_dims or [spec.rotary_dim]
    return spec.sections or [columns // 2 for columns in widths]


def pair_axes(spec: Spec) -> list[int]:
    """The position axis that turns each pair."""
    sections = axis_sections(spec)
    if not spec.sections_interleaved:
        return [axis for axis, size in enumerate(sections) for _ in range(size)]
    # The axes take turns, and axis 0 also takes the turns of any that has run out.
    turns = (divmod(pair, len(sections)) for pair in range(spec.pairs))
    return [axis if lap < sections[axis] else 0 for lap, axis in turns]
