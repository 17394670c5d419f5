"""The verifier must catch each fault that is planted for it."""

import base64
import re
import struct

import mlx.core as mx
import numpy as np
import pytest
from support import SHAPES, render

from ropegen.errors import VerificationError
from ropegen.verify.host.emulator import Host
from ropegen.verify.host.program import KernelFault
from ropegen.verify.variant import verify_variant

SPEC = {"head_dim": 16, "max_len": 20000}
FILES = render({"v": SPEC})

needs_host = pytest.mark.skipif(
    mx.metal.is_available() or mx.cuda.is_available(),
    reason="these faults would run on the real GPU, with undefined results",
)


def planted(file, old, new):
    assert old in FILES[file], "the fault no longer fits the generated text"
    return {**FILES, file: FILES[file].replace(old, new)}


def failure(files, backends):
    with pytest.raises(VerificationError) as caught:
        verify_variant(files, "v", backends)
    return caught.value.message


@pytest.mark.parametrize("name", SHAPES)
def test_sound_variants_pass_and_say_where_they_ran(name):
    report = verify_variant(render({name: SHAPES[name]}), name)
    assert report.worst_error < 1e-6
    assert report.places["metal"] == (
        "Metal GPU" if mx.metal.is_available() else "host emulation"
    )


def test_the_largest_variant_meets_the_bound():
    files = render({"v": {"head_dim": 1024, "max_len": 2**24}}, ["metal"])
    assert 0 < verify_variant(files, "v").worst_error < 1e-6


def test_comments_are_no_fault():
    marks = {name: "#" if name.endswith(".py") else "//" for name in FILES}
    files = {
        name: f"{marks[name]} Mine.\n{text}{marks[name]} Mine.\n"
        for name, text in FILES.items()
    }
    assert list(verify_variant(files, "v").places) == ["mlx", "metal", "cuda"]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("_layouts.py", "turns.real * bottom - turns", "turns.real * bottom + turns"),
        ("_layouts.py", "a, b = mx.split(x if", "b, a = mx.split(x if"),
        ("_layouts.py", "(a * first + b * second)", "(a * first - b * second)"),
        ("_layouts.py", "own - partners", "own + partners"),
        ("_layouts.py", "[b, a]", "[a, b]"),
        ("_rows.py", "mx.arange(seq)", "mx.arange(1, seq + 1)"),
        (
            "_rows.py",
            "mx.arange(span.start, span.stop)",
            "mx.arange(span.start, span.stop) + 1",
        ),
        ("_norm.py", "width + eps", "width"),
        ("_arguments.py", "last >= max_len", "last > max_len"),
        ("_table.py", "math.nan", "1.0"),
        ("v.py", "    return q, k", "    return k, q"),
        ("v.py", 'LAYOUT: Final = "half"', 'LAYOUT: Final = "interleaved"'),
        ("v.py", "import mlx.core as mx", "import mlx.core as"),
        ("_v_data.py", "    0.1,", "    0.11,"),
    ],
)
def test_a_fault_in_the_python(file, old, new):
    assert "v failed on backend mlx" in failure(planted(file, old, new), [])


@pytest.mark.parametrize("share", [0, 0.3, 0.64, 0.9, 0.998])
def test_one_bad_table_entry(share):
    encoded = re.search(r'ROWS = """\n(.*)"""', FILES["_v_data.py"], re.DOTALL)[1]
    table = bytearray(base64.b64decode(encoded))
    at = int(share * len(table)) // 4 * 4
    struct.pack_into("f", table, at, struct.unpack_from("f", table, at)[0] + 1e-5)
    files = planted("_v_data.py", encoded, base64.encodebytes(table).decode())
    assert re.search(r"case '.+': element .* an error of", failure(files, []))


@pytest.mark.parametrize("backend", ["metal", "cuda"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a * c - b * s", "a * c + b * s"),
        ("first = i, second = i + width", "first = i + width, second = i"),
        ("is_offset ? token : 0", "is_offset ? token + 1 : 0"),
        (
            "token * axes.strides[axes.ndim - 2]",
            "token * axes.shape[axes.ndim - 1] * (seq > 1)",
        ),
        ("batch < batch_size(axes)", "batch < 1"),
        ("sum / head_dim + factors[2]", "sum / head_dim"),
        ("lane_mask < lanes", "lane_mask < lanes / 2"),
        ("inverse_rms[head] * weights[i]", "inverse_rms[0] * weights[i]"),
        ("weight[at * weight_stride]", "weight[at]"),
    ],
)
def test_a_fault_in_a_kernel(backend, old, new):
    file = {"metal": "v.metal", "cuda": "v.cu"}[backend]
    message = failure(planted(file, old, new), [backend])
    assert f"v failed on backend {backend}, case" in message
    assert f"remove {backend!r} from `backends`" in message


@needs_host
@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("v.metal", "= static_cast<T>(values[i])", "= values[i]", "does not compile"),
        ("v.metal", "float sum = 0.0f", "double sum = 0.0f", "does not compile"),
        # Reads whose values are never used, just past each end of the input.
        (
            "v.metal",
            "head < own_heads && unit < units",
            "unit < units",
            "outside a buffer",
        ),
        (
            "v.metal",
            "  float inverse_rms[",
            "  volatile float f = x[-1];\n  float inverse_rms[",
            "outside a buffer",
        ),
        (
            "v.metal",
            "  float inverse_rms[",
            "  if (!own_heads) return;\n  float inverse_rms[",
            "left early",
        ),
        ("v.cu", "% sizeof(Packet<T>) != 0", "== 0", "misaligned"),
    ],
)
def test_a_fault_that_leaves_the_numbers_right(file, old, new, reason):
    backend = "metal" if file == "v.metal" else "cuda"
    assert reason in failure(planted(file, old, new), [backend])


def test_a_missing_kernel_file():
    files = {name: text for name, text in FILES.items() if name != "v.metal"}
    assert "v.metal" in failure(files, None)


@needs_host
def test_without_a_compiler_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "apt install g++" in failure(FILES, ["metal"])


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


def test_the_host_adds_up_each_simd_group():
    body = "uint i = thread_position_in_grid.x; y[i] = simd_sum(x[i]);"
    sums = run_on_host("metal", body, mx.arange(96.0))
    assert sums.tolist() == [496] * 32 + [1520] * 32 + [2544] * 32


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
    expected = (1.5 * every.astype(mx.float32)).astype(dtype)
    got = run_on_host("metal", body, every)
    np.testing.assert_array_equal(got.astype(mx.float32), expected.astype(mx.float32))
