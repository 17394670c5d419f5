"""`ropegen.patch`, on tiny random mlx-lm models."""

import copy
import importlib
import inspect

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from support import YARN, assert_close, draw, render

import ropegen
from ropegen.emit.loader import scratch_package

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [1.0 + i for i in range(8)],
    "original_max_position_embeddings": 256,
}
MLA_YARN = {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}
SIZES = {"head_dim": 16, "max_len": 1024}
VARIANTS = {
    "plain": SIZES,
    "slow": {**SIZES, "base": 1e6},
    "woven": {**SIZES, "layout": "interleaved"},
    "partial": {**SIZES, "rotary_dim": 8},
    "woven_partial": {**SIZES, "rotary_dim": 8, "layout": "interleaved"},
    # Differs from "slow" only in its lowest frequencies.
    "llama3": {**SIZES, "base": 1e6, "scaling": LLAMA3},
    "yarn": {**SIZES, "scaling": YARN},
    "longrope": {**SIZES, "scaling": LONGROPE},
    "mla": {
        "head_dim": 8,
        "max_len": 1024,
        "layout": "interleaved",
        "scaling": MLA_YARN,
    },
}
COMMON = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "layer_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "attention_bias": False,
}
MLA = {
    "num_key_value_heads": 4,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "first_k_dense_replace": 2,
    "rope_scaling": {**MLA_YARN, "type": "yarn"},
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
# Each family's own keys, and the variants that its layers should get.
FAMILIES = {
    "llama": ({"rope_theta": 1e6, "rope_scaling": LLAMA3}, {"llama3"}),
    "qwen2": ({"rope_scaling": YARN}, {"yarn"}),
    "qwen3": ({"rope_theta": 1e6}, {"slow"}),
    "gemma": ({}, {"plain"}),
    "gemma2": ({}, {"plain"}),
    "gemma3_text": (
        {"rope_theta": 1e6, "sliding_window_pattern": 2},
        {"plain", "slow"},
    ),
    "deepseek_v2": (MLA, {"mla"}),
    "deepseek_v3": (MLA, {"mla"}),
    "phi": ({"partial_rotary_factor": 0.5}, {"partial"}),
    "phi3": (
        {
            "rope_scaling": {**LONGROPE, "type": "longrope"},
            "original_max_position_embeddings": 256,
        },
        {"longrope"},
    ),
    "gpt_neox": (
        {"rotary_emb_base": 10000, "rotary_pct": 0.5, "num_key_value_heads": 4},
        {"partial"},
    ),
    "stablelm": ({"partial_rotary_factor": 0.5, "use_qkv_bias": False}, {"partial"}),
    "glm4": ({"partial_rotary_factor": 0.5}, {"woven_partial"}),
    "cohere": ({}, {"woven"}),
    "starcoder2": ({}, {"plain"}),
    "olmo2": ({}, {"plain"}),
    "mixtral": (EXPERTS, {"plain"}),
    "smollm3": ({"no_rope_layer_interval": 2}, {"plain"}),
}


@pytest.fixture(scope="module")
def built():
    with scratch_package(render(VARIANTS, ["metal"])) as load:
        yield {name: load(name) for name in VARIANTS}


def tiny_model(family):
    module = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(0)
    return module.Model(
        module.ModelArgs.from_dict(
            {"model_type": family, **COMMON, **FAMILIES[family][0]}
        )
    )


def logits(model):
    """A prefill and then a decode step."""
    from mlx_lm.models.cache import make_prompt_cache

    cache, tokens = make_prompt_cache(model), mx.arange(26).reshape(2, 13)
    return mx.concatenate(
        [model(tokens[:, :12], cache=cache), model(tokens[:, 12:], cache=cache)], 1
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patched_model_gives_the_same_logits(built, family):
    model = tiny_model(family)
    expected, names = logits(model), [
        name for name, _ in tree_flatten(model.parameters())
    ]
    report = ropegen.patch(model, *built.values())
    modules = dict(model.named_modules())
    homes = {inspect.getmodule(modules[path]) for path in report.swapped}
    assert homes == {built[name] for name in FAMILIES[family][1]}
    assert len(report.skipped) == (family == "smollm3")
    assert len(report.swapped) + len(report.skipped) == 2
    assert names == [name for name, _ in tree_flatten(model.parameters())]
    assert (
        mx.abs(logits(copy.deepcopy(model)) - expected).max()
        < 1e-4 * mx.abs(expected).max()
    )


def holder(**modules):
    model = nn.Module()
    for name, module in modules.items():
        setattr(model, name, module)
    return model


def test_an_unmatched_module_is_left_alone_and_reported(built):
    other = nn.RoPE(16, base=10010)
    model = holder(rope=nn.RoPE(16), more=[{"index_rope": other}])
    report = ropegen.patch(model, built["plain"])
    assert report.swapped == ["rope"]
    assert "rotates differently" in report.skipped["more.0.index_rope"]
    assert model.more[0]["index_rope"] is other


@pytest.mark.parametrize(
    "make",
    [
        lambda f: ropegen.RotaryEmbedding(16, inv_freq=f),
        lambda f: Frequencies(mx.array(f)),
    ],
    ids=["generic", "offset"],
)
def test_the_lowest_frequency_alone_tells_modules_apart(built, make):
    exact = [1e6 ** (-i / 8) for i in range(8)]
    assert ropegen.patch(
        holder(rope=make(exact)), built["llama3"], built["slow"]
    ).swapped
    with pytest.raises(
        ValueError, match="nothing was replaced: rope: it rotates differently"
    ):
        ropegen.patch(
            holder(rope=make([*exact[:-1], exact[-1] * 1.001])), built["slow"]
        )


class Frequencies(nn.Module):
    def __init__(self, inv_freq):
        super().__init__()
        self._freqs, self.label = 1 / inv_freq, "mine"

    def __call__(self, x, offset=0, stretch=1.0):
        return mx.fast.rope(
            x,
            16,
            traditional=False,
            base=None,
            scale=stretch,
            offset=offset,
            freqs=self._freqs,
        )


def test_attributes_stay_readable(built):
    model = holder(
        rope=nn.RoPE(16), index_rope=Frequencies(ropegen.RotaryEmbedding(16).inv_freq)
    )
    ropegen.patch(model, built["plain"])
    assert isinstance(model.index_rope, built["plain"].RoPE)
    assert (model.rope.base, model.rope.dims, model.rope.scale) == (10000, 16, 1)
    assert (model.index_rope.label, model.index_rope._freqs.shape) == ("mine", (8,))


class Stretching(nn.Module):
    def __call__(self, x):
        return self.rope(x, stretch=2.0)


def test_a_module_called_with_other_arguments_is_skipped(built):
    model = Stretching()
    model.rope = Frequencies(ropegen.RotaryEmbedding(16).inv_freq)
    with pytest.raises(ValueError, match="calls it with stretch"):
        ropegen.patch(model, built["plain"])


def test_a_module_with_the_generic_call(built):
    x, model = draw(1, 2, 9, 16), holder(rot_emb=ropegen.RotaryEmbedding(16))
    expected = model.rot_emb(x, x)[1]
    assert ropegen.patch(model, *built.values()).swapped == ["rot_emb"]
    assert isinstance(model.rot_emb, built["plain"].RotaryEmbedding)
    assert_close(model.rot_emb(x, x)[1], expected, 1e-5)


def test_nothing_to_patch(built):
    with pytest.raises(ValueError, match="no RoPE module"):
        ropegen.patch(holder(linear=nn.Linear(2, 2)), built["plain"])
    with pytest.raises(TypeError, match=r"generated.NAME"):
        ropegen.patch(holder(rope=nn.RoPE(16)), "plain")
