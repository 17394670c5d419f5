"""Tiny random models of mlx-lm's types."""

import dataclasses
import importlib.util
import re
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
import pytest
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache

LAYERS = 3
# A value for every key that a type has a field for. Each line is keys that mean alike.
_SHARED = {
    "vocab_size vocab_size_per_layer_input embedding_size": 50,
    "hidden_size hidden_dim d_model n_embd model_dim block_dim dim_model_base": 64,
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size": 32,
    "shared_intermediate_size intermediate_size_mlp ffn_hidden_size block_ff_dim": 32,
    "expert_ffn_hidden_size ff_intermediate_size moe_shared_expert_intermediate_size": 32,
    "num_hidden_layers num_layers n_layers n_layer num_transformer_layers": LAYERS,
    "num_attention_heads num_heads n_heads n_head swa_num_attention_heads": 4,
    "num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads": 2,
    "num_attention_groups linear_num_key_heads linear_num_value_heads": 2,
    "head_dim swa_head_dim swa_v_head_dim v_head_dim kv_channels": 16,
    "qk_rope_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank index_head_dim": 16,
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input": 32,
    "rms_norm_eps layer_norm_eps norm_eps layer_norm_epsilon layernorm_epsilon": 1e-5,
    "rope_theta swa_rope_theta rotary_emb_base rope_local_base_freq": 10000.0,
    "max_position_embeddings block_size n_positions n_ctx": 64,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk index_n_heads": 2,
    "n_shared_experts num_shared_experts num_shared_expert n_group topk_group": 1,
    "first_k_dense_replace decoder_sparse_step num_dense_layers group_norm_size": 1,
    "sliding_window sliding_window_size attention_window_size": 8,
    "partial_rotary_factor rotary_pct": 0.5,
    "use_qk_norm qk_norm normalize_qk_projections": True,
    "layer_group_size sliding_window_pattern full_attention_interval": 2,
    "mlp_only_layers": (),
    "linear_conv_kernel_dim conv_L_cache conv1d_width": 3,
}
SHARED = {key: value for keys, value in _SHARED.items() for key in keys.split()}
# For any other key that has no default.
BY_TYPE = {"bool": False, "float": 1.0, "int": 1}
SLIDING, FULL = "sliding_attention", "full_attention"
PLAIN = {"rope_type": "default", "rope_theta": 10000.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [1.0 + i for i in range(8)],
    "original_max_position_embeddings": 16,
}
MIXED = {"layer_types": [SLIDING, FULL, SLIDING]}
PER_TYPE = MIXED | {"rope_parameters": {SLIDING: PLAIN, FULL: PLAIN}}
MHA = {"num_key_value_heads": 4}
MISTRAL = {"rope_parameters": PLAIN | YARN | {"llama_4_scaling_beta": 0.1}}
OWN_KEYS = {
    "afmoe": MIXED,
    "baichuan_m1": {"sliding_window_layers": [0], "conv_window": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": YARN},
    "deepseek_v32": {"index_topk": 4},
    "exaone4": {"sliding_window_pattern": "LLG"},
    "exaone_moe": MIXED | {"is_moe_layer": [False, True, True]},
    "gemma3n": {
        "text_config": MIXED
        | {
            "model_type": "gemma3n_text",
            "num_kv_shared_layers": 1,
            "final_logit_softcapping": 30.0,
            "activation_sparsity_pattern": [0.0] * LAYERS,
            "altup_num_inputs": 2,
            "altup_coef_clip": 120.0,
            "altup_correct_scale": True,
            "altup_active_idx": 0,
            "laurel_rank": 4,
        }
    },
    "gemma4_text": {"global_head_dim": 16, "num_kv_shared_layers": 1},
    "gpt_oss": MIXED,
    "gptj": {"rotary_dim": 8},
    "granitemoehybrid": {"layer_types": ["attention"] * LAYERS},
    "hunyuan": {"rope_scaling": {"alpha": 1.0, "factor": 1.0, "type": "dynamic"}},
    "lfm2": {"layer_types": ["conv", FULL, FULL]},
    "lfm2_moe": {"layer_types": ["conv", FULL, FULL]},
    "llama4": {
        "text_config": {
            "model_type": "llama4_text",
            "attention_bias": False,
            "attention_chunk_size": 16,
            "interleave_moe_layer_step": 2,
            "num_experts_per_tok": 1,
            "num_hidden_layers": 4,
            "rope_scaling": None,
        }
    },
    "llama4_text": {"no_rope_layers": [1, 0, 1]},
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
    },
    "mellum": PER_TYPE,
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1, 0],
        "moe_layer_freq": [0, 1, 1],
        "topk_method": "noaux_tc",
    },
    "minicpm3": {"rope_scaling": LONGROPE},
    "minimax": {"rotary_dim": 8},
    "minimax_m3_vl": {"text_config": {"dense_intermediate_size": 32}},
    "ministral3": MISTRAL,
    "mistral4": MISTRAL,
    "muse_spark": {
        "text_config": MIXED
        | {
            "model_type": "muse_spark_text",
            "post_norm_eps": 1e-5,
            "rope_parameters": PLAIN,
            "layer_rope_theta": [10000.0, 0, 10000.0],
            "final_logit_softcapping": 30.0,
            "output_multiplier": 1.0,
            "moe_hidden_size": 32,
            "num_shared_experts": 0,
        }
    },
    "nemotron-nas": {
        "block_configs": [
            {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1}}
        ]
        * LAYERS
    },
    "olmo3": MIXED,
    "olmo_hybrid": {
        "layer_types": ["linear_attention", FULL, FULL],
        "rope_parameters": PLAIN,
    },
    "openelm": {
        "num_query_heads": [4] * LAYERS,
        "num_kv_heads": [2] * LAYERS,
        "ffn_multipliers": [1] * LAYERS,
    },
    "phi3": {
        "rope_scaling": LONGROPE,
        "partial_rotary_factor": 1.0,
        "original_max_position_embeddings": 16,
    },
    "phi3small": {"vocab_size": 100352},
    "phimoe": {"rope_scaling": LONGROPE | {"short_mscale": 1.2, "long_mscale": 1.2}},
    "phixtral": {"num_vocab": 50, "rotary_dim": 8},
    "plamo": {"n_shared_head": 2},
    "plamo2": {"hidden_size_per_head": 16, "mamba_num_heads": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "spark2_5": PER_TYPE,
    "step3p5": MIXED | {"share_expert_dim": 32, "moe_top_k": 2},
}


def rotating_types():
    """Every model file that calls a rotation."""
    files = sorted(Path(mlx_lm.models.__path__[0]).glob("*.py"))
    patterns = [r"^class Model\(", r"(rope|rotary_emb)\("]
    return [
        file.stem
        for file in files
        if all(re.search(p, file.read_text(), re.MULTILINE) for p in patterns)
    ]


def filled(config_class, keys):
    """`keys`, and a small value for each other field of a configuration class."""
    fields = dataclasses.fields(config_class)
    required = {
        field.name: BY_TYPE.get(getattr(field.type, "__name__", field.type))
        for field in fields
        if field.default is field.default_factory is dataclasses.MISSING
    }
    return (
        required | {f.name: SHARED[f.name] for f in fields if f.name in SHARED} | keys
    )


def tiny_model(model_type, **keys):
    if not importlib.util.find_spec(name := f"mlx_lm.models.{model_type}"):
        pytest.skip("Python 3.10 gets an older mlx-lm, with fewer types")
    module = importlib.import_module(name)
    keys = {"model_type": model_type, **OWN_KEYS.get(model_type, {}), **keys}
    if "text_config" in keys:
        keys["text_config"] = SHARED | keys["text_config"]
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(filled(module.ModelArgs, keys)))
    for layer in model.modules():
        for name, child in layer.items():
            # It runs only on Metal, and starts out as zeros.
            if type(child).__name__ == "BitLinear":
                layer[name] = nn.Linear(child.in_features, child.out_features)
    return with_random_norms(model)


def with_random_norms(model):
    """Weights of 1 would hide a norm that is dropped, or taken for another, and 0 anything."""
    changed = [
        (name, weight + 0.3 * mx.random.normal(weight.shape))
        for name, weight in tree_flatten(model.parameters())
        if re.search("norm.*weight", name)
        or (weight.dtype == mx.float32 and not weight.any())
    ]
    if changed:
        model.update(tree_unflatten(changed))
    mx.eval(model.parameters())
    return model.eval()


def logits(model):
    """With no cache, then a prefill and two decode steps, for one row and for two."""
    outputs = []
    for tokens in (mx.arange(13)[None], mx.arange(26).reshape(2, 13)):
        cache = make_prompt_cache(model)
        outputs.append(model(tokens))
        outputs += [model(part, cache=cache) for part in mx.split(tokens, [11, 12], 1)]
    return joined(outputs)


def joined(outputs):
    values = mx.concatenate([output.flatten() for output in outputs])
    return mx.where(mx.isinf(values), 0, values)  # Some types mask tokens out.
