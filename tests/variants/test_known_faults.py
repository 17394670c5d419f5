"""Faults that other RoPE implementations have shipped, on every backend."""

import math
import subprocess
import sys

import mlx.core as mx
import pytest
from mlx import nn
from support import ROOT, assert_close, check, draw

import ropegen
from ropegen.config.spec import Spec
from ropegen.verify.case import Case
from ropegen.verify.compare import References


@pytest.mark.parametrize("shape", [(2, 4, 1, 128), (8, 1, 128)])
def test_one_token_decode_rotates_every_row(variants, backend, shape):
    check(variants("long"), backend, "rope", draw(*shape), offset=77)


def test_each_row_starts_at_its_own_offset(variants, backend):
    x, rope = draw(2, 2, 2, 16), variants("plain").rope
    (y,) = check(variants("plain"), backend, "rope", x, offset=mx.array([3, 7]))
    assert_close(y[1], rope(x[1], 7, backend="mlx"))
    with pytest.raises(ValueError, match=r"\(2,\)"):
        rope(x, mx.array([3, 7, 9]), backend=backend)


def test_a_negative_offset(variants, backend):
    check(
        variants("plain"), backend, "rope", draw(2, 2, 5, 16), offset=mx.array([0, -3])
    )


def test_offset_shapes_and_dtypes_in_one_graph(variants, backend):
    variant = variants("plain")
    cases = [
        Case("", "rope", (draw(batch, 2, 3, 16, dtype=dtype),), offset)
        for dtype in (mx.float32, mx.bfloat16)
        for batch, offset in [(2, mx.array(5)), (7, mx.arange(7)), (8, mx.arange(8))]
    ]
    outputs = [case.run(variant, backend) for case in cases]
    mx.eval(outputs)
    for case, output in zip(cases, outputs, strict=True):
        References(Spec(**variant.SPEC)).check(case, output)


@pytest.mark.parametrize("name", ["yarn", "partial", "woven_partial", "ragged"])
def test_the_input_is_unchanged(variants, backend, name):
    variant = variants(name)
    x = draw(1, 2, 3, variant.HEAD_DIM)
    first = variant.rope(x, 5, backend=backend)
    mx.eval(first)
    assert_close(variant.rope(x, 5, backend=backend), first, 0)
    assert_close(x, draw(*x.shape), 0)


def test_the_rotary_width_sets_frequencies_and_pair_distance(variants, backend):
    x = mx.array([[0.0, 1.0, 0.0, 0.0, *range(12)]])
    expected = [0, math.cos(0.03), 0, math.sin(0.03), *range(12)]
    assert variants("partial").rope(x, 3, backend=backend)[0].tolist() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("kind", ["RoPE", "RotaryEmbedding"])
def test_set_dtype_changes_nothing(variants, backend, kind):
    module, x = getattr(variants("plain"), kind)(), draw(1, 2, 16)
    nn.Sequential(module).set_dtype(mx.bfloat16)
    inputs = [x] if kind == "RoPE" else [x, x]
    y = module(*inputs, offset=256, backend=backend)
    expected = variants("plain").rope(x, 256, backend=backend)
    assert_close(y if kind == "RoPE" else y[0], expected, 0)


def test_two_layouts_in_one_eval(variants, backend):
    x = draw(1, 2, 3, 16)
    half, woven = (variants(n).rope(x, 2, backend=backend) for n in ("plain", "woven"))
    mx.eval(half, woven)
    assert_close(half, nn.RoPE(16)(x, 2), 1e-5)
    assert_close(woven, nn.RoPE(16, traditional=True)(x, 2), 1e-5)


def test_training_gives_the_references_gradient(variants, backend):
    x, w = draw(2, 3, 5, 16), draw(16, 16, seed=1) / 4

    def gradient(rotate):
        def loss(w):
            q, k = rotate(x @ w, x @ w.T)
            return mx.tanh(q @ k.swapaxes(-1, -2) / 8).sum()

        return mx.grad(loss)(w)

    ours = gradient(lambda q, k: variants("plain").rope_qk(q, k, backend=backend))
    assert_close(ours, gradient(ropegen.RotaryEmbedding(16)), 2e-5)


@pytest.mark.skipif(mx.default_device().type == mx.gpu, reason="no GPU survives a fork")
def test_a_process_can_fork_after_the_import():
    code = """if True:
        import os, signal, mlx.core as mx
        from generated import flux, qwen3
        if not os.fork():
            signal.alarm(20)
            mx.eval(qwen3.rope(mx.ones((2, 128)), backend="mlx"))
            os._exit(0)
        raise SystemExit(os.wait()[1] != 0)
    """
    subprocess.run([sys.executable, "-B", "-c", code], cwd=ROOT, check=True)
