"""Blocks that must not be fused, or not wholly, and unusual ones that may be."""

import functools
import importlib
import sys

import mlx.core as mx
import pytest
from mlx import nn
from patching_support import change, operations, patched
from support import draw

import ropegen

pytestmark = pytest.mark.usefixtures("quick_variants")

WHOLE, PAIR, NOTHING = "norm_rope_qk", "rope_qk", None
CASES = {}


def fuses(expected):
    def register(cls):
        CASES[cls] = expected
        return cls

    return register


class Base(nn.Module):
    def __init__(self, make_norm=lambda: nn.RMSNorm(16)):
        super().__init__()
        self.q_proj, self.k_proj = nn.Linear(8, 64), nn.Linear(8, 64)
        self.q_norm, self.k_norm, self.rope = make_norm(), make_norm(), nn.RoPE(16)
        for seed, norm in enumerate((self.q_norm, self.k_norm)):
            if "weight" in norm:
                norm.weight = draw(*norm.weight.shape, seed=seed)

    def project(self, x):
        return (p(x).reshape(*x.shape[:2], 4, 16) for p in (self.q_proj, self.k_proj))


@fuses(WHOLE)
class Usual(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q = self.q_norm(q).transpose(0, 2, 1, 3)
        k = self.k_norm(k).transpose(0, 2, 1, 3)
        q = self.rope(q, offset=offset)
        k = self.rope(k, offset=offset)
        return q, k


@fuses(WHOLE)
class Nested(Base):
    def __call__(this, x, offset=0):
        q, k = this.project(x)
        a = this.rope(this.q_norm(q).swapaxes(1, 2), offset).astype(mx.float32)
        b = this.rope(mx.transpose(this.k_norm(k), (0, 2, 1, 3)), offset)
        return a, b, q, k


@fuses(WHOLE)
class Tuples(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k


@fuses(WHOLE)
class SometimesRotated(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        if x.shape[1] > 1:
            q = self.q_norm(q)
        k = self.k_norm(k)
        if offset > k.ndim - 4:
            q = self.rope(q, offset)
            k = self.rope(k, offset)
        return q, k


@fuses(WHOLE)
class CallsSuper(Usual):
    def __call__(self, x, offset=0):
        return super().__call__(2 * x, offset)


def with_closure(gain):
    class Closure(Usual):
        __bias = 1.0

        def __call__(self, x, offset=0, *, shift=3):
            q, k = super().project(x)
            q = self.rope(q, offset + shift)
            k = self.rope(k, offset + shift)
            return gain * q + self.__bias, k

    return Closure


CASES[with_closure(2.0)] = PAIR


@fuses(PAIR)
class Generic(Base):
    def __init__(self):
        super().__init__()
        self.rope = ropegen.RotaryEmbedding(16)

    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q, k = self.rope(self.q_norm(q), self.k_norm(k), offset=offset)
        return q, k


@fuses(PAIR)
class NormUsedTwice(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q = self.q_norm(q)
        k = self.k_norm(k)
        v = k
        q = self.rope(q, offset)
        k = self.rope(k, offset)
        return q, k, v


@fuses(PAIR)
class NormUsedLater(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q = self.q_norm(q)
        k = self.k_norm(k)
        a = self.rope(q, offset)
        b = self.rope(k, offset)
        return a, b, k


@fuses(PAIR)
class NormReadByAClosure(Base):
    def __call__(self, x, offset=0):
        def peek():
            return k

        q, k = self.project(x)
        q = self.q_norm(q)
        k = self.k_norm(k)
        v = peek()
        a = self.rope(q, offset)
        b = self.rope(k, offset)
        return a, b, v


@fuses(PAIR)
class NormReadThroughLocals(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q = self.q_norm(q)
        k = self.k_norm(k)
        v = locals()["k"]
        q = self.rope(q, offset)
        k = self.rope(k, offset)
        return q, k, v


@fuses(WHOLE)
class InputChangedInPlace(Base):
    def __call__(self, x, offset=0):
        raw, k = self.project(x)
        q = self.q_norm(raw)
        k = self.k_norm(k)
        raw += 1
        q = self.rope(q, offset)
        k = self.rope(k, offset)
        return q, k


@fuses(PAIR)
class ScaleBetween(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q = self.q_norm(q) * 0.5
        k = self.k_norm(k)
        q = self.rope(q, offset)
        k = self.rope(k, offset)
        return q, k


@fuses(PAIR)
class ColumnsMovedBetween(Base):
    def __call__(self, x, offset=0):
        q, k = (mx.tile(part, (1, 1, 4, 1)) for part in self.project(x))
        q = self.q_norm(q).transpose(0, 1, 3, 2)
        k = self.k_norm(k).swapaxes(-1, -2)
        q = self.rope(q, offset)
        k = self.rope(k, offset)
        return q, k


@fuses(PAIR)
class NormOutsideALoop(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q = self.q_norm(q)
        k = self.k_norm(k)
        for _ in range(2):
            q = self.rope(q, offset)
            k = self.rope(k, offset)
        return q, k


@fuses(PAIR)
class UnequalEps(Usual):
    def __init__(self):
        super().__init__()
        self.k_norm.eps = 0.1


@fuses(NOTHING)
class DifferentOffsets(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q = self.rope(q, offset + 1)
        k = self.rope(k, offset)
        return q, k


@fuses(NOTHING)
class OffsetFromACall(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        offsets = iter([offset, offset + 5])
        q = self.rope(q, next(offsets))
        k = self.rope(k, next(offsets))
        return q, k


@fuses(NOTHING)
class KeysFromQueries(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q = self.rope(q, offset)
        k = self.rope(q, offset)
        return q, k


@fuses(NOTHING)
class OffsetMovesBetween(Base):
    def advance(self, x):
        self.at += 1
        return x

    def __call__(self, x, offset=0):
        (q, k), self.at = self.project(x), offset
        q = self.advance(self.rope(q, self.at))
        k = self.rope(k, self.at)
        return q, k


@fuses(NOTHING)
class OffsetChosenByRank(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q = self.rope(q, q.shape[2] + offset)[:, :, :2]
        k = self.rope(k, q.shape[2] + offset)
        return q, k


def doubled(method):
    @functools.wraps(method)
    def wrapper(*arguments):
        return [2 * part for part in method(*arguments)]

    return wrapper


@fuses(NOTHING)
class Decorated(Base):
    __call__ = doubled(Usual.__call__)


SOURCE = """
def call(self, x, offset=0):
    q, k = self.project(x)
    q = self.rope(q, offset)
    k = self.rope(k, offset)
    return q, k
"""
_namespace = {}
exec(SOURCE, _namespace)  # noqa: S102
CASES[type("NoSource", (Base,), {"__call__": _namespace["call"]})] = NOTHING


def outputs(block):
    calls = [(draw(2, seq, 8), offset) for seq in (1, 5) for offset in (0, 9)]
    return mx.concatenate([part.flatten() for call in calls for part in block(*call)])


def check(stock, expected):
    block, report = patched(stock)
    assert change(outputs(block), outputs(stock)) < 1e-5
    assert report.swapped == ["rope"]
    assert [what.split(":")[0] for what in report.fused.values()] == [expected] * bool(
        expected
    )
    assert bool(report.unfused) == (expected is None)
    before, after = (
        operations(b, draw(1, 2, 8), 3)
        for b in (stock, patched(stock, backend="metal")[0])
    )
    assert (
        2 * after["CustomKernel"] == before["RoPE"]
        or expected is None
        or isinstance(stock, Generic)
    )
    assert (after["RMSNorm"] < before["RMSNorm"]) == (expected == WHOLE)
    return report


@pytest.mark.parametrize("cls", CASES, ids=lambda cls: cls.__name__)
def test_a_block_is_fused_as_far_as_is_sound(cls):
    check(cls(), CASES[cls])


def norm_of(call, **settings):
    def make():
        norm = type("RMSNorm", (nn.Module,), {"__call__": call})()
        norm.weight = mx.ones(16)
        vars(norm).update(settings)
        return norm

    return make


def rms(x, weight, eps=1e-5):
    return mx.fast.rms_norm(x, weight, eps)


def written_out(norm, x):
    wide = x.astype(mx.float32)
    wide = wide * mx.rsqrt(mx.mean(wide**2, -1, keepdims=True) + norm.tiny)
    return (1 + norm.weight) * wide.astype(x.dtype)


NORMS = {
    "written out": (norm_of(written_out, tiny=3e-4), WHOLE),
    "layer norm": (lambda: nn.LayerNorm(16, bias=False), PAIR),
    "only a scale": (norm_of(lambda n, x: x * n.weight), PAIR),
    "squared weight": (norm_of(lambda n, x: rms(x, n.weight**2)), PAIR),
    "clips": (norm_of(lambda n, x: mx.minimum(rms(x, n.weight), 1e4)), PAIR),
    "frozen": (norm_of(lambda n, x: rms(x, mx.stop_gradient(n.weight))), PAIR),
    "widens": (norm_of(lambda n, x: rms(x.astype(mx.float32), n.weight)), WHOLE),
    "other in training": (norm_of(lambda n, x: rms(x, n.weight + n.training)), PAIR),
    "in groups": (
        norm_of(lambda n, x: rms(x.reshape(-1, 8), None).reshape(x.shape) * n.weight),
        PAIR,
    ),
    "eps outside the root": (
        norm_of(
            lambda n, x: n.weight * x / ((x * x).mean(-1, keepdims=True).sqrt() + 1e-5)
        ),
        PAIR,
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_what_it_computes(name):
    make_norm, expected = NORMS[name]
    check(Usual(make_norm), expected)


def test_a_file_edited_since_its_import_is_not_trusted(tmp_path, monkeypatch):
    file = tmp_path / "edited_block.py"
    file.write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    call = importlib.import_module("edited_block").call
    del sys.modules["edited_block"]
    file.write_text(SOURCE.replace("return q, k", "return k, q"))
    report = check(type("Edited", (Base,), {"__call__": call})(), NOTHING)
    assert report.unfused == {"": "the source of call is not the code that runs"}


def test_norms_of_one_class_are_told_apart_by_their_private_arrays():
    stock = Usual(norm_of(lambda n, x: rms(x, n.weight) * n._gain))
    stock.k_norm.__class__ = type(stock.q_norm)
    stock.q_norm._gain, stock.k_norm._gain = mx.ones(16), mx.arange(16.0)
    check(stock, PAIR)


def qk_norm_rope(qk, *, base):
    """As Muse Spark's. Its kernel does all the work, and takes only the module's base."""
    return list(KERNEL(inputs=[qk, base], output_shapes=[qk.shape] * 2))


KERNEL = lambda inputs, output_shapes: [inputs[0] * inputs[1]] * 2


class OwnKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.rope = nn.RoPE(16, base=500.0)

    def __call__(self, qk):
        queries, keys = qk_norm_rope(qk, base=self.rope.base)
        return queries + keys


def test_a_block_with_a_kernel_of_its_own_is_never_called_fused():
    report = ropegen.patch(block := OwnKernel())
    for _ in range(2):
        assert not (report.fused or report.swapped)
        assert "never calls it" in report.skipped["rope"]
        assert "a kernel of its own" in report.unfused[""]
        block(draw(1, 2, 3, 16))


@functools.wraps(mx.abs)
def profiled_abs(x):
    return mx.abs(x)


class Profiled(nn.Module):
    def __call__(self, x):
        return profiled_abs(x)


def test_a_wrapper_round_one_of_mlxs_functions_is_passed_over():
    assert ropegen.patch(Profiled()).summary().endswith("nothing in it rotates")
