"""A few LoRA steps on SmolLM2's q and k projections, so the gradient crosses a variant.

python -m examples.smollm2_lora
"""

import mlx.core as mx
import mlx_lm
from mlx import nn, optimizers
from mlx_lm.tuner.utils import linear_to_lora_layers

import ropegen
from generated import smollm2

TEXT = (
    "Rotary embeddings turn each pair of columns by an angle that grows with position."
)
LORA = {
    "rank": 8,
    "scale": 20.0,
    "dropout": 0.0,
    "keys": ["self_attn.q_proj", "self_attn.k_proj"],
}


def train(steps: int) -> list[float]:
    """The loss before each step."""
    mx.random.seed(0)
    model, tokenizer, *_ = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    model.set_dtype(mx.float32)
    ropegen.patch(model, smollm2)
    model.freeze()
    linear_to_lora_layers(model, 4, LORA)
    tokens = mx.array([tokenizer.encode(TEXT)])

    def loss() -> mx.array:
        logits = model(tokens[:, :-1])
        return nn.losses.cross_entropy(logits, tokens[:, 1:], reduction="mean")

    optimizer, losses = optimizers.Adam(learning_rate=1e-3), []
    for _ in range(steps):
        value, gradients = nn.value_and_grad(model, loss)()
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state)
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    for step, value in enumerate(train(steps=4)):
        print(f"step {step}: loss {value:.3f}")
