"""Every decision about a variant's table and kernel, made before any text is written."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ropegen.config.spec import Spec

MAX_TABLE_BYTES = 400_000
# Each further digit adds a multiplication, and its rounding error, to every lookup.
MAX_DIGITS = 4
SIMD_WIDTH = 32

KERNEL_SUFFIXES = {"metal": ".metal", "cuda": ".cu"}


@dataclass(frozen=True)
class TablePlan:
    """How positions split into digits. See `templates/support/_table.py`."""

    pairs: int
    digits: int
    digit_bits: int
    # The top digit runs from -top_limit to top_limit; only 0 and up are stored.
    top_limit: int

    @property
    def steps(self) -> list[int]:
        """How many positions one unit of each digit stands for."""
        return [1 << (digit * self.digit_bits) for digit in range(self.digits)]

    @property
    def rows(self) -> list[int]:
        """How many rows are stored for each digit."""
        return [1 << self.digit_bits] * (self.digits - 1) + [self.top_limit + 1]

    @property
    def stored_bytes(self) -> int:
        return sum(self.rows) * self.pairs * 8

    @property
    def top_zero_row(self) -> int:
        """The row for a top digit of 0, once the negative rows have been added."""
        return sum(self.rows[:-1]) + self.top_limit

    @property
    def nan_row(self) -> int:
        return self.top_zero_row + self.top_limit + 1


@dataclass(frozen=True)
class KernelPlan:
    """How threads share a head. A unit is two packets of `width` columns each."""

    width: int
    units: int
    lanes: int
    units_per_lane: int
    heads_per_thread: int


def plan_table(spec: Spec) -> TablePlan:
    """The fewest digits whose table stays small."""
    last = spec.max_len - 1
    for digits in range(1, MAX_DIGITS + 1):
        digit_bits = math.ceil(last.bit_length() / digits)
        top_limit = math.ceil(last / 2 ** (digit_bits * (digits - 1)))
        plan = TablePlan(spec.pairs, digits, digit_bits, top_limit)
        if plan.stored_bytes <= MAX_TABLE_BYTES:
            break
    return plan


def plan_kernel(spec: Spec) -> KernelPlan:
    # MLX passes an array of under 8 elements as `constant`, where packets cannot be read.
    width = math.gcd(4, spec.pairs, spec.head_dim // 2) if spec.head_dim >= 8 else 1
    units = spec.head_dim // (2 * width)
    # A power of two, so that a head's lanes can add up their squares by shuffling.
    lanes = min(SIMD_WIDTH, 1 << (units - 1).bit_length())
    units_per_lane = math.ceil(units / lanes)
    # A thread holds all its input in registers, about four units of it.
    return KernelPlan(width, units, lanes, units_per_lane, max(1, 4 // units_per_lane))


def table_module(name: str) -> str:
    """The module that holds a variant's table. No support module ends like this."""
    return f"_{name}_data"


def file_names(name: str, backends: Sequence[str]) -> list[str]:
    """A variant's own files."""
    kernels = (name + KERNEL_SUFFIXES[backend] for backend in backends)
    return [f"{name}.py", f"{table_module(name)}.py", *kernels]


def variant_of(file: str) -> str | None:
    """The variant that a generated file belongs to; None for a support module."""
    match = re.fullmatch(r"([A-Za-z]\w*)\.\w+|_(\w+)_data\.py", file)
    return match and (match[1] or match[2])
