"""Measures mflux's attention blocks between their projections and the attention itself.

python -m examples.mflux_blocks

It needs mflux, but no weights. Operations and bytes are read from the graph that a GPU
would be given. Times are those of the default device.
"""

import contextlib
import importlib
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx import nn

import ropegen
from ropegen.bench.copies import graph_of, hidden_copies, stand_in
from ropegen.verify.host.dispatch import VIEWS

IMAGE, TEXT, HEADS, WIDTH = 4096, 512, 24, 128
TOKENS, HIDDEN = IMAGE + TEXT, HEADS * WIDTH
ROUNDS = 9
FLUX_1, FLUX_2 = "flux.model.flux_transformer.", "flux2.model.flux2_transformer."

Step = Callable[..., Any]


def draw(*shape: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    return mx.random.uniform(-1, 1, shape).astype(dtype)


def cos_sin(tokens: int) -> tuple[mx.array, mx.array]:
    return draw(tokens, WIDTH // 2), draw(tokens, WIDTH // 2)


@dataclass
class Block:
    path: str
    arguments: tuple[int, ...]
    # The name of each projection, with its tokens and the number of widths that it gives.
    projections: dict[str, tuple[int, int]]
    tables: Callable[[], Any]
    # Given the block, the image's and the text's hidden states, and the tables.
    call: Step


ONE_STREAM = dict.fromkeys(["to_q", "to_k", "to_v"], (TOKENS, 1))
TWO_STREAMS = dict.fromkeys(ONE_STREAM, (IMAGE, 1)) | dict.fromkeys(
    ["add_q_proj", "add_k_proj", "add_v_proj"], (TEXT, 1)
)
BLOCKS = {
    "Z-Image": Block(
        "z_image.model.z_image_transformer.attention.ZImageAttention",
        (HIDDEN, HEADS),
        ONE_STREAM,
        lambda: draw(TOKENS, WIDTH // 2, 2),
        lambda block, image, text, tables: block(
            mx.concatenate([text, image], 1), freqs_cis=tables
        ),
    ),
    "FLUX.2 single": Block(
        FLUX_2 + "parallel_self_attention.Flux2ParallelSelfAttention",
        (HIDDEN, HEADS, WIDTH),
        {"to_qkv_mlp_proj": (TOKENS, 9)},
        lambda: cos_sin(TOKENS),
        lambda block, image, _, tables: block(image, tables),
    ),
    "Qwen-Image": Block(
        "qwen.model.qwen_transformer.qwen_attention.QwenAttention",
        (),
        TWO_STREAMS,
        lambda: (cos_sin(IMAGE), cos_sin(TEXT)),
        lambda block, image, text, tables: block(image, text, None, tables),
    ),
    "FLUX.2 joint": Block(
        FLUX_2 + "attention.Flux2Attention",
        (HIDDEN, HEADS, WIDTH, HIDDEN),
        TWO_STREAMS,
        lambda: cos_sin(TOKENS),
        lambda block, *inputs: block(*inputs),
    ),
    "FLUX.1 joint": Block(
        FLUX_1 + "joint_attention.JointAttention",
        (),
        TWO_STREAMS,
        lambda: draw(1, 1, TOKENS, WIDTH // 2, 2, 2),
        lambda block, *inputs: block(*inputs),
    ),
}


class Reached(Exception):
    """Ends a call at the attention, with q and k."""


def attention(q: mx.array, k: mx.array, *_: Any, **__: Any) -> None:
    raise Reached(q, k)


def stretch(block: Block, patch: Step = lambda _: None) -> Step:
    """A function from the projections' results and the tables to the final q and k."""
    path, name = block.path.rsplit(".", 1)
    cls = getattr(importlib.import_module(f"mflux.models.{path}"), name)
    module: nn.Module = cls(*block.arguments)
    module.set_dtype(mx.bfloat16)
    mx.eval([layer.parameters() for key, layer in module.items() if "norm" in key])
    patch(module)
    image, text = (mx.zeros((1, n, HIDDEN), mx.bfloat16) for n in (IMAGE, TEXT))
    mflux = [m for key, m in sys.modules.items() if key.startswith("mflux.")]
    users = [m for m in mflux if "scaled_dot_product_attention" in vars(m)]

    def run(projected: dict[str, mx.array], tables: Any) -> Any:
        for key, result in projected.items():
            module[key] = lambda _, result=result: result
        with contextlib.ExitStack() as stack:
            for user in users:
                patcher = mock.patch.object(
                    user, "scaled_dot_product_attention", attention
                )
                stack.enter_context(patcher)
            try:
                block.call(module, image, text, tables)
            except Reached as reached:
                return reached.args

    return run


def inputs_for(block: Block) -> tuple[dict[str, mx.array], Any]:
    projected = {
        name: draw(1, tokens, widths * HIDDEN, dtype=mx.bfloat16)
        for name, (tokens, widths) in block.projections.items()
    }
    mx.eval(inputs := (projected, block.tables()))
    return inputs


def work(step: Step, inputs: Any) -> tuple[int, int]:
    """The operations, with each norm as one and any hidden copies, and the bytes moved."""

    def rms_norm(x: mx.array, weight: mx.array, _: float) -> mx.array:
        return stand_in("RMSNorm", x, weight)

    with mock.patch.object(mx.fast, "rms_norm", rms_norm):
        graph = graph_of(lambda: step(*inputs))
    sizes: dict[str, int] = {}
    operations, moved = len(hidden_copies(graph)), 0
    for record in graph:
        read, written = (
            [
                sizes.get(n, math.prod(shape) * dtype.size)
                for n, shape, dtype in record[side]
            ]
            for side in ("inputs", "outputs")
        )
        if record["name"] not in VIEWS:
            operations, moved = operations + 1, moved + sum(read) + sum(written)
        else:  # A broadcast table is read only once.
            for (name, *_), size in zip(record["outputs"], written, strict=True):
                sizes[name] = min(size, read[0])
    return operations, moved


def speed_up(stock: Step, patched: Step, inputs: Any) -> float:
    """The ratio of the median times of interleaved calls."""

    def seconds(step: Step) -> float:
        start = time.perf_counter()
        mx.eval(step(*inputs))
        return time.perf_counter() - start

    rounds = [[seconds(stock), seconds(patched)] for _ in range(2 + ROUNDS)][2:]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    return before / after


def main() -> None:
    for name, block in BLOCKS.items():
        inputs, stock = inputs_for(block), stretch(block)
        for_a_gpu = stretch(
            block, lambda module: ropegen.patch(module, backend="metal")
        )
        (before, bytes_before), (after, bytes_after) = (
            work(step, inputs) for step in (stock, for_a_gpu)
        )
        patched = stretch(block, ropegen.patch)
        eager = speed_up(stock, patched, inputs)
        compiled = speed_up(mx.compile(stock), mx.compile(patched), inputs)
        print(
            f"{name}: {before} operations to {after}, {bytes_before / 1e6:.0f} MB to "
            f"{bytes_after / 1e6:.0f} MB; {eager:.1f}x as fast, {compiled:.1f}x compiled"
        )


if __name__ == "__main__":
    main()
