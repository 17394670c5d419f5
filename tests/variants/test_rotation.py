"""The generated functions' results."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, SPECS, assert_close, check, draw, render, running, slow

from ropegen.config.spec import Spec
from ropegen.emit.loader import scratch_package
from ropegen.verify.cases import cases, large_cases
from ropegen.verify.compare import References

FORMS = ["long", "woven", "partial", "ragged", "woven_partial"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECS)
def test_the_verifiers_cases_pass_fused_and_replayed(variants, name):
    spec = Spec(**SPECS[name])
    references = References(spec)
    with running("cpu", is_fused=True):
        for case in [*cases(spec), *large_cases(spec)]:
            for _ in ("new", "replayed"):
                references.check(case, case.run(variants(name), "cpu"))


@pytest.mark.parametrize("offset", [131072 - 750, 2**24 - 1500, 1 - 2**24])
def test_the_bound_holds_across_max_len_and_at_the_limit(variants, backend, offset):
    check(variants("long"), backend, "rope", draw(1500, 128), offset=offset)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mlx", "cpu"])
def test_the_bound_holds_at_every_position(variants, backend):
    x = draw(8192, 128)
    for offset in [*range(-131071, 131072 - 8192, 8192), 131072 - 8192]:
        check(variants("long"), backend, "rope", x, offset=offset)


@pytest.mark.parametrize("is_fused", [False, slow(True)])
@pytest.mark.parametrize("dtype", [*map(slow, DTYPES[:2]), DTYPES[2]], ids=str)
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("size", "seq"), [(2**14, 1), slow(2**17, 1), slow(2**15, 7), (2**18, 7)]
)
def test_each_size_of_input_on_a_cpu(variants, name, dtype, size, seq, is_fused):
    variant = variants(name)
    dim = variant.HEAD_DIM
    heads = size // (2 * seq * variant.ROTARY_DIM) + 1
    q, k = (draw(2, seq, n, dim, dtype=dtype).swapaxes(1, 2) for n in (heads, 1))
    norm = {
        "offset": mx.array([-5, 900]),
        "weights": (draw(dim, dtype=dtype), draw(dim, seed=1)),
    }
    wide = tuple(draw(2, seq, variant.ROTARY_DIM, dtype=dtype))
    with running("cpu", is_fused):
        for _ in range(1 + is_fused):
            check(variant, "cpu", "rope_qk", q, k, offset=900)
            check(variant, "cpu", "norm_rope_qk", q, k, **norm)
            for entry in ("rope_qk", "gradient"):
                check(variant, "cpu", entry, q, k, cos_sin=wide)


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["rope_qk", "norm_rope_qk", "gradient"])
def test_an_input_that_is_rotated_in_parts_and_too_long_to_keep_rows_for(
    variants, entry
):
    qk = draw(2, 2, 8200, 128, dtype=mx.bfloat16), draw(2, 1, 8200, 128)
    weights = (draw(128), None) if entry == "norm_rope_qk" else ()
    with running("cpu", is_fused=True):
        for offset in (9, 10, mx.array([5, -5])):
            check(variants("long"), "cpu", entry, *qk, offset=offset, weights=weights)


@pytest.mark.parametrize("width", [420, slow(1018), 1024])
def test_the_norm_keeps_its_bound_on_wide_heads(backend, variants, width):
    # Equal squares round the same way at each step, and small ones vanish beside a large.
    even = mx.broadcast_to(draw(1, 12, 1, 1), (1, 12, 1, width))
    spiked = mx.where(mx.arange(width) == 0, 1.0, 2.4e-4).reshape(1, 1, 1, -1)
    files = render(
        {"wide": {"head_dim": width, "max_len": 2}}, [backend] * (backend != "mlx")
    )
    with scratch_package(files) as load:
        check(
            load("wide"),
            backend,
            "norm_rope_qk",
            even,
            spiked,
            weights=(None, None),
            eps=0.0,
        )


@pytest.mark.parametrize(
    "shape", [(3, 16), (1, 16), (2, 3, 16), (2, 1, 16), (2, 2, 3, 1, 16)]
)
@pytest.mark.parametrize("name", ["plain", slow("woven"), slow("partial")])
def test_every_rank_with_every_way_to_give_positions(variants, backend, name, shape):
    batch, seq = shape[0] if len(shape) > 2 else 1, shape[-2]
    grid = mx.arange(batch * seq).reshape(batch, seq) * 37 - 50
    for where in (
        {"offset": -9},
        {"offset": mx.array(9)},
        {"offset": grid[:, 0]},
        {"positions": grid[0]},
        {"positions": grid},
        {"offset": grid[:1, 0]},
        {"positions": grid[:1]},
    ):
        check(variants(name), backend, "rope", draw(*shape), **where)


@pytest.mark.parametrize("seq", [1, 5])
@pytest.mark.parametrize("name", ["mrope", "mrope_woven"])
def test_sections(variants, backend, name, seq):
    positions = mx.arange(6 * seq).reshape(3, 2, seq) * 29
    x = draw(2, 3, seq, 16)
    check(variants(name), backend, "rope", x, positions=positions)
    check(variants(name), backend, "rope", x, positions=positions[1])
    check(variants(name), backend, "rope", x, positions=positions[:, :1])
    positions[2, 1, 0] = 2**24
    (y,) = check(variants(name), backend, "rope", x, positions=positions)
    assert mx.isnan(y[1, :, 0]).all()


def test_q_and_k_may_differ_in_rank_length_and_dtype(variants, backend):
    q, k = draw(2, 3, 4, 16, dtype=mx.float16), draw(2, 1, 16)
    check(variants("plain"), backend, "rope_qk", q, k, offset=mx.array([4, 8]))


def test_chunks_equal_one_shot(variants, backend):
    x, rope = draw(1, 2, 140, 16), variants("yarn").rope
    edges = [0, 1, 2, 130, 131, 140]
    chunks = [
        rope(x[:, :, a:b], a, backend=backend) for a, b in itertools.pairwise(edges)
    ]
    assert_close(mx.concatenate(chunks, 2), rope(x, backend=backend), 1e-6)


def test_inverse_undoes_the_attention_factor_too(variants, backend):
    x, rope = draw(2, 3, 16), variants("yarn").rope
    assert_close(
        rope(rope(x, 700, backend=backend), 700, inverse=True, backend=backend), x
    )


@pytest.mark.parametrize("name", ["partial", "ragged", "woven_partial"])
@pytest.mark.parametrize("seq", [1, 3])
def test_the_tail_keeps_its_bits(variants, backend, name, seq):
    variant = variants(name)
    odd = np.resize(
        np.array([0x7C01, 0xFE55, 0x8000, 1], np.uint16), (seq, variant.HEAD_DIM)
    )
    y = variant.rope(mx.array(odd).view(mx.float16), 5, backend=backend).view(mx.uint16)
    assert y[:, variant.ROTARY_DIM :].tolist() == odd[:, variant.ROTARY_DIM :].tolist()


@pytest.mark.parametrize(
    "shape", [(0, 16), (0, 2, 3, 16), (2, 0, 3, 16), (2, 2, 0, 16)]
)
def test_empty_inputs(variants, backend, shape):
    variant, empty, k, w = (
        variants("plain"),
        mx.zeros(shape, mx.float16),
        draw(2, 16),
        draw(16),
    )
    q_out, k_out = variant.rope_qk(empty, k, 3, backend=backend)
    assert (q_out.shape, q_out.dtype) == (shape, mx.float16)
    assert_close(k_out, variant.rope(k, 3, backend="mlx"))
    q_out, k_out = variant.norm_rope_qk(empty, k, w, w, 1e-5, 3, backend=backend)
    assert (q_out.shape, q_out.dtype) == (shape, mx.float16)
    assert_close(k_out, variant.rope(mx.fast.rms_norm(k, w, 1e-5), 3, backend="mlx"))


def test_a_norm_weight_may_be_none(variants, backend):
    x, variant = draw(2, 3, 16), variants("plain")
    y, _ = variant.norm_rope_qk(x, x, None, None, 1e-5, 4, backend=backend)
    assert_close(y, variant.rope(mx.fast.rms_norm(x, None, 1e-5), 4, backend="mlx"))


@pytest.mark.parametrize("seq", [1, 3])
def test_an_offset_that_changes_in_place(variants, backend, seq):
    x, offset = draw(2, 2, seq, 16), mx.array([1, 2])
    check(variants("plain"), backend, "rope", x, offset=offset)
    offset += 40
    check(variants("plain"), backend, "rope", x, offset=offset)


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [
        (mx.int32, -(2**24)),
        (mx.int32, 2**31 - 1),
        (mx.int32, -(2**31)),
        (mx.uint32, 2**32 - 1),
        (mx.int64, 2**32 + 5),
        (mx.int64, -(2**63)),
        (mx.uint64, 2**64 - 1),
    ],
    ids=str,
)
def test_bad_array_positions_give_nan_and_never_wrap(variants, backend, dtype, bad):
    x, rope = draw(2, 2, 16), variants("plain").rope
    where = mx.array(np.array([bad, 7], str(dtype).split(".")[-1]))
    by_offset = rope(x, where, backend=backend)
    assert mx.isnan(by_offset[0, 0]).all()
    assert bad == -(2**24) or mx.isnan(by_offset[0, 1]).all()
    assert_close(by_offset[1], rope(x[1], 7, backend="mlx"))
    assert (
        mx.isnan(rope(x, positions=where, backend=backend)).all(-1).tolist()
        == [[True, False]] * 2
    )


def test_any_thread_can_call(variants, backend):
    x, variant, results = draw(1, 2, 3, 16), variants("yarn"), []
    expected = np.array(variant.rope(x, 11, backend=backend))
    mx.eval(x)
    variant.rope(x, 11, backend=backend)  # Left unevaluated, to tempt a shared cache.

    def work():
        results.append(np.array(variant.rope(x, 11, backend=backend)))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(results, [expected] * 4)


def test_memory_does_not_grow_with_positions_lengths_or_batches(variants):
    rope, x = variants("long").rope, draw(1, 1, 8192, 128)
    with running("cpu", is_fused=True):
        mx.eval(x)
        before = mx.get_active_memory()
        for step in range(1, 300):
            batch = x[0, 0, :step, None]
            mx.eval(
                rope(x[:, :, :1], 400 * step), rope(x[:, :, :step], step), rope(batch)
            )
        mx.eval(rope(x))
        mx.synchronize()
    assert mx.get_active_memory() - before < 15e6


def test_a_short_lived_thread_is_given_no_second_stream(variants):
    # MLX numbers its streams in turn, and never ends the thread of one.
    def streams_made_by(work):
        def count():
            return int(re.findall(r"\d+", repr(mx.new_stream(mx.cpu)))[-1])

        before = count()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: mx.eval(work())).result()
        return count() - before

    x, rope_qk = draw(1, 8, 300, 128), variants("long").rope_qk
    with running("cpu"):
        ours = streams_made_by(lambda: rope_qk(x, x, backend="cpu"))
        assert ours == streams_made_by(lambda: x * 2)


@pytest.mark.parametrize("how", ["unfused", slow("replayed")])
def test_quick_float16_casts_give_mlxs_own_bits(variants, how):
    casts, wrap = variants("_cpu_loops"), (
        mx.compile if how == "replayed" else lambda f: f
    )
    with running("cpu", is_fused=how != "unfused"):
        every = mx.arange(2**16).astype(mx.uint16).view(mx.float16)
        wide = np.array(every.astype(mx.float32))
        np.testing.assert_array_equal(wrap(casts.widen)(every), wide)
        # Each float16, the ties between neighbours, and values on either side of both.
        finite = np.sort(wide[np.isfinite(wide)])
        ties = (finite[1:] + finite[:-1]) / 2
        beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        edges = [65519.9, 65520, -1e30, -1e-30]
        values = mx.array(
            np.concatenate([wide, ties, *beside, edges], dtype=np.float32)
        )
        narrowed = wrap(lambda x: casts.narrow(x, mx.float16))(values)
        got, expected = np.array(narrowed), np.array(values.astype(mx.float16))
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    assert (np.signbit(got) == np.signbit(expected))[numbers].all()
