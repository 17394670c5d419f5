"""What the generated functions refuse."""

import mlx.core as mx
import numpy as np
import pytest
from support import assert_close, draw

X, TABLE = draw(2, 3, 4, 16), draw(4, 8)
NOT_PAIRS = [TABLE, draw(2, 4, 8), (), (TABLE,), (TABLE,) * 3, 5]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": draw(2, 4, 18)}, ValueError, r"16\).*18\)"),
        ({"x": draw(16)}, ValueError, "seq, 16"),
        ({"x": X.astype(mx.int32)}, ValueError, "float32.*int32"),
        ({"x": np.zeros((2, 16), np.float32)}, TypeError, "ndarray"),
        ({"offset": 1.0}, TypeError, "1.0"),
        ({"offset": True}, TypeError, "True"),
        ({"offset": None}, TypeError, "None"),
        ({"offset": mx.array(1.0)}, ValueError, "integers.*float32"),
        ({"offset": mx.array([True, False])}, ValueError, "integers.*bool"),
        ({"offset": mx.array([[1], [2]])}, ValueError, r"\(2, 1\)"),
        ({"offset": 2**24 - 3}, ValueError, "16777213 to 16777216.*< 16777216$"),
        ({"offset": -(2**24)}, ValueError, "< 16777216"),
        ({"offset": 2**64}, ValueError, "< 16777216"),
        ({"positions": mx.zeros(4, mx.bool_)}, ValueError, "integers.*bool"),
        ({"positions": mx.arange(3)}, ValueError, r"\(4,\) or \(1, 4\) or \(2, 4\)"),
        ({"cos_sin": (TABLE, TABLE[:1])}, ValueError, r"sin .*\(4, 8\), not \(1, 8\)"),
        ({"cos_sin": (TABLE[:3],) * 2}, ValueError, r"cos .*not \(3, 8\)"),
        ({"cos_sin": (draw(4, 12),) * 2}, ValueError, r"4, 8\).*16\), not \(4, 12"),
        ({"cos_sin": (draw(4, 16), TABLE)}, ValueError, r"sin .*\(4, 16\), not"),
        ({"positions": np.arange(4)}, TypeError, "ndarray"),
        ({"x": [[0.0] * 16]}, TypeError, "list"),
        ({"cos_sin": (draw(3, 4, 8),) * 2}, ValueError, r"not \(3, 4, 8\)"),
        ({"cos_sin": (TABLE.astype(mx.int32), TABLE)}, ValueError, "cos .*int32"),
        ({"cos_sin": (TABLE, None)}, TypeError, "sin .*NoneType"),
        *(({"cos_sin": bad}, TypeError, "a pair") for bad in NOT_PAIRS),
        *(
            ({"seq_axis": bad}, ValueError, f"seq_axis.*not {bad}")
            for bad in (-1, 3, 4, -5)
        ),
        ({"seq_axis": 1.0}, TypeError, "seq_axis.*1.0"),
        ({"positions": mx.zeros((3, 2, 4), mx.int32)}, ValueError, r"not \(3, 2, 4\)"),
        ({"positions": [0, 1, 2, 3]}, TypeError, "list"),
    ],
)
def test_bad_arguments(variants, backend, arguments, error, message):
    rope = variants("plain").rope
    # Sound calls come first, since a replay of theirs would skip the checks.
    for where in ({}, {"positions": mx.arange(4)}, {"cos_sin": (TABLE, TABLE)}):
        rope(X, **where, seq_axis=-2, backend=backend)
    with pytest.raises(error, match=message) as refusal:
        rope(**{"x": X, **arguments}, backend=backend)
    assert isinstance(refusal.value, variants("plain").ArgumentError)


def test_a_fault_of_ours_is_no_refusal(variants, monkeypatch):
    monkeypatch.setattr(mx, "concatenate", lambda *_: int("a fault"))
    with pytest.raises(ValueError, match="a fault") as caught:
        variants("plain").rope(X, backend="mlx")
    assert not isinstance(caught.value, variants("plain").ArgumentError)


def test_frequencies_that_depend_on_the_length_keep_their_limit(variants, backend):
    rope = variants("limited").rope
    for offset in (1021, -1024):
        with pytest.raises(ValueError, match=r"< 1024.*raise its max_len"):
            rope(X, offset, backend=backend)
    y = rope(X, mx.array([1021, -1025]), backend=backend)
    assert mx.isnan(y[:, 0]).all(-1).tolist() == [[0, 0, 0, 1], [1, 1, 0, 0]]


def test_k_is_checked_as_well_as_q(variants, backend):
    rope_qk = variants("plain").rope_qk
    rope_qk(X[:, :, :1], X[:, :, :1], 0, backend=backend)
    with pytest.raises(ValueError, match="limit"):
        rope_qk(X[:, :, :1], X, 2**24 - 2, backend=backend)
    with pytest.raises(ValueError, match="positions"):
        rope_qk(X, X[:, :, :1], positions=mx.arange(4), backend=backend)


@pytest.mark.parametrize(
    ("weight", "eps", "message"),
    [
        (draw(8), 1e-5, r"\(16,\), not \(8,\)"),
        (mx.arange(16), 1e-5, "int32"),
        (draw(16), -1.0, "eps"),
        (draw(16), float("nan"), "eps"),
    ],
)
def test_bad_norm_arguments(variants, backend, weight, eps, message):
    with pytest.raises(ValueError, match=message):
        variants("plain").norm_rope_qk(X, X, draw(16), weight, eps, backend=backend)


def test_an_unknown_backend(variants):
    with pytest.raises(ValueError, match=r"'metal'.*'vulkan'"):
        variants("plain").rope(X, backend="vulkan")


def test_a_numpy_integer_is_an_int(variants, backend):
    rope = variants("plain").rope
    assert_close(rope(X, np.int64(5), backend=backend), rope(X, 5, backend=backend), 0)
