"""The verifier must catch each fault that is planted for it."""

import base64
import platform
import re
import shutil
import struct
import subprocess
import sys
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from support import SHAPES, render, slow

from ropegen.errors import VerificationError
from ropegen.verify.forms import Form
from ropegen.verify.host import emulator
from ropegen.verify.host.emulator import Host
from ropegen.verify.host.program import KernelFault
from ropegen.verify.variant import verify_variant

SPEC = {"head_dim": 16, "max_len": 20000}
FILES = render({"v": SPEC})

needs_host = pytest.mark.skipif(
    mx.metal.is_available() or mx.cuda.is_available(),
    reason="these faults would run on the real GPU, with undefined results",
)

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 alone runs it")


def planted(file, old, new):
    assert old in FILES[file], "the fault no longer fits the generated text"
    return {**FILES, file: FILES[file].replace(old, new)}


def failure(files, backends):
    with pytest.raises(VerificationError) as caught:
        verify_variant(files, "v", backends)
    return caught.value.message


@pytest.mark.parametrize(
    "name", [n if n in ("ragged", "shrill") else slow(n) for n in SHAPES]
)
def test_sound_variants_pass_and_say_where_they_ran(name):
    report = verify_variant(render({name: SHAPES[name]}), name)
    assert report.worst_error < 1e-6
    assert report.places["metal"] == (
        "Metal GPU" if mx.metal.is_available() else "host emulation"
    )


@pytest.mark.slow
def test_the_largest_variant_meets_the_bound():
    files = render({"v": {"head_dim": 1024, "max_len": 2**24}}, ["metal", "cpu"])
    assert 0 < verify_variant(files, "v").worst_error < 1e-6


def test_comments_are_no_fault():
    marks = {name: "#" if name.endswith(".py") else "//" for name in FILES}
    files = {
        name: f"{marks[name]} Mine.\n{text}{marks[name]} Mine.\n"
        for name, text in FILES.items()
    }
    assert list(verify_variant(files, "v").places) == ["mlx", "metal", "cuda", "cpu"]


@pytest.mark.parametrize(
    ("backend", "file", "old", "new"),
    [
        ("mlx", "v.py", "cos - b * first.sin", "cos + b * first.sin"),
        ("mlx", "v.py", "a * second.sin", "a * first.sin"),
        ("mlx", "v.py", "a, b = _sides", "b, a = _sides"),
        ("mlx", "v.py", "size, 2**24)", "size, 0)"),
        ("mlx", "v.py", "(size - whole)", "mx.stop_gradient(size - whole)"),
        ("mlx", "v.py", 'LAYOUT: Final = "half"', 'LAYOUT: Final = "interleaved"'),
        ("mlx", "v.py", "import mlx.core as mx", "import mlx.core as"),
        ("mlx", "_v_data.py", "    0.1,", "    0.11,"),
        ("mlx", "_plain.py", "width + eps", "width"),
        ("mlx", "_arguments.py", "last >= variant.limit", "last > variant.limit"),
        ("mlx", "_modules.py", "x[..., self.dims :]]", "-x[..., self.dims :]]"),
        ("mlx", "_plain.py", "sines[::-1]", "sines"),
        ("mlx", "_modules.py", "return q, k", "return k, q"),
        ("mlx", "_modules.py", "if self._matches:", "if True:"),
        ("mlx", "_rotation.py", "device, entry, source", "device, len(arrays), source"),
        ("cpu", "_backend.py", "=not call.is_reversed", "=call.is_reversed"),
        ("cpu", "_backend.py", "(w), call.weight_offset)", "(w), 0)"),
        ("cpu", "_cpu_layouts.py", "narrow(a * first + b", "narrow(a * first - b"),
        ("cpu", "_cpu_layouts.py", "return (a * first + b", "return (a * first - b"),
        ("cpu", "_cpu_layouts.py", "-sin[..., ::-1, :] if", "-sin if"),
        ("cpu", "_cpu_rows.py", "mx.arange(seq)", "mx.arange(1, seq + 1)"),
        ("cpu", "_cpu_rows.py", "first + _WINDOW - seq", "first + _WINDOW"),
        ("cpu", "_cpu_rows.py", "start - first : start - first + seq", ":seq"),
        ("cpu", "_cpu.py", "slice(start, start + step)", "slice(start, start + 1)"),
        ("cpu", "_cpu_norm.py", "(total, width, eps)", "(total, width, 0)"),
        pytest.param("cpu", "_cpu_loops.py", "+ 0x7FF))", "+ 0))", marks=on_x86),
        pytest.param(
            "cpu", "_cpu_loops.py", "shifted | 0x70000000", "shifted", marks=on_x86
        ),
    ],
)
def test_a_fault_in_the_python(backend, file, old, new):
    message = failure(planted(file, old, new), ["cpu"])
    assert f"v failed on backend {backend}" in message


@pytest.mark.parametrize("share", [0, 0.3, 0.64, 0.9, 0.999])
def test_one_bad_table_entry(share):
    encoded = re.search(r'b64decode\("""\n(.*)"""', FILES["_v_data.py"], re.DOTALL)[1]
    table = bytearray(base64.b64decode(encoded))
    at = int(share * len(table)) // 8 * 8
    struct.pack_into("f", table, at, struct.unpack_from("f", table, at)[0] + 1e-5)
    files = planted("_v_data.py", encoded, base64.encodebytes(table).decode())
    assert re.search(r"case .+: element .* an error of", failure(files, []))


@pytest.mark.parametrize("backend", ["metal", slow("cuda")])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("- x.at[b] *", "+ x.at[b] *"),
        ("token * rows.token_stride", "token"),
        slow("factors.cosine.at[b];", "factors.cosine.at[a];"),
        slow("-given.sine.at[b]", "-given.sine.at[a]"),
        slow("static_cast<int>(token.index)", "static_cast<int>(token.index + 1)"),
        slow("head * x.head_stride", "head * head_dim"),
        slow("row_start(x.in, token.batch,", "row_start(x.in, 0,"),
        slow("token.batch * settings->batch_step]", "token.batch]"),
        slow("(1.0f / head_dim) + eps", "(1.0f / head_dim)"),
        slow("lane_mask < lanes", "lane_mask < lanes / 2"),
        slow("source[i * stride]", "source[i]"),
        slow("whole >= 65536", "whole > 65536"),
    ],
)
def test_a_fault_in_a_kernel(backend, old, new):
    file = {"metal": "v.metal", "cuda": "v.cu"}[backend]
    message = failure(planted(file, old, new), [backend])
    assert f"v failed on backend {backend}, case" in message
    assert f"remove {backend!r} from `backends`" in message


SQUARES = "    float squares = 0.0f;"


@needs_host
@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        slow(
            "v.metal",
            "static_cast<T>(floats.at[i])",
            "floats.at[i]",
            "does not compile",
        ),
        (
            "v.metal",
            "float squares = 0.0f",
            "double squares = 0.0f",
            "does not compile",
        ),
        # Reads whose values are never used, just past each end of the input.
        slow(
            "v.metal",
            SQUARES,
            f"{SQUARES} volatile float f = in[head_dim];",
            "outside a buffer",
        ),
        (
            "v.metal",
            SQUARES,
            f"{SQUARES} volatile float f = in[-1];",
            "outside a buffer",
        ),
        slow(
            "v.metal",
            "has_norm ? inverse_rms",
            "has_norm && unit ? inverse_rms",
            "left early",
        ),
        slow("v.cu", "% sizeof(Packet<T>) != 0", "== 0", "misaligned"),
        slow("v.cu", "(32 - lanes)", "(33 - lanes)", "leaves its mask"),
    ],
)
def test_a_fault_that_the_emulator_names(file, old, new, reason):
    backend = "metal" if file == "v.metal" else "cuda"
    assert reason in failure(planted(file, old, new), [backend])


def test_a_missing_kernel_file():
    files = {name: text for name, text in FILES.items() if name != "v.metal"}
    assert "v.metal" in failure(files, None)


@needs_host
def test_without_a_compiler_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "apt install g++" in failure(FILES, ["metal"])


@needs_host
def test_a_macs_stand_in_compilers_are_never_run(monkeypatch):
    started = []

    def without_developer_tools(command, **_):
        started.append(command[0])
        return subprocess.CompletedProcess(command, 2)

    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(subprocess, "run", without_developer_tools)
    assert "xcode-select --install" in failure(FILES, ["metal"])
    # A fused loop would make MLX itself start g++.
    with mock.patch("ropegen.verify.variant.FileLock") as lock_for_fusing:
        verify_variant(FILES, "v", ["cpu"])
    lock_for_fusing.assert_not_called()
    assert set(started) == {"xcode-select"}


def run_on_host(backend, source, x):
    with Host(backend):
        kernel = getattr(mx.fast, f"{backend}_kernel")(
            name="test", input_names=["x"], output_names=["y"], source=source, header=""
        )
        size = (x.size, 1, 1)
        return kernel(
            inputs=[x],
            output_shapes=[x.shape],
            output_dtypes=[x.dtype],
            grid=size,
            threadgroup=(64, 1, 1),
        )[0]


def test_the_host_shuffles_within_each_simd_group():
    body = "uint i = thread_position_in_grid.x; y[i] = simd_shuffle_xor(x[i], 17);"
    swapped = run_on_host("metal", body, mx.arange(96.0))
    assert swapped.tolist() == [index ^ 17 for index in range(96)]


def test_the_host_rounds_a_cuda_grid_up():
    with pytest.raises(KernelFault, match="outside a buffer"):
        run_on_host(
            "cuda", "y[blockIdx.x * blockDim.x + threadIdx.x] = 0;", mx.arange(65.0)
        )


@pytest.mark.parametrize(
    ("dtype", "name"), [(mx.float16, "float16_t"), (mx.bfloat16, "bfloat16_t")]
)
def test_the_hosts_half_types_round_as_mlx_does(dtype, name):
    every = mx.arange(2**16).astype(mx.uint16).view(dtype)
    body = f"uint i = thread_position_in_grid.x; y[i] = {name}(1.5f * float(x[i]));"
    with mx.stream(mx.cpu):  # A GPU may flush subnormals to zero.
        expected = (1.5 * every.astype(mx.float32)).astype(dtype).astype(mx.float32)
        got = run_on_host("metal", body, every).astype(mx.float32)
    np.testing.assert_array_equal(got, expected)


@needs_host
def test_only_the_forms_that_are_asked_for_are_compiled():
    def compiled(forms):
        with mock.patch.object(emulator, "Program", wraps=emulator.Program) as spy:
            verify_variant(FILES, "v", ["metal"], forms=forms)
        return [source.name for call in spy.call_args_list for source in call.args[2]]

    names = compiled([Form("offset", False)])
    assert names and all("offsets" in name and "weight" not in name for name in names)
    names = compiled([Form("tables", True)])
    assert all("cosines" in name for name in names) and "weight" in "".join(names)
