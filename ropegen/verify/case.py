"""One call of a variant, described so that it can be both run and judged."""

from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from ropegen.verify.forms import Form
from ropegen.verify.oracle import Floats

EPS = 1e-3  # Large enough that leaving it out shows.
DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}

Entry = Literal[
    "rope",
    "inverse",
    "gradient",
    "rope_qk",
    "norm_rope",
    "norm_rope_qk",
    "shift",
    "cos_sin",
    "RoPE",
    "RoPE inverse",
    "RoPE any_width",
    "RotaryEmbedding",
]


def to_numpy(x: mx.array) -> Floats:
    is_float = mx.issubdtype(x.dtype, mx.floating)
    return np.array(x.astype(mx.float32) if is_float else x, np.float64)


@dataclass(frozen=True)
class Case:
    name: str
    entry: Entry
    inputs: tuple[mx.array, ...]
    offset: int | mx.array = 0
    positions: mx.array | None = None
    weights: tuple[mx.array | None, ...] = ()
    cos_sin: tuple[mx.array, mx.array] | None = None
    seq_axis: int = -2
    weight_offset: float = 0.0
    eps: float = EPS
    # Whether the arithmetic rounds nothing, so that only one result is right.
    is_exact: bool = False

    @property
    def form(self) -> Form:
        if self.cos_sin or self.entry == "cos_sin":
            return Form("tables", bool(self.weights))
        has_positions = self.positions is not None or self.entry == "shift"
        return Form("positions" if has_positions else "offset", bool(self.weights))

    def token_positions(self, seq: int) -> Floats:
        """Each token's position, as `(axes, batch, seq)`."""
        if self.positions is not None:
            return np.array(to_numpy(self.positions), ndmin=3)
        offset = self.offset
        start = to_numpy(offset) if isinstance(offset, mx.array) else float(offset)
        steps = np.zeros(seq) if self.entry == "shift" else np.arange(seq)
        return np.asarray(np.reshape(start, (1, -1, 1)) + steps)

    def run(self, variant: Any, backend: str | None) -> tuple[mx.array, ...]:
        # Defaults are left to the variant, so that they are checked too.
        options = {
            key: value
            for key in ("offset", "positions", "cos_sin", "seq_axis", "weight_offset")
            if (value := getattr(self, key)) is not getattr(Case, key)
        }
        outputs = self._call(variant, **options, backend=backend)
        return (outputs,) if isinstance(outputs, mx.array) else tuple(outputs)

    def _call(self, variant: Any, **options: Any) -> Any:
        xs = list(self.inputs)
        match self.entry:
            case "rope" | "rope_qk":
                return getattr(variant, self.entry)(*xs, **options)
            case "shift":
                return variant.shift(*xs, **options | {"offset": self.offset})
            case "inverse":
                return variant.rope(*xs, inverse=True, **options)
            case "gradient":
                return mx.vjp(lambda *x: variant.rope_qk(*x, **options), xs, xs)[1]
            case "norm_rope" | "norm_rope_qk":
                return getattr(variant, self.entry)(
                    *xs, *self.weights, self.eps, **options
                )
            case "cos_sin":
                tables = variant.cos_sin(options.pop("positions"))
                return variant.rope(*xs, cos_sin=tables, **options)
            case "RoPE" | "RotaryEmbedding":
                return getattr(variant, self.entry)()(*xs, **options)
            case "RoPE inverse":
                return variant.RoPE()(*xs, inverse=True, **options)
            case "RoPE any_width":
                return variant.RoPE(any_width=True)(*xs, **options)
