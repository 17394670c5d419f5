"""`patch` on mflux, mlx-audio, mlx-embeddings and mlx-vlm's towers.

ROPEGEN_TINY_MODELS may name a folder of Python files, each with a dict `MODELS`. Its values
are functions that return a small model, and a function that runs that model.
"""

import os
import runpy
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from patching_support import change, counting

import ropegen
from ropegen.verify.host.dispatch import launches

pytest.importorskip("mflux")
pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("quick_variants")]

from examples.mflux_blocks import BLOCKS, inputs_for, stretch, work

# The operations between the projections and attention, in bfloat16.
OPERATIONS = {
    "Z-Image": 1,
    "FLUX.2 single": 1,
    "Qwen-Image": 4,
    "FLUX.2 joint": 15,
    "FLUX.1 joint": 21,
}
FOLDER = os.environ.get("ROPEGEN_TINY_MODELS")
FILES = sorted(Path(FOLDER).glob("*.py")) if FOLDER else []
MODELS = {k: v for file in FILES for k, v in runpy.run_path(file)["MODELS"].items()}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_operations_of_a_block(name):
    block, inputs = BLOCKS[name], inputs_for(BLOCKS[name])
    patched = stretch(block, lambda module: ropegen.patch(module, backend="metal"))
    assert (
        work(stretch(block), inputs)[0] > work(patched, inputs)[0] == OPERATIONS[name]
    )


def outputs(run, model):
    arrays = (a for _, a in tree_flatten(run(model)) if isinstance(a, mx.array))
    return [array for array in arrays if array.size]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "dtype", [mx.float32, mx.bfloat16], ids=["float32", "bfloat16"]
)
def test_a_model_is_fused_and_unchanged(name, dtype, unverified_variant, monkeypatch):
    variants = counting(unverified_variant, calls := [])
    monkeypatch.setattr("ropegen.cache.cached_variant", variants)
    mx.random.seed(0)
    model, run = MODELS[name]()
    model.set_dtype(dtype)
    for layer in model.modules():
        if type(layer).__name__ == "SwitchLinear":
            layer.set_dtype(mx.float32)  # A CPU has no other product for experts.
    mx.eval(expected := outputs(run, model))
    stock_launches = len(launches(lambda: outputs(run, model)))
    report = ropegen.patch(model)
    for got, wanted in zip(outputs(run, model), expected, strict=True):
        is_exact = dtype == wanted.dtype == mx.float32
        assert change(got, wanted) < (1e-4 if is_exact else 0.05)
    assert (
        not report.unfused
        and len(calls) >= len(report.fused.keys() - report.pending) > 0
    )
    ropegen.patch(model, backend="metal")
    assert len(launches(lambda: outputs(run, model))) < stock_launches
