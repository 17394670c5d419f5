"""Whatever is done to a model after `patch`, it does what the stock model would."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.trainer import grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers
from patching_support import (
    change,
    holder,
    operations,
    patched,
)
from support import draw
from tiny_lm import YARN, logits, tiny_model

import ropegen

pytestmark = pytest.mark.usefixtures("quick_variants")

TOKENS = mx.arange(10).reshape(2, 5)
LORA = {"rank": 2, "scale": 1.0, "dropout": 0.0}


def first(model):
    return model.layers[0].self_attn


def load_other_weights(model):
    weights = tree_flatten(model.parameters())
    model.load_weights([(name, weight * 1.5) for name, weight in weights])


def add_lora(model):
    linear_to_lora_layers(model, 3, LORA)
    model.update(tree_map(lambda weight: weight + 0.01, model.parameters()))


def double_frequencies(model):
    first(model).rope._freqs *= 2


class Centring(nn.Module):
    """No RMSNorm. On a CPU, `nn.LayerNorm`'s operations would be counted as one."""

    def __call__(self, x):
        return x - x.mean(-1, keepdims=True)


def setting(path, value):
    def change_model(model):
        *owners, name = path.split(".")
        target = first(model)
        for owner in owners:
            target = target[owner]
        setattr(target, name, copy.deepcopy(value))

    return change_model


# Each change, with the launches and the per-head norms that are left in the graph.
CHANGES = {
    "load_weights": (load_other_weights, 3, 0),
    "lora": (add_lora, 3, 0),
    "quantize": (lambda model: nn.quantize(model, group_size=32), 3, 0),
    "shard": (lambda model: model.shard(), 3, 0),
    "freeze": (lambda model: model.freeze().unfreeze().train(), 3, 0),
    "another eps": (setting("q_norm.eps", 0.5), 3, 2),
    "another norm": (setting("k_norm", Centring()), 3, 1),
    "a function for a norm": (setting("k_norm", lambda x: -x), 3, 1),
    "another rope": (setting("rope", nn.RoPE(8)), 2, 2),
    "a function for a rope": (setting("rope", lambda x, offset=0: -x), 2, 2),
    "another factor": (setting("rope.mscale", 2.0), 2, 2),
    "frequencies in place": (double_frequencies, 2, 2),
    "other frequencies": (setting("rope._freqs", mx.arange(1.0, 9.0)), 2, 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching(name):
    apply, launches, norms = CHANGES[name]
    stock = tiny_model("qwen3", rope_scaling=YARN)
    model, on_metal = patched(stock)[0], patched(stock, backend="metal")[0]
    logits(model)
    for changed in (stock, model, on_metal):
        mx.random.seed(0)
        apply(changed)
    assert change(logits(model), logits(stock)) < 1e-4
    counts = operations(on_metal, TOKENS)
    # Two norms in each layer, and the last one, are not attention's.
    assert counts["CustomKernel"] == launches
    assert counts["RMSNorm"] - 7 == norms


@pytest.mark.parametrize("part", [None, "rope", "q_norm"])
def test_a_stock_method_that_is_replaced_later_is_called(part, monkeypatch):
    stock = tiny_model("qwen3")
    model, cls = patched(stock)[0], type(first(stock).get(part, first(stock)))
    call = cls.__call__
    monkeypatch.setattr(cls, "__call__", lambda *a, **k: mx.tanh(call(*a, **k)))
    expected = logits(stock)
    for changed in (model, copy.deepcopy(model), patched(stock)[0]):
        assert change(logits(changed), expected) < 1e-4


@pytest.mark.parametrize("name", ["lora", "quantize", "shard"])
def test_a_change_before_patching(name):
    CHANGES[name][0](stock := tiny_model("qwen3"))
    assert len(ropegen.patch(model := stock).fused) == 3
    mx.random.seed(0)
    CHANGES[name][0](stock := tiny_model("qwen3"))
    assert 0 < change(logits(model), logits(stock)) < 1e-4


@pytest.mark.parametrize("wide_norms", [False, True])
def test_half_precision_keeps_its_dtypes(wide_norms):
    stock = tiny_model("gemma3_text")
    model = patched(stock)[0]
    for cast in (stock, model):
        cast.set_dtype(mx.bfloat16)
        if wide_norms:
            first(cast).q_norm.set_dtype(mx.float32)
    assert change(model(TOKENS), stock(TOKENS)) < 0.05


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_fused_and_has_its_own_weights(clone):
    stock = tiny_model("qwen3", rope_scaling=YARN)
    counts = operations(clone(patched(stock, backend="metal")[0]), TOKENS)
    assert (counts["CustomKernel"], counts["RMSNorm"]) == (3, 7)
    model = patched(stock)[0]
    twin = clone(model)
    load_other_weights(model)
    assert change(logits(twin), logits(stock)) < 1e-4
    assert operations(stock, TOKENS)["RoPE"] == 6


def test_saved_weights_are_stocks(tmp_path):
    stock = tiny_model("qwen3")
    for name, model in {"stock": stock, "patched": patched(stock)[0]}.items():
        model.save_weights(str(tmp_path / f"{name}.safetensors"))
    assert len({file.read_bytes() for file in tmp_path.iterdir()}) == 1


def gradients(model):
    loss = nn.value_and_grad(model, lambda: (model(TOKENS) ** 2).mean())
    return dict(tree_flatten(loss()[1]))


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("backend", ["mlx", "cpu"])
def test_gradients_reach_the_norms_weights(model_type, backend):
    stock = tiny_model(model_type)
    got, expected = gradients(patched(stock, backend=backend)[0]), gradients(stock)
    assert got.keys() == expected.keys()
    assert sum("q_norm" in name for name in got) == 3
    assert all(change(got[name], expected[name]) < 1e-4 for name in expected)


def test_checkpointed_layers(monkeypatch):
    stock = tiny_model("qwen3")
    model, expected, cls = patched(stock)[0], gradients(stock), type(stock.layers[0])
    monkeypatch.setattr(cls, "__call__", cls.__call__)
    grad_checkpoint(model.layers[0])
    assert all(change(got, expected[n]) < 1e-4 for n, got in gradients(model).items())


def test_another_thread_patches_and_runs():
    stock = tiny_model("qwen3")
    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(patched, stock).result()[0]
    assert 0 < change(logits(model), logits(stock)) < 1e-4


def test_the_mlx_backend_can_be_exported(tmp_path):
    stock, file = tiny_model("llama"), str(tmp_path / "model.mlxfn")
    model = patched(stock, backend="mlx")[0]
    mx.export_function(file, lambda tokens: model(tokens), TOKENS)
    assert change(mx.import_function(file)(TOKENS)[0], stock(TOKENS)) < 1e-4


class LearnedRoPE(nn.Module):
    def __init__(self):
        super().__init__()
        self.inv_freq = 1e4 ** -(mx.arange(8) / 8)

    def __call__(self, q, k):
        angles = mx.tile(mx.arange(q.shape[-2])[:, None] * self.inv_freq, 2)
        cos, sin = angles.cos(), angles.sin()
        return tuple(x * cos + ropegen.rotate_half(x) * sin for x in (q, k))


def test_trained_frequencies_get_their_gradient():
    stock, x = holder(rope=LearnedRoPE()), draw(1, 2, 5, 16)
    model, report = patched(stock)
    assert report.swapped == ["rope"]
    got, expected = (
        nn.value_and_grad(m, lambda m=m: m.rope(x, x)[0].sum())()[1]["rope"]["inv_freq"]
        for m in (model, stock)
    )
    assert change(got, expected) < 1e-5


def test_loaded_frequencies_are_followed():
    stock, x = holder(rope=ropegen.RotaryEmbedding(16)), draw(1, 2, 5, 16)
    model = patched(stock)[0]
    model.rope(x, x)
    for loaded in (stock, model):
        loaded.load_weights([("rope.inv_freq", mx.linspace(1, 0.1, 8))])
    assert change(model.rope(x, x)[0], stock.rope(x, x)[0]) < 1e-6


@pytest.mark.slow
def test_a_compiled_training_step_follows_the_frequencies_in_its_state():
    def losses(model):
        step = mx.compile(lambda tokens: model(tokens), model.state, model.state)
        before = step(TOKENS)
        double_frequencies(model)
        return mx.stack([before, step(TOKENS)])

    stock = tiny_model("qwen3", rope_scaling=YARN)
    model = patched(stock, backend="mlx")[0]
    mx.enable_compile()
    assert change(losses(model), losses(stock)) < 1e-4
