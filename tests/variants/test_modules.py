"""The generated `nn.Module` classes inside a model."""

import copy
import pickle

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from support import assert_close, draw

import ropegen

X = draw(1, 2, 5, 16)


class Model(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.rope, self.rot_emb = variant.RoPE(), variant.RotaryEmbedding(16)

    def __call__(self, x):
        return self.rope(self.rot_emb(x, x, offset=300)[0], offset=7)


@pytest.fixture
def model(variants):
    return Model(variants("plain"))


def test_parameters_and_truth(model):
    assert model.rope and model.rot_emb
    assert not tree_flatten(model.rope.parameters())
    assert_close(model.rot_emb.inv_freq, ropegen.RotaryEmbedding(16).inv_freq, 0)
    model.unfreeze()
    assert not tree_flatten(model.rot_emb.trainable_parameters())


def test_a_model_survives_what_models_go_through(model, tmp_path):
    expected, weights = model(X), str(tmp_path / "weights.safetensors")
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    for dtype in (mx.float16, mx.float32, mx.bfloat16):
        model.set_dtype(dtype)
    nn.quantize(model)
    model.save_weights(weights)
    model.load_weights(weights, strict=True)
    assert_close(model(X), expected, 0)
    assert_close(mx.compile(model.__call__, inputs=model.state)(X), expected)
    assert_close(model(X), expected, 0)


@pytest.mark.parametrize("stored_as", [mx.float16, mx.float32], ids=str)
def test_rounded_frequencies_are_not_ignored(model, stored_as):
    built = model.rot_emb.inv_freq
    rounded = built.astype(mx.float16).astype(stored_as)
    model.load_weights([("rot_emb.inv_freq", rounded)], strict=False)
    for module in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        module.set_dtype(mx.bfloat16)
        with pytest.raises(ValueError, match=r"inv_freq = \[1.0, 0.316162109375, "):
            module(X)
    model.rot_emb.inv_freq = built * (1 + 5e-7)
    assert mx.isfinite(model(X)).all()


def test_frequencies_passed_through_compile_are_not_ignored(model):
    built, expected = model.rot_emb.inv_freq, model(X)

    @mx.compile
    def run(inv_freq):
        model.update({"rot_emb": {"inv_freq": inv_freq}})
        return model(X)

    assert_close(run(built), expected)
    assert mx.isnan(run(built * 1.001)).all()


def test_constructors_name_both_values(variants):
    variant = variants("plain")
    for build in (variant.RoPE, variant.RotaryEmbedding):
        with pytest.raises(ValueError, match="16, not 32"):
            build(32)
    with pytest.raises(ValueError, match=r"10000.0, not 500"):
        variant.RotaryEmbedding(16, base=500)


@pytest.mark.parametrize("width", [4, 16, 20])
def test_any_width_behaves_like_mlxs_module(variants, width):
    x = draw(1, 2, 3, width)
    assert_close(variants("partial").RoPE(any_width=True)(x, 3), nn.RoPE(4)(x, 3), 1e-5)
