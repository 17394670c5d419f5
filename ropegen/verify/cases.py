"""The calls that every variant must get right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from ropegen.config.spec import Spec
from ropegen.emit.plan import plan_table
from ropegen.verify.oracle import Ints

EPS = 1e-3  # Large enough that leaving it out shows.
DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}

Entry = Literal[
    "rope", "inverse", "gradient", "rope_qk", "norm_rope_qk", "RoPE", "RotaryEmbedding"
]


@dataclass(frozen=True)
class Case:
    name: str
    entry: Entry
    inputs: tuple[mx.array, ...]
    offset: int | mx.array = 0
    positions: mx.array | None = None
    weights: tuple[mx.array, ...] = ()

    def token_positions(self, seq: int) -> Ints:
        """Each token's position, as `(axes, batch, seq)`."""
        if self.positions is not None:
            return np.array(self.positions, np.int64, ndmin=3)
        return np.array(self.offset, np.int64).reshape(1, -1, 1) + np.arange(seq)

    def run(self, variant: Any, backend: str) -> tuple[mx.array, ...]:
        where = {"offset": self.offset, "positions": self.positions, "backend": backend}
        outputs: Any
        match self.entry:
            case "rope" | "rope_qk":
                outputs = getattr(variant, self.entry)(*self.inputs, **where)
            case "inverse":
                outputs = variant.rope(*self.inputs, inverse=True, **where)
            case "gradient":
                seeds = list(self.inputs)
                _, outputs = mx.vjp(
                    lambda *x: variant.rope_qk(*x, **where), seeds, seeds
                )
            case "norm_rope_qk":
                outputs = variant.norm_rope_qk(
                    *self.inputs, *self.weights, EPS, **where
                )
            case "RoPE" | "RotaryEmbedding":
                outputs = getattr(variant, self.entry)()(*self.inputs, **where)
        return (outputs,) if isinstance(outputs, mx.array) else tuple(outputs)


def cases(spec: Spec) -> list[Case]:
    """Seeded, so that a failure can be repeated. The first case is the plainest."""
    random = np.random.default_rng(0)

    def draw(*shape: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32)).astype(dtype)

    return [*_position_cases(spec, draw), *_layout_cases(spec, draw)]


def _position_cases(spec: Spec, draw: Callable[..., mx.array]) -> Iterator[Case]:
    dim, last, plan = spec.head_dim, spec.max_len - 1, plan_table(spec)
    seq = min(3, spec.max_len)
    q, k = draw(2, 5, seq, dim), draw(2, 2, seq, dim)
    yield Case("up to the last position", "rope_qk", (q, k), last - seq + 1)
    yield Case("from the lowest position", "RoPE", (q,), -last)
    yield Case("q and k of different lengths", "RotaryEmbedding", (q, k[:, :, :1]))
    yield Case("a 0-d offset", "rope_qk", (q, k), mx.array(last // 2))
    yield Case("an offset for each row", "rope_qk", (q, k), mx.array([last // 3, -2]))
    yield Case(
        "offsets that run past the limit", "rope", (q,), mx.array([last, -last - 1])
    )
    yield Case(
        "one token at each row's offset", "rope", (q[:, :, :1],), mx.array([last, 0])
    )
    yield Case("inverse", "inverse", (q,), last - seq + 1)
    yield Case("gradient", "gradient", (q, k), mx.array([1, last // 2]))

    wrapping = np.array([[2**32, -(2**32) + 1, 0], [2**31, last, -last]])[:, :seq]
    yield Case("64-bit positions", "rope", (q,), positions=mx.array(wrapping, mx.int64))
    if spec.sections:
        shape = (len(spec.sections), 2, seq)
        by_axis = mx.array(np.random.default_rng(1).integers(-last, last + 1, shape))
        yield Case("a position for each axis", "rope_qk", (q, k), positions=by_axis)

    # Rows past the last position serve only negative ones, which count up from them.
    reach = np.concatenate(
        [
            step * np.arange(rows)
            for step, rows in zip(plan.steps, plan.rows, strict=True)
        ]
    )
    edges = np.array(plan.steps)[:, None] * [1, -1] + np.arange(-1, 2)[:, None, None]
    every = np.concatenate([np.minimum(reach, last), edges.ravel(), [last, -last]])
    lowest = -last + np.concatenate([step * np.arange(2) for step in plan.steps])
    positions = mx.array(np.concatenate([every, lowest]).astype(np.int32))
    yield Case(
        "every table row", "rope", (draw(len(positions), dim),), positions=positions
    )


def _layout_cases(spec: Spec, draw: Callable[..., mx.array]) -> Iterator[Case]:
    dim, last = spec.head_dim, spec.max_len - 1
    seq = min(3, spec.max_len)
    offset = last - seq + 1
    for label, dtype in DTYPES.items():
        # As models pass them: slices of one projection, transposed.
        packed = draw(2, seq, 8, dim, dtype=dtype).swapaxes(1, 2)
        qk = (packed[:, :5], packed[:, 5:7])
        weights = (draw(dim, dtype=dtype), draw(2 * dim, dtype=dtype)[::2])
        shifted = draw(2, 2, seq, dim + 1, dtype=dtype)[..., 1:]
        gapped = draw(2, 1, seq, 2 * dim, dtype=dtype)[:, :, ::-1, ::2]
        one_token = (draw(2, 4, 1, dim, dtype=dtype), draw(8, 1, dim, dtype=dtype))
        yield Case(f"{label}, packed and transposed", "rope_qk", qk, offset)
        yield Case(
            f"{label}, misaligned and reversed", "rope_qk", (shifted, gapped), offset
        )
        yield Case(f"{label}, one token in a batch", "rope_qk", one_token, last)
        yield Case(
            f"{label}, with the norm", "norm_rope_qk", qk, offset, weights=weights
        )

    five_axes = draw(2, 3, 2, seq, dim).swapaxes(1, 2)
    repeated = mx.broadcast_to(draw(2, 1, seq, dim), (2, 3, seq, dim))
    offsets = mx.array([0, offset])
    yield Case("rank 5, and broadcast heads", "rope_qk", (five_axes, repeated), offsets)


def large_cases(spec: Spec) -> list[Case]:
    """Cases big enough for the forms that the portable path keeps for large inputs."""
    dim, seq = spec.head_dim, min(16, spec.max_len)
    heads = 2**18 // (seq * dim) + 1
    values = np.random.default_rng(2).standard_normal((1, seq, heads, dim), np.float32)
    x = mx.array(values).astype(mx.float16).swapaxes(1, 2)
    qk, weights = (x, x[:, : heads // 8 + 1]), (x[0, 0, 0], x[0, 1, 0])
    offset = spec.max_len - seq
    return [
        Case(
            "large inputs, with the norm", "norm_rope_qk", qk, offset, weights=weights
        ),
        Case(
            "a large gradient", "gradient", (x[:, : heads // 2 + 1], x[:, :1]), offset
        ),
    ]
