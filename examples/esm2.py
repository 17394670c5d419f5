"""Predicts a masked residue with ESM-2, using the generic module, a variant, and `patch`.

python -m examples.esm2
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import snapshot_download
from mlx import nn

import ropegen
from generated import esm2 as variant

MODEL = "facebook/esm2_t6_8M_UR50D"
# Human ubiquitin.
PROTEIN = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG"
# The share of tokens that were masked in training.
TRAINING_MASK_RATE = 0.15 * 0.8

# The checkpoint's names, and ours.
RENAMES = {
    r"esm\.embeddings\.word_embeddings": "embedding",
    r"esm\.encoder\.emb_layer_norm_after": "final_norm",
    r"esm\.encoder\.layer": "layers",
    r"attention\.LayerNorm": "attention_norm",
    r"attention\.self\.rotary_embeddings": "rot_emb",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "out",
    r"LayerNorm": "mlp_norm",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
    r"lm_head\.dense": "head",
    r"lm_head\.layer_norm": "head_norm",
    r"lm_head\.bias": "head_bias",
}
UNUSED = re.compile(r"position_|contact_head|lm_head\.decoder")


class Layer(nn.Module):
    def __init__(self, config: dict[str, Any], rotary: Callable[[int], Any]) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        self.head_dim = width // config["num_attention_heads"]
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, eps), nn.LayerNorm(
            width, eps
        )
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width) for _ in range(4)
        )
        self.up = nn.Linear(width, config["intermediate_size"])
        self.down = nn.Linear(config["intermediate_size"], width)
        self.rot_emb = rotary(self.head_dim)

    def __call__(self, x: mx.array) -> mx.array:
        normed = self.attention_norm(x)
        # As in mlx-examples' port, the heads go into the batch: (batch * heads, seq, dim).
        q, k, v = (
            mx.unflatten(project(normed), -1, (-1, self.head_dim))
            .swapaxes(1, 2)
            .flatten(0, 1)
            for project in (self.query, self.key, self.value)
        )
        q, k = self.rot_emb(q, k)
        mixed = mx.softmax(q @ k.swapaxes(1, 2) * self.head_dim**-0.5, -1) @ v
        x = x + self.out(
            mx.unflatten(mixed, 0, (len(x), -1)).swapaxes(1, 2).flatten(-2)
        )
        x = x + self.down(nn.gelu(self.up(self.mlp_norm(x))))
        return x


class Esm2(nn.Module):
    """The encoder and its masked-residue head, for one unpadded sequence."""

    def __init__(self, folder: Path, rotary: Callable[[int], Any]) -> None:
        super().__init__()
        config = json.loads((folder / "config.json").read_bytes())
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        self.mask_id = config["mask_token_id"]
        self.embedding = nn.Embedding(config["vocab_size"], width)
        self.layers = [
            Layer(config, rotary) for _ in range(config["num_hidden_layers"])
        ]
        self.final_norm, self.head_norm = nn.LayerNorm(width, eps), nn.LayerNorm(width)
        self.head = nn.Linear(width, width)
        self.head_bias = mx.zeros(config["vocab_size"])
        stored: Any = mx.load(str(folder / "model.safetensors"))
        self.load_weights(
            [(rename(key), w) for key, w in stored.items() if not UNUSED.search(key)]
        )

    def __call__(self, tokens: mx.array) -> mx.array:
        # ESM-2 zeroes masked tokens, and rescales the rest as dropout would.
        masked = mx.equal(tokens, self.mask_id)[..., None]
        x = mx.where(masked, 0, self.embedding(tokens))
        x = x * (1 - TRAINING_MASK_RATE) / (1 - masked.mean())
        for layer in self.layers:
            x = layer(x)
        x = self.head_norm(nn.gelu(self.head(self.final_norm(x))))
        logits: mx.array = self.embedding.as_linear(x) + self.head_bias
        return logits


def rename(key: str) -> str:
    for stored, ours in RENAMES.items():
        key = re.sub(stored, ours, key)
    return key


def download() -> tuple[Path, list[str]]:
    """The model's folder and its vocabulary."""
    wanted = ["config.json", "model.safetensors", "vocab.txt"]
    folder = Path(snapshot_download(MODEL, allow_patterns=wanted))
    return folder, (folder / "vocab.txt").read_text().split()


def encode(protein: str, masked: int, vocabulary: list[str]) -> mx.array:
    symbols = ["<cls>", *protein[:masked], "<mask>", *protein[masked + 1 :], "<eos>"]
    return mx.array([[vocabulary.index(symbol) for symbol in symbols]])


def main() -> None:
    folder, vocabulary = download()
    masked = 46
    tokens = encode(PROTEIN, masked, vocabulary)
    print(f"residue {masked + 1} is {PROTEIN[masked]}")
    models = {
        "generic": Esm2(folder, ropegen.RotaryEmbedding),
        "variant": Esm2(folder, variant.RotaryEmbedding),
        "patched": Esm2(folder, ropegen.RotaryEmbedding),
    }
    ropegen.patch(models["patched"], variant)
    for label, model in models.items():
        chances = mx.softmax(model(tokens)[0, masked + 1])
        best = int(chances.argmax())
        print(
            f"{label}: predicts {vocabulary[best]} with probability {float(chances[best]):.5f}"
        )


if __name__ == "__main__":
    main()
