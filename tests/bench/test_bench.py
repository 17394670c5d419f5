"""The benchmark's plumbing. No test judges a time."""

import itertools
import json
from pathlib import Path

import pytest
from support import SPECS

from ropegen.bench import matrix, measure
from ropegen.cli.bench import ENTRIES
from ropegen.config.spec import Spec
from ropegen.errors import VerificationError

PEERS = {"mx.fast.rope", "mx.fast.rope, compiled", "generic", "generic, compiled"}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(measure, "MAX_ROUNDS", 1)
    monkeypatch.setattr(matrix, "QUICK_CASES", 1)


def test_json_and_plot(ropegen_cli):
    Path("rope.toml").write_text("[variants.v]\nhead_dim = 64\nmax_len = 600")
    result = ropegen_cli("bench --config rope.toml --json out.json --plot out.png")
    saved = json.loads(Path("out.json").read_text())
    assert saved["device"] in result.output
    assert set(saved["cases"][0]["median_microseconds"]) == {"ropegen", "floor", *PEERS}
    assert max(saved["accuracy"]["curves"]["ropegen"]) < 1e-6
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


def test_a_wrong_result_is_not_timed(variants):
    cell = matrix.Cell("v", "rope", matrix.WORKLOADS[0], "float32")
    with pytest.raises(VerificationError, match="oracle"):
        measure.measure(cell, variants("woven"), Spec(**SPECS["plain"]))


def test_the_full_matrix_gives_each_entry_every_workload_and_dtype():
    cells = matrix.cells(matrix.SUITE, ENTRIES, full=True)
    for entry in ENTRIES:
        own = [cell for cell in cells if cell.entry == entry]
        wanted = {w for w in matrix.WORKLOADS if entry != "backward" or w.seq > 1}
        assert {cell.workload for cell in own} == wanted
        assert {cell.dtype for cell in own} == set(matrix.DTYPES)
