"""Specs and helpers that the tests share."""

import contextlib
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from ropegen.config.project import Project
from ropegen.config.spec import Spec
from ropegen.emit.render import render_folder
from ropegen.verify.case import Case
from ropegen.verify.compare import References
from ropegen.verify.host.emulator import uncompiled

ROOT = Path(__file__).parent.parent
DTYPES = [mx.float32, mx.float16, mx.bfloat16]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
DYNAMIC = {**YARN, "rope_type": "dynamic"}
# A real timing may go either way. conftest.py settles it, but not in other processes.
FUSING_WINS = """\
import ropegen.cache
ropegen.cache.slower_phases = lambda spec, **form: {}
"""
WINNING_CLI = [
    sys.executable,
    "-c",
    FUSING_WINS + "import ropegen.cli; ropegen.cli.main()",
]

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
    "axial": {
        "head_dim": 16,
        "max_len": 64,
        "layout": "interleaved",
        "axes_dims": [4, 6, 6],
    },
    "limited": {"head_dim": 16, "max_len": 1024, "scaling": DYNAMIC},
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
        name: SPECS[name]
        for name in (
            "long",
            "ragged",
            "woven_partial",
            "mrope_woven",
            "axial",
            "limited",
        )
    },
    "tiny": {"head_dim": 2, "max_len": 1},
    "shrill": {
        "head_dim": 6,
        "max_len": 9,
        "inv_freq": [3000.0, -7.5, 0.0],
        "attention_factor": 1.25,
    },
    "d80": {"head_dim": 80, "rotary_dim": 32, "max_len": 50},
    "d96": {"head_dim": 96, "max_len": 50},
    "d420": {"head_dim": 420, "rotary_dim": 210, "max_len": 50},
    "d512": {"head_dim": 512, "max_len": 50, "layout": "interleaved"},
}


def is_emulated(backend):
    return backend in ("metal", "cuda") and not getattr(mx, backend).is_available()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@contextlib.contextmanager
def running(backend, is_fused=False):
    """The context that a backend's calls need on this machine."""
    with contextlib.ExitStack() as stack:
        if backend == "cpu":
            stack.enter_context(mx.stream(mx.cpu))
        if is_emulated(backend) or (backend == "cpu" and not is_fused):
            stack.enter_context(uncompiled())
        yield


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


def cached_on_the_hub(model, files, folder, monkeypatch):
    """Lays out a hub cache with these files, and goes offline. Returns the snapshot."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = (
        folder / "hub" / f"models--{model.replace('/', '--')}",
        "c" * 40,
    )
    revision = repository / "snapshots" / commit
    for part in (revision, repository / "refs", repository / "blobs"):
        part.mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for number, (name, data) in enumerate(files.items()):
        (repository / f"blobs/{number}").write_bytes(data)
        (revision / name).symlink_to(f"../../blobs/{number}")
    return revision
