"""Times a fused layer at one token, beside a direct call of the variant.

python tests/patching/host_time.py

No kernel runs, so it needs no GPU.
"""

import functools
import timeit

import mlx.core as mx
import numpy as np
from mlx import nn

import ropegen
from generated import qwen3
from ropegen.verify.host.dispatch import with_metal_graphs

Q, K = mx.ones((1, 32, 1, 128)), mx.ones((1, 8, 1, 128))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = nn.RMSNorm(128), nn.RMSNorm(128)
        self.rope = nn.RoPE(128, base=1e6)

    def __call__(self, q, k, offset):
        q, k = self.rope(q, offset=offset), self.rope(k, offset=offset)
        return q, k


class Normed(Plain):
    def __call__(self, q, k, offset):
        q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.rope(q, offset=offset), self.rope(k, offset=offset)
        return q, k


def main():
    calls = {"rope_qk itself": functools.partial(qwen3.rope_qk, backend="metal")}
    for cls in (Plain, Normed):
        calls[cls.__name__] = cls()
        ropegen.patch(calls[cls.__name__], qwen3, backend="metal")
    timers = [timeit.Timer(lambda c=call: c(Q, K, 100)) for call in calls.values()]
    rounds = [[timer.timeit(200) / 200 for timer in timers] for _ in range(400)]
    for name, seconds in zip(calls, np.median(rounds, 0), strict=True):
        print(f"{name}: {seconds * 1e6:.2f} us")


if __name__ == "__main__":
    with_metal_graphs(main)
