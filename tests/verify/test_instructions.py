"""Static counts of the Metal kernel's instructions, in clang's unvectorised LLVM output.

`pytest -m clang -rP tests/verify/test_instructions.py` prints them.
"""

import os
import re
import subprocess

import mlx.core as mx
import pytest
from support import SPECS, render

from ropegen.emit.loader import scratch_package
from ropegen.verify.host.emulator import Host, uncompiled

pytestmark = pytest.mark.clang

PAIRS_PER_THREAD = 4
# Unlike the emulator's, these types and functions add no instructions of their own.
PRELUDE = """
#include <stdint.h>
#define METAL_FUNC inline __attribute__((always_inline))
#define device
#define constant
#define thread
using ushort = unsigned short;
using float16_t = _Float16;
struct uint3 { uint32_t x, y, z; };
namespace metal {
float simd_shuffle_xor(float value, ushort mask);
inline float abs(float value) { return __builtin_fabsf(value); }
namespace precise { float rsqrt(float); }
}
"""


def basic_blocks(entry, seq, offset):
    """The kernel's instructions, by basic block."""
    q, k = (mx.ones((2, heads, seq, 128), mx.float16) for heads in (32, 8))
    arguments = {
        "rope": [q],
        "rope_qk": [q, k],
        "norm_rope_qk": [q, k, q[0, 0, 0], q[0, 0, 0], 1e-6],
    }
    with (
        scratch_package(render({"v": SPECS["long"]}, ["metal"])) as load,
        Host("metal", ["true"]) as host,
        host.collecting() as sources,
        uncompiled(),
    ):
        getattr(load("v"), entry)(*arguments[entry], offset, backend="metal")
    flags = "-x c++ -w -O2 -fno-vectorize -fno-slp-vectorize -S -emit-llvm -o - -"
    output = subprocess.check_output(
        [os.environ.get("CLANG", "clang++-19"), *flags.split()],
        input=PRELUDE + sources[0].header + sources[0].definition,
        text=True,
    )
    (body,) = re.findall(r"^define [^\n]*\n(.*?)^}", output, re.DOTALL | re.MULTILINE)
    return [re.findall(r"^  .*", block, re.MULTILINE) for block in body.split("\n\n")]


def divisions(blocks):
    return [
        line
        for block in blocks
        for line in block
        if re.search(r"= [su](div|rem)", line)
    ]


@pytest.mark.parametrize("offset", [5, mx.array([1, 2])], ids=["int", "vector"])
@pytest.mark.parametrize("entry", ["rope", "rope_qk", "norm_rope_qk"])
def test_the_one_token_kernel(entry, offset):
    blocks = before, far_digit, after = basic_blocks(entry, 1, offset)
    near = len(before) + len(after)
    print(f"{near} inside max_len, and {len(far_digit)} more past it")
    assert "131071" in before[-2] or "131072" in before[-2], "that is not the far digit"
    assert near <= 60 * PAIRS_PER_THREAD
    assert divisions(blocks) == []


@pytest.mark.parametrize("entry", ["rope_qk", "norm_rope_qk"])
def test_the_general_kernel_does_not_divide(entry):
    blocks = basic_blocks(entry, 64, 5)
    print(f"{sum(map(len, blocks))} in all")
    assert divisions(blocks) == []
