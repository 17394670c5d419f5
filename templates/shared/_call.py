"""The records that describe a variant, and one call of it, to the backends."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import mlx.core as mx

STAMP = ""

Arrays: TypeAlias = Sequence[mx.array]


class Offsets(NamedTuple):
    """Each row's first position: (), (1 or batch,), or copies of that along axis 0."""

    starts: mx.array


class Positions(NamedTuple):
    """Each token's position: (1 or axes, 1 or batch, seq), integers or floats."""

    values: mx.array


class Tables(NamedTuple):
    """Each (1 or batch, seq, width), with an entry for each pair or for each column."""

    cos: mx.array
    sin: mx.array


# Where a call's cos and sin come from.
Place: TypeAlias = Offsets | Positions | Tables


class Variant(NamedTuple):
    head_dim: int
    pairs: int
    layout: str
    # The number of position axes.
    axes: int
    # Valid positions are smaller than this in size.
    limit: int
    attention_factor: float
    # Rows of float32 (cos, sin), one for each pair.
    table: bytes
    # The rotation in plain MLX. The variant's module defines these three.
    look_up: Callable[[mx.array], Tables]
    sides: Callable[[mx.array], Arrays]
    turn: Callable[[mx.array, Tables, Tables], mx.array]

    def is_wide(self, place: Place) -> bool:
        """Whether these are tables with an entry for each column."""
        return isinstance(place, Tables) and place.cos.shape[-1] > self.pairs


class Call(NamedTuple):
    """A checked call, in the one form that every backend takes."""

    # One or two of (batch, heads, seq, head_dim), alike in batch and seq.
    xs: Arrays
    # A norm weight for each, or none at all.
    weights: Arrays
    place: Place
    # Whatever the backend has already looked up for `place`.
    rows: Arrays
    # Whether the caller's arrays have their tokens before their heads.
    is_tokens_first: bool
    # Multiplies cos and sin.
    gain: float
    # Whether to apply the transpose, which for a rotation turns the other way.
    is_reversed: bool
    eps: float
    weight_offset: float

    def split(self) -> list["Call"]:
        """A call for each of `xs`."""
        return [
            self._replace(xs=[x], weights=self.weights[index : index + 1], rows=())
            for index, x in enumerate(self.xs)
        ]


Rotate: TypeAlias = Callable[[Call], Arrays]
