"""A folder holds what its variants and backends need, and no more."""

import pytest
from support import SPECS, render


@pytest.mark.parametrize(
    ("backends", "absent"),
    [
        ([], ["_cpu", "_kernel", ".metal"]),
        (["metal"], ["_cpu", ".cu"]),
        (["cpu"], ["_kernel", ".metal"]),
    ],
)
def test_no_code_for_other_backends(backends, absent):
    files = render({"v": SPECS["plain"]}, backends)
    assert [file for file in files for part in absent if part in file] == []


@pytest.mark.parametrize(
    ("name", "own"),
    [("woven", "1::2"), ("partial", "ROTARY_DIM:"), ("mrope", "PAIR_AXES")],
)
def test_a_module_has_nothing_for_options_that_it_lacks(name, own):
    files = render({"plain": SPECS["plain"], name: SPECS[name]}, [])
    assert own in files[f"{name}.py"]
    assert own not in files["plain.py"].replace("ROTARY_DIM: Final", "")
