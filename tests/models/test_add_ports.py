"""`ropegen add` with mlx-lm and mlx-vlm: the types and keys that only they read."""

import sys

import mlx.core as mx
import pytest
from adding import LLAMA, add_keys, added, offered, refusal, variants_in
from mlx import nn

# Python 3.10 gets an older release, which lacks some of these types.
pytest.importorskip("mlx_lm", minversion="0.32")

SIZES = {
    "num_hidden_layers": 2,
    "intermediate_size": 8,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-5,
    "vocab_size": 8,
}
TRAINED = "original_max_position_embeddings"


def model(model_type, **keys):
    return LLAMA | SIZES | {"model_type": model_type} | keys


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (model("mimo"), (16, 16, "half", 50000)),
        (model("mimo", hidden_size=64.0, vocab_size=1e2), (16, 16, "half", 50000)),
        (model("kimi_k2", qk_rope_head_dim=8), (8, 8, "interleaved", 50000)),
        (model("plamo3", head_dim=8, rope_local_theta=5e4), (8, 8, "half", 50000)),
        # mlx-lm's Qwen takes no base, but the model's own code reads this key.
        (model("qwen", kv_channels=16, rotary_emb_base=5e4), (16, 16, "half", 50000)),
    ],
)
def test_a_type_that_only_mlx_lm_knows(keys, expected, tmp_path):
    spec = added(tmp_path, keys)["m"]
    assert (spec.head_dim, spec.rotary_dim, spec.layout, spec.base) == expected
    assert spec.max_len == 512


def test_a_scaling_that_no_module_can_show_comes_from_the_file(tmp_path):
    keys = model("internlm2", rope_scaling={"type": "dynamic", "factor": 2.0})
    scaling = added(tmp_path, keys)["m"].scaling.model_dump()
    assert scaling == {"rope_type": "dynamic", "factor": 2, TRAINED: 512}


def test_only_the_layers_that_mlx_lm_scales_are_scaled(tmp_path):
    keys = model(
        "gear",
        head_dim=16,
        layer_types=["sliding_attention", "full_attention"],
        rope_local_base_freq=70,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
    )
    found = {
        name: (s.base, bool(s.scaling)) for name, s in added(tmp_path, keys).items()
    }
    assert found == {
        "m_sliding_attention": (70, False),
        "m_full_attention": (50000, True),
    }


def test_the_attention_factor_is_that_of_the_models_code(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, TRAINED: 128}
    layers = {
        "compress_ratios": [0, 2],
        "kv_source_layer_ids": [1],
        "index_source_layer_ids": [1],
    }
    keys = model("deepseek_v41", head_dim=128, rope_scaling=yarn, **layers)
    compressed, plain = added(tmp_path, keys).values()
    assert (plain.scaling, compressed.scaling.attention_factor) == (None, 1)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (model("mimo", model_file="model.py"), "remote code"),
        (model("mimo", num_hidden_layers=4000), "num_hidden_layers is past"),
        (LLAMA | {"model_type": "mimo"}, "mlx-lm cannot load it"),
    ],
)
def test_refusals(keys, named, tmp_path):
    assert named in refusal(tmp_path, keys)


def test_a_module_that_exits_on_import_does_not_stop_add(tmp_path):
    result = add_keys(tmp_path, model("olmo"))
    assert result.exit_code == 0
    assert result.output.startswith("m: added")


def test_without_mlx_lm(tmp_path, monkeypatch):
    for library in ("mlx_lm", "mlx_vlm"):
        monkeypatch.setitem(sys.modules, library, None)
    assert "is not installed" in refusal(tmp_path, model("mimo"))
    assert added(tmp_path, model("llama"))["m"].base == 50000


def test_transformers_wins_and_the_difference_is_said(tmp_path):
    saved_again = {"rope_theta": None, "rope_parameters": {"rope_theta": 70}}
    keys = {k: v for k, v in model("mistral", **saved_again).items() if v}
    assert "the base (10000, not 70)" in add_keys(tmp_path, keys).output
    assert variants_in(tmp_path)["m"].base == 70
    assert "note" not in add_keys(tmp_path, model("mistral"), "--name", "n").output


def test_a_key_is_followed_for_the_types_whose_port_reads_it(tmp_path):
    said = add_keys(tmp_path, model("qwen2_moe", rope_traditional=True)).output
    assert variants_in(tmp_path)["m"].layout == "interleaved"
    assert "as mlx-lm does" in said
    assert added(tmp_path, model("qwen3", rope_traditional=True))["m"].layout == "half"


def test_a_scaling_that_the_only_port_ignores_changes_nothing(tmp_path):
    keys = model("qwen", kv_channels=16, rope_scaling={"type": "linear", "factor": 2.0})
    del keys["rope_theta"]
    [follow] = offered(add_keys(tmp_path, keys).output)
    assert variants_in(tmp_path)["m"].scaling is None
    assert added(tmp_path, keys, *follow)["m"].scaling.factor == 2


def test_a_type_that_only_mlx_vlm_knows(tmp_path):
    pytest.importorskip("mlx_vlm.models.minimax_m3")
    keys = model("minimax_m3", head_dim=16, rotary_dim=4, num_local_experts=4)
    spec = added(tmp_path, keys)["m"]
    assert (spec.head_dim, spec.rotary_dim, spec.base) == (16, 4, 50000)


def test_mrope_on_part_of_a_head_keeps_the_heads_width(tmp_path):
    pytest.importorskip("mlx_vlm.models.decider2")
    block = {
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    }
    keys = model("decider2", head_dim=64, rope_theta=None, rope_parameters=block)
    keys |= {f"linear_{part}_head_dim": 32 for part in ("key", "value")}
    keys |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    keys |= {"linear_conv_kernel_dim": 4, "full_attention_interval": 2}
    block["rope_type"] = "default"
    spec = added(tmp_path, keys)["m"]
    assert (spec.head_dim, spec.rotary_dim, spec.sections) == (64, 16, (3, 3, 2))


def test_a_key_that_only_another_port_reads_changes_nothing(tmp_path):
    pytest.importorskip("mlx_vlm.models.gemma3_text")
    keys = model("gemma3_text", head_dim=16, sliding_window_pattern=2)
    keys |= {"rope_local_base_freq": 50000, "rope_traditional": True}
    for flags, layout in [([], "half"), (["--library", "mlx_vlm"], "interleaved")]:
        assert added(tmp_path, keys, *flags)["m"].layout == layout


def test_ports_that_read_a_key_differently(tmp_path, monkeypatch):
    language = pytest.importorskip("mlx_vlm.models.internlm2.language")
    init = language.Attention.__init__

    def reads_it_as_a_width(self, args):
        init(self, args)
        self.rope = nn.RoPE(8 if args.rope_traditional else 16, base=args.rope_theta)

    monkeypatch.setattr(language.Attention, "__init__", reads_it_as_a_width)
    keys = model("internlm2", rope_traditional=True)
    message = refusal(tmp_path, keys)
    assert "layout interleaved" in message
    assert "rotary_dim 8" in message
    specs = [added(tmp_path, keys, *flag)["m"] for flag in offered(message)]
    assert [(s.layout, s.rotary_dim) for s in specs] == [
        ("interleaved", 16),
        ("half", 8),
    ]


def test_no_weight_is_computed(tmp_path):
    keys = model("mimo", hidden_size=4096, num_attention_heads=32, vocab_size=100_000)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert added(tmp_path, keys)["m"].head_dim == 128
    # The embedding alone would take 1.6 GB.
    assert mx.get_peak_memory() - before < 2**24
