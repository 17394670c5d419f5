"""Generates text with SmolLM2 through mlx-lm, with a variant swapped in.

python -m examples.smollm2_generate
"""

import mlx_lm

import ropegen
from generated import smollm2


def main() -> None:
    model, tokenizer, *_ = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    report = ropegen.patch(model, smollm2)
    print(f"fused {len(report.fused)} attention blocks and left {len(report.unfused)}")
    question = {"role": "user", "content": "What is the capital of France?"}
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)
    print(mlx_lm.generate(model, tokenizer, prompt, max_tokens=12))


if __name__ == "__main__":
    main()
