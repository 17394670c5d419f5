"""Hand-written helpers that apply tables: every spelling, and those that only seem to."""

import collections
import pickle

import mlx.core as mx
import pytest
from mlx import nn
from patching_support import change, counting, holder, operations, patched
from support import draw

import ropegen
from ropegen import rotate_half

pytestmark = pytest.mark.usefixtures("quick_variants")

BATCH, SEQ, HEADS, WIDTH = 2, 5, 3, 16


def pairs_of(x):
    return x[..., 0::2], x[..., 1::2]


def woven(a, b):
    return mx.stack([a, b], -1).flatten(-2)


def wide(x, cos, sin):
    return x * cos[:, None] + rotate_half(x) * sin[:, None]


def narrow(x, tables):
    (a, b), (cos, sin) = pairs_of(x.astype(mx.float32)), tables
    cos, sin = cos[:, None], sin[:, None]
    return woven(a * cos - b * sin, a * sin + b * cos).astype(x.dtype)


def packed(x, table):
    return narrow(x, (table[..., 0], table[..., 1]))


def matrices(x, table):
    columns = mx.unflatten(x, -1, (-1, 1, 2))
    return (table[:, None] * columns).sum(-1).flatten(-2)


def complex_product(x, table):
    y = mx.contiguous(x.astype(mx.float32)).view(mx.complex64) * table[:, None]
    return woven(y.real, y.imag).astype(x.dtype)


def by_angles(x, angles):
    return narrow(x, (angles.cos(), angles.sin()))


def partial(x, cos, sin):
    return mx.concatenate([wide(x[..., :8], cos, sin), x[..., 8:]], -1)


def per_row(x, cos, sin):
    return x * cos[:, :, None] + rotate_half(x) * sin[:, :, None]


def longer(x, cos, sin):
    return wide(x, cos[1 : x.shape[1] + 1], sin[1 : x.shape[1] + 1])


def by_positions(x, ids):
    return by_angles(x, ids[:, None] * 100 ** -(mx.arange(8) / 8))


COMPILED = mx.compile(wide)


def compiled(x, cos, sin):
    return COMPILED(x, cos, sin)


def two(*shape):
    return draw(*shape, seed=1), draw(*shape, seed=2)


# Each with its tables, and whether they are read where they lie.
SPELLINGS = {
    wide: (lambda: two(SEQ, 16), True),
    narrow: (lambda: [two(SEQ, 8)], True),
    packed: (lambda: [draw(SEQ, 8, 2)], True),
    partial: (lambda: two(SEQ, 8), True),
    per_row: (lambda: two(BATCH, SEQ, 16), True),
    longer: (lambda: two(SEQ + 4, 16), True),
    by_positions: (lambda: [mx.array([3, 1, 40, 41, 7])], True),
    compiled: (lambda: two(SEQ, 16), True),
    matrices: (lambda: [draw(SEQ, 8, 2, 2)], False),
    complex_product: (lambda: [draw(SEQ, 8) + 1j * draw(SEQ, 8, seed=1)], False),
    by_angles: (lambda: [draw(SEQ, 8)], False),
}


class Attention(nn.Module):
    """Its heads are (batch, seq, heads, width)."""

    def __init__(self, helper=None):
        super().__init__()
        self.project, self.apply_rope = nn.Linear(8, 2 * HEADS * WIDTH), helper
        self.q_norm, self.k_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q_norm.weight, self.k_norm.weight = two(WIDTH)

    def heads(self, x):
        return mx.split(mx.unflatten(self.project(x), -1, (-1, WIDTH)), 2, -2)

    def __call__(self, x, *tables):
        q, k = self.heads(x)
        q = self.q_norm(q.astype(mx.float32)).astype(q.dtype)
        k = self.k_norm(k.astype(mx.float32)).astype(k.dtype)
        q = self.apply_rope(q, *tables)
        k = self.apply_rope(k, *tables)
        return q, k


def check(stock, *tables, dtype=mx.float32, x=None):
    """The report, after a call that gave stock's results."""
    stock.set_dtype(dtype)
    block, report = patched(stock)
    x = draw(BATCH, SEQ, 8, dtype=dtype) if x is None else x
    for got, expected in zip(block(x, *tables), stock(x, *tables), strict=True):
        assert change(got, expected) < (1e-5 if dtype == mx.float32 else 0.03)
    return report


def work(block, *tables, layers=1):
    """The launches after the projection."""
    x = draw(BATCH, SEQ, 8)
    mx.eval(tables)
    counts = operations(lambda x: [block(x + n, *tables) for n in range(layers)], x)
    return counts - operations(lambda x: [block.heads(x + n) for n in range(layers)], x)


@pytest.mark.parametrize(
    "dtype", [mx.float32, mx.bfloat16], ids=["float32", "bfloat16"]
)
@pytest.mark.parametrize("helper", SPELLINGS, ids=lambda helper: helper.__name__)
def test_a_spelling_is_fused_with_its_norms(helper, dtype):
    report = check(Attention(helper), *SPELLINGS[helper][0](), dtype=dtype)
    assert report.fused == {"": "norm_rope_qk: q_norm, k_norm, apply_rope"}
    assert not (report.pending or report.notes)


@pytest.mark.parametrize("helper", SPELLINGS, ids=lambda helper: helper.__name__)
def test_tables_are_read_in_place_or_worked_out_once(helper):
    make_tables, is_in_place = SPELLINGS[helper]
    stock = Attention(helper)
    block = patched(stock, backend="metal")[0]
    one, three = (work(block, *make_tables(), layers=n) for n in (1, 3))
    assert three - one == collections.Counter(CustomKernel=2)
    assert (one.total() == 1) == is_in_place
    assert one.total() < work(stock, *make_tables()).total()


@pytest.mark.parametrize("helper", [wide, packed, matrices, by_angles])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_reach_the_tables(helper, is_compiled):
    def gradients(block):
        def loss(x, *tables):
            return sum((y * draw(*y.shape)).sum() for y in block(x, *tables))

        arrays = draw(BATCH, SEQ, 8), *SPELLINGS[helper][0]()
        grad = mx.grad(loss, range(len(arrays)))
        return (mx.compile(grad) if is_compiled else grad)(*arrays)

    if is_compiled:
        mx.enable_compile()
    block, report = patched(stock := Attention(helper), backend="mlx")
    assert max(map(change, gradients(block), gradients(stock))) < 1e-5
    assert report.fused and not report.pending


def test_the_report_waits_for_the_first_call():
    block, report = patched(Attention(wide))
    assert report.pending == {""} and "at the first call" in report.fused[""]
    assert "1 of them to be confirmed" in report.summary()
    block(draw(BATCH, SEQ, 8), *two(SEQ, 16))
    assert report.summary().startswith("fused 1 of 1 attention blocks (")
    assert "confirmed" not in report.summary() + report.fused[""]


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 3), (3, 3), (16, 16), (1, 8)])
@pytest.mark.parametrize("helper", [per_row, by_angles, packed])
def test_sizes_that_coincide(helper, shape):
    tables = {
        per_row: two(*shape, 16),
        by_angles: [draw(shape[1], 8)],
        packed: [draw(shape[1], 8, 2)],
    }
    report = check(Attention(helper), *tables[helper], x=draw(*shape, 8))
    assert report.fused and not report.notes


def test_tables_that_change_in_place():
    def outputs(block):
        x, angles = draw(BATCH, SEQ, 8), draw(SEQ, 8)
        first = block(x, angles)
        angles[0] = 3.0
        return *first, *block(x, angles)

    stock = Attention(by_angles)
    assert max(map(change, outputs(patched(stock)[0]), outputs(stock))) < 1e-5


class Tools:
    @staticmethod
    def rotate_both(xq, xk, *, cos, sin):
        return wide(xq, cos, sin), wide(xk, cos, sin)

    @classmethod
    def rotate(cls, tables, x):
        return narrow(x, tables)

    @staticmethod
    def scores(q, k, tables):
        q, k = Tools.rotate(tables, q), Tools.rotate(tables, k)
        return q * k, q - k


class Keywords(Attention):
    def __call__(self, x, cos, sin):
        q, k = self.heads(x)
        q, k = self.q_norm(q), self.k_norm(k)
        return Tools.rotate_both(cos=cos, xk=k, xq=q, sin=sin)


class ThroughAFunction(Attention):
    def __call__(self, x, *tables):
        return Tools.scores(*self.heads(x), tables)


class Wrapped(Attention):
    def __call__(self, x, *tables):
        q, k = self.heads(x)
        q = mx.abs(Tools.rotate(tables, self.q_norm(q)))
        k = mx.abs(Tools.rotate(tables, self.k_norm(k)))
        return q, k


class Watched(Attention):
    def watch(self, x):
        self.last = x
        return x

    def __call__(self, x, *tables):
        q, k = self.heads(x)
        q = self.watch(Tools.rotate(tables, self.q_norm(q)))
        k = self.watch(Tools.rotate(tables, self.k_norm(k)))
        return q, k


class AMethod(Attention):
    gain = 1.0

    def _rotary(self, x, cos, sin):
        return wide(x, cos * self.gain, sin)

    def __call__(self, x, cos, sin):
        q, k = self.heads(x)
        return self._rotary(q, cos[:SEQ], sin[:SEQ]), self._rotary(
            k, cos[:SEQ], sin[:SEQ]
        )


class Inline(nn.Module):
    """A module with its tokens on axis 1, its own tables, and no helper."""

    def __init__(self):
        super().__init__()
        self._tables = {4: two(64, 1, 8)}

    def __call__(self, x, *, offset):
        batch, seq, heads, width = x.shape
        even, odd = x[..., 0::2], x[..., 1::2]
        cos, sin = (
            table[offset : offset + seq] for table in self._tables[x.dtype.size]
        )
        turned = mx.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
        return turned.reshape(batch, seq, heads, width)


class AModule(Attention):
    def __init__(self):
        super().__init__()
        self.rope = Inline()

    def __call__(self, x, offset=9):
        return [self.rope(q_or_k, offset=offset) for q_or_k in self.heads(x)]


class Formulas(Attention):
    def __call__(self, x, cos, sin):
        (q, k), cos, sin = self.heads(x), cos[:, None], sin[:, None]
        q, k = self.q_norm(q), self.k_norm(k)
        q = q * cos + rotate_half(q) * sin
        k = k * cos + rotate_half(k) * sin
        return q, k


class FromTheStart(Attention):
    def _rope(self, x):
        return by_positions(x, mx.arange(x.shape[1]))

    def __call__(self, x):
        q, k = self.heads(x)
        return self._rope(q), self._rope(k)


class Computing(nn.Module):
    """It makes its angles at each call, from an offset that may be an array."""

    def __call__(self, x, offset=0):
        if isinstance(offset, mx.array):
            offset = offset.max().item()
        positions = mx.arange(offset, offset + x.shape[1]).astype(mx.float32)
        return by_angles(x, positions[:, None] * 300 ** -(mx.arange(8) / 8))


class ByOffset(Attention):
    def __init__(self):
        super().__init__()
        self.rope = Computing()

    def __call__(self, x, offset=9):
        q, k = self.heads(x)
        q, k = self.q_norm(q), self.k_norm(k)
        return self.rope(q, offset), self.rope(k, offset)


class Direct(Attention):
    def __call__(self, x, offset=9):
        q, k = (part.swapaxes(1, 2) for part in self.heads(x))
        q, k = self.q_norm(q), self.k_norm(k)
        q = mx.fast.rope(q, 8, traditional=True, base=500.0, scale=1.0, offset=offset)
        k = mx.fast.rope(k, 8, traditional=True, base=500.0, scale=1.0, offset=offset)
        return q, k


# Each with its tables, its launches of a kernel, and its entry in the report.
CALLERS = {
    Keywords: (two, 1, "norm_rope_qk: q_norm, k_norm, Tools.rotate_both"),
    ThroughAFunction: (lambda *_: two(SEQ, 8), 1, "rope_qk: Tools.rotate"),
    Wrapped: (lambda *_: two(SEQ, 8), 1, "norm_rope_qk: q_norm, k_norm, Tools.rotate"),
    Watched: (lambda *_: two(SEQ, 8), 2, "norm_rope: q_norm, k_norm, Tools.rotate"),
    AMethod: (two, 1, "rope_qk: _rotary"),
    AModule: (lambda *_: (), 2, "rope: rope"),
    Formulas: (two, 1, "norm_rope_qk: q_norm, k_norm, its own arithmetic"),
    FromTheStart: (lambda *_: (), 1, "rope_qk: _rope"),
    ByOffset: (lambda *_: (), 1, "norm_rope_qk: q_norm, k_norm, rope"),
    Direct: (lambda *_: (), 1, "norm_rope_qk: q_norm, k_norm, mx.fast.rope"),
}


@pytest.mark.parametrize("cls", CALLERS)
def test_a_way_of_calling(cls):
    make_tables, kernels, entry = CALLERS[cls]
    tables = make_tables(SEQ, 16)
    assert check(cls(), *tables).fused == {"": entry}
    block = pickle.loads(pickle.dumps(patched(cls(), backend="metal")[0]))
    assert work(block, *tables)["CustomKernel"] == kernels
    assert work(cls(), *tables)["CustomKernel"] == 0


def test_a_repeated_call_notices_what_has_changed(monkeypatch):
    block, x = patched(stock := Keywords())[0], draw(BATCH, 1, 8)
    steps = [
        lambda: None,
        lambda: [setattr(b.q_norm, "eps", 0.5) for b in (stock, block)],
        lambda: [setattr(b.k_norm, "eps", 0.5) for b in (stock, block)],
        lambda: monkeypatch.setattr(f"{__name__}.rotate_half", lambda x: x[..., ::-1]),
    ]
    for step in steps:
        step()
        for tables in [two(1, 16)] * 3 + [two(1, 1)]:
            assert max(map(change, block(x, *tables), stock(x, *tables))) < 1e-5


def test_norms_that_stay_apart_are_named():
    report = check(ThroughAFunction(), *two(SEQ, 8))
    assert report.notes[""].startswith("q_norm, k_norm: only an RMSNorm")


def test_a_helper_follows_its_settings():
    stock, x, tables = AMethod(), draw(BATCH, SEQ, 8), two(SEQ, 16)
    block, report = patched(stock)
    for gain in range(1, 20):
        stock.gain = block.gain = gain
        assert change(block(x, *tables)[0], stock(x, *tables)[0]) < 1e-5
    assert "its settings change from call to call" in report.notes[""]


@pytest.mark.parametrize("cls", [AModule, ByOffset])
def test_decoding_reads_a_module_once(cls):
    block, report = patched(stock := cls())
    for offset in range(30):
        x = draw(1, 1, 8, seed=offset)
        assert change(block(x, offset)[1], stock(x, offset)[1]) < 1e-5
    assert report.fused and "change" not in str(report.notes)


LOG = []


def logging(x, cos, sin):
    LOG.append(x.shape)
    return wide(x, cos, sin)


def overwriting(x, cos, sin):
    cos *= 2
    return wide(x, cos, sin)


IMPOSTORS = {
    "keeps state": logging,
    "writes into its arguments": overwriting,
    "applies Minimum": lambda x, c, s: wide(mx.minimum(x, 1e4), c, s),
    "applies Maximum": lambda x, c, s: wide(x, c, s)
    + x[:, ::-1] * mx.maximum(c[0] - 9, 0),
    "not linear in its input (Add)": lambda x, c, s: wide(x, c, s) + 1e-9,
    "not linear in its input (Multiply)": lambda x, c, s: wide(x, c, s) * x,
    "calls stop_gradient": lambda x, c, s: wide(x, mx.stop_gradient(c), s),
    "calls normal": lambda x, c, s: wide(x, c + 0 * mx.random.normal(c.shape), s),
    "one partner": lambda x, c, s: wide(x, c, s) + x[..., ::-1],
    "alike for every head": lambda x, c, s: wide(x, c, s) * mx.arange(HEADS)[:, None],
    "in place": lambda x, c, s: wide(x[:, ::-1], c, s),
}


@pytest.mark.parametrize("reason", IMPOSTORS)
def test_what_is_no_rotation_runs_as_it_is(reason):
    block, report = patched(stock := Attention(IMPOSTORS[reason]))
    x, results = draw(BATCH, SEQ, 8), []
    for each in (stock, block):
        LOG.clear()
        results.append((each(x, *two(SEQ, 16)), len(LOG)))
    assert max(map(change, results[0][0], results[1][0])) == 0
    assert results[0][1] == results[1][1]
    assert reason in report.unfused[""] and not (report.fused or report.pending)


def masked(x, cos, sin, is_rotated):
    return wide(x, cos, sin) * is_rotated + x[:, ::-1] * (1 - is_rotated)


def test_a_mask_is_not_taken_to_be_full():
    report = check(Attention(masked), *two(SEQ, 16), mx.arange(HEADS)[:, None] < 2)
    assert "bool" in report.unfused[""]


def test_a_result_keeps_its_tuple():
    block = patched(Attention(lambda *arrays: (wide(*arrays),)))[0]
    assert [*map(type, block(draw(BATCH, SEQ, 8), *two(SEQ, 16)))] == [tuple, tuple]


class OneArray(Attention):
    def __call__(self, x, angles):
        q, k = self.heads(x)
        return self.apply_rope(q, 2 * angles), k


def test_fresh_tables_for_one_array_are_not_worth_working_out():
    block, angles = patched(stock := OneArray(by_angles), backend="metal")[0], draw(
        SEQ, 8
    )
    work(block, angles)
    assert work(block, angles, layers=3) == work(stock, angles, layers=3)


def test_a_module_that_makes_tables_is_in_the_report():
    class RotaryTables(nn.Module):
        def __call__(self, x, position_ids):
            return (position_ids * 0.5).cos().astype(x.dtype)

    report = ropegen.patch(holder(rotary=RotaryTables(), block=Attention(wide)))
    assert "no rotation was found" in report.skipped["rotary"]
    assert ";" not in report.summary()


@pytest.mark.parametrize("phases", [["decode"], ["prefill"], ["decode", "prefill"]])
@pytest.mark.parametrize("make", [lambda: Attention(wide), Direct])
def test_a_form_that_is_slower_here_is_not_used(
    phases, make, unverified_variant, monkeypatch
):
    slower = dict.fromkeys(phases, 1.5)
    monkeypatch.setattr("ropegen.cache.slower_phases", lambda spec, **form: slower)
    monkeypatch.setattr(
        "ropegen.cache.cached_variant", counting(unverified_variant, calls := [])
    )
    (block, report), pinned = patched(make()), patched(make(), backend="cpu")[0]
    for seq, phase in [(1, "decode"), (SEQ, "prefill")]:
        given = draw(BATCH, seq, 8), *(two(seq, 16) if block.apply_rope else [9])
        for each, is_used in [(block, phase not in phases), (pinned, True)]:
            calls.clear()
            each(*given)
            assert len(calls) == is_used
    assert "1.50 times" in (report.unfused if phases[1:] else report.notes)[""]
