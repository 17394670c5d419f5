import mlx.core as mx

from generated.rope_d64_l2048 import rope_qk

q = mx.random.normal((1, 8, 16, 64))  # (batch, heads, seq, head_dim)
k = mx.random.normal((1, 2, 16, 64))
q_out, k_out = rope_qk(q, k, offset=100)

stock = mx.fast.rope(q, 64, traditional=False, base=10000.0, scale=1.0, offset=100)
print("largest difference from mx.fast.rope:", mx.abs(q_out - stock).max().item())
