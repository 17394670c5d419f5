"""The maths in float64. It shares no code with the table builder, so it can judge it."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ropegen.config.spec import Spec

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Turns: TypeAlias = NDArray[np.complex128]


class Oracle:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.inv_freq, self.attention_factor = _frequencies(spec)
        self.pair_axes = _pair_axes(spec)
        pairs = np.arange(spec.rotary_dim // 2)
        is_half = spec.layout == "half"
        self.first = pairs if is_half else 2 * pairs
        self.second = self.first + (len(pairs) if is_half else 1)

    def angles(self, shape: tuple[int, ...], positions: Floats | Ints) -> Floats:
        """Each pair's angle, for positions `(axes, batch, seq)`; NaN past the limit."""
        at = positions.astype(np.float64)
        at = np.where((np.abs(at) < self.spec.position_limit).all(axis=0), at, np.nan)
        axes = self.pair_axes if len(at) > 1 else 0 * self.pair_axes
        return self.over_heads(np.moveaxis(at[axes], 0, -1) * self.inv_freq, len(shape))

    @staticmethod
    def over_heads(table: NDArray[Any], ndim: int) -> NDArray[Any]:
        """A `(batch, seq, pairs)` table, shaped for an input of this rank."""
        if ndim == 2:
            return table.reshape(table.shape[1:])
        return np.expand_dims(table, tuple(range(1, ndim - 2)))

    def rotate(self, x: Floats, angles: Floats, magnitude: float) -> Floats:
        return self.turn(x, magnitude * np.exp(1j * angles))

    def turn(self, x: Floats, turns: Turns, seconds: Turns | None = None) -> Floats:
        """Each pair of `x`, multiplied as a complex number.

        With `seconds`, that product gives the first column, and theirs the second.
        """
        seconds = turns if seconds is None else seconds
        a, b, out = x[..., self.first], x[..., self.second], x.copy()
        out[..., self.first] = a * turns.real - b * turns.imag
        out[..., self.second] = a * seconds.imag + b * seconds.real
        return out

    def sides(self, table: Floats, ndim: int) -> tuple[Floats, Floats]:
        """A caller's table of either width: its entries for each column of the pairs."""
        table = self.over_heads(np.array(table, ndmin=3), ndim)
        if table.shape[-1] == len(self.first):
            return table, table
        return table[..., self.first], table[..., self.second]

    def per_column(self, x: Floats, per_pair: Floats | float) -> Floats:
        """`per_pair` times each pair's length, in both its columns; 0 in the tail."""
        sizes = per_pair * np.hypot(x[..., self.first], x[..., self.second])
        out = np.zeros_like(x)
        out[..., self.first] = out[..., self.second] = sizes
        return out


def rms_norm(x: Floats, weight: Floats | float, eps: float) -> Floats:
    normed: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight
    return normed


def _pair_axes(spec: Spec) -> Ints:
    axes = np.zeros(spec.rotary_dim // 2, np.int64)
    if spec.axes_dims:
        return np.repeat(np.arange(spec.axes), spec.axes_dims)[::2]
    sections = spec.sections or ()
    for axis in range(1, len(sections)):
        if spec.sections_interleaved:
            axes[axis : sections[axis] * len(sections) : len(sections)] = axis
        else:
            axes[sum(sections[:axis]) :] = axis
    return axes


def _frequencies(spec: Spec) -> tuple[Floats, float]:
    if spec.inv_freq is not None:
        return np.array(spec.inv_freq, np.float64), spec.attention_factor or 1.0
    if spec.axes_dims:
        shares = [np.arange(0, dim, 2) / dim for dim in spec.axes_dims]
        return spec.base ** -np.concatenate(shares), 1.0
    dim = spec.rotary_dim
    exponents = -np.arange(0, dim, 2) / dim
    plain = spec.base**exponents
    keys: dict[str, Any] = spec.to_table().get("scaling", {})
    trained = keys.get("original_max_position_embeddings", spec.max_len)
    factor = keys.get("factor", spec.max_len / trained)
    match keys.get("rope_type"):
        case None:
            return plain, 1.0
        case "linear":
            return plain / factor, 1.0
        case "dynamic":
            stretch = factor * max(spec.max_len / trained, 1) - (factor - 1)
            return (spec.base * stretch ** (dim / (dim - 2))) ** exponents, 1.0
        case "llama3":
            band = [keys["low_freq_factor"], keys["high_freq_factor"]]
            turns = trained * plain / math.tau
            return plain * np.interp(turns, band, [1 / factor, 1]), 1.0
        case "yarn":
            return _yarn(plain, spec.base, factor, keys)
        case "longrope":
            divisors = keys["long_factor" if spec.max_len > trained else "short_factor"]
            implied = math.sqrt(1 + math.log(factor, trained)) if factor > 1 else 1.0
            return plain / divisors, keys.get("attention_factor", implied)
        case "proportional":
            plain[int(keys["partial_rotary_factor"] * dim // 2) :] = 0
            return plain / factor, 1.0
    raise NotImplementedError(keys["rope_type"])


def _yarn(
    plain: Floats, base: float, factor: float, keys: dict[str, Any]
) -> tuple[Floats, float]:
    pairs, trained = len(plain), keys["original_max_position_embeddings"]
    low, high = (
        pairs * math.log(trained / (keys[beta] * math.tau), base)
        for beta in ("beta_fast", "beta_slow")
    )
    if keys["truncate"]:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    growth = 0.1 * math.log(factor) if factor > 1 else 0.0
    above, below = keys.get("mscale"), keys.get("mscale_all_dim")
    implied = (
        (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    )
    return plain * (1 - ramp + ramp / factor), keys.get("attention_factor", implied)
