"""Checks of the kernel source that need clang or nvcc."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support import SHAPES, render

from ropegen.config.spec import Spec
from ropegen.emit.loader import scratch_package
from ropegen.verify.cases import cases
from ropegen.verify.host.emulator import Host, uncompiled
from ropegen.verify.variant import verify_variant

CLANG = os.environ.get("CLANG", "clang++-19")


def kernel_text(files, name, spec, backend):
    """Every form of the kernel that verification launches."""
    with (
        scratch_package(files) as load,
        Host(backend, ["true"]) as host,
        host.collecting() as sources,
        uncompiled(),
    ):
        for case in cases(Spec(**spec)):
            case.run(load(name), backend)
    distinct = enumerate(dict.fromkeys(sources))
    bodies = (f"namespace n{i} {{ {source.definition} }}" for i, source in distinct)
    return "\n".join([sources[0].header, *bodies])


@pytest.mark.clang
@pytest.mark.parametrize("name", SHAPES)
def test_the_sanitisers_find_nothing(name, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    compiler = [CLANG, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    assert (
        verify_variant(
            render({name: SHAPES[name]}), name, ["metal", "cuda"], compiler=compiler
        ).worst_error
        < 1e-6
    )


def address_space_errors(files, name, spec):
    """C++ for OpenCL has Metal's address spaces, and clang checks them there."""
    text = kernel_text(files, name, spec, "metal")
    shim = ["-include", Path(__file__).with_name("address_spaces.h")]
    command = [CLANG, "-x", "clcpp", "-cl-no-stdinc", "-w", "-fsyntax-only", *shim, "-"]
    return subprocess.run(
        command, input=text, text=True, capture_output=True, check=False
    ).stderr


@pytest.mark.clang
@pytest.mark.parametrize("name", SHAPES)
def test_address_spaces_agree(name):
    assert address_space_errors(render({name: SHAPES[name]}), name, SHAPES[name]) == ""


@pytest.mark.clang
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("device uint32_t* constants", "constant uint32_t* constants"),
        ("constant int64_t* strides", "device int64_t* strides"),
        ("(device Packet<T>*)", "(thread Packet<T>*)"),
    ],
)
def test_the_address_space_pass_bites(old, new):
    files = render({"v": SHAPES["d96"]})
    files["v.metal"] = files["v.metal"].replace(old, new)
    assert re.search(
        "__global|__constant", address_space_errors(files, "v", SHAPES["d96"])
    )


# What MLX's device headers give a custom kernel. Its CPU package does not ship them.
CUDA_PRELUDE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda/std/array>
using Shape = cuda::std::array<int32_t, 10>;
using Strides = cuda::std::array<int64_t, 10>;
"""


@pytest.mark.nvcc
@pytest.mark.parametrize("name", ["long", "ragged", "mrope_woven", "tiny"])
def test_nvcc_compiles_the_cuda_source(name, tmp_path):
    text = kernel_text(render({name: SHAPES[name]}), name, SHAPES[name], "cuda")
    (tmp_path / "all.cu").write_text(CUDA_PRELUDE + text)
    command = ["nvcc", "--expt-relaxed-constexpr", "-arch=sm_80", "-ptx", "all.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    if name == "long":
        ptx = (tmp_path / "all.ptx").read_text()
        assert re.search(r"ld\.global(\.nc)?\.v4\.", ptx)
        assert re.search(r"st\.global\.v4\.", ptx)
        assert "st.local" not in ptx, "an array has spilled out of registers"
