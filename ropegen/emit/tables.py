"""Computes a variant's table. Integer arithmetic gives the same bytes on any machine."""

import base64
import math
import struct
from collections.abc import Iterator

from ropegen.emit.frequencies import Exact, Frequencies, mp
from ropegen.emit.plan import TablePlan

FRACTION_BITS = 100
# Nobody reads these lines, so long ones keep diffs short.
LINE = 1024


def encode_table(frequencies: Frequencies, plan: TablePlan) -> str:
    """Base64 lines of little-endian float32 (cos, sin), by row and pair."""
    values: list[float] = []
    for digit in plan.digits + plan.fraction_digits:
        # Every look-up multiplies in exactly one row of the lowest whole digit.
        magnitude = frequencies.attention_factor if digit.step == 1 else 1
        columns = [
            _turns(f * digit.step, magnitude, digit.rows) for f in frequencies.inv_freq
        ]
        for row in zip(*columns, strict=True):
            for turn in row:
                values += turn
        if digit == plan.digits[-1]:
            values += [math.nan] * (2 * plan.pairs)
    finest = min(digit.step for digit in plan.digits + plan.fraction_digits)
    for f in frequencies.inv_freq:
        values += [float(f * finest), 0.0]
    text = base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
    return "".join(f"{text[at : at + LINE]}\n" for at in range(0, len(text), LINE))


def _turns(angle: Exact, magnitude: Exact, count: int) -> Iterator[tuple[float, float]]:
    """`magnitude * (cos, sin)` of 0, 1, 2... times the angle."""
    one = 1 << FRACTION_BITS
    step_cos, step_sin = int(mp.cos(angle) * one), int(mp.sin(angle) * one)
    cos, sin = int(mp.mpf(magnitude) * one), 0
    for _ in range(count):
        yield cos / one, sin / one
        cos, sin = (
            (cos * step_cos - sin * step_sin) >> FRACTION_BITS,
            (cos * step_sin + sin * step_cos) >> FRACTION_BITS,
        )
