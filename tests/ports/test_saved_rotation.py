"""An adapter or a prompt cache stays with the rotation that it was made under."""

import copy
import importlib
import json
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import cache as caches
from mlx_lm.utils import load_adapters, load_model
from tiny_models import (
    DEEPSEEK,
    GEMMA,
    LLAMA,
    RIGHT,
    YARN,
    is_close,
    resaved,
    save,
    save_adapter,
    with_tokenizer,
)

FILE = "adapter/adapters.safetensors"
TOKENS = mx.arange(12)[None]


def trained(enable, base, **options):
    """Saves an adapter as a trainer does, and returns the model that had it."""
    save_adapter("adapter", base)
    enable(fuse=False, **options)
    model = load_model(base)[0].freeze()
    weights = load_adapters(model, "adapter").trainable_parameters()
    mx.eval(weights)
    mx.save_safetensors(FILE, dict(tree_flatten(weights)))
    return model


@pytest.mark.parametrize(
    "keys", [resaved(LLAMA), GEMMA], ids=["by keys", "by a module"]
)
@pytest.mark.parametrize("way", ["load", "later", "resumed"])
def test_an_adapter_gets_its_yarn_again(enable, said, keys, way):
    base = with_tokenizer(save("base", keys))
    plain = save_adapter("plain", base)
    expected = trained(enable, base, yarn=4)
    enable()
    model = mlx_lm.load("base", adapter_path="adapter" if way == "load" else None)[0]
    if way == "later":
        load_adapters(model, "adapter")
    if way == "resumed":
        load_adapters(model, plain)
        model.load_weights(str(Path(FILE).rename("checkpoint.safetensors")), False)
    assert mx.allclose(model(TOKENS), expected(TOKENS), atol=1e-4)
    assert "as the adapter's record of --yarn says; fused 2 of 2" in said()[-1]
    assert not is_close(model, load_adapters(load_model(base)[0], plain))


def test_mlx_vlm_gets_it_again_too(enable):
    utils = pytest.importorskip("mlx_vlm.utils")
    base = save("base", RIGHT)
    enable(fuse=False, yarn=4)
    expected = utils.load_model(base)
    importlib.import_module("mlx_vlm.trainer").save_adapter(expected, FILE)
    enable(fuse=False)
    model = utils.load_model(base).load_weights(FILE)
    got, wanted = (each.language_model(TOKENS).logits for each in (model, expected))
    assert mx.array_equal(got, wanted)


def test_a_model_that_is_built_anew_takes_the_softmax_scale_too(enable):
    yarn = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    base = save("base", DEEPSEEK | {"rope_theta": 500.0})
    right = load_model(
        save("right", DEEPSEEK | {"rope_theta": 500.0, "rope_scaling": yarn})
    )[0]
    (base / "adapter_config.json").write_text(json.dumps({"rope_scaling": yarn}))
    enable(fuse=False)
    assert is_close(load_model(base)[0].load_weights("base/model.safetensors"), right)


def test_a_fused_adapter_saves_its_yarn(enable, audit):
    base = with_tokenizer(save("base", RIGHT))
    trained(enable, base, yarn=4)
    enable(fuse=False)
    config = mlx_lm.load("base", adapter_path="adapter", return_config=True)[2]
    assert YARN.items() <= config["rope_scaling"].items()
    assert not mlx_lm.load("base", return_config=True)[2].get("rope_scaling")
    status, text, _ = audit("adapter")
    assert status == 1 and "should be yarn by 4 (from the adapter's record" in text
    assert audit("adapter", "--fix fixed")[0] == 0


@pytest.mark.parametrize(
    "options, remark",
    [({"yarn": 2}, "--yarn 2 stands"), ({"correct": False}, "--no-correct stands")],
)
def test_a_flag_outranks_the_record_and_says_so(enable, said, options, remark):
    plain = save_adapter("plain", base := save("base", RIGHT))
    trained(enable, base, yarn=4)
    enable(fuse=False, **options)
    expected = load_adapters(load_model(base)[0], plain)
    assert is_close(load_adapters(load_model(base)[0], "adapter"), expected)
    assert f"trained with --yarn 4, but {remark}" in said()[-1]


def test_an_adapter_whose_yarn_cannot_be_given_is_refused(enable):
    trained(enable, save("base", RIGHT), yarn=4)
    enable(fuse=False)
    other = save("other", RIGHT | {"rope_scaling": {"type": "linear", "factor": 2.0}})
    with pytest.raises(ValueError, match="trained with --yarn 4"):
        load_adapters(load_model(other)[0], "adapter")


def test_only_the_extended_models_weights_are_marked(enable):
    base = save("base", RIGHT)
    enable(fuse=False)
    plain = load_model(base)[0]
    enable(fuse=False, yarn=4)
    extended = load_model(base)[0]
    for model, marks in [(plain, {}), (extended, {"ropegen_yarn": "4.0"})]:
        model.save_weights("weights.safetensors")
        assert mx.load("weights.safetensors", return_metadata=True)[1] == marks


def filled(model, file="prompt.safetensors"):
    model(TOKENS[:, :8], cache=(cache := caches.make_prompt_cache(model)))
    caches.save_prompt_cache(file, cache, {"note": "mine"})
    return file


SETTINGS = {"stock": {"correct": False}, "corrected": {}, "extended": {"yarn": 4}}


@pytest.mark.parametrize("maker", SETTINGS)
@pytest.mark.parametrize("user", SETTINGS)
def test_a_cache_serves_only_the_rotation_that_made_it(enable, maker, user):
    folder = save("model", resaved(LLAMA))
    enable(fuse=False, **SETTINGS[maker])
    file = filled(twin := load_model(folder)[0])
    enable(fuse=False, **SETTINGS[user])
    # As mlx_lm.generate does, before the model.
    cache, metadata = caches.load_prompt_cache(file, return_metadata=True)
    model = load_model(folder)[0]
    assert metadata == {"note": "mine"}
    if maker != user:
        with pytest.raises(
            ValueError, match=r"(?s)another rotation.*mlx_lm\.cache_prompt"
        ):
            model(TOKENS[:, 8:], copy.deepcopy(cache))
        model = twin
    assert mx.allclose(
        model(TOKENS[:, 8:], cache=cache), model(TOKENS)[:, 8:], atol=1e-5
    )


def test_a_right_model_takes_stocks_caches_and_those_of_its_corrected_twin(enable):
    right, wrong = save("right", RIGHT), save("wrong", resaved(LLAMA))
    files = [filled(load_model(right)[0], "stock.safetensors")]
    enable(fuse=False)
    model = load_model(right)[0]
    for file in [*files, filled(load_model(wrong)[0])]:
        got = model(TOKENS[:, 8:], cache=caches.load_prompt_cache(file))
        assert mx.allclose(got, model(TOKENS)[:, 8:], atol=1e-5)


def test_a_batch_checks_the_caches_that_it_merges_and_stamps_those_it_returns(enable):
    folder = save("model", resaved(LLAMA))
    stale = filled(load_model(folder)[0])
    enable(fuse=False)
    batch = BatchGenerator(model := load_model(folder)[0], max_tokens=1)
    with pytest.raises(ValueError, match="another rotation"):
        batch.insert([[1, 2]], caches=[caches.load_prompt_cache(stale)])
    batch.insert([[1, 2]])
    (response,) = batch.next_generated()
    caches.save_prompt_cache("new.safetensors", response.prompt_cache)
    batch.close()
    assert model(TOKENS, caches.load_prompt_cache("new.safetensors")).shape[1] == 12


def test_a_cache_keeps_its_stamp_when_it_is_quantised(enable):
    folder = save("model", resaved(LLAMA | {"head_dim": 32}))
    enable(fuse=False)
    model = load_model(folder)[0]
    model(TOKENS, cache=(cache := caches.make_prompt_cache(model)))
    caches.save_prompt_cache("small.safetensors", [c.to_quantized(32) for c in cache])
    assert model(TOKENS, caches.load_prompt_cache("small.safetensors")).shape[1] == 12
