"""A Qwen3-style attention block, with stock MLX calls and with one fused call.

python -m examples.qwen3_attention
"""

import mlx.core as mx
from mlx import nn

from generated.qwen3 import HEAD_DIM, SPEC, norm_rope_qk

EPS = 1e-6


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.heads, self.kv_heads = heads, kv_heads
        self.qkv_proj = nn.Linear(width, (heads + 2 * kv_heads) * HEAD_DIM, bias=False)
        self.o_proj = nn.Linear(heads * HEAD_DIM, width, bias=False)
        self.q_norm = nn.RMSNorm(HEAD_DIM, EPS)
        self.k_norm = nn.RMSNorm(HEAD_DIM, EPS)
        self.rope = nn.RoPE(HEAD_DIM, base=SPEC["base"])

    def __call__(self, x: mx.array, offset: int, fused: bool) -> mx.array:
        # Views of one projection. The fused call reads them where they lie.
        packed = mx.unflatten(self.qkv_proj(x), -1, (-1, HEAD_DIM)).swapaxes(1, 2)
        q, k, v = mx.split(packed, [self.heads, self.heads + self.kv_heads], axis=1)
        if fused:
            q, k = norm_rope_qk(
                q, k, self.q_norm.weight, self.k_norm.weight, EPS, offset
            )
        else:
            q = self.rope(self.q_norm(q), offset)
            k = self.rope(self.k_norm(k), offset)
        mixed = mx.fast.scaled_dot_product_attention(
            q, k, v, scale=HEAD_DIM**-0.5, mask="causal"
        )
        output: mx.array = self.o_proj(mixed.swapaxes(1, 2).flatten(-2))
        return output


def largest_difference() -> float:
    mx.random.seed(0)
    block = Attention(width=256, heads=4, kv_heads=2)
    for norm in (block.q_norm, block.k_norm):
        norm.weight = mx.random.uniform(0.5, 1.5, (HEAD_DIM,))
    x = mx.random.normal((2, 12, 256))
    return float(mx.abs(block(x, 7, fused=True) - block(x, 7, fused=False)).max())


if __name__ == "__main__":
    print(f"fused and stock outputs differ by at most {largest_difference():.1e}")
