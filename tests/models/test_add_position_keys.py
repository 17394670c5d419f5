"""No key that bears on positions is ignored: `add` follows it, or refuses and names it."""

import json
import math
import re

import pytest
from adding import LLAMA, add_keys, added, refusal, run_add, variants_in

from ropegen.config.spec import Spec

PLAIN = {"head_dim": 16, "max_len": 512, "base": 50000}
TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4, TRAINED: 512}
LINEAR = {"rope_type": "linear", "factor": 2}
DYNAMIC = {"rope_type": "dynamic", "factor": 2}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
LONGROPE = {"short_factor": [1.5] * 8, "long_factor": [3] * 8, TRAINED: 64}
YARN_FACTOR = 1 + math.log(4) / 10

# Each puts the text model's keys, and some more, where files have them.
PLACES = {
    "plain": lambda keys: (LLAMA | keys, []),
    "unknown type": lambda keys: (
        LLAMA | keys | {"model_type": "homemade"},
        [] if "interleave" in str(keys) or "rope_traditional" in keys else LAYOUT,
    ),
    "retyped": lambda keys: (
        LLAMA | keys | {"model_type": "homemade"},
        ["--model-type", "mistral"],
    ),
    "nested": lambda keys: ({"model_type": "llava", "text_config": LLAMA | keys}, []),
    "flat wrapper": lambda keys: (LLAMA | keys | {"model_type": "llava"}, []),
    "beside the text model": lambda keys: (
        keys | {"model_type": "llava", "text_config": LLAMA | dict.fromkeys(keys)},
        [],
    ),
    "part": lambda keys: ({"a": {"b": LLAMA | keys}}, ["--part", "a.b"]),
}
LAYOUT = ["--layout", "half"]


def table(**changes):
    return Spec(**PLAIN | changes).to_table()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({"rope_theta": None, "rotary_emb_base": 70}, {"base": 70}),
        ({"rope_theta": None, "attn_config": {"rope_theta": 70}}, {"base": 70}),
        ({"partial_rotary_factor": 0.5}, {"rotary_dim": 8}),
        ({"rotary_pct": 0.25, "rotary_dim": 4}, {"rotary_dim": 4}),
        ({"rope_traditional": True}, {"layout": "interleaved"}),
        ({"rope_scaling": LINEAR}, {"scaling": LINEAR, "max_len": 1024}),
        (
            {
                "rope_theta": None,
                "rope_parameters": {"rope_type": "default", "rope_theta": 70},
                "rope_scaling": YARN,
            },
            {"base": 70, "scaling": YARN, "max_len": 2048},
        ),
        (
            {"yarn": {"factor": 4, TRAINED: 512, "beta": 16, "apply_scale": False}},
            {
                "scaling": YARN | {"beta_fast": 16, "attention_factor": 1},
                "max_len": 2048,
            },
        ),
        ({"use_mrope": False, "alibi": False, "rotary_scaling_factor": 1.0}, {}),
    ],
)
def test_a_known_key_is_followed_wherever_it_stands(keys, changes, place, tmp_path):
    file, flags = PLACES[place](keys)
    assert added(tmp_path, file, *flags)["m"].to_table() == table(**changes)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"rope_stretch": 3}, "rope_stretch"),
        ({"use_dynamic_ntk": True}, "use_dynamic_ntk"),
        ({"rope_config": {"theta": 5}}, "rope_config"),
        ({"rope_scaling": LINEAR | {"wobble": 2}}, "wobble"),
        ({"alibi": True}, "alibi"),
        ({"rope_local_base_freq": 70}, "rope_local_base_freq"),
    ],
)
def test_any_other_key_is_named_and_can_be_waived(keys, named, place, tmp_path):
    file, flags = PLACES[place](keys)
    flags = [*flags, "--head-dim", 16, "--rotary-dim", 16, "--max-len", 512]
    assert f"--ignore {named}" in refusal(tmp_path, file, *flags)
    assert added(tmp_path, file, *flags, "--ignore", named)["m"].base == 50000


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"rope_parameters": {"rope_theta": 7}}, "rope_parameters.rope_theta is 7"),
        ({"rotary_emb_base": 7}, "rotary_emb_base is 7"),
        ({"rotary_pct": 0.5, "rotary_dim": 4}, "rotary_dim is 4"),
        ({"rope_traditional": True, "rope_interleaved": False}, "rope_interleaved"),
        ({"rope_scaling": LINEAR, "rope_parameters": YARN}, "rope_scaling.rope_type"),
        ({"rope_scaling": LINEAR | {"type": "dynamic"}}, "rope_scaling.type"),
        ({"rope_scaling": {"factor": 4}}, "factor is 4"),
        ({"rope_scaling": {"interleaved": True}}, "interleaved"),
        ({"blocks": [{}, {"attention": {"rope_theta": 7}}]}, "blocks.1.attention"),
        ({"position_embedding_type": "absolute"}, "no RoPE"),
        ({"qk_rope_head_dim": 8}, "qk_rope_head_dim"),
        ({"rope_scaling": {"xdrope_section": [2, 2, 2, 2]}}, "xdrope_section"),
        ({"rotary_emb_fraction": 0}, "no RoPE"),
        ({"seq_len_interpolation_factor": 2}, "seq_len_interpolation_factor"),
        (
            {"model_type": "gemma4_text", "rope_theta": None, "rope_scaling": LINEAR},
            "rope_scaling",
        ),
        ({"rope_traditional": "yes"}, "rope_traditional"),
        ({"model_type": "llava", "text_config": LLAMA | {"rope_theta": 7}}, "text_con"),
        ({"model_type": "gemma4_text"}, "which layers"),
    ],
)
def test_an_ambiguous_file_is_refused(keys, named, tmp_path):
    assert named in refusal(tmp_path, LLAMA | keys)


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        (
            {"model_type": "gptj", "rotary_dim": 16, "rope_scaling": LINEAR},
            {"layout": "interleaved", "scaling": LINEAR, "max_len": 1024},
        ),
        ({"model_type": "dbrx", "attn_config": {"rope_theta": 50000}}, {}),
        ({"model_type": "olmo3"}, {}),
        ({"model_type": "deepseek_v2", "use_mla": False, "qk_rope_head_dim": 0}, {}),
        ({"model_type": "cohere2", "position_embedding_type": "rope_gpt_neox"}, {}),
        ({"model_type": "pixtral", "text_config": LLAMA}, {}),
        ({"vision_config": {"rope_theta": 7}, "vision_rope_theta": 7}, {}),
        ({"qk_rope_head_dim": 8, "use_mla": False}, {}),
        (
            {"model_type": "x", "qk_rope_head_dim": 8, "rope_interleave": True},
            {"head_dim": 8, "layout": "interleaved"},
        ),
        (
            {"rope_scaling": YARN | {"attn_factor": 0.5}},
            {"scaling": YARN | {"attention_factor": YARN_FACTOR / 2}, "max_len": 2048},
        ),
        (
            {"rope_scaling": YARN | {"mscale_all_dim": 1}},
            {
                "scaling": YARN | {"mscale_all_dim": 1, "attention_factor": 1},
                "max_len": 2048,
            },
        ),
        (
            {"model_type": "phi3", "rope_scaling": LONGROPE | {"type": "su"}},
            {"scaling": LONGROPE | {"rope_type": "longrope", "factor": 8}},
        ),
        (
            {"rope_scaling": {"type": "proportional"}, "rotary_pct": 0.5},
            {"scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
        ),
        ({"rope_scaling": LLAMA3}, {"scaling": LLAMA3, "max_len": 2048}),
        (
            {"rope_scaling": LLAMA3 | {TRAINED: 256}},
            {"scaling": LLAMA3 | {TRAINED: 256}},
        ),
        (
            {"rope_scaling": DYNAMIC | {TRAINED: 128}},
            {"scaling": DYNAMIC | {TRAINED: 128}, "max_len": 128},
        ),
    ],
)
def test_keys_of_particular_models_and_scalings(keys, changes, tmp_path):
    assert added(tmp_path, LLAMA | keys)["m"].to_table() == table(**changes)


def test_sizes_in_other_spellings_and_nomics_scaling(tmp_path):
    keys = {"model_type": "nomic_bert", "n_embd": 96, "n_head": 3, "n_positions": 900}
    keys |= {"rotary_emb_base": 50000, "max_trained_positions": 300}
    assert added(tmp_path, keys)["m"].to_table() == table(head_dim=32, max_len=900)
    scaling = added(tmp_path, keys | {"rotary_scaling_factor": 2})["m"].scaling
    assert scaling.model_dump() == DYNAMIC | {TRAINED: 300}


def test_layer_types_keep_their_own_bases(tmp_path):
    gemma = LLAMA | {"model_type": "gemma3_text"}
    specs = added(tmp_path, gemma | {"swa_rope_theta": 70})
    assert [spec.base for spec in specs.values()] == [50000, 70]
    # `rope_theta` is for full attention, of which this model has no layer.
    assert added(tmp_path, gemma | {"num_hidden_layers": 2})["m"].base == 10000
    tables = {"near": {"rope_theta": 70}, "far": {"rope_theta": 80}}
    unknown = LLAMA | {"model_type": "x", "rope_theta": None, "rope_parameters": tables}
    assert [s.base for s in added(tmp_path, unknown, *LAYOUT).values()] == [70, 80]
    bert = {"model_type": "modernbert", "position_embedding_type": "absolute"}
    assert len(added(tmp_path, bert)) == 2


def test_mrope_follows_the_files_interleaving(tmp_path):
    block = {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    keys = LLAMA | {"model_type": "qwen2_vl"} | block
    spec = added(tmp_path, keys)["m"]
    assert (spec.sections, spec.sections_interleaved) == ((4, 2, 2), True)


@pytest.mark.parametrize(
    ("keys", "flags", "said"),
    [
        ({"rope_traditional": True}, "", "transformers ignores rope_traditional"),
        (
            {
                "model_type": "gemma3_text",
                "rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}},
            },
            "",
            "--ignore full_attention.partial_rotary_factor",
        ),
        ({"rotary_emb_base": 7}, "--base 9", "--base replaces rotary_emb_base"),
        ({"use_logn_attn": True}, "", "use_logn_attn scales the queries"),
        ({"rope_scaling": LINEAR | {"beta_fast": 9}}, "", "beta_fast is not used"),
        ({"rope_scaling": DYNAMIC}, "", "unscaled frequencies.*--max-len N"),
        ({"rope_scaling": DYNAMIC}, "--max-len 900", "of 900 tokens.*--max-len 512"),
        ({"rope_scaling": LONGROPE | {"type": "su"}}, "", "long factors.*--max-len 64"),
        ({"rope_scaling": LONGROPE | {"type": "su"}}, "--max-len 9", "short.*over 64"),
    ],
)
def test_choices_are_noted(keys, flags, said, tmp_path):
    assert re.search(said, add_keys(tmp_path, LLAMA | keys, *flags.split()).output)


def test_a_key_given_twice_is_refused(tmp_path):
    text = json.dumps(LLAMA | {"rope_scaling": YARN})[:-1] + ', "rope_scaling": null}'
    (tmp_path / "config.json").write_text(text)
    result = run_add(tmp_path, "--config", tmp_path / "pyproject.toml")
    assert result.exit_code == 2
    assert "rope_scaling is given twice" in result.output


@pytest.mark.parametrize(
    ("adapter", "base"),
    [
        ({"base_model_name_or_path": "inner"}, 70),
        ({"model": "models/outer"}, 80),
        ({"model": "models/outer", "rope_theta": 90}, "adapter_config.rope_theta"),
        ({"base_model_name_or_path": "/gone/with/the/pod"}, "not on this machine"),
        ({"base_model_name_or_path": "."}, "an adapter too"),
        ({"r": 8}, "base_model_name_or_path"),
    ],
)
def test_an_adapter_is_read_through_its_base_model(adapter, base, tmp_path):
    files = {
        "lora/adapter_config.json": adapter,
        "lora/inner/config.json": LLAMA | {"rope_theta": 70},
        "models/outer/config.json": LLAMA | {"rope_theta": 80},
    }
    for name, keys in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(json.dumps(keys))
    result = run_add(tmp_path / "lora", "--config", tmp_path / "pyproject.toml")
    if isinstance(base, str):
        assert result.exit_code == 2
        assert base in result.output
    else:
        assert variants_in(tmp_path)["lora"].base == base
