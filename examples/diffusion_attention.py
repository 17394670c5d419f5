"""A diffusion transformer's attention block, before and after.

python -m examples.diffusion_attention
"""

import mlx.core as mx
from mlx import nn

from generated import flux

EPS = 1e-6
Tables = tuple[mx.array, mx.array]


def token_ids(text: int, rows: int, columns: int) -> mx.array:
    """(axes, 1, seq): text tokens all stand at 0, and each patch at its row and column."""
    patches = mx.arange(rows * columns)
    image = mx.stack([0 * patches, patches // columns, patches % columns])
    return mx.concatenate([mx.zeros((3, text), mx.int32), image], 1)[:, None]


class Before(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        width = heads * flux.HEAD_DIM
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm = nn.RMSNorm(flux.HEAD_DIM, EPS)
        self.k_norm = nn.RMSNorm(flux.HEAD_DIM, EPS)

    @staticmethod
    def tables(ids: mx.array) -> Tables:
        """Made once for each image, and given to every block."""
        ladders = (10000 ** (-mx.arange(0, dim, 2) / dim) for dim in (16, 56, 56))
        parts = [
            at[..., None] * ladder for at, ladder in zip(ids, ladders, strict=True)
        ]
        angles = mx.concatenate(parts, -1)
        return angles.cos(), angles.sin()

    def rotate(self, q: mx.array, k: mx.array, tables: Tables) -> Tables:
        cos, sin = (table[:, :, None] for table in tables)

        def turn(x: mx.array) -> mx.array:
            a, b = x[..., ::2], x[..., 1::2]
            turned = mx.stack([a * cos - b * sin, a * sin + b * cos], -1)
            return turned.flatten(-2).astype(x.dtype)

        return turn(self.q_norm(q)), turn(self.k_norm(k))

    def __call__(self, x: mx.array, tables: Tables) -> mx.array:
        # Each is (batch, seq, heads, head_dim), and a view of the one projection.
        q, k, v = mx.split(mx.unflatten(self.qkv(x), -1, (-1, flux.HEAD_DIM)), 3, 2)
        q, k = self.rotate(q, k, tables)
        q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=flux.HEAD_DIM**-0.5)
        output: mx.array = self.out(mixed.swapaxes(1, 2).flatten(-2))
        return output


class After(Before):
    @staticmethod
    def tables(ids: mx.array) -> Tables:
        return flux.cos_sin(ids)

    def rotate(self, q: mx.array, k: mx.array, tables: Tables) -> Tables:
        weights = self.q_norm.weight, self.k_norm.weight
        return flux.norm_rope_qk(q, k, *weights, EPS, cos_sin=tables, seq_axis=1)


def largest_difference() -> float:
    mx.random.seed(0)
    before, after = Before(heads=2), After(heads=2)
    for norm in (before.q_norm, before.k_norm):
        norm.weight = mx.random.uniform(0.5, 1.5, (flux.HEAD_DIM,))
    after.update(before.parameters())
    x, ids = mx.random.normal((2, 4 + 5 * 6, 256)), token_ids(4, 5, 6)
    outputs = [block(x, block.tables(ids)) for block in (before, after)]
    return float(mx.abs(outputs[0] - outputs[1]).max())


if __name__ == "__main__":
    print(f"the two blocks' outputs differ by at most {largest_difference():.1e}")
