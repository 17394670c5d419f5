"""The generated `nn.Module` classes inside a model."""

import copy
import operator
import pickle

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten, tree_map
from support import SPECS, assert_close, draw, render

import ropegen
from ropegen.config.spec import Spec
from ropegen.emit.loader import scratch_package
from ropegen.verify.compare import generic_module
from ropegen.verify.oracle import Oracle

X = draw(1, 2, 5, 16)


class Model(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.rope, self.rot_emb = variant.RoPE(), variant.RotaryEmbedding(16)

    def __call__(self, x):
        return self.rope(self.rot_emb(x, x, offset=300)[0], offset=7)


@pytest.fixture(scope="module")
def plain():
    """With the plain form alone, whose results are the same from call to call."""
    with scratch_package(render({"plain": SPECS["plain"]}, [])) as load:
        yield load("plain")


@pytest.fixture
def model(plain):
    return Model(plain)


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


@pytest.mark.parametrize("kind", ["generic", "variant"])
@pytest.mark.parametrize("dtypes", [[mx.bfloat16], [mx.bfloat16, mx.float32]], ids=len)
def test_no_cast_to_bfloat16_spoils_the_frequencies(plain, kind, dtypes):
    module = (ropegen if kind == "generic" else plain).RotaryEmbedding(16)
    model, expected = nn.Sequential(module), module(X, X, offset=2000)[0]
    parameters = model.parameters()
    for dtype in dtypes:
        parameters = tree_map(operator.methodcaller("astype", dtype), parameters)
    model.update(parameters)
    model.load_weights(tree_flatten(parameters))
    assert module.inv_freq.dtype == mx.float32
    assert_close(module(X, X, offset=2000)[0], expected, 0)


@pytest.mark.parametrize(
    ("name", "kind", "arguments", "message"),
    [
        ("plain", "RoPE", {"dims": 32}, "16, not 32"),
        ("partial", "RoPE", {"dims": 16}, "4, not 16"),
        ("plain", "RoPE", {"traditional": True}, "False, not True"),
        ("plain", "RoPE", {"base": 500}, "10000.0, not 500"),
        ("plain", "RoPE", {"scale": 0.25}, "1.0, not 0.25"),
        ("plain", "RotaryEmbedding", {"dim": 32}, "16, not 32"),
        ("plain", "RotaryEmbedding", {"base": 500}, "10000.0, not 500"),
        ("plain", "RotaryEmbedding", {"layout": "interleaved"}, "'half', not 'inter"),
        ("plain", "RotaryEmbedding", {"rotary_dim": 8}, "16, not 8"),
        ("plain", "RotaryEmbedding", {"attention_factor": 1.5}, "1.0, not 1.5"),
        ("yarn", "RotaryEmbedding", {"attention_factor": 1}, r"1.13\d+, not 1"),
        ("plain", "RotaryEmbedding", {"inv_freq": mx.ones(8)}, "inv_freq"),
        ("plain", "RotaryEmbedding", {"inv_freq": [1.0]}, "inv_freq"),
        ("plain", "RotaryEmbedding", {"pair_axes": [0, 1] * 4}, "pair_axes"),
        ("mrope", "RotaryEmbedding", {"pair_axes": [0] * 8}, "pair_axes"),
    ],
)
def test_a_constructor_refuses_what_the_variant_is_not(
    variants, name, kind, arguments, message
):
    with pytest.raises(ValueError, match=message):
        getattr(variants(name), kind)(**arguments)


def test_a_constructor_ignores_no_unknown_argument(variants):
    with pytest.raises(TypeError, match="'theta'"):
        variants("plain").RotaryEmbedding(16, theta=500)
    with pytest.raises(TypeError, match="positional"):
        variants("plain").RotaryEmbedding(16, 500)


def test_constructors_take_the_arguments_of_what_they_replace(variants):
    linear = {"rope_type": "linear", "factor": 3}
    keys = {
        "head_dim": 16,
        "max_len": 9,
        "base": 1e6,
        "layout": "interleaved",
        "scaling": linear,
    }
    with scratch_package(render({"v": keys}, [])) as load:
        arguments = (16, True, 1_000_000, 1 / 3)
        assert_close(load("v").RoPE(*arguments)(X, 3), nn.RoPE(*arguments)(X, 3), 1e-5)
    generic = generic_module(Oracle(Spec(**SPECS["mrope"])))
    options = {
        "inv_freq": generic.inv_freq,
        "pair_axes": (0, 0, 1, 1, 1, 2, 2, 2),
        "attention_factor": 1,
        "layout": "half",
        "rotary_dim": None,
        "base": 10000,
    }
    assert_close(
        variants("mrope").RotaryEmbedding(16, **options)(X, X, backend="mlx")[0],
        generic(X, X)[0],
    )


@pytest.mark.parametrize("width", [4, 16, 20])
def test_any_width_behaves_like_mlxs_module(variants, backend, width):
    x, module = draw(1, 2, 3, width), variants("partial").RoPE(any_width=True)
    assert_close(module(x, 3, backend=backend), nn.RoPE(4)(x, 3), 1e-5)


def test_rope_has_the_attributes_of_mlxs_module():
    keys = {**SPECS["woven"], "base": 500.0}
    keys["scaling"] = {"rope_type": "linear", "factor": 4.0}
    with scratch_package(render({"v": keys}, [])) as load:
        ours, theirs = load("v").RoPE(), nn.RoPE(16, True, 500.0, 0.25)
        assert type(ours).__module__ == load("v").__name__
    read = operator.attrgetter("dims", "traditional", "base", "scale")
    assert read(ours) == read(theirs)
