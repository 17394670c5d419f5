"""Times a whole SmolLM2 model, stock and patched. RoPE is a small share of it.

python -m examples.smollm2_speed
"""

import copy
import statistics
import time
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache

import ropegen
from generated import smollm2

PROMPT_TOKENS, DECODED_TOKENS, ROUNDS = 16, 8, 15


def seconds(model: Any) -> tuple[float, float]:
    """For a prefill, and for each token decoded after it."""
    cache, tokens = make_prompt_cache(model), mx.arange(PROMPT_TOKENS)[None]
    start = time.perf_counter()
    mx.eval(model(tokens, cache=cache))
    prefilled = time.perf_counter()
    for _ in range(DECODED_TOKENS):
        mx.eval(model(tokens[:, :1], cache=cache))
    return prefilled - start, (time.perf_counter() - prefilled) / DECODED_TOKENS


def main() -> None:
    stock, *_ = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    stock.set_dtype(mx.float32)
    mx.eval(stock.parameters())
    patched = copy.deepcopy(stock)
    ropegen.patch(patched, smollm2)
    rounds = [(seconds(stock), seconds(patched)) for _ in range(ROUNDS)]
    for index, phase in enumerate(["prefill", "decode"]):
        before, after = (statistics.median(r[m][index] for r in rounds) for m in (0, 1))
        print(
            f"{phase}: {before * 1e3:.1f} ms stock, {after * 1e3:.1f} ms patched, {before / after:.3f}x"
        )


if __name__ == "__main__":
    main()
