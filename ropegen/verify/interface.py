"""Checks what a variant says of itself, and what it must refuse."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from ropegen.config.scalings import Linear
from ropegen.config.schema import parse
from ropegen.config.spec import Spec
from ropegen.verify.compare import Mismatch
from ropegen.verify.oracle import Oracle


def check_interface(variant: Any, oracle: Oracle) -> None:
    spec = oracle.spec
    if not hasattr(variant, "ArgumentError"):
        raise Mismatch("it is from an earlier release; run `ropegen build`")
    if parse(Spec, variant.SPEC, "SPEC").to_table() != spec.to_table():
        raise Mismatch("SPEC is not the configuration")
    for key in ("head_dim", "rotary_dim", "max_len", "position_limit", "layout"):
        found, wanted = getattr(variant, key.upper()), getattr(spec, key)
        if found != wanted:
            raise Mismatch(f"{key.upper()} is {found!r}, not {wanted!r}")
    x = mx.ones((2, spec.head_dim))
    for offset in (spec.position_limit - 1, -spec.position_limit):
        with _refusing(f"offset {offset}, which passes the limit"):
            variant.rope(x, offset, backend="mlx")
    _check_constructors(variant, oracle)
    _check_loading(variant.RotaryEmbedding, oracle)


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    with contextlib.suppress(ValueError):
        yield
        raise Mismatch(f"it does not refuse {what}")


def _check_constructors(variant: Any, oracle: Oracle) -> None:
    """Each takes the variant's own settings, and no others."""
    spec = oracle.spec
    base = spec.base if spec.inv_freq is None else None
    scale = 1 / spec.scaling.factor if isinstance(spec.scaling, Linear) else 1
    settings = spec.rotary_dim, spec.layout == "interleaved", base, scale
    module = variant.RoPE(*settings)
    if (module.dims, module.traditional, module.base, module.scale) != settings:
        raise Mismatch("RoPE's attributes are not the configuration's")
    with _refusing("another scale"):
        variant.RoPE(scale=1.001 * scale)
    variant.RotaryEmbedding(
        spec.head_dim,
        attention_factor=oracle.attention_factor,
        pair_axes=oracle.pair_axes,
    )


def _check_loading(embedding: Callable[[], Any], oracle: Oracle) -> None:
    """A cast changes nothing, and other frequencies never give numbers."""
    own = mx.array(oracle.inv_freq)
    if not mx.allclose(embedding().inv_freq, own, rtol=1e-6, atol=1e-37):
        raise Mismatch("inv_freq is not the configuration's")
    x = mx.arange(1.0, 1 + oracle.spec.head_dim)[None]

    def rotate(inv_freq: mx.array) -> mx.array:
        module = embedding()
        module.inv_freq = inv_freq
        module.set_dtype(mx.float16)
        return mx.stack(module(x, -x, backend="mlx"))

    other = own + 1e-3 * (mx.arange(len(own)) == 0) * (1 + own.abs())
    with _refusing("other frequencies"):
        rotate(other)
    # A transform hides the values, so the module can only answer with NaN.
    kept, spoiled = mx.vmap(rotate)(mx.stack([own, other]))
    cast = rotate(embedding().inv_freq.astype(mx.bfloat16))
    if not (mx.array_equal(kept, cast) and mx.isnan(spoiled).all()):
        raise Mismatch("RotaryEmbedding mistakes the frequencies that it is given")
