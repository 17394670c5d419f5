"""The calls that every variant must get right."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.config.spec import Spec
from ropegen.emit.plan import plan_table
from ropegen.verify.case import DTYPES, Case


def cases(spec: Spec) -> list[Case]:
    """Seeded, so that a failure can be repeated."""
    maker = _Cases(spec)
    return [
        *maker.decoding(),
        *maker.offsets(),
        *maker.positions(),
        *maker.table_rows(),
        *maker.given_tables(),
        *maker.layouts(),
        *maker.norms(),
        *maker.libraries(),
    ]


def large_cases(spec: Spec) -> list[Case]:
    """Cases big enough for the forms that the `cpu` backend keeps for large inputs."""
    return list(_Cases(spec).large())


def huge_case(spec: Spec) -> tuple[Case, int]:
    """A case with one head, and how often to repeat it so that `cpu` works in parts."""
    maker, seq = _Cases(spec), 41
    qk = maker.heads(1, 1, seq, dtype=mx.bfloat16), maker.heads(1, 1, seq)
    at, weights = maker.places(seq), maker.weights()
    case = Case("in parts", "norm_rope_qk", qk, positions=at, weights=weights)
    return case, -(-(2**22) // qk[0].size)


class _Cases:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._random = spec, np.random.default_rng(0)
        self._last = spec.position_limit - 1
        self._seq = min(3, spec.position_limit)
        # The highest offset for inputs of that length.
        self._top = spec.position_limit - self._seq

    def draw(self, *shape: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        return mx.array(self._random.standard_normal(shape, np.float32)).astype(dtype)

    def heads(self, *shape: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        return self.draw(*shape, self._spec.head_dim, dtype=dtype)

    def qk(self, batch: int, seq: int) -> tuple[mx.array, mx.array]:
        return self.heads(batch, 5, seq), self.heads(batch, 3, seq)

    def weights(self, dtype: mx.Dtype = mx.float32) -> tuple[mx.array, mx.array]:
        """Strided, each in its own way."""
        wide = self.draw(2, 2 * self._spec.head_dim, dtype=dtype)
        return wide[0, ::-2], wide[1, : self._spec.head_dim]

    def places(self, *shape: int, dtype: Any = np.int32) -> mx.array:
        """Valid positions of every size, with a different stride on each axis."""
        size = [2 * count for count in reversed(shape)]
        sizes = float(self._last + 1) ** self._random.random(size) - 1
        values = (sizes * self._random.choice([-1, 1], size)).astype(dtype)
        return mx.array(values)[(slice(None, None, 2),) * len(shape)].T

    def decoding(self) -> Iterator[Case]:
        """One token, and calls that repeat."""
        last, qk = self._last, self.qk(3, 1)
        at = mx.array([last, -1, self._spec.max_len - 1])
        yield Case("one token at each row's offset", "rope", qk[:1], at)
        yield Case("one token of q and k", "rope_qk", qk, at[::-1])
        yield Case("one token, at a shared offset", "rope_qk", qk, at[2:])
        for step in (0, 1, 127, 128, 129, 2, -1):
            offset = min(step, last) if last else 0
            yield Case(f"decoding at offset {offset}", "rope_qk", qk, offset)
        yield Case("one offset for many rows", "rope_qk", self.qk(11, 1), last)
        yield Case("one token of q alone", "rope", qk[:1], last)
        yield Case("one token, turned back", "inverse", qk[:1], last)
        yield Case("a longer k", "rope_qk", (qk[0], self.heads(3, 3, self._seq)))
        yield Case("batches that differ", "rope_qk", (qk[0], qk[1][:1]), last)
        yield Case("one token of rank 2", "rope", (self.heads(1),), at[:1])
        ranks = (self.heads(3, 1), self.heads(3, 2, 3, 1).swapaxes(1, 2))
        yield Case("one token of ranks 3 and 5", "rope_qk", ranks, at)
        yield Case("one token first", "rope", (self.heads(3, 1, 2),), at, seq_axis=1)

    def offsets(self) -> Iterator[Case]:
        last, top, seq = self._last, self._top, self._seq
        q, k = qk = self.qk(2, seq)
        yield Case("the default offset", "rope_qk", qk)
        yield Case("up to the last position", "rope_qk", qk, top)
        yield Case("across max_len", "rope_qk", qk, min(self._spec.max_len - 1, top))
        for at in (0, 125, 126):
            yield Case(f"a few tokens from {at}", "rope", (q,), min(at, top))
        yield Case("the default offset of q alone", "rope", (q,))
        yield Case("the module's default offset", "RoPE", (q,))
        yield Case("from the lowest position", "RoPE", (q,), -last)
        yield Case("q and k of different lengths", "RotaryEmbedding", (q, k[:, :, :1]))
        yield Case("an empty q", "rope_qk", (q[:, :0], k), top)
        yield Case("a 0-d offset", "RotaryEmbedding", qk, mx.array(last // 2))
        yield Case("an offset for each row", "rope_qk", qk, self.places(2))
        yield Case("offsets past the limit", "rope", (q,), mx.array([last, -last - 2]))
        wrapping = mx.array([2**32 + 1, -(2**32)], mx.int64)
        yield Case("offsets that would wrap", "rope", (q,), wrapping)
        yield Case("inverse", "inverse", (q,), top)
        yield Case("the module's inverse", "RoPE inverse", (q,), self.places(2))
        yield Case("gradient", "gradient", qk, mx.array([1, last // 2]))
        yield Case("shifted back", "shift", (q,), -last)
        yield Case("shifted on, at rank 2", "shift", (q[0, 0],), last)
        first = self.heads(2, seq, 2)
        yield Case("shifted row by row", "shift", (first,), self.places(2), seq_axis=1)
        # At rank 4, the default seq_axis is also axis 2.
        flat, weights = (q[:, 0], k[:, 0]), self.weights()
        yield Case("rank 3", "RoPE", flat[:1], top)
        yield Case("rank 3, turned back", "RoPE inverse", flat[:1], top)
        yield Case("rank 3, q and k", "RotaryEmbedding", flat, top)
        yield Case("rank 3, with the norm", "norm_rope_qk", flat, top, weights=weights)
        for width in (self._spec.rotary_dim, self._spec.head_dim + 4):
            x = self.draw(2, 2, seq, width)
            yield Case(f"any_width, at {width}", "RoPE any_width", (x,), top)

    def positions(self) -> Iterator[Case]:
        axes, last, qk = self._spec.axes, self._last, self.qk(2, 3)
        yield Case("positions for all rows", "RoPE", qk[:1], positions=self.places(3))
        wrapping = mx.array([[2**32, -(2**32) + 1, 0], [2**31, last, -last]], mx.int64)
        odd = mx.array([[np.nan, np.inf, -np.inf], [-0.25, last + 1, 0.999]])
        kinds = {
            "positions with a batch of 1": self.places(1, 3),
            "positions for each row": self.places(2, 3),
            "64-bit positions": wrapping,
            "positions that are not finite": odd,
            "fractions": self.places(2, 3, dtype=np.float32),
        }
        if axes > 1:
            is_valid = mx.arange(3 * axes).reshape(axes, 1, 3) % 4
            kinds["a position for each axis"] = self.places(axes, 2, 3)
            kinds["fractions for each axis"] = self.places(axes, 2, 3, dtype=np.float32)
            kinds["each axis, with a batch of 1"] = self.places(axes, 1, 3)
            kinds["one axis past the limit"] = mx.where(is_valid, 0, last + 1)
        for name, at in kinds.items():
            yield Case(name, "RotaryEmbedding", qk, positions=at)
            yield Case(f"the tables of {name}", "cos_sin", qk[:1], positions=at)

    def table_rows(self) -> Iterator[Case]:
        plan = plan_table(self._spec)
        for label, digits, dtype in [
            ("row", plan.digits, np.int32),
            ("row for a fraction", plan.fraction_digits, np.float32),
        ]:
            rows = [digit.step * np.arange(digit.rows) for digit in digits]
            rows += [d.step * s + np.arange(-1, 2) for d in digits for s in (1, -1)]
            if digits:
                at = mx.array(np.concatenate(rows).astype(dtype))
                x = self.heads(len(at))
                yield Case(f"every table {label}", "rope", (x,), positions=at)

    def given_tables(self) -> Iterator[Case]:
        qk, one = self.qk(2, 3), self.qk(2, 1)
        for width in (self._spec.pairs, self._spec.rotary_dim):
            cos, sin = self.draw(2, 3, 2 * width)[..., ::2], self.draw(width, 3, 2).T
            name = f"tables of {width}"
            yield Case(name, "rope_qk", qk, cos_sin=(cos, sin))
            yield Case(f"{name} for all rows", "rope_qk", qk, cos_sin=(sin[1], cos[1]))
            yield Case(f"{name}, turned back", "inverse", qk[:1], cos_sin=(sin, cos))
            yield Case(f"{name}: the gradient", "gradient", qk, cos_sin=(cos, sin))
            halves = cos[:1, :1].astype(mx.bfloat16), sin[:1, :1].astype(mx.float16)
            yield Case(f"{name} in two dtypes", "rope", one[:1], cos_sin=halves)

    def libraries(self) -> Iterator[Case]:
        """MLX compiles a library for each mix of dtypes, so here is each usual one."""
        for label, dtype in DTYPES.items():
            other = mx.bfloat16 if dtype == mx.float32 else mx.float32
            packed = self.heads(9, 1, 4, dtype=dtype).swapaxes(1, 2)
            qk = packed[:, :2], packed[:, 3:]
            tables = self.draw(2, 9, 1, self._spec.rotary_dim)
            places: dict[str, dict[str, Any]] = {
                "offsets": {"offset": self.places(9)},
                "positions": {"positions": self.places(9, 1)},
                "fractions": {"positions": self.places(9, 1, dtype=np.float32)},
                "its own tables": {"cos_sin": tuple(tables.astype(dtype))},
                "other tables": {"cos_sin": tuple(tables.astype(other)[..., ::2])},
            }
            for source, place in places.items():
                name = f"decoding in {label}, with {source}"
                yield Case(f"{name}: q alone", "rope", qk[:1], **place)
                yield Case(name, "rope_qk", qk, **place)
                for weights in (self.weights(dtype), self.weights(other)):
                    normed = f"{name} and a norm in {weights[0].dtype}"
                    yield Case(normed, "norm_rope_qk", qk, weights=weights, **place)
                    normed, weight = f"{normed}: q alone", weights[:1]
                    yield Case(normed, "norm_rope", qk[:1], weights=weight, **place)

    def layouts(self) -> Iterator[Case]:
        dim, seq, top = self._spec.head_dim, self._seq, self._top
        for label, dtype in DTYPES.items():
            # As models pass them: slices of one projection, transposed.
            packed = self.heads(2, seq, 8, dtype=dtype).swapaxes(1, 2)
            qk, weights = (packed[:, :5], packed[:, 5:7]), self.weights(dtype)
            yield Case(f"{label}, packed and transposed", "rope_qk", qk, top)
            yield Case(f"{label}, normed", "norm_rope_qk", qk, top, weights=weights)
            shifted = self.draw(2, 2, seq, dim + 1, dtype=dtype)[..., 1:]
            qk = shifted, self.draw(2, 1, seq, 2 * dim, dtype=dtype)[:, :, ::-1, ::2]
            yield Case(f"{label}, misaligned and reversed", "rope_qk", qk, top)
        mixed = self.heads(2, 2, seq), self.heads(2, 1, seq, dtype=mx.bfloat16)
        yield Case("q and k of different dtypes", "rope_qk", mixed, top)
        yield Case("float16 overflow", "rope", (self._extreme(2, 2, seq),), top)
        odd = np.resize(np.array([0x7C01, 0xFE55, 0x8000, 1, 7], "u2"), (2, seq, dim))
        odd[..., : self._spec.rotary_dim] = 0x3C00
        yield Case("NaNs in the tail", "rope", (mx.array(odd).view(mx.float16),), top)
        repeated = mx.broadcast_to(self.heads(2, 1, seq), (2, 3, seq, dim))
        qk, at = (self.heads(2, 3, 2, seq).swapaxes(1, 2), repeated), self.places(2)
        yield Case("rank 5, and broadcast heads", "rope_qk", qk, at)
        shapes = {0: (3, 2), 1: (2, 3, 4, 2), 2: (2, 2, 3), -3: (2, 4, 3, 2)}
        for axis, shape in shapes.items():
            x, ids = self.heads(*shape), self.places(2 if axis else 1, 3)
            yield Case(f"seq_axis {axis}", "rope", (x,), positions=ids, seq_axis=axis)
        # Enough tokens for a thread to take several heads, and for a second threadgroup.
        q, k = self.qk(2, 19)
        yield Case("runs of heads", "rope_qk", (q, k), at)
        yield Case("runs in short rows", "rope_qk", self.qk(16, 2), self.places(16))
        first = q.swapaxes(1, 2), self.heads(2, 19, 9)
        yield Case("runs, tokens first", "rope_qk", first, at, seq_axis=1)
        yield Case("runs, normed", "norm_rope_qk", (k, q), at, weights=self.weights())

    def norms(self) -> Iterator[Case]:
        spec, qk, weights = self._spec, self.qk(2, 3), self.weights()
        half = weights[1].astype(mx.bfloat16)
        axes = [spec.axes] if spec.axes > 1 else []
        # In a long sum, equal squares round the same way, and small ones vanish.
        even = mx.broadcast_to(qk[0][..., :1], qk[0].shape)
        spike = mx.where(mx.arange(spec.head_dim) == 0, 1024.0, 0.249)
        spiked = mx.broadcast_to(spike, qk[1].shape)
        changes: dict[str, dict[str, Any]] = {
            "positions": {"positions": self.places(*axes, 2, 3)},
            "tables": {"cos_sin": tuple(self.draw(2, 2, 3, spec.pairs))},
            "a weight offset": {"weight_offset": 1.5},
            "a negative weight offset": {"weight_offset": -1.0},
            "another eps": {"eps": 0.5},
            "tokens first": {"inputs": (self.heads(2, 3, 2),) * 2, "seq_axis": 1},
            "no weight for q": {"weights": (None, half)},
            "no weights": {"weights": (None, None)},
            "unlike weights": {"weights": (weights[0], half)},
            "even and spiked heads": {"inputs": (even, spiked)},
        }
        usual = Case("", "norm_rope_qk", qk, self.places(2), weights=weights)
        for label, change in changes.items():
            both = replace(usual, name=f"the norm with {label}", **change)
            yield both
            alone: Any = {"inputs": both.inputs[:1], "weights": both.weights[:1]}
            yield replace(
                both, name=f"{both.name}: q alone", entry="norm_rope", **alone
            )
        x = self.heads(self._seq)
        yield Case("the norm's defaults", "norm_rope_qk", (x, x), weights=weights)
        yield Case("the norm's defaults: q alone", "norm_rope", (x,), weights=(half,))

    def large(self) -> Iterator[Case]:
        seq = min(4, self._spec.position_limit)
        top, columns = self._last + 1 - seq, self._spec.rotary_dim
        few, many = (-(-size // (seq * columns)) for size in (2**14, 2**18))
        x = self.heads(1, seq, many, dtype=mx.float16).swapaxes(1, 2)
        qk, weights = (x, x[:, :few]), self.weights(mx.float16)
        yield Case("large, with the norm", "norm_rope_qk", qk, top, weights=weights)
        y = x[:, :few].astype(mx.bfloat16)
        yield Case("a large gradient", "gradient", (y, y[:, :1]), top)
        yield Case("large, in bfloat16", "rope", (y,), top)
        yield Case("large float16 overflow", "rope", (self._extreme(1, few, seq),), top)
        yield self._float16_ties()
        cos, sin = self.draw(2, seq, columns)
        name = "large, with the norm and tables"
        yield Case(name, "norm_rope_qk", qk, cos_sin=(cos, sin), weights=weights)
        long = min(130, self._spec.position_limit)
        yield Case("many tokens", "rope", (self.heads(long),), self._last + 1 - long)

    def _float16_ties(self) -> Case:
        """Pairs of (1, 0) come out as the tables, which hold ties and their neighbours."""
        spec = self._spec
        shape = (2, -(-(2**13) // spec.pairs), spec.pairs)
        below = self._random.integers(0, 2**11, shape).astype(np.uint16)
        ties = (
            sum(b.view(np.float16).astype(np.float32) for b in (below, below + 1)) / 2
        )
        beside = np.nextafter(ties, ties * self._random.integers(0, 3, shape, np.int8))
        cos, sin = mx.array(beside * self._random.choice([-1, 1], shape))
        columns = mx.arange(spec.head_dim)
        is_first = columns < spec.pairs if spec.layout == "half" else columns % 2 == 0
        x = mx.tile(is_first.astype(mx.float16), (shape[1], 1))
        return Case("float16 ties", "rope", (x,), cos_sin=(cos, sin), is_exact=True)

    def _extreme(self, *shape: int) -> mx.array:
        """float16 heads with an infinity or a NaN, about to overflow, or subnormal."""
        x = np.array(self.heads(*shape))
        rows = x.reshape(-1, x.shape[-1])
        rows[::4, 0] *= np.inf
        rows[1::4] = 65000 * np.sign(rows[1::4])
        rows[2::4] *= 2.0**-16
        bits = x.astype(np.float16).view(np.uint16)
        bits.reshape(rows.shape)[3::8, 0] = 0x7C01
        return mx.array(bits).view(mx.float16)
