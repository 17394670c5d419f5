"""Shrunk real files, each with what stock does with it, judged by logits.

They are not ours to commit, so ROPEGEN_PORT_CONFIGS names their JSON Lines file. A line
has a `name`, a `library`, a `config`, and a `kind`: `right`, `silent` (loads, and is wrong),
`crash`, `unstated` (the file is silent, and defaults differ) or `by_length` (LongRoPE).
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from judging import TOKENS, TOLERANCE, audit_status, error, port_logits, save_reference

FILE = os.environ.get("ROPEGEN_PORT_CONFIGS")
CASES = list(map(json.loads, Path(FILE).read_bytes().splitlines())) if FILE else []
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
pytestmark = pytest.mark.filterwarnings("ignore")


@each_case
def test_audit_says_what_stock_does(case):
    pytest.importorskip(case["library"])
    is_right = case["kind"] == "right" or (
        case["kind"] == "by_length" and "rope_scaling" in case["config"]
    )
    assert audit_status(case["config"], case["library"]) == (0 if is_right else 1)


@pytest.mark.sweep
@each_case
def test_run_gives_transformers_logits(case, enable, tmp_path, capsys):
    pytest.importorskip("torch")
    library, kind = case["library"], case["kind"]
    reference = save_reference(case["config"], tmp_path)
    stock = port_logits(library, tmp_path)
    enable(max_len=TOKENS.size if kind == "by_length" else None)
    logits = port_logits(library, tmp_path)
    said = capsys.readouterr().err
    if kind in ("right", "unstated"):
        np.testing.assert_allclose(logits, stock, atol=1e-4 * abs(stock).max())
        assert "corrected" not in said
        assert ("does not state" in said) == (kind == "unstated")
    if logits is None:  # It must fail for some other cause as well, and say so.
        assert kind == "crash" and "whatever its position keys" in said
        pytest.xfail(said)
    if kind != "unstated":
        assert error(logits, reference) < TOLERANCE, said
        assert (error(stock, reference) < TOLERANCE) == (kind == "right")
