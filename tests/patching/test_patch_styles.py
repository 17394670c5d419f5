"""Blocks in many styles: stock's values and gradients, and a report that is true."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.trainer import grad_checkpoint
from patching_support import change, holder, operations, patched
from support import draw
from test_patch_blocks import NOTHING, PAIR, WHOLE, Base, Usual, norm_of, rms

import ropegen

pytestmark = pytest.mark.usefixtures("quick_variants")

STYLES = {}


def style(expected, name=None):
    def register(make):
        STYLES[name or make.__name__] = make, expected
        return make

    return register


def usual_with(expected, name, **makers):
    """Registers the usual block, with some of its modules replaced."""

    @style(expected, name)
    def make():
        block = Usual()
        for key, make_module in makers.items():
            setattr(block, key, make_module(block))
        return block


def sdpa(q, k, v):
    return [mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25)]


@style(WHOLE)
class Returned(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        return self.rope(self.q_norm(q), offset), self.rope(self.k_norm(k), offset)


@style(WHOLE)
class Arguments(Base):
    def __call__(self, x, offset=0):
        q, v = self.project(x)
        q, k = self.q_norm(q), self.k_norm(v)
        return sdpa(self.rope(q, offset), self.rope(k, offset), v)


@style(WHOLE)
class ThreeAtOnce(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        v, q, k = k, self.q_norm(q), self.k_norm(k)
        q, k, w = self.rope(q, offset), self.rope(k, offset), -v
        return q, k, w


@style(PAIR)
class Crossed(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q, k = self.rope(k, offset), self.rope(q, offset)
        return q, k


@style(WHOLE)
class Annotated(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        a: mx.array = self.rope(self.q_norm(q), offset)
        b: mx.array = self.rope(self.k_norm(k), offset)
        return a, b


@style(WHOLE)
class TryFinally(Base):
    def __call__(self, x, offset=0):
        try:
            q, k = self.project(x)
            q, k = self.q_norm(q), self.k_norm(k)
            q, k = self.rope(q, offset), self.rope(k, offset)
        finally:
            self.is_done = True
        return q, k


@style(WHOLE)
class OnAStream(Base):
    def __call__(self, x, offset=0):
        with mx.stream(mx.default_device()):
            q, k = self.project(x)
            q, k = self.q_norm(q), self.k_norm(k)
            q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k


@style(PAIR)
class Suppressed(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        with contextlib.suppress(ZeroDivisionError):
            q, k = self.q_norm(q), self.k_norm(k)
            at = offset + 1 // (x.shape[1] - 1)
            q, k = self.rope(q, at), self.rope(k, at)
        return q, k


@style(PAIR)
class EarlyReturn(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q, k = self.q_norm(q), self.k_norm(k)
        if x.shape[1] == 1:
            return q, k
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k


class Mixin:
    def rotated(self, q, k, offset):
        q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k


@style(WHOLE)
class MixinLast(Base, Mixin):
    def __call__(self, x, offset=0):
        return self.rotated(*self.project(x), offset)


@style(WHOLE)
class SuperChain(MixinLast):
    def rotated(self, q, k, offset):
        return super().rotated(k, q, offset + 1)


class UnusedPair(Base):
    reference = Usual.__call__

    def __call__(self, x, offset=0):
        return [self.rope(part, offset) for part in self.project(x)]


@style(WHOLE)
class Final(Base):
    def __init_subclass__(cls):
        raise TypeError("it takes no subclass")

    __call__ = Usual.__call__


@style(NOTHING)
class OffsetFromAProperty(Base):
    @property
    def step(self):
        self.at += 1
        return self.at

    def __call__(self, x, offset=0):
        (q, k), self.at = self.project(x), 0
        q = self.rope(q, offset + self.step)
        k = self.rope(k, offset + self.step)
        return q, k


def bump(array):
    array += 1
    return array


@style(WHOLE)
class InputChangedByACall(Base):
    def __call__(self, x, offset=0):
        raw, k = self.project(x)
        q, k = self.q_norm(raw), self.k_norm(k)
        v = bump(raw)
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k, v


@style(WHOLE)
class WeightChangedByACall(Base):
    def __call__(self, x, offset=0):
        (q, k), weight = self.project(x), mx.ones(16, x.dtype)
        q, k = mx.fast.rms_norm(q, weight, 1e-5), mx.fast.rms_norm(k, None, 1e-5)
        bump(weight)
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k


@style(PAIR)
class BareNormsOfUnequalEps(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q, k = mx.fast.rms_norm(q, None, 0.1), mx.fast.rms_norm(k, None, eps=1e-5)
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k


@style(WHOLE)
class FiveAxes(Usual):
    def __call__(self, x, offset=0):
        q, k = (part[:, None] for part in self.project(x))
        q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k


@style(PAIR)
class ThreeAxes(Base):
    def __call__(self, x, offset=0):
        q, k = (part[:, :, 0] for part in self.project(x))
        q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k


@style(WHOLE)
class UnderALock(Usual):
    lock = threading.Lock()

    def __call__(self, x, offset=0):
        with self.lock:
            return super().__call__(x, offset)


class KeepsAliases(Base):
    def __call__(self, x, offset=0):
        raw_q, raw_k = self.project(x)
        q, k = self.q_norm(raw_q), self.k_norm(raw_k)
        q, k = self.rope(q, offset), self.rope(k, offset)
        a, b = self.rope(raw_q, offset), self.rope(raw_k, offset)
        return q, k, a, b, raw_q, raw_k


class InPlaceRoPE(nn.RoPE):
    def __call__(self, x, offset=0):
        x[..., : self.dims] = 1.25 * x[..., : self.dims]
        return super().__call__(x, offset)


@style(NOTHING)
def rope_that_writes_in_place():
    block = KeepsAliases()
    block.rope = InPlaceRoPE(16)
    return block


def in_place_norm(norm, x):
    x[:] = rms(x, norm.weight)
    return x * 1


style(PAIR, "norm that writes in place")(lambda: KeepsAliases(norm_of(in_place_norm)))


class Streaming(nn.RoPE):
    seen = 0

    def __call__(self, x, offset=0):
        self.seen += x.shape[-2]
        return super().__call__(x, offset + self.seen - x.shape[-2])


def warming_norm(norm, x):
    norm.calls += 1
    return rms(x, norm.weight) * norm.calls


usual_with(NOTHING, "rope that counts its tokens", rope=lambda _: Streaming(16))
usual_with(PAIR, "norm that counts", k_norm=lambda _: norm_of(warming_norm, calls=0)())
usual_with(WHOLE, "one norm for both", k_norm=lambda block: block.q_norm)
usual_with(WHOLE, "partial", rope=lambda _: nn.RoPE(8, traditional=True, scale=0.5))
usual_with(
    PAIR,
    "unequal weight offsets",
    k_norm=lambda _: norm_of(lambda n, x: rms(x, 1 + n.weight))(),
)


def flat(arrays):
    return mx.concatenate([array.flatten() for array in arrays])


def behaviour(block, dtype, offsets):
    """Outputs for prefill and decode, and then gradients."""
    block.set_dtype(dtype)
    xs = [draw(2, seq, 8).astype(dtype) for seq in (3, 1)]
    values = flat(part for x in xs for at in offsets for part in block(x, at))

    def loss():
        parts = flat(block(xs[0], 4))
        return (parts * draw(parts.size)).sum()

    gradients = tree_flatten(nn.value_and_grad(block, loss)()[1])
    return values, flat(gradient for _, gradient in gradients)


def made(name):
    mx.random.seed(0)
    return STYLES[name][0]()


@pytest.mark.slow
@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("backend", [None, "mlx"])
@pytest.mark.parametrize(
    "dtype", [mx.float32, mx.bfloat16], ids=["float32", "bfloat16"]
)
def test_a_style_gives_stocks_results(name, backend, dtype):
    stock, block = made(name), made(name)
    report = ropegen.patch(block, backend=backend)
    offsets = 0, 9, mx.array([3, 70])
    got, expected = (behaviour(b, dtype, offsets) for b in (block, stock))
    assert max(map(change, got, expected)) < (3e-5 if dtype == mx.float32 else 0.03)
    assert (report.fused.get("", "").split(":")[0] or None) == STYLES[name][1]
    assert bool(report.fused) != bool(report.unfused)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in STYLES if STYLES[name][1]])
def test_what_is_reported_is_in_the_graph(name):
    stock, block = made(name), made(name)
    ropegen.patch(block, backend="metal")
    before, after = (operations(b, draw(1, 2, 8), 3) for b in (stock, block))
    assert (2 * after["CustomKernel"], after["RoPE"]) == (before["RoPE"], 0)
    assert before["RMSNorm"] - after["RMSNorm"] == 2 * (STYLES[name][1] == WHOLE)


class WrittenOut(nn.Module):
    def __call__(self, x, offset=0):
        at = self.positions(offset, x.shape[-2])
        angles = mx.tile(at[..., None] * 1e4 ** -(mx.arange(8) / 8), 2)
        angles = angles.reshape(-1, 1, *angles.shape[-2:])
        turned = x * angles.cos() + ropegen.rotate_half(x) * angles.sin()
        return turned.astype(x.dtype)


class ByRow(WrittenOut):
    def positions(self, offset, seq):
        return mx.array(5 if offset is None else offset).reshape(-1, 1) + mx.arange(seq)


class FirstRowOnly(ByRow):
    def positions(self, offset, seq):
        return super().positions(offset, seq)[:1]


class ByToken(WrittenOut):
    """An array holds each token's position."""

    def positions(self, offset, seq):
        is_each = isinstance(offset, mx.array) and offset.shape == (seq,)
        return offset if is_each else offset + mx.arange(seq)


@pytest.mark.parametrize(
    "offset",
    [None, 2.5, np.int64(7), -3, mx.array([0.5, 9.0]), mx.array([[3], [8]]), [3, 8]],
    ids=repr,
)
def test_unusual_offsets(offset):
    stock, x = Usual(), draw(2, 2, 8)
    stock.rope = ByRow()
    block, report = patched(stock)
    assert report.fused
    assert change(flat(block(x, offset)), flat(stock(x, offset))) < 1e-5


@pytest.mark.parametrize(
    ("make", "shape", "offset"),
    [
        (ByToken, (2, 4, 2, 16), mx.array([3, 8])),
        (ByRow, (2, 3, 16), 4),
        (FirstRowOnly, (2, 4, 3, 16), mx.array([3, 8])),
        (ByRow, (3, 16), 4),
        (ByRow, (2, 2, 2, 3, 16), mx.array([3, 8])),
    ],
)
def test_a_module_keeps_its_own_reading_of_shapes(make, shape, offset):
    stock, x = holder(rope=make(), head_dim=16), draw(*shape)
    assert change(patched(stock)[0].rope(x, offset), stock.rope(x, offset)) < 1e-6
    model = patched(stock, backend="metal")[0]
    assert operations(model.rope, draw(2, 4, 3, 16), 5)["CustomKernel"] == 1


class Wide(Base):
    def __call__(self, x, offset=0):
        q, k = self.project(x)
        q, k = mx.tile(q, 2), mx.tile(k, 2)
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q, k


def test_tied_layers_and_a_rope_that_serves_two_widths():
    narrow, wide = Usual(), Wide()
    wide.rope = narrow.rope
    stock = holder(layers=[narrow, narrow, wide], rope=narrow.rope)
    model, report = patched(stock, backend="metal")
    counts = [operations(layer, draw(1, 2, 8), 3) for layer in model.layers]
    assert [c["CustomKernel"] for c in counts] == [1, 1, 1]
    assert list(report.fused) == ["layers.0", "layers.1", "layers.2"]


def test_a_method_that_the_block_never_calls_is_not_confirmed():
    assert patched(UnusedPair())[1].pending == {""}


class Noisy(Usual):
    def __call__(self, x, offset=0):
        return super().__call__(x + mx.random.normal(x.shape), offset)


def test_a_block_that_draws_random_numbers():
    results = []
    for change_block in (ropegen.patch, lambda block: None):
        mx.random.seed(0)
        change_block(block := Noisy())
        results.append(flat(block(draw(2, 3, 8), 5)))
    assert 0 < change(*results) < 1e-5


@pytest.mark.parametrize("is_before", [False, True])
def test_a_checkpointed_block(is_before):
    class Block(Base):
        __call__ = Usual.__call__

    stock = Block()
    expected = behaviour(stock, mx.float32, [5])
    if is_before:
        grad_checkpoint(stock)
    block, report = patched(stock)
    grad_checkpoint(block)
    assert bool(report.fused) != is_before
    assert max(map(change, behaviour(block, mx.float32, [5]), expected)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "mlx"])
def test_a_compiled_block_follows_its_weights_and_offsets(backend):
    stock = Usual()
    block, x = patched(stock, backend=backend)[0], draw(2, 1, 8)
    mx.enable_compile()
    compiled = mx.compile(lambda *given: block(*given), inputs=block.state)
    offset = mx.array([3, 70])
    for _ in range(3):
        for call in (compiled, block):
            assert change(flat(call(x, offset)), flat(stock(x, offset))) < 1e-5
        offset += 1
        stock.q_norm.weight = block.q_norm.weight = stock.q_norm.weight + 1


@pytest.mark.slow
def test_threads_patch_and_run_at_once():
    stock, x = Usual(), draw(2, 3, 8)
    mx.eval(stock.parameters(), x)
    shared = patched(stock)[0]

    def worst(start):
        return max(
            change(flat(block(x, at)), flat(stock(x, at)))
            for block in (shared, patched(stock)[0])
            for at in range(start, start + 20)
        )

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(worst, range(4))) < 1e-5
