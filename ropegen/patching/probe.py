"""Finds out, by calling both, whether a RoPE module computes what a variant does."""

import copy
import inspect
import math
from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.config.spec import Spec
from ropegen.verify.case import to_numpy
from ropegen.verify.oracle import Oracle

# A module's float32 angles are out by a share of their size. Judging each pair by its
# own angle keeps the lowest frequencies as visible as the highest.
ANGLE_NOISE = 2e-5
VALUE_NOISE = 4e-6
# A module with no offset argument is probed this far from position 0.
MAX_PROBED_LENGTH = 2048


def takes_offset(module: Any) -> bool:
    """True for `module(x, offset)`, false for the generic `module(q, k)`."""
    return list(inspect.signature(module).parameters)[1:2] == ["offset"]


class Probe:
    """One variant's answers to inputs that reveal a rotation."""

    def __init__(self, variant: Any) -> None:
        self.variant = variant
        self._oracle = Oracle(Spec.model_validate(variant.SPEC))
        self._answers: dict[tuple[int, int], tuple[mx.array, Any, Any]] = {}

    def mismatch(self, module: Any) -> float:
        """The largest difference, in units of float32 noise: under 1 is a match."""
        max_len = self.variant.MAX_LEN
        # A copy, as a call may change a module's cache. On the CPU, where sin is precise.
        module = copy.deepcopy(module)
        with mx.stream(mx.cpu):
            if not takes_offset(module):
                x = self._answer(0, length := min(max_len, MAX_PROBED_LENGTH))[0]
                q, k = module(x, x)
                return max(self._difference(y, 0, length) for y in (q, k))
            length = min(2, max_len)
            offsets = {min(4**n - 1, max_len - length) for n in range(14)}
            return max(
                self._difference(
                    module(self._answer(at, length)[0], offset=at), at, length
                )
                for at in sorted(offsets)
            )

    def _difference(self, output: mx.array, offset: int, length: int) -> float:
        x, expected, noise = self._answer(offset, length)
        if output.shape != x.shape:
            return math.inf
        differences = np.abs(to_numpy(output) - expected) / noise
        return float(np.nan_to_num(differences, nan=math.inf).max())

    def _answer(self, offset: int, length: int) -> tuple[mx.array, Any, Any]:
        """The input, the variant's output, and the noise allowed in each element."""
        if (offset, length) not in self._answers:
            x = self._input(length)
            expected = to_numpy(self.variant.rope(x, offset, backend="mlx"))
            positions = offset + np.arange(length).reshape(1, 1, -1)
            angles = np.abs(self._oracle.angles(x.shape, positions))
            drift = ANGLE_NOISE * self._oracle.attention_factor * angles
            noise = self._oracle.per_column(to_numpy(x), drift)
            noise += VALUE_NOISE * np.abs(expected) + 1e-30
            self._answers[offset, length] = (x, expected, noise)
        return self._answers[offset, length]

    def _input(self, length: int) -> mx.array:
        """Two heads, each with one member of every pair at 0: sin then stands alone."""
        spec = self._oracle.spec
        columns = np.arange(spec.head_dim)
        side = columns % 2 if spec.layout == "interleaved" else columns // spec.pairs
        is_set = np.stack([side == 0, side == 1]) | (columns >= spec.rotary_dim)
        # Each column has its own value, so that one taken for another shows.
        heads = (is_set * (1 + columns / spec.head_dim)).astype(np.float32)
        return mx.array(np.repeat(heads[None, :, None], length, axis=2))
