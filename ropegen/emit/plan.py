"""Every decision about a variant's table and kernel, made before any text is written."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.emit.frequencies import frequencies

MAX_TABLE_BYTES = 460_000
POSITION_BITS = (POSITION_LIMIT - 1).bit_length()
MAX_FRACTION_DIGIT_BITS = 6
SIMD_WIDTH = 32

KERNEL_SUFFIXES = {"metal": ".metal", "cuda": ".cu"}


@dataclass(frozen=True)
class Digit:
    """Some bits of a position, with a table row for each of their values."""

    bits: int
    # The distance between positions that differ by one in this digit.
    step: float
    first_row: int

    @property
    def rows(self) -> int:
        return 1 << self.bits


@dataclass(frozen=True)
class TablePlan:
    """The rows of `digits`, a row of NaN, those of `fraction_digits`, the frequencies."""

    pairs: int
    digits: tuple[Digit, ...]
    # Only for high frequencies, to keep what is left of a fraction within a radian.
    fraction_digits: tuple[Digit, ...]

    @property
    def frequency_row(self) -> int:
        return sum(digit.rows for digit in self.digits + self.fraction_digits) + 1

    @property
    def stored_bytes(self) -> int:
        return (self.frequency_row + 1) * self.pairs * 8


@dataclass(frozen=True)
class KernelPlan:
    """How threads share a head. A unit is two packets of `width` columns each."""

    width: int
    units: int
    lanes: int
    units_per_lane: int


def plan_table(spec: Spec) -> TablePlan:
    digits, row, step = [], 0, 1
    for bits in _digit_bits(spec):
        digits.append(Digit(bits, step, row))
        row, step = row + 2**bits, step * 2**bits

    highest = max(map(abs, frequencies(spec).inv_freq))
    needed = (max(math.ceil(highest), 1) - 1).bit_length()
    fraction_digits, row, part = [], row + 1, 1.0
    for bits in _share(needed, math.ceil(needed / MAX_FRACTION_DIGIT_BITS)):
        part /= 2**bits
        fraction_digits.append(Digit(bits, part, row))
        row += 2**bits
    return TablePlan(spec.pairs, tuple(digits), tuple(fraction_digits))


def _digit_bits(spec: Spec) -> list[int]:
    """Two digits within max_len if the table then stays small; else three, or four.

    Each digit adds a multiplication to a look-up. Kernels skip those past max_len.
    """
    near = min((spec.max_len - 1).bit_length(), POSITION_BITS - 1)
    three, four = _share(POSITION_BITS, 3), _share(POSITION_BITS, 4)
    if near <= sum(four[:2]):
        return four
    choices = [three]
    if near > sum(three[:2]):
        choices.insert(0, [*_share(near, 2), POSITION_BITS - near])
    most_rows = MAX_TABLE_BYTES // (spec.pairs * 8)
    return next((c for c in choices if sum(2**bits for bits in c) <= most_rows), four)


def _share(bits: int, digits: int) -> list[int]:
    """As evenly as can be, the larger shares first."""
    return [(bits + digits - 1 - index) // digits for index in range(digits)]


def plan_kernel(spec: Spec) -> KernelPlan:
    width = math.gcd(4, spec.pairs, spec.head_dim // 2)
    units = spec.head_dim // (2 * width)
    # A power of two, so that a head's lanes can add up their squares by shuffling.
    lanes = min(SIMD_WIDTH, 1 << (units - 1).bit_length())
    return KernelPlan(width, units, lanes, math.ceil(units / lanes))


def table_module(name: str) -> str:
    """The module that holds a variant's table. No shared module ends like this."""
    return f"_{name}_data"


def kernel_files(name: str, backends: Sequence[str]) -> dict[str, str]:
    """A variant's kernel sources, by backend."""
    return {b: name + KERNEL_SUFFIXES[b] for b in backends if b in KERNEL_SUFFIXES}


def shared_modules(backends: Sequence[str]) -> list[str]:
    """The shared modules that a variant with these backends imports."""
    modules = {"_arguments", "_backend", "_call", "_modules"}
    modules |= {"_plain", "_replay", "_rotation"}
    if "cpu" in backends:
        parts = ("layouts", "loops", "norm", "rows")
        modules |= {"_cpu", *(f"_cpu_{part}" for part in parts)}
    if KERNEL_SUFFIXES.keys() & backends:
        modules.add("_kernel")
    return sorted(modules)


def variant_of(file: str) -> str | None:
    """The variant that a generated file belongs to; None for a shared module."""
    match = re.fullmatch(r"([A-Za-z]\w*)\.\w+|_(\w+)_data\.py", file)
    return match and (match[1] or match[2])
