"""A folder holds what its variants and backends need, and no more."""

import re

import pytest
from support import SHAPES, SPECS, render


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


def test_the_metal_text_keeps_to_what_mlxs_own_kernels_use():
    """We cannot run Apple's compiler. Find a new construct in MLX before you list it."""
    kernels = (
        text for name, text in render(SHAPES, ["metal"]).items() if ".metal" in name
    )
    code = re.sub(r"//.*", "", "".join(kernels))
    assert set(re.findall(r"metal::[\w:]+|#.*", code)) == {
        "metal::abs",
        "metal::precise::rsqrt",
        "metal::simd_shuffle_xor",
        "#pragma clang loop unroll(full)",
    }
    # From Metal 4.1 on, a method must also name the address space of its object.
    assert not re.search(
        r"^ +METAL_FUNC|\b(auto|operator|double|std)\b", code, re.MULTILINE
    )
