"""The generated functions under MLX's transforms."""

import mlx.core as mx
import pytest
from support import assert_close, draw

from ropegen.config.spec import Spec
from ropegen.verify.compare import generic_module
from ropegen.verify.oracle import Oracle

OFFSETS = mx.array([3, -2])


@pytest.fixture(params=["yarn", "woven", "partial"])
def pair(request, variants, backend):
    """A variant's functions beside their equals, written with the generic module."""
    variant = variants(request.param)
    generic = generic_module(Oracle(Spec(**variant.SPEC)))

    def normed(q, k, a, b, **where):
        return generic(
            mx.fast.rms_norm(q, a, 1e-3), mx.fast.rms_norm(k, b, 1e-3), **where
        )

    return {
        "rope": (
            lambda q, k, a, b, **at: variant.rope_qk(
                q * a, k * b, **at, backend=backend
            ),
            lambda q, k, a, b, **at: generic(q * a, k * b, **at),
        ),
        "norm": (
            lambda *xs, **at: variant.norm_rope_qk(*xs, 1e-3, **at, backend=backend),
            normed,
        ),
    }


def inputs(*mapped):
    shapes = [(2, 3, 4, 16), (2, 1, 4, 16), (16,), (16,)]
    return [draw(*mapped, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def loss_of(function):
    def loss(*arrays):
        q, k = function(*arrays, offset=OFFSETS)
        return mx.sin(q * k).sum()

    return loss


TRANSFORMS = {
    "grad": lambda f: mx.grad(loss_of(f), (0, 1, 2, 3))(*inputs()),
    "grad of q alone": lambda f: [mx.grad(lambda *xs: f(*xs)[0].sum())(*inputs())],
    "second grad": lambda f: [
        mx.grad(lambda *xs: mx.grad(loss_of(f))(*xs).sum())(*inputs())
    ],
    "checkpoint": lambda f: [mx.grad(mx.checkpoint(loss_of(f)))(*inputs())],
    "jvp": lambda f: mx.jvp(lambda *xs: f(*xs, offset=5), inputs(), inputs())[1],
    "jvp of k alone": lambda f: mx.jvp(
        lambda k: [mx.multiply(*f(inputs()[0], k, *inputs()[2:]))],
        inputs()[1:2],
        inputs()[1:2],
    )[1],
    "vmap": lambda f: mx.vmap(lambda *xs: f(*xs, offset=OFFSETS))(*inputs(3)),
    "vmap of q alone": lambda f: mx.vmap(lambda q: f(q, *inputs()[1:], offset=2), 2)(
        draw(2, 3, 5, 4, 16)
    ),
    "vmap to rank 2": lambda f: mx.vmap(lambda x: f(x, x, *inputs()[2:], offset=2))(
        draw(3, 4, 16)
    ),
    "vmap of offsets": lambda f: mx.vmap(lambda at: f(*inputs(), offset=at))(
        mx.array([1, 5, 9])
    ),
    "vmap of positions": lambda f: mx.vmap(lambda at, *xs: f(*xs, positions=at))(
        mx.arange(24).reshape(3, 2, 4), *inputs(3)
    ),
    "vmap of grad": lambda f: [mx.vmap(mx.grad(loss_of(f)))(*inputs(3))],
    "grad of vmap": lambda f: [
        mx.grad(lambda *xs: mx.vmap(loss_of(f))(*xs).sum())(*inputs(3))
    ],
}


@pytest.mark.parametrize("entry", ["rope", "norm"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_gives_the_references_result(pair, entry, transform):
    ours, reference = map(TRANSFORMS[transform], pair[entry])
    for got, expected in zip(ours, reference, strict=True):
        assert_close(got, expected, 2e-4)


@pytest.mark.parametrize("entry", ["rope", "norm"])
def test_compile_follows_an_offset_argument(pair, entry, backend):
    if backend != "mlx" and not getattr(mx, backend).is_available():
        pytest.skip("a compiled graph cannot call back into the host runner")
    ours, reference = pair[entry]
    compiled = mx.compile(lambda at, *xs: ours(*xs, offset=at))
    for offset in (OFFSETS, OFFSETS + 9, 4, 5):
        assert_close(
            compiled(offset, *inputs())[0], reference(*inputs(), offset=offset)[0], 2e-5
        )
    gradient = mx.compile(mx.grad(loss_of(ours)))(*inputs())
    assert_close(gradient, mx.grad(loss_of(reference))(*inputs()), 2e-4)
    assert_close(ours(*inputs(), offset=5)[0], reference(*inputs(), offset=5)[0], 2e-5)


@pytest.mark.parametrize("name", ["yarn", "woven", "partial", "long"])
def test_a_large_input_under_each_transform(variants, name):
    variant = variants(name)
    x = draw(2, 9000 // variant.HEAD_DIM, 8, variant.HEAD_DIM)
    generic = generic_module(Oracle(Spec(**variant.SPEC)))

    def results(rotate):
        gradient = mx.grad(lambda x: mx.sin(rotate(x)).sum())
        second = mx.grad(lambda x: gradient(x).sum())
        mapped = mx.vmap(gradient)(mx.stack([x, -x]))
        return [
            mx.compile(gradient)(x),
            second(x),
            mapped,
            *mx.jvp(rotate, [x], [x])[1],
        ]

    expected = results(lambda x: generic(x, x, offset=OFFSETS)[0])
    for got, want in zip(
        results(lambda x: variant.rope(x, OFFSETS, backend="mlx")),
        expected,
        strict=True,
    ):
        assert_close(got, want, 2e-5)


def test_transforms_are_told_from_plain_calls(variants):
    is_traced, seen = variants("_fusion").is_traced, []

    def watch(x):
        seen.append(is_traced([x], 0))
        return x.sum()

    for function in (watch, mx.grad(watch), mx.vmap(watch), mx.compile(watch), watch):
        function(draw(2, 1, 1, 1, 1, 1, 1))
    assert seen == [False, True, True, True, False]
