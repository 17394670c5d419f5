"""The benchmark's plumbing. No test judges a time."""

import itertools
import json
from pathlib import Path

import mlx.core as mx
import pytest
from support import DYNAMIC, SPECS, assert_close, draw, render

from ropegen.bench import host, matrix, measure, phases
from ropegen.cli.bench import ENTRIES
from ropegen.config.spec import Spec
from ropegen.emit.loader import scratch_package
from ropegen.errors import VerificationError
from ropegen.verify.host.emulator import uncompiled

PEERS = {"mx.fast.rope", "mx.fast.rope, compiled", "generic", "generic, compiled"}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(measure, "MAX_ROUNDS", 1)
    monkeypatch.setattr(matrix, "QUICK_CASES", 1)
    monkeypatch.setattr(host, "ROUNDS", 1)
    with uncompiled():
        yield


def test_json_and_plot(ropegen_cli):
    Path("rope.toml").write_text("[variants.v]\nhead_dim = 64\nmax_len = 600")
    result = ropegen_cli("bench --config rope.toml --json out.json --plot out.png")
    saved = json.loads(Path("out.json").read_text())
    assert saved["device"] in result.output
    assert set(saved["cases"][0]["median_microseconds"]) == {"ropegen", "floor", *PEERS}
    assert max(saved["accuracy"]["curves"]["ropegen"]) < 1e-6
    one_token = [c for c in saved["metal_host_costs"] if c["entry"] == "rope_qk"]
    assert [(c["launches"], c["bindings"], c["threads"]) for c in one_token] == [
        (1, 8, 320)
    ] * 3
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("entry", "where"),
    list(zip(ENTRIES, itertools.cycle(["positions", "offset vector"]))),
)
def test_every_peer_computes_the_same_thing(variants, entry, where):
    cell = matrix.Cell(
        "yarn", entry, matrix.Workload("small", 2, 3, where, 64), "float32"
    )
    errors = measure.measure(cell, variants("yarn"), Spec(**SPECS["yarn"])).errors
    assert set(errors) == {"ropegen", "mlx-lm", *PEERS}
    assert max(errors.values()) < 1e-3


@pytest.mark.parametrize(
    ("name", "entry"), [("axial", "norm_rope_qk"), ("mrope", "rope_qk")]
)
def test_the_axial_chain_computes_the_same_thing(variants, name, entry):
    cell = matrix.Cell(
        name, entry, matrix.Workload("small", 1, 70, "tables", 2), "float32"
    )
    errors = measure.measure(cell, variants(name), Spec(**SPECS[name])).errors
    assert set(errors) == {"ropegen", "chain", "chain, compiled"}
    assert max(errors.values()) < 1e-5


def test_chained_calls_take_each_others_results_in_the_inputs_dtype():
    x = draw(3, dtype=mx.float16)
    ((q, k),) = measure.chained(
        lambda q, k, at: (at * q.astype(mx.float32), -k), (x, x), 2, 3
    )
    assert q.dtype == mx.float16
    assert_close(mx.stack([q, k]), mx.stack([8 * x, -x]))


def test_a_wrong_result_is_not_timed(variants):
    cell = matrix.Cell("v", "rope", matrix.WORKLOADS[0], "float32")
    with pytest.raises(VerificationError, match="oracle"):
        measure.measure(cell, variants("woven"), Spec(**SPECS["plain"]))


def test_the_full_matrix_gives_each_entry_every_workload_and_dtype():
    cells = matrix.cells(matrix.SUITE, ENTRIES, full=True)
    for entry in ENTRIES:
        own = [c for c in cells if c.entry == entry and c.workload.where != "tables"]
        assert {cell.workload for cell in own} == set(matrix.WORKLOADS)
        assert {cell.dtype for cell in own} == set(matrix.DTYPES)


@pytest.mark.parametrize("source", ["offset", "positions", "tables"])
@pytest.mark.parametrize("name", ["short", "mrope"])
def test_both_sides_of_a_phase_compute_the_same_thing(name, source, monkeypatch):
    def compare(calls, inputs, at, *_, **__):
        where = next(at)
        for ours, stock in zip(
            *(c(*inputs, where) for c in calls.values()), strict=True
        ):
            assert_close(ours, stock, 0.05)
        is_decode = inputs[0].shape[2] == 1
        return {
            "ropegen": [3, 2, 2, 1] if is_decode else [9, 1, 1, 9],
            "stock": [1] * 4,
        }

    monkeypatch.setattr(phases, "timed_rounds", compare)
    # Its positions end before a prefill's would.
    scaling = {**DYNAMIC, "original_max_position_embeddings": 32}
    short = {"head_dim": 16, "rotary_dim": 8, "max_len": 64, "scaling": scaling}
    keys = {**SPECS, "short": short}[name]
    with scratch_package(render({name: keys}, [])) as load, uncompiled():
        slower = phases.time_phases(load(name), Spec(**keys), source, norm=True)
    assert slower == {"decode": 2}
