"""What `ropegen add` reads from each kind of model."""

import mlx.core as mx
import numpy as np
import pytest
from adding import LLAMA, added, refusal, run_add, variants_in

from ropegen.emit.frequencies import frequencies, pair_axes

YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
ESM = LLAMA | {
    "model_type": "esm",
    "rope_theta": 10000.0,
    "position_embedding_type": "rotary",
    "vocab_size": 33,
}
ESM_FORMULA = np.float32(10000.0 ** -(np.arange(8) / 8))
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3] * 8}


def model(model_type, **keys):
    return LLAMA | {"model_type": model_type} | keys


def inv_freq(spec):
    return [float(f) for f in frequencies(spec).inv_freq]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (LLAMA, (16, 16, "half", 50000)),
        (model("qwen3", head_dim=32), (32, 32, "half", 50000)),
        (model("cohere"), (16, 16, "interleaved", 50000)),
        (model("glm4", head_dim=16), (16, 8, "interleaved", 50000)),
        (model("gpt_neox", rotary_pct=0.5), (16, 8, "half", 50000)),
        (model("gptj", rotary_dim=4, rope_theta=None), (16, 4, "interleaved", 10000)),
        (model("deepseek_v3", qk_rope_head_dim=8), (8, 8, "interleaved", 50000)),
        (model("deepseek_v3", rope_interleave=False), (64, 64, "half", 50000)),
        ({"model_type": "llava", "text_config": LLAMA}, (16, 16, "half", 50000)),
        ({"model_type": "homemade", "llm_config": LLAMA}, (16, 16, "half", 50000)),
    ],
)
def test_widths_layout_and_base(keys, expected, tmp_path):
    spec = added(tmp_path, keys)["m"]
    assert (spec.head_dim, spec.rotary_dim, spec.layout, spec.base) == expected


def test_both_spellings_agree_and_yarn_extends_the_context(tmp_path):
    old = added(tmp_path, LLAMA | {"rope_scaling": YARN | {"type": "yarn"}})
    block = YARN | {"rope_type": "yarn", "rope_theta": 50000, "beta_fast": None}
    assert (
        added(tmp_path, LLAMA | {"rope_theta": None, "rope_parameters": block}) == old
    )
    assert old["m"].max_len == 2048


def test_dynamic_scaling_keeps_the_trained_length(tmp_path):
    keys = LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}
    spec = added(tmp_path, keys, "--max-len", "1e4")["m"]
    assert (spec.max_len, spec.scaling.original_max_position_embeddings) == (10000, 512)


def test_max_len_does_not_change_longropes_attention_factor(tmp_path):
    keys = model("phi3", rope_scaling=LONGROPE, original_max_position_embeddings=64)
    for max_len in (64, 512):
        found = frequencies(added(tmp_path, keys, "--max-len", max_len)["m"])
        assert float(found.attention_factor) == pytest.approx(1.5**0.5)


@pytest.mark.parametrize(
    ("max_len", "mscale", "divisor"), [(64, 1.1, 1.5), (512, 1.3, 3)]
)
def test_phimoe_takes_its_own_magnitudes(max_len, mscale, divisor, tmp_path):
    own = {"short_mscale": 1.1, "long_mscale": 1.3}
    block = LONGROPE | own | {"original_max_position_embeddings": 64}
    keys = model("phimoe", rope_scaling=block)
    spec = added(tmp_path, keys, "--max-len", max_len)["m"]
    assert frequencies(spec).attention_factor == mscale
    assert inv_freq(spec)[0] == pytest.approx(1 / divisor)


def test_hunyuan_folds_alpha_into_the_base(tmp_path):
    block = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}
    keys = model("hunyuan_v1_dense", head_dim=16, rope_scaling=block)
    spec = added(tmp_path, keys)["m"]
    assert (spec.base, spec.scaling) == (pytest.approx(50000 * 1000 ** (8 / 7)), None)


def test_nanochat_turns_backwards(tmp_path):
    assert added(tmp_path, model("nanochat"))["m"].inv_freq[0] == -1
    scaled = added(tmp_path, model("nanochat", rope_scaling=YARN | {"type": "yarn"}))
    assert scaled["m"].attention_factor == pytest.approx(1 + np.log(4) / 10)


def test_layer_types_get_a_variant_each_only_if_they_differ(tmp_path):
    specs = added(tmp_path, model("gemma3_text", rope_local_base_freq=100))
    bases = {name: spec.base for name, spec in specs.items()}
    assert bases == {"m_full_attention": 50000, "m_sliding_attention": 100}
    assert [*added(tmp_path, model("gemma3_text", rope_local_base_freq=5e4))] == ["m"]


def test_bases_by_layer(tmp_path):
    layers = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}
    keys = model("granite_swa", layer_rope_theta=[10, 0, 20], **layers)
    assert [spec.base for spec in added(tmp_path, keys).values()] == [10, 20]


@pytest.mark.parametrize(
    ("model_type", "axes"),
    [
        ("qwen2_vl_text", [0, 0, 0, 0, 1, 1, 2, 2]),
        ("qwen3_vl_text", [0, 1, 2, 0, 1, 2, 0, 0]),
    ],
)
def test_mrope(model_type, axes, tmp_path):
    block = {"rope_type": "default", "mrope_section": [4, 2, 2]}
    keys = model(model_type, head_dim=16, rope_scaling=block)
    assert pair_axes(added(tmp_path, keys)["m"]) == axes
    assert added(tmp_path, keys, "--text-only")["m"].sections is None


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "bert"},
        model("falcon", alibi=True),
        model("nemotron_h"),
        ESM | {"position_embedding_type": "absolute"},
    ],
)
def test_a_model_without_rope_is_told_so(keys, tmp_path):
    assert "no RoPE" in refusal(tmp_path, keys)


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        (model("homemade"), "--layout interleaved"),
        (model("homemade"), "--model-type cohere"),
        (
            {"model_type": "homemade", "rope_ratio": 5},
            "--layout interleaved --head-dim 16 --rotary-dim 16 --base 5e4 --max-len 512",
        ),
        (model("mpt", attn_config={"rope": True}), "--layout interleaved"),
        (model("ernie4_5_vl_moe_text"), "--text-only"),
    ],
)
def test_the_flags_that_a_refusal_names_settle_it(keys, flags, tmp_path):
    message = refusal(tmp_path, keys)
    assert all(flag in message for flag in flags.split() if flag.startswith("--"))
    assert added(tmp_path, keys, *flags.split()) == added(tmp_path, model("cohere"))


def test_a_model_of_parts(tmp_path):
    keys = {"model_type": "blt"}
    assert "--part global_config" in refusal(tmp_path, keys)
    assert added(tmp_path, keys, "--part", "global_config")["m"].layout == "interleaved"


def test_esm2_is_rounded_to_float16_and_its_relatives_are_not(tmp_path):
    assert inv_freq(added(tmp_path, ESM)["m"]) == list(np.float16(ESM_FORMULA))
    assert added(tmp_path, ESM | {"vocab_size": 4107})["m"].inv_freq is None


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_esm_follows_a_local_checkpoint(dtype, tmp_path):
    stored = mx.array(ESM_FORMULA).astype(dtype)
    mx.save_safetensors(tmp_path / "model.safetensors", {"esm.rot.inv_freq": stored})
    actual = inv_freq(added(tmp_path, ESM)["m"])
    assert actual == pytest.approx(stored.tolist(), rel=1e-6)


@pytest.mark.network
def test_esm2_from_the_hub_has_the_checkpoints_frequencies(tmp_path):
    from huggingface_hub import hf_hub_download

    hub_id = "facebook/esm2_t6_8M_UR50D"
    run_add(hub_id, "--config", tmp_path / "pyproject.toml")
    weights = mx.load(hf_hub_download(hub_id, "model.safetensors"))
    stored = {tuple(v.tolist()) for k, v in weights.items() if k.endswith("inv_freq")}
    assert stored == {variants_in(tmp_path)["esm2_t6_8m_ur50d"].inv_freq}
