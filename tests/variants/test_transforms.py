"""The generated functions under MLX's transforms."""

import mlx.core as mx
import pytest
from support import assert_close, check, draw, is_emulated, running, slow

from ropegen.config.spec import Spec
from ropegen.verify.compare import generic_module
from ropegen.verify.oracle import Oracle

OFFSETS = mx.array([3, -2])


@pytest.fixture(params=["yarn", slow("woven"), slow("partial")])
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


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["rope", "norm"])
def test_compile_follows_an_offset_argument(pair, entry, backend):
    if is_emulated(backend):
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


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mlx", "cpu"])
@pytest.mark.parametrize("name", ["yarn", "woven", "partial", "long"])
def test_a_large_input_under_each_transform(variants, name, backend):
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
        results(lambda x: variant.rope(x, OFFSETS, backend=backend)),
        expected,
        strict=True,
    ):
        assert_close(got, want, 2e-5)


@pytest.mark.parametrize("backend", ["mlx", "cpu"])
def test_compile_takes_layers_that_share_their_positions(variants, backend):
    x, positions = draw(2, 2, 140, 16), mx.zeros((3, 2, 140), mx.int32)

    def layers(x, positions):
        for _ in range(2):
            x = variants("mrope").rope(x, positions=positions, backend=backend)
        return x

    # Merging their equal look-ups is the hard part, and needs no evaluation.
    assert mx.compile(layers)(x, positions).shape == x.shape


def test_vmap_over_the_offsets_of_a_long_table(variants, backend):
    x, offsets = draw(1, 1, 4, 128), mx.array([5, 90, 300, -70_000, 2**23])
    mapped = mx.vmap(lambda at: variants("long").rope(x, at, backend=backend))(offsets)
    for y, offset in zip(mapped, offsets, strict=True):
        assert_close(y, check(variants("long"), "mlx", "rope", x, offset=offset)[0])


def test_an_offset_that_is_computed_from_the_input(variants, backend):
    x, rope = draw(2, 3, 16), variants("plain").rope

    def loss(x):
        offset = (5 + x[:, 0, 0] * 0).astype(mx.int32)
        return mx.sin(rope(x, offset, backend=backend)).sum()

    expected = mx.grad(lambda x: mx.sin(rope(x, 5, backend="mlx")).sum())(x)
    assert_close(mx.grad(loss)(x), expected)
    assert_close(mx.jvp(loss, [x], [x])[1][0], (expected * x).sum(), 1e-5)


def test_a_replayed_call_still_has_its_rules(variants):
    x, rope = draw(2, 3, 1, 16), variants("yarn").rope
    with running("cpu", is_fused=True):
        mx.eval([rope(x, 7) for _ in range(3)])
        gradient = mx.grad(lambda x: (rope(x, 7) * x[0]).sum())(x)
        expected = mx.grad(lambda x: (rope(x, 7, backend="mlx") * x[0]).sum())(x)
        assert_close(gradient, expected)
        assert_close(rope(x, 8), rope(x, 8, backend="mlx"))


@pytest.mark.parametrize("name", ["yarn", "woven_partial", "mrope"])
def test_the_plain_form_can_be_exported(variants, name, tmp_path):
    variant, file = variants(name), str(tmp_path / "rope.mlxfn")
    x, weight = draw(2, 3, 4, variant.HEAD_DIM), draw(variant.HEAD_DIM)

    def function(x, offset):
        q, k = variant.norm_rope_qk(x, x, weight, None, 1e-5, offset, backend="mlx")
        return q, variant.shift(k, 5, backend="mlx")

    mx.export_function(file, function, x, OFFSETS)
    imported = mx.import_function(file)(x, OFFSETS + 5000)
    for got, expected in zip(imported, function(x, OFFSETS + 5000), strict=True):
        assert_close(got, expected)
