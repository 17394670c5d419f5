"""Specs and helpers that the tests share."""

import contextlib
from pathlib import Path

import mlx.core as mx
import numpy as np

from ropegen.config.project import Project
from ropegen.config.spec import Spec
from ropegen.emit.render import render_folder
from ropegen.verify.case import Case
from ropegen.verify.compare import References
from ropegen.verify.host.emulator import uncompiled

ROOT = Path(__file__).parent.parent
DTYPES = [mx.float32, mx.float16, mx.bfloat16]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

SPECS = {
    "plain": {"head_dim": 16, "max_len": 1024},
    "woven": {"head_dim": 16, "max_len": 1024, "layout": "interleaved"},
    "long": {"head_dim": 128, "max_len": 131072},
    "partial": {"head_dim": 16, "rotary_dim": 4, "max_len": 1024},
    "ragged": {"head_dim": 22, "rotary_dim": 16, "max_len": 1024},
    "woven_partial": {
        "head_dim": 24,
        "rotary_dim": 8,
        "max_len": 1024,
        "layout": "interleaved",
    },
    "yarn": {"head_dim": 16, "max_len": 1024, "scaling": YARN},
    "mrope": {"head_dim": 16, "max_len": 1024, "sections": [2, 3, 3]},
    "mrope_woven": {
        "head_dim": 16,
        "max_len": 1024,
        "sections": [4, 2, 2],
        "sections_interleaved": True,
    },
}
# Between them, these give the kernel every geometry.
SHAPES = {
    **{
        name: SPECS[name] for name in ("long", "ragged", "woven_partial", "mrope_woven")
    },
    "tiny": {"head_dim": 2, "max_len": 1},
    "d80": {"head_dim": 80, "rotary_dim": 32, "max_len": 50},
    "d96": {"head_dim": 96, "max_len": 50},
    "d512": {"head_dim": 512, "max_len": 50, "layout": "interleaved"},
}


def is_emulated(backend):
    return backend in ("metal", "cuda") and not getattr(mx, backend).is_available()


def running(backend):
    """The context that a backend's calls need on this machine."""
    if backend == "cpu":
        return mx.stream(mx.cpu)
    return uncompiled() if is_emulated(backend) else contextlib.nullcontext()


def render(specs, backends=("metal", "cuda", "cpu")):
    """The text of a generated folder with these variants."""
    variants = {name: Spec.model_validate(keys) for name, keys in specs.items()}
    return render_folder(Project("a test", Path(), backends, variants), specs)


def draw(*shape, dtype=mx.float32, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return mx.array(values).astype(dtype)


def check(variant, backend, entry, *inputs, **options):
    """Call an entry point, and hold it to the oracle and the generic module."""
    case = Case("a test", entry, inputs, **options)
    outputs = case.run(variant, backend)
    References(Spec.model_validate(variant.SPEC)).check(case, outputs)
    return outputs


def assert_close(got, expected, tolerance=2e-6):
    assert got.shape == expected.shape
    got, expected = (np.array(x.astype(mx.float32)) for x in (got, expected))
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def snapshot(folder):
    """Every file under a folder, with its bytes."""
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}
