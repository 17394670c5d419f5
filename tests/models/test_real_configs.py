"""Real `config.json` files, through `add` and `build`, to the generated rotation.

ROPEGEN_MODEL_CONFIGS names a folder of such files, with an `expected.jsonl` that holds
what transformers' own rotary code computes for each.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from adding import run_add, variants_in

from ropegen.emit.frequencies import frequencies

FOLDER = os.environ.get("ROPEGEN_MODEL_CONFIGS", "")
LINES = Path(FOLDER, "expected.jsonl").read_text().splitlines() if FOLDER else []
MODELS = [pytest.param(m, id=m["name"]) for m in map(json.loads, LINES)]

pytestmark = pytest.mark.skipif(not FOLDER, reason="ROPEGEN_MODEL_CONFIGS is not set")


@pytest.mark.parametrize("model", MODELS)
def test_real_config(model, tmp_path, monkeypatch):
    file = Path(FOLDER, model["name"] + ".json").resolve()
    monkeypatch.chdir(tmp_path)
    package = "built_" + tmp_path.name
    project = tmp_path / "pyproject.toml"
    project.write_text(f'[tool.ropegen]\noutput = "{package}"\n')

    result = run_add(file, "--name", "m")
    if not model["variants"]:
        assert result.exit_code == 2
        assert ("--layout" if model["variants"] is None else "no RoPE") in result.output
        assert not variants_in(tmp_path)
        return
    assert result.exit_code == 0, result.output

    wanted = {}
    is_esm = json.loads(file.read_text())["model_type"] == "esm"
    for variant in model["variants"]:
        suffix = f"_{variant['layer_type']}" if variant["layer_type"] else ""
        inv_freq = variant.get("inv_freq_long", variant["inv_freq"])
        inv_freq = np.float16(inv_freq) if is_esm else inv_freq
        wanted["m" + suffix] = variant | {"inv_freq": inv_freq}
        if "threshold" in variant:
            wanted["short"] = variant | {"max_len": variant["threshold"]}
        if doubled := variant.get("inv_freq_at_2x_max_len"):
            max_len = 2 * variant["max_len"]
            wanted["doubled"] = variant | {"max_len": max_len, "inv_freq": doubled}
    for name in wanted.keys() & {"short", "doubled"}:
        run_add(file, "--name", name, "--max-len", wanted[name]["max_len"])
    specs = variants_in(tmp_path)
    assert specs.keys() == wanted.keys()

    build = [sys.executable, "-m", "ropegen", "build"]
    built = subprocess.run(build, check=False, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    monkeypatch.syspath_prepend(tmp_path)
    for name, variant in wanted.items():
        inv_freq = [float(f) for f in frequencies(specs[name]).inv_freq]
        np.testing.assert_allclose(inv_freq, variant["inv_freq"], rtol=2e-6)
        check_module(importlib.import_module(f"{package}.{name}"), variant)


def check_module(module, variant):
    for key in ("head_dim", "rotary_dim", "max_len", "layout"):
        assert getattr(module, key.upper()) == variant[key]
    positions = np.array([0, 1, 7, 300, variant["max_len"] - 1])
    x = np.random.default_rng(0).normal(size=(1, 2, len(positions), module.HEAD_DIM))
    x = x.astype(np.float32)
    per_pair = positions[:, None]
    if "mrope_section" in variant:
        positions = np.stack([np.roll(positions, axis) for axis in range(3)])
        per_pair = positions[axes_of(variant)].T
        positions = positions[:, None]
    actual = np.array(module.rope(mx.array(x), positions=mx.array(positions)))

    angles = per_pair * np.float64(variant["inv_freq"])
    width = variant["rotary_dim"]
    first, second = slice(0, width // 2), slice(width // 2, width)
    if variant["layout"] == "interleaved":
        first, second = slice(0, width, 2), slice(1, width, 2)
    turned = variant["attention_factor"] * np.exp(1j * angles)
    expected = (x[..., first] + 1j * x[..., second]) * turned
    error = abs(actual[..., first] + 1j * actual[..., second] - expected)
    # The expected frequencies are float32, so their angles drift in proportion.
    assert (error <= abs(expected) * (2e-6 + 2e-6 * angles)).all()
    np.testing.assert_array_equal(actual[..., width:], x[..., width:])


def axes_of(variant):
    sections = variant["mrope_section"]
    if not variant.get("mrope_interleaved"):
        return np.repeat(range(3), sections)
    axes = np.zeros(sum(sections), int)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes
