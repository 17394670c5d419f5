"""A helper is examined once and small, and yet gives stock's results at every size."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from patching_support import change, counting, patched
from support import draw

from ropegen import rotate_half
from ropegen.patching.reading import helpers, written_norms

pytestmark = pytest.mark.usefixtures("quick_variants")

WIDTH = 16
# Batches, heads and lengths, among them all that coincide with another size or a threshold.
SIZES = [
    (2, 4, n) for n in (9, 2, 3, 4, 8, 16, 23, 24, 25, 39, 40, 41, 48, 64, 65, 100)
]
SIZES += [(1, 4, 1), (1, 4, 30), (5, 4, 1), (6, 2, 6), (16, 16, 16), (3, 8, 10)]


class Attention(nn.Module):
    def __init__(self, helper):
        super().__init__()
        self.apply_rope = helper

    def __call__(self, q, k, *where):
        q = self.apply_rope(q, *where)
        k = self.apply_rope(k, *where)
        return q, k


def plain(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def by_angles(x, angles):
    return plain(x, angles.cos(), angles.sin()).astype(x.dtype)


def at(x, positions, dtype=mx.float32):
    inv_freq = (100 ** -(mx.arange(8) / 8)).astype(dtype)
    return by_angles(x, mx.tile(positions[:, None] * inv_freq, 2))


def length(x):
    return x.shape[-2]


def tables(batch, seq):
    return draw(seq, WIDTH, seed=1), draw(seq, WIDTH, seed=2)


def long_tables(batch, seq):
    return tables(batch, 120)


def an_offset(batch, seq):
    return [mx.array(1001)]


INDIFFERENT = {
    "tables": (plain, tables),
    "tables for each row": (
        plain,
        lambda b, n: [draw(b, 1, n, WIDTH, seed=s) for s in (1, 2)],
    ),
    "stacked": (lambda x, t: plain(x, t[0], t[1]), lambda b, n: [draw(2, n, WIDTH)]),
    "longer": (
        lambda x, c, s: plain(x, c[3 : length(x) + 3], s[: length(x)]),
        long_tables,
    ),
    "a given length": (
        lambda x, c, s, n: plain(x, c[:n], s[:n]),
        lambda b, n: (*long_tables(b, n), n),
    ),
    "angles": (by_angles, lambda b, n: [draw(n, WIDTH)]),
    "positions": (at, lambda b, n: [3 * mx.arange(n)]),
    "no argument": (lambda x: at(x, mx.arange(length(x))), lambda b, n: ()),
}
PARTICULAR = {
    "past a length": lambda x, c, s: plain(x, c, s if length(x) <= 40 else -s),
    "below a length": lambda x, c, s: plain(x, c, s if length(x) > 3 else -s),
    "at one length": lambda x, c, s: plain(x, c, -s if length(x) == 23 else s),
    "between two": lambda x, c, s: plain(x, c, -s if 38 < length(x) < 42 else s),
    "at multiples": lambda x, c, s: plain(x, c, s if length(x) % 24 else -s),
    "at its width": lambda x, c, s: plain(x, c, -s if length(x) == x.shape[-1] else s),
    "past a batch": lambda x, c, s: plain(x, c, s if len(x) < 5 else -s),
    "past a size": lambda x, c, s: plain(x, c, s if x.size < 30_000 else -s),
    "by the length": lambda x, c, s: plain(x, c, s * max(1.0, length(x) / 50)),
    "first tokens": lambda x, c, s: mx.concatenate(
        [plain(x, c, s)[..., :40, :], x[..., 40:, :]], -2
    ),
    "by a mask": lambda x, c, s: mx.where(
        mx.arange(length(x))[:, None] < 40, plain(x, c, s), x[..., ::-1]
    ),
}
CASES = INDIFFERENT | {name: (helper, tables) for name, helper in PARTICULAR.items()}
CASES["last rows"] = (
    lambda x, c, s: plain(x, c[-length(x) :], s[-length(x) :]),
    long_tables,
)
CASES["the second row's"] = (
    lambda x, c, s: plain(x, c[1], s[1]),
    lambda b, n: [draw(b + 1, n, WIDTH, seed=s) for s in (1, 2)],
)
CASES["clamped"] = (
    lambda x, offset: at(x, offset + mx.minimum(mx.arange(length(x)), 40)),
    an_offset,
)


@pytest.fixture
def examined(monkeypatch):
    """The size of the heads in each trial."""
    sizes, start = [], helpers._Trial.__init__

    def noting(trial, call, seal):
        sizes.append(call.arrays[0].size)
        start(trial, call, seal)

    monkeypatch.setattr(helpers._Trial, "__init__", noting)
    return sizes


@pytest.mark.parametrize("first", [0, -2, 15], ids=["short", "coinciding", "long"])
@pytest.mark.parametrize("name", CASES)
def test_every_size_gives_stocks_results(name, first):
    helper, where = CASES[name]
    block = patched(stock := Attention(helper))[0]
    for batch, heads, seq in (SIZES[first], *SIZES):
        given = (
            draw(batch, heads, seq, WIDTH),
            draw(batch, 2, seq, WIDTH),
            *where(batch, seq),
        )
        assert max(map(change, block(*given), stock(*given))) < 1e-4, (
            batch,
            heads,
            seq,
        )


@pytest.mark.parametrize("name", INDIFFERENT)
def test_a_new_length_or_batch_is_fused_unexamined(
    name, examined, unverified_variant, monkeypatch
):
    variants = counting(unverified_variant, served := [])
    monkeypatch.setattr("ropegen.cache.cached_variant", variants)
    helper, where = INDIFFERENT[name]
    block = patched(Attention(helper))[0]
    for seq in (110, *range(50, 80)):
        batch = 2 + seq % 9
        block(*[draw(batch, 32, seq, WIDTH)] * 2, *where(batch, seq))
    assert len(served) == 31
    assert len(examined) <= 2 and max(examined) < 32 * 50 * WIDTH


def test_a_refusal_holds_for_every_length_too(examined):
    block = patched(Attention(lambda x, c, s: plain(x, c, s) + x[..., ::-1]))[0]
    for seq in range(20, 40):
        block(*[draw(1, 4, seq, WIDTH)] * 2, *tables(1, seq))
    assert len(examined) == 1


class SizedNorm(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.weight, self.limit = draw(WIDTH), limit

    def __call__(self, x):
        squares = x.square().sum(-1, keepdims=True) / x.shape[-1]
        y = self.weight * x / mx.sqrt(squares + 1e-6)
        return y if length(x) <= self.limit else -y


class Normed(Attention):
    def __init__(self, limit):
        super().__init__(plain)
        self.q_norm, self.k_norm = SizedNorm(limit), SizedNorm(limit)

    def __call__(self, q, k, *where):
        q, k = self.q_norm(q), self.k_norm(k)
        q = self.apply_rope(q, *where)
        k = self.apply_rope(k, *where)
        return q, k


def test_a_norm_that_asks_for_sizes_is_examined_small_too(monkeypatch):
    errors, shapes = written_norms._NormTrial._errors, []
    noting = lambda trial, shape: shapes.append(shape) or errors(trial, shape)
    monkeypatch.setattr(written_norms._NormTrial, "_errors", noting)
    block, report = patched(stock := Normed(limit=45))
    for seq in range(20, 50):
        given = *[draw(2, 8, seq, WIDTH)] * 2, *tables(2, seq)
        assert max(map(change, block(*given), stock(*given))) < 1e-5
        assert len(shapes) <= 4 or seq > 45
    assert report.fused[""].startswith("norm_rope_qk")


ROUNDING = {
    "an offset's positions": (
        lambda x, offset: at(x, (offset + mx.arange(length(x))).astype(x.dtype)),
        an_offset,
    ),
    "given positions": (
        lambda x, ids: at(x, ids.astype(x.dtype)),
        lambda b, n: [4099 + mx.arange(n)],
    ),
    "its own positions": (
        lambda x: at(x, mx.arange(length(x), dtype=x.dtype) + 4099),
        lambda b, n: (),
    ),
    "frequencies": (
        lambda x, ids: at(x, ids, x.dtype),
        lambda b, n: [40990 + mx.arange(n)],
    ),
    "given angles": (
        lambda x, angles: by_angles(x, angles.astype(x.dtype)),
        lambda b, n: [4000 * draw(n, WIDTH)],
    ),
}


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("name", ROUNDING)
def test_a_helper_that_rounds_its_angles_stays_stock(name, dtype):
    helper, where = ROUNDING[name]
    block, report = patched(stock := Attention(helper))
    given = *[draw(1, 4, 9, WIDTH, dtype=dtype)] * 2, *where(1, 9)
    assert max(map(change, block(*given), stock(*given))) == 0
    assert "to half precision" in report.unfused[""]
    assert report.summary() == f"running the stock model: {report.unfused['']}"


@pytest.mark.parametrize("name", ["tables", "angles", "positions"])
def test_a_table_that_is_refilled_through_numpy_is_read_again(name):
    helper, where = INDIFFERENT[name]
    block = patched(stock := Attention(helper))[0]
    given = *[draw(1, 4, 9, WIDTH)] * 2, *where(1, 9)
    for value in (2, 3, 5):
        mx.eval(block(*given))
        np.array(given[2], copy=False)[:] = value
        assert max(map(change, block(*given), stock(*given))) < 1e-5
