"""Tiny config.json files, and folders with random weights for them."""

import json
from pathlib import Path

import mlx.core as mx

from ropegen.ports.libraries import build

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "vocab_size": 20,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
LLAMA = SIZES | {"model_type": "llama"}
RIGHT = LLAMA | {"rope_theta": 500.0}
# Its port has no code for any scaling.
GEMMA = SIZES | {"model_type": "gemma", "rope_theta": 500.0}
DEEPSEEK = SIZES | {
    "model_type": "deepseek_v3",
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 2,
    "tie_word_embeddings": False,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
MLA_YARN = YARN | {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [2.0 + pair for pair in range(8)],
}
PHI3 = SIZES | {
    "model_type": "phi3",
    "rope_theta": 500.0,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 1024,
    "rope_scaling": LONGROPE,
    "pad_token_id": 0,
}


def resaved(keys, **parameters):
    """As transformers 5 spells it."""
    table = {"rope_type": "default", "rope_theta": 500.0} | parameters
    return keys | {"rope_parameters": table}


def save(folder, keys, weights_of=None):
    """`weights_of` is a file of the same sizes that stock can build."""
    folder = Path(folder)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(keys))
    mx.random.seed(0)
    model, _ = build("mlx_lm", weights_of or keys)
    model.save_weights(str(folder / "model.safetensors"))
    return folder


def with_tokenizer(folder):
    """Its words are Hello, and w2 to w19. Larger weights make the text follow positions."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["end", "Hello", *(f"w{number}" for number in range(2, 20))]
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="end", pad_token="end"
    )
    wrapped.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    wrapped.save_pretrained(folder)
    weights = mx.load(file := str(folder / "model.safetensors"))
    weights = {name: 4 * w if w.ndim > 1 else w for name, w in weights.items()}
    # Else each token would predict itself, and some would end the text.
    weights["model.embed_tokens.weight"] *= mx.minimum(mx.arange(20), 1)[:, None] / 40
    (folder / "generation_config.json").write_text('{"eos_token_id": [0]}')
    mx.eval(weights)
    mx.save_safetensors(file, weights)
    return folder


def save_adapter(folder, base, **settings):
    """A LoRA adapter for the last layer of a model of `SIZES`."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["self_attn.q_proj"]}
    settings |= {"model": str(base), "num_layers": 1, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    name, ramp = "model.layers.1.self_attn.q_proj.lora_", mx.linspace(-1, 1, 64)
    weights = {f"{name}a": ramp.reshape(32, 2), f"{name}b": ramp.reshape(2, 32)}
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    return folder


def logits(model):
    return model(mx.arange(40)[None] % 20)


def is_close(first, second):
    return mx.allclose(logits(first), logits(second), atol=2e-5).item()
