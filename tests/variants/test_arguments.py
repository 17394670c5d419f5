"""What the generated functions refuse."""

import mlx.core as mx
import numpy as np
import pytest
from support import assert_close, draw

X = draw(2, 3, 4, 16)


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
        ({"offset": 1021}, ValueError, "MAX_LEN = 1024.*max_len to 1025"),
        ({"offset": -1024}, ValueError, "MAX_LEN = 1024.*max_len to 1025"),
        ({"offset": 2**64}, ValueError, "MAX_LEN = 1024"),
        ({"positions": mx.zeros(4)}, ValueError, "integers.*float32"),
        ({"positions": mx.arange(3)}, ValueError, r"\(4,\) or \(2, 4\)"),
        ({"positions": mx.zeros((3, 2, 4), mx.int32)}, ValueError, r"not \(3, 2, 4\)"),
        ({"positions": [0, 1, 2, 3]}, TypeError, "list"),
    ],
)
def test_bad_arguments(variants, backend, arguments, error, message):
    with pytest.raises(error, match=message):
        variants("plain").rope(**{"x": X, **arguments}, backend=backend)


def test_k_is_checked_as_well_as_q(variants, backend):
    rope_qk = variants("plain").rope_qk
    with pytest.raises(ValueError, match="MAX_LEN"):
        rope_qk(X[:, :, :1], X, 1022, backend=backend)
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


def test_a_numpy_integer_is_an_int(variants):
    assert_close(
        variants("plain").rope(X, np.int64(5)), variants("plain").rope(X, 5), 0
    )
