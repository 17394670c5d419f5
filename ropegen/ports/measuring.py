"""Measures a RoPE module by calling it at positions across a model's context."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import mlx.core as mx
import numpy as np
import numpy.typing as npt

Floats: TypeAlias = npt.NDArray[np.float64]
Turns: TypeAlias = npt.NDArray[np.complex128]

# Metal promises its fast sine and cosine only to 2**-13 each.
ANGLE_NOISE = 3e-4
# How far float32 `exp` and `pow` may leave a frequency from its formula.
FREQUENCY_NOISE = 1e-5
# Each measured position is at most this many times the one before.
STRIDE = 4


class Unreadable(Exception):
    """Why a module's rotation cannot be measured."""


@dataclass(frozen=True, eq=False)
class Rotation:
    """What a module was seen to do to each pair of columns."""

    layout: Literal["half", "interleaved"]
    positions: Floats
    # At each position, the complex number that multiplies each pair.
    turns: Turns
    # The axis that turns each pair, if a token has several positions (M-RoPE).
    pair_axes: tuple[int, ...] | None = None

    @property
    def rotary_dim(self) -> int:
        return 2 * int(self.turns.shape[1])

    @property
    def attention_factor(self) -> float:
        return float(np.median(abs(self.turns[-1])))

    @functools.cached_property
    def inv_freq(self) -> Floats:
        """The frequencies for a short text. Each later position makes them more exact."""
        inv_freq: Floats = np.angle(self.turns[0])
        for position, turns in zip(self.positions[1:], self.turns[1:], strict=True):
            angles = position * inv_freq
            residue = np.angle(turns * np.exp(-1j * angles))
            if (abs(residue) > (STRIDE + 1) * noise(angles)).any():
                break  # From here on, the module takes other frequencies.
            inv_freq = inv_freq + residue / position
        return inv_freq


def noise(angles: Floats) -> Floats:
    """How far rounding may move each of these angles."""
    return ANGLE_NOISE + FREQUENCY_NOISE * abs(angles)


def takes_positions(module: Any) -> bool:
    """Whether it is mlx-vlm's kind for M-RoPE, and not called as `rope(x, offset)`."""
    return hasattr(module, "apply_rotary")


def measure(module: Any, width: int, context: int) -> Rotation:
    """The rotation of heads of `width` columns, in texts of up to `context` tokens."""
    positions = [STRIDE**power for power in range(13) if STRIDE**power < context - 1]
    positions.append(max(context - 1, 1))
    axes = len(getattr(module, "mrope_section", None) or [0])
    columns = np.arange(width)
    (first_column,) = _rotate(module, [columns == 0], [[1] * axes])[0]
    partners = np.flatnonzero(first_column[1:]) + 1
    if len(partners) != 1 or 2 * partners[0] > width:
        raise Unreadable("it does not rotate a head's first columns in pairs")
    distance = partners[0]
    first = columns[:distance] if distance > 1 else columns[:-1:2]
    second = first + distance

    on_all_axes = [[position] * axes for position in positions]
    on_one_axis = (positions[-1] * np.eye(axes, dtype=int)).tolist()
    marks = [np.isin(columns, side) for side in (first, second)]
    outputs = _rotate(module, marks, on_all_axes + on_one_axis)
    turns, crossed = (outputs[..., first] + 1j * outputs[..., second]).swapaxes(0, 1)
    if not np.allclose(crossed, 1j * turns, atol=ANGLE_NOISE):
        raise Unreadable("what it does to a pair of columns is not a rotation")
    if distance == 1:  # Columns past the rotated ones pass through.
        turns = turns[:, : np.flatnonzero((turns != 1).any(axis=0))[-1] + 1]
    pair_axes = abs(np.angle(turns[-axes:])).argmax(axis=0).tolist()
    return Rotation(
        "half" if distance > 1 else "interleaved",
        np.array(positions, float),
        turns[:-axes],
        tuple(pair_axes) if axes > 1 else None,
    )


def _rotate(module: Any, heads: list[Any], positions: list[list[int]]) -> Floats:
    """The heads of one token, at each position. A position has a number for each axis."""
    x = mx.array(np.array(heads, np.float32))[None, :, None]
    if takes_positions(module):
        ids = [mx.array(axes)[:, None, None] for axes in positions]
        outputs = [
            module.apply_rotary(x, x, at.squeeze(0) if len(at) == 1 else at)[0]
            for at in ids
        ]
    else:
        outputs = [module(x, offset=axes[0]) for axes in positions]
    return np.array(mx.concatenate(outputs)[:, :, 0], float)
