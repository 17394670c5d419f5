"""A model's own code keeps its state, its limits and its learned values, and its types."""

import random
import threading

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.models.rope_utils import initialize_rope
from patching_support import change, holder, operations
from support import draw
from tiny_lm import YARN, tiny_model

import ropegen
from ropegen.config.spec import Spec

pytestmark = pytest.mark.usefixtures("quick_variants")

LADDER = [1e4 ** (-i / 8) for i in range(8)]
X = np.random.default_rng(0).standard_normal((2, 5, 8), np.float32)


def spin(x, cos, sin):
    low, high = x[..., :8], x[..., 8:]
    turned = mx.concatenate([low * cos - high * sin, high * cos + low * sin], -1)
    return turned.astype(x.dtype)


def angles_of(positions, ladder=None):
    return positions[:, None] * (mx.array(LADDER) if ladder is None else ladder)


class Block(nn.Module):
    def __init__(self, rope):
        super().__init__()
        self.project, self.rope = nn.Linear(8, 64), rope

    def heads(self, x):
        return mx.split(mx.unflatten(self.project(x), -1, (4, 16)).swapaxes(1, 2), 2, 1)

    def __call__(self, x, offset=0):
        q, k = self.heads(x)
        q = self.rope(q, offset=offset)
        k = self.rope(k, offset=offset)
        return mx.concatenate([q, k])


def run(block, offset=0):
    return block(mx.array(X), offset)


def compare(make, use=run):
    """The report, once `use` has given the same on a stock model and on a patched one."""
    results = []
    for is_patched in (False, True):
        mx.random.seed(0)
        model = make()
        report = ropegen.patch(model) if is_patched else None
        results.append(use(model))
    assert change(*results[::-1]) < (1e-4 if results[0].dtype.size > 2 else 0.02)
    return report


@pytest.mark.parametrize("factor", [4 / 3, 40000 / 32768])
def test_a_linear_factor_is_not_rounded(factor):
    model = holder(rope=nn.RoPE(16, scale=1 / factor))
    assert ropegen.patch(model).swapped == ["rope"]
    angles = 131071 / factor * np.array(LADDER)
    exact = [*np.cos(angles) - np.sin(angles), *np.cos(angles) + np.sin(angles)]
    got = model.rope(mx.ones((1, 1, 1, 16)), offset=131071)
    assert np.abs(np.array(got).ravel() - exact).max() < 1e-5


class Bounded(nn.Module):
    def __init__(self, bound):
        super().__init__()
        self._angles, self.bound = angles_of(mx.arange(512)), bound

    def __call__(self, x, offset=0):
        angles = self._angles[self.bound(offset + mx.arange(x.shape[-2]))]
        return spin(x, angles.cos(), angles.sin())


@pytest.mark.parametrize("bound", [lambda p: p % 512, lambda p: mx.clip(p, 0, 511)])
@pytest.mark.parametrize("offset", [7, 510, -2])
def test_a_table_keeps_its_ends(bound, offset):
    report = compare(lambda: Block(Bounded(bound)), lambda block: run(block, offset))
    assert (report.swapped, report.fused) == (["rope"], {"": "rope: rope"})


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.bands = {"all": [mx.array(LADDER[:3]), mx.array(LADDER[3:])]}

    def __call__(self, x, offset=0):
        ladder = mx.concatenate(self.bands["all"])
        angles = angles_of(offset + mx.arange(x.shape[-2]), ladder)
        return spin(x, angles.cos(), angles.sin())


def test_frequencies_in_a_list_are_trained():
    def gradient(block):
        by_name = nn.value_and_grad(block, lambda: (run(block) ** 3).sum())()[1]
        return by_name["rope"]["bands"]["all"][0]

    assert compare(lambda: Block(Learned()), gradient).swapped == ["rope"]


class Private(nn.Module):
    def __init__(self):
        super().__init__()
        self._ladder = mx.array(LADDER)

    def __call__(self, x, offset=0):
        angles = angles_of(offset + mx.arange(x.shape[-2]), self._ladder)
        return spin(x, angles.cos(), angles.sin())


def test_private_frequencies_that_are_differentiated_at_their_usual_values():
    def gradient(block):
        def loss(ladder):
            block.rope._ladder = ladder
            return (run(block, 3) ** 3).sum()

        run(block, 3)
        return mx.grad(loss)(mx.array(LADDER))

    assert compare(lambda: Block(Private()), gradient).fused == {"": "rope_qk: rope"}


class Counting(nn.RoPE):
    calls = 0

    def __call__(self, x, offset=0):
        self.calls += 1
        return super().__call__(x, offset)


class Growing(nn.Module):
    """It keeps tables as long as the furthest position that it has been asked for."""

    _cos = _sin = ()

    def __call__(self, x, offset=0):
        end = offset + x.shape[-2]
        if end > len(self._cos):
            angles = angles_of(mx.arange(end))
            vars(self).update(_cos=angles.cos(), _sin=angles.sin())
        return spin(x, self._cos[offset:end], self._sin[offset:end])


def test_state_is_written():
    compare(lambda: Block(Counting(16)), lambda b: run(b) * b.rope.calls)
    compare(lambda: Block(Growing()), lambda b: run(b, 3) * b.rope._sin[-1, 0])


def test_a_cache_is_grown_only_by_the_model():
    block = Block(Growing())
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    ropegen.patch(block)
    mx.eval(run(block, 20))
    assert len(block.rope._cos) == 25 and mx.get_peak_memory() - before < 2**23


class Forwarding(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return self[name] if name in self else getattr(dict.get(self, "inner"), name)

    def __call__(self, x, offset=0):
        return self.inner(x, offset + 40)


class Shifted(nn.RoPE):
    def __call__(self, x, offset=0):
        return super().__call__(x, offset + 40)


def hook_its_type(block, monkeypatch):
    cls, call = type(block.rope), type(block.rope).__call__
    monkeypatch.setattr(cls, "__call__", lambda m, x, offset: call(m, x, offset + 40))


def hook_mlx(_, monkeypatch):
    rope = mx.fast.rope
    monkeypatch.setattr(mx.fast, "rope", lambda *a, **k: -rope(*a, **k))


LATER = {
    "wrapped": lambda block, _: setattr(block, "rope", Forwarding(block.rope)),
    "subclassed": lambda block, _: object.__setattr__(block.rope, "__class__", Shifted),
    "hooked": hook_its_type,
    "mx.fast.rope wrapped": hook_mlx,
}


@pytest.mark.parametrize("name", LATER)
def test_a_later_wrapper_is_called(name):
    def use(block):
        run(block)
        with pytest.MonkeyPatch.context() as monkeypatch:
            LATER[name](block, monkeypatch)
            return run(block)

    compare(lambda: Block(nn.RoPE(16)), use)


class Hiding(Block):
    @property
    def rope(self):
        return Forwarding(self["rope"]) if "rope" in self else super().rope


def test_a_property_that_hides_the_module():
    ropegen.patch(Block(nn.RoPE(16)))
    assert "hides" in compare(lambda: Hiding(nn.RoPE(16))).unfused[""]


def test_writing_into_the_frequencies():
    def use(block):
        run(block)
        block.rope._freqs[0] = 3.0
        return run(block)

    assert compare(lambda: Block(initialize_rope(16, 1e4, False, YARN, 64)), use).fused


class ScaledByClass(nn.Module):
    scale = 1.0

    def __call__(self, x, offset=0):
        options = {"traditional": False, "base": 1e4, "offset": offset}
        return mx.fast.rope(x, 16, scale=self.scale * STRETCH, **options)


STRETCH = 1.0


@pytest.mark.parametrize("setting", ["ScaledByClass.scale", "STRETCH"])
def test_a_setting_outside_the_instance(setting):
    def use(block):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(f"{__name__}.{setting}", 0.25)
            return run(block)

    assert "have changed" in compare(lambda: Block(ScaledByClass()), use).unfused[""]


class Jittered(nn.Module):
    def __call__(self, x, offset=0):
        jump = 30 * (self.training and random.random() < 0.2)
        return mx.fast.rope(
            x, 16, traditional=False, base=1e4, scale=1, offset=offset + jump
        )


def test_a_rare_random_step():
    def use(block):
        random.seed(0)
        return mx.stack([run(block.train()) for _ in range(20)])

    compare(lambda: random.seed(0) or Block(Jittered()).eval(), use)


class Memory(nn.Module):
    length = 0

    def __call__(self, k):
        self.length += k.shape[2]
        return k


class Remembering(Block):
    def __call__(self, x, offset=0):
        (q, k), self.memory = self.heads(x), Memory()
        q = self.rope(q, offset=self.memory.length)
        k = self.rope(self.memory(k), offset=self.memory.length)
        return q + k


class MovingInPlace(Block):
    def __call__(self, x, offset=0):
        (q, k), at = self.heads(x), mx.array(offset)
        q = self.rope(q, at)
        k = k + at.__iadd__(9) * 0
        k = self.rope(k, at)
        return q + k


@pytest.mark.parametrize("cls", [Remembering, MovingInPlace])
def test_an_offset_that_moves_between_q_and_k(cls):
    compare(lambda: cls(nn.RoPE(16)))


class EpsByDtype(nn.RMSNorm):
    def __call__(self, x):
        return mx.fast.rms_norm(x, self.weight, 1e-6 if x.dtype.size > 2 else 1e-2)


class WrittenOutByDtype(nn.RMSNorm):
    def __call__(self, x):
        eps = 1e-6 if x.dtype == mx.float32 else 1e-2
        return x * mx.rsqrt((x * x).mean(-1, keepdims=True) + eps) * self.weight


class Normed(Block):
    def __call__(self, x, offset=0):
        q, k = self.heads(x.astype(mx.bfloat16))
        q, k = self.norm(q / 50), self.norm(k / 50)
        q, k = self.rope(q, offset), self.rope(k, offset)
        return q + k


@pytest.mark.parametrize("norm", [EpsByDtype, WrittenOutByDtype])
def test_an_eps_that_depends_on_the_dtype(norm):
    def make():
        block = Normed(nn.RoPE(16))
        block.norm = norm(16)
        block.set_dtype(mx.bfloat16)
        return block

    assert compare(make).fused == {"": "norm_rope_qk: norm, rope"}


class Promoting(nn.Module):
    def __call__(self, x, offset=0):
        angles = angles_of(offset + mx.arange(x.shape[-2]))
        cos, sin = mx.tile(angles.cos(), 2), mx.tile(angles.sin(), 2)
        return x * cos + ropegen.rotate_half(x) * sin


class BothAsQ(nn.Module):
    def __call__(self, q, k):
        angles = angles_of(mx.arange(q.shape[-2]))
        cos, sin = angles.cos(), angles.sin()
        return spin(q, cos, sin), spin(k, cos, sin).astype(q.dtype)


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="only a CPU has float64")
def test_float64_stays():
    compare(lambda: Block(Promoting()), lambda b: b(mx.array(X, mx.float64)))


def test_k_takes_the_dtype_that_stock_gives_it():
    q, k = draw(1, 2, 5, 16, dtype=mx.bfloat16), draw(1, 2, 5, 16)
    compare(lambda: holder(rope=BothAsQ(), head_dim=16), lambda m: m.rope(q, k)[1])


def test_no_object_changes_its_type():
    model = tiny_model("qwen3", rope_scaling=YARN)
    before = [type(module) for module in model.modules()]
    assert len(ropegen.patch(model).fused) == 3
    assert [type(module) for module in model.modules()] == before


def test_an_unpatched_model_of_the_same_class_runs_stock_operations():
    tokens = mx.arange(5)[None]
    stock = tiny_model("qwen3")
    before = stock(tokens), operations(stock, tokens)
    ropegen.patch(tiny_model("qwen3"), backend="metal")
    assert (change(stock(tokens), before[0]), operations(stock, tokens)) == (
        0,
        before[1],
    )


def test_no_setting_of_the_process_changes(monkeypatch):
    calls = []
    for name in ("stream", "set_default_device", "set_default_stream"):
        real = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda s, f=real: calls.append(s) or f(s))
    monkeypatch.setattr(mx.random, "seed", calls.append)
    for rope in (nn.RoPE(16), Promoting(), Growing()):
        block = Block(rope)
        assert ropegen.patch(block).fused
        mx.eval(run(block))
    assert calls == []


def test_a_model_that_cannot_be_copied():
    model = holder(first=Block(nn.RoPE(16)), layers=[mx.compile(nn.Linear(2, 2))])
    model.first.lock = threading.Lock()
    assert list(ropegen.patch(model).fused) == ["first"]


@pytest.mark.parametrize("rope", [lambda: nn.RoPE(16), Promoting, Growing])
def test_a_second_patch_changes_the_backend(rope):
    block, counts = Block(rope()), []
    for backend in ("mlx", "metal", "mlx"):
        ropegen.patch(block, backend=backend)
        counts.append(operations(block, mx.array(X))["CustomKernel"])
    assert counts[0] == counts[2] == 0 < counts[1]


def test_a_fault_in_a_variant_is_not_hidden(unverified_variant, monkeypatch):
    def broken(*_, **__):
        raise TypeError("a bug of ours")

    variant = unverified_variant(Spec(head_dim=16, max_len=8), None)
    monkeypatch.setattr(variant, "rope_qk", broken)
    ropegen.patch(block := Block(nn.RoPE(16)), variant)
    with pytest.raises(TypeError, match="a bug of ours"):
        run(block)


class Folded(nn.Module):
    """It folds the heads into the batch, as the ESM-2 port does."""

    def __init__(self):
        super().__init__()
        self.project, self.head_dim = nn.Linear(8, 64), 16
        self.rot_emb = Caching()

    def __call__(self, x, offset=0):
        q = k = self.project(x).reshape(5, -1, 16).swapaxes(0, 1)
        if self.rot_emb:
            q, k = self.rot_emb(q, -k)
        return q @ k.swapaxes(1, 2)


def apply_tables(x, cos, sin):
    return x * cos[:, : x.shape[1]] + ropegen.rotate_half(x) * sin[:, : x.shape[1]]


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inv_freq = mx.array(LADDER)

    def __call__(self, q, k):
        angles = mx.tile(angles_of(mx.arange(k.shape[1]), self.inv_freq), 2)[None]
        self._cos, self._sin = angles.cos(), angles.sin()
        return apply_tables(q, self._cos, self._sin), apply_tables(
            k, self._cos, self._sin
        )


@pytest.mark.parametrize("is_given", [False, True])
def test_heads_of_three_axes(is_given):
    from generated import esm2

    stock, block = (mx.random.seed(0) or Folded() for _ in range(2))
    report = ropegen.patch(block, *[esm2] * is_given)
    assert change(run(block), run(stock)) < 1e-5
    assert (report.swapped, report.fused) == (["rot_emb"], {"": "rope_qk: rot_emb"})
    ropegen.patch(block, *[esm2] * is_given, backend="metal")
    assert operations(block, mx.array(X))["CustomKernel"] == 1
