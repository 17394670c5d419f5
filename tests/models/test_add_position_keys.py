"""A position key is followed where some code reads it, and gets a note where none does."""

import json
import math
import re

import pytest
from adding import LLAMA, add_keys, added, offered, refusal, run_add, variants_in

from ropegen.config.spec import Spec

PLAIN = {"head_dim": 16, "max_len": 512, "base": 50000}
TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4, TRAINED: 512}
LINEAR = {"rope_type": "linear", "factor": 2}
DYNAMIC = {"rope_type": "dynamic", "factor": 2}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
LONGROPE = {"short_factor": [1.5] * 8, "long_factor": [3] * 8, TRAINED: 64}
YARN_FACTOR = 1 + math.log(4) / 10

LAYOUT = ["--layout", "half"]
# Each puts a Llama's keys, and some more, where files have them.
IN_A_LLAMA = {
    "plain": lambda keys: (LLAMA | keys, []),
    "nested": lambda keys: ({"model_type": "llava", "text_config": LLAMA | keys}, []),
    "flat wrapper": lambda keys: (LLAMA | keys | {"model_type": "llava"}, []),
    "part": lambda keys: ({"a": {"b": LLAMA | keys}}, ["--part", "a.b"]),
}
# Code that we do not have may read any key.
IN_AN_UNKNOWN_TYPE = {
    "unknown type": lambda keys: (
        LLAMA | keys | {"model_type": "homemade"},
        [] if "interleave" in str(keys) or "rope_traditional" in keys else LAYOUT,
    ),
    "retyped": lambda keys: (
        LLAMA | keys | {"model_type": "homemade"},
        ["--model-type", "mistral"],
    ),
    # transformers knows the name, but its code for it has no RoPE.
    "retyped from a known name": lambda keys: (
        LLAMA | keys | {"model_type": "mpt"},
        ["--model-type", "llama"],
    ),
}
PLACES = IN_A_LLAMA | IN_AN_UNKNOWN_TYPE
# Keys that no code for a Llama reads, and what they usually mean.
FOREIGN_KEYS = [
    ({"rope_theta": None, "rotary_emb_base": 70}, {"base": 70}),
    ({"rope_theta": None, "attn_config": {"rope_theta": 70}}, {"base": 70}),
    ({"partial_rotary_factor": 0.5}, {"rotary_dim": 8}),
    ({"rotary_dim": 4}, {"rotary_dim": 4}),
    ({"rope_interleaved": True}, {"layout": "interleaved"}),
    (
        {"yarn": {"factor": 4, TRAINED: 512, "beta": 16, "apply_scale": False}},
        {"scaling": YARN | {"beta_fast": 16, "attention_factor": 1}, "max_len": 2048},
    ),
]
KEYS_OF_UNKNOWN_MEANING = [
    ({"rope_stretch": 3}, "rope_stretch"),
    ({"use_dynamic_ntk": True}, "use_dynamic_ntk"),
    ({"rope_config": {"theta": 5}}, "rope_config"),
    ({"rope_scaling": {"wobble": 2}}, "rope_scaling.wobble"),
    ({"alibi": True}, "alibi"),
    ({"rope_local_base_freq": 70}, "rope_local_base_freq"),
    ({"blocks": [{}, {"attention": {"theta": 7}}]}, "blocks.1.attention.theta"),
]


def table(**changes):
    return Spec(**PLAIN | changes).to_table()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("keys", "changes"),
    [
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
            {"rope_scaling": LINEAR, "rope_parameters": YARN | {"beta_fast": 9}},
            {"scaling": LINEAR, "max_len": 1024},
        ),
        ({"rope_scaling": {"rope_type": "default"}, "rope_parameters": YARN}, {}),
        ({"use_mrope": False, "alibi": False, "rotary_scaling_factor": 1.0}, {}),
    ],
)
def test_a_key_that_is_read_is_followed(keys, changes, place, tmp_path):
    file, flags = PLACES[place](keys)
    assert added(tmp_path, file, *flags)["m"].to_table() == table(**changes)


@pytest.mark.parametrize("place", IN_AN_UNKNOWN_TYPE)
@pytest.mark.parametrize(("keys", "changes"), FOREIGN_KEYS)
def test_an_unknown_type_takes_usual_meanings(keys, changes, place, tmp_path):
    file, flags = PLACES[place](keys)
    assert added(tmp_path, file, *flags)["m"].to_table() == table(**changes)


@pytest.mark.parametrize("place", IN_AN_UNKNOWN_TYPE)
@pytest.mark.parametrize(("keys", "named"), KEYS_OF_UNKNOWN_MEANING)
def test_an_unknown_types_other_keys_are_refused(keys, named, place, tmp_path):
    file, flags = PLACES[place](keys)
    [waiver] = offered(refusal(tmp_path, file, *flags))
    assert waiver == ["--ignore", named]
    assert added(tmp_path, file, *flags, *waiver)["m"].to_table() == table()


@pytest.mark.parametrize("place", IN_A_LLAMA)
@pytest.mark.parametrize(("keys", "changes"), FOREIGN_KEYS)
def test_an_unread_key_changes_nothing_unless_asked(keys, changes, place, tmp_path):
    file, flags = PLACES[place](keys)
    if "rope_theta" in keys:
        file = json.loads(json.dumps(file).replace('"rope_theta": null, ', ""))
    said = add_keys(tmp_path, file, *flags).output
    base = 10000 if "rope_theta" in keys else 50000
    assert variants_in(tmp_path)["m"].to_table() == table(base=base)
    assert "changes nothing" in said
    [follow] = offered(said)
    assert added(tmp_path, file, *flags, *follow)["m"].to_table() == table(**changes)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        *KEYS_OF_UNKNOWN_MEANING,
        ({"qk_rope_head_dim": 8}, "qk_rope_head_dim"),
        ({"rotary_dim": -1}, "rotary_dim"),
        ({"position_embedding_type": "absolute"}, "position_embedding_type"),
        ({"rope_scaling": {"mrope_section": [4, 2, 2]}}, "rope_scaling.mrope_section"),
        ({"model_type": "llava", "text_config": LLAMA, "rope_theta": 7}, "rope_theta"),
    ],
)
def test_other_unread_keys_get_a_note(keys, named, tmp_path):
    said = add_keys(tmp_path, LLAMA | keys).output
    assert variants_in(tmp_path)["m"].to_table() == table()
    assert re.search(f"note: {named} is .* changes nothing", said)
    for flag in offered(said):
        assert added(tmp_path, LLAMA | keys, *flag)["m"].to_table() != table()


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({"kv_channels": 8}, {}),
        ({"model_type": "new", "partial_rotary_factor": 0.5}, {}),
        (
            {"rope_scaling": YARN | {"attn_factor": 0.5}},
            {"scaling": YARN, "max_len": 2048},
        ),
        (
            {"model_type": "gptj", "rotary_dim": 16, "rope_scaling": LINEAR},
            {"layout": "interleaved", "base": 10000},
        ),
    ],
)
def test_sizes_and_scalings_have_no_generic_meaning_either(keys, changes, tmp_path):
    assert added(tmp_path, LLAMA | keys)["m"].to_table() == table(**changes)


@pytest.mark.parametrize(
    ("keys", "first", "second"),
    [
        ({"rope_parameters": {"rope_theta": 7}}, {"base": 7}, {}),
        ({"model_type": "nomic_bert", "rotary_emb_base": 7}, {}, {"base": 7}),
        (
            {
                "model_type": "gpt_neox",
                "rotary_pct": 0.5,
                "partial_rotary_factor": 0.25,
            },
            {"rotary_dim": 8},
            {"rotary_dim": 4},
        ),
    ],
)
def test_rival_keys_are_refused_with_a_flag_for_each(keys, first, second, tmp_path):
    flags = offered(refusal(tmp_path, LLAMA | keys))
    picked = [added(tmp_path, LLAMA | keys, *flag)["m"].to_table() for flag in flags]
    assert sorted(picked, key=str) == sorted([table(**first), table(**second)], key=str)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"rope_scaling": LINEAR | {"type": "dynamic"}}, "rope_scaling.type"),
        ({"rope_traditional": "yes"}, "rope_traditional"),
        ({"model_type": "phi", "partial_rotary_factor": 0}, "no RoPE"),
        (
            {
                "model_type": "gemma4_text",
                "rope_parameters": {"full_attention": {"rope_theta": 7}},
                "rope_scaling": LINEAR,
            },
            "rope_scaling hides it",
        ),
    ],
)
def test_an_ambiguous_file_is_refused(keys, named, tmp_path):
    assert named in refusal(tmp_path, LLAMA | keys)


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({"model_type": "dbrx", "attn_config": {"rope_theta": 50000}}, {}),
        ({"model_type": "olmo3"}, {}),
        ({"model_type": "deepseek_v2", "use_mla": False, "qk_rope_head_dim": 0}, {}),
        (
            {
                "model_type": "dbrx",
                "ffn_config": {"ffn_act_fn": "gelu"},
                "use_cache": "no",
            },
            {},
        ),
        ({"model_type": "pixtral", "text_config": LLAMA}, {}),
        ({"vision_config": {"rope_theta": 7}, "vision_rope_theta": 7}, {}),
        ({"qk_rope_head_dim": 8, "use_mla": False}, {}),
        (
            {"model_type": "x", "qk_rope_head_dim": 8, "rope_interleave": True},
            {"head_dim": 8, "layout": "interleaved"},
        ),
        (
            {
                "model_type": "x",
                "rope_interleave": False,
                "rope_scaling": YARN | {"attn_factor": 0.5},
            },
            {"scaling": YARN | {"attention_factor": YARN_FACTOR / 2}, "max_len": 2048},
        ),
        (
            {
                "model_type": "minicpm3",
                "qk_rope_head_dim": 16,
                "rope_scaling": YARN | {"mscale_all_dim": 1},
            },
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
            {"rope_scaling": {"type": "proportional"}, "partial_rotary_factor": 0.5},
            {"scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
        ),
        (
            {
                "model_type": "x",
                "rope_interleave": False,
                "rope_scaling": {"type": "proportional", "partial_rotary_factor": 0.5},
            },
            {"scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
        ),
        ({"rope_scaling": LLAMA3}, {"scaling": LLAMA3, "max_len": 2048}),
        (
            {"rope_scaling": LLAMA3 | {TRAINED: 256}},
            {"scaling": LLAMA3 | {TRAINED: 256}},
        ),
        (
            {"rope_scaling": DYNAMIC | {TRAINED: 128}},
            {"scaling": DYNAMIC | {TRAINED: 512}},
        ),
    ],
)
def test_keys_of_particular_models_and_scalings(keys, changes, tmp_path):
    assert added(tmp_path, LLAMA | keys)["m"].to_table() == table(**changes)


def test_sizes_in_other_spellings_and_nomics_scaling(tmp_path):
    keys = {"model_type": "nomic_bert", "n_embd": 96, "n_head": 3, "n_positions": 900}
    keys |= {"rotary_emb_base": 50000, "max_trained_positions": 300}
    assert added(tmp_path, keys)["m"].to_table() == table(head_dim=32, max_len=900)
    keys["rotary_scaling_factor"] = 2
    assert added(tmp_path, keys)["m"].scaling.model_dump() == DYNAMIC | {TRAINED: 300}
    said = add_keys(tmp_path, keys).output
    waivers = [word for flag in offered(said) for word in flag]
    as_transformers = table(head_dim=32, max_len=900, base=1000)
    assert added(tmp_path, keys, *waivers)["m"].to_table() == as_transformers


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_lfm3s_factor_stops_the_slow_pairs(share, tmp_path):
    block = {"rope_theta": 50000, "partial_rotary_factor": share}
    keys = LLAMA | {"model_type": "lfm3", "head_dim": 16, "num_hidden_layers": 1}
    keys |= {
        "layer_types": ["full_attention"],
        "rope_parameters": {"full_attention": block},
    }
    scaling = {"rope_type": "proportional", "partial_rotary_factor": share}
    assert added(tmp_path, keys)["m"].to_table() == table(scaling=scaling)


@pytest.mark.parametrize("model_type", ["gte", "new"])
@pytest.mark.parametrize("mixed_b", [None, 0.625])
def test_gtes_static_ntk(model_type, mixed_b, tmp_path):
    block = {"type": "ntk", "factor": 8.0, "mixed_b": mixed_b}
    keys = LLAMA | {"model_type": model_type, "rope_scaling": block}
    spec = added(tmp_path, keys | {"position_embedding_type": "rope"})["m"]
    if mixed_b:
        rate = math.log(8) / 8**mixed_b
        expected = [
            50000 ** (-i / 8) / math.exp(rate * (i + 1) ** mixed_b) for i in range(8)
        ]
    else:
        expected = [400000 ** (-i / 8) / 8 ** (2 / 16) for i in range(8)]
    assert (spec.inv_freq, spec.max_len) == (pytest.approx(expected, rel=1e-12), 512)


def test_layer_types_keep_their_own_bases(tmp_path):
    gemma = LLAMA | {"model_type": "gemma3_text"}
    specs = added(tmp_path, gemma | {"rope_local_base_freq": 70})
    assert [spec.base for spec in specs.values()] == [50000, 70]
    # `rope_theta` is for full attention, of which this model has no layer.
    assert added(tmp_path, gemma | {"num_hidden_layers": 2})["m"].base == 10000
    tables = {"near": {"rope_theta": 70}, "far": {"rope_theta": 80}}
    unknown = LLAMA | {"model_type": "x", "rope_theta": None, "rope_parameters": tables}
    assert [s.base for s in added(tmp_path, unknown, *LAYOUT).values()] == [80, 70]
    bert = {"model_type": "modernbert", "position_embedding_type": "absolute"}
    assert len(added(tmp_path, bert)) == 2


def test_an_unknown_types_mrope_needs_its_interleaving(tmp_path):
    block = {"mrope_section": [4, 2, 2]}
    keys = LLAMA | {"model_type": "x", "rope_scaling": block}
    assert "--text-only" in refusal(tmp_path, keys, *LAYOUT)
    assert added(tmp_path, keys, *LAYOUT, "--text-only")["m"].to_table() == table()
    block["mrope_interleaved"] = True
    spec = added(tmp_path, keys, *LAYOUT)["m"]
    assert (spec.sections, spec.sections_interleaved) == ((4, 2, 2), True)


@pytest.mark.parametrize(
    ("keys", "flags", "said"),
    [
        ({"rope_traditional": True}, "", "transformers ignores it.*--ignore rope_trad"),
        (
            {
                "model_type": "gemma3_text",
                "rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}},
            },
            "",
            "full_attention.partial_rotary_factor is 0.5.*changes nothing",
        ),
        ({"rotary_emb_base": 7}, "--base 9", "--base replaces rotary_emb_base"),
        ({"use_logn_attn": True}, "", "use_logn_attn scales the queries"),
        (
            {"rope_scaling": LINEAR | {"beta_fast": 9}},
            "",
            "beta_fast is 9.*changes nothing",
        ),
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


@pytest.mark.parametrize("named", ["qwen3", "gemma", "deepseek_v3"])
def test_a_stand_in_lends_no_width_of_its_own(named, tmp_path):
    keys = LLAMA | {"model_type": "homemade", "rotary_dim": 4}
    spec = added(tmp_path, keys, "--model-type", named)["m"]
    assert (spec.head_dim, spec.rotary_dim) == (16, 4)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "mixtral", None])
def test_metas_keys_leave_the_layout_open(model_type, tmp_path):
    keys = {"model_type": model_type, "dim": 64, "n_heads": 4, "rope_theta": 50000}
    flags = ["--max-len", 512, *["--model-type", "llama"] * (not model_type)]
    assert "--layout interleaved" in refusal(tmp_path, keys, *flags)
    flags += ["--layout", "interleaved"]
    assert "use_scaled_rope" in refusal(
        tmp_path, keys | {"use_scaled_rope": True}, *flags
    )
    assert added(tmp_path, keys, *flags)["m"].to_table() == table(layout="interleaved")


def test_metas_keys_beside_transformers_are_leftovers(tmp_path):
    keys = LLAMA | {"dim": 64, "n_heads": 4}
    assert added(tmp_path, keys)["m"].to_table() == table()
