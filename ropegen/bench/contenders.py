"""ropegen and its peers, each as a function of `(q, k, where)`."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from ropegen.bench.matrix import Cell
from ropegen.verify.case import EPS
from ropegen.verify.compare import generic_module
from ropegen.verify.oracle import Oracle

OURS, FAST, GENERIC, FLOOR = "ropegen", "mx.fast.rope", "generic", "floor"

Where: TypeAlias = int | mx.array
Call: TypeAlias = Callable[[mx.array, mx.array, Where], Sequence[mx.array]]
Single: TypeAlias = Callable[[mx.array, Where], mx.array]


def contenders(
    cell: Cell, variant: Any, oracle: Oracle, weight: mx.array
) -> dict[str, Call]:
    """Everything that is timed for one cell. `where` is an offset or positions."""
    keyword = "positions" if cell.workload.where == "positions" else "offset"
    calls = {OURS: _ours(cell.entry, variant, keyword, weight)}
    count = 1 if cell.entry == "rope" else 2
    for name, peer in _peers(oracle, keyword, count).items():
        peer = normed(peer, weight) if cell.entry == "norm_rope_qk" else peer
        calls[name] = _backward(peer) if cell.entry == "backward" else peer
        if name in (FAST, GENERIC):
            offset_moves = cell.workload.where == "moving offset"
            calls[f"{name}, compiled"] = _compiled(calls[name], offset_moves)
    two = mx.array(2, weight.dtype)
    calls[FLOOR] = lambda q, k, _: [x * two for x in (q, k)[:count]]
    return calls


def _ours(entry: str, variant: Any, keyword: str, weight: mx.array) -> Call:
    rope, embedding = variant.RoPE(), variant.RotaryEmbedding()
    calls: dict[str, Call] = {
        "rope": lambda q, k, at: [variant.rope(q, **{keyword: at})],
        "rope_qk": lambda q, k, at: variant.rope_qk(q, k, **{keyword: at}),
        "RoPE": lambda q, k, at: [rope(q, **{keyword: at}), rope(k, **{keyword: at})],
        "RotaryEmbedding": lambda q, k, at: embedding(q, k, **{keyword: at}),
        "norm_rope_qk": lambda q, k, at: variant.norm_rope_qk(
            q, k, weight, weight, EPS, **{keyword: at}
        ),
    }
    return _backward(calls["rope_qk"]) if entry == "backward" else calls[entry]


def _peers(oracle: Oracle, keyword: str, count: int) -> dict[str, Call]:
    """With a `count` of 1, each rotates q alone."""

    def per_array(rope: Single) -> Call:
        rope = _token_by_token(rope) if keyword == "positions" else rope
        return lambda q, k, at: [rope(x, at) for x in (q, k)[:count]]

    generic: Any = generic_module(oracle)
    peers: dict[str, Call] = {
        FAST: per_array(fast_rope(oracle)),
        GENERIC: lambda q, k, at: generic(q, k, **{keyword: at})[:count],
    }
    if module := _mlx_lm_module(oracle):
        peers["mlx-lm"] = per_array(module)
    return peers


def fast_rope(oracle: Oracle) -> Single:
    spec, factor = oracle.spec, oracle.attention_factor
    options: dict[str, Any] = {
        "traditional": spec.layout == "interleaved",
        "scale": 1.0,
    }
    if spec.scaling is None and spec.inv_freq is None:
        options["base"] = spec.base
    else:
        with np.errstate(divide="ignore"):
            options |= {"base": None, "freqs": mx.array(1 / oracle.inv_freq)}

    def rope(x: mx.array, offset: Where) -> mx.array:
        if factor != 1 and spec.rotary_dim == spec.head_dim:
            x = x * factor
        elif factor != 1:
            x = x.at[..., : spec.rotary_dim].multiply(factor)
        return mx.fast.rope(x, spec.rotary_dim, offset=offset, **options)

    return rope


def _mlx_lm_module(oracle: Oracle) -> Single | None:
    """mlx-lm's module, for the scalings where it has one with fixed frequencies."""
    spec = oracle.spec
    kind = spec.scaling and spec.scaling.rope_type
    if kind in (None, "dynamic") or not importlib.util.find_spec("mlx_lm"):
        return None
    from mlx_lm.models.rope_utils import initialize_rope

    scaling = {"factor": 1.0, **spec.to_table()["scaling"]}
    traditional = spec.layout == "interleaved"
    module = initialize_rope(
        spec.rotary_dim, spec.base, traditional, scaling, spec.max_len
    )
    mx.eval(module.state)
    return lambda x, offset: module(x, offset=offset)


def _token_by_token(rope: Single) -> Single:
    """Serve positions with offsets alone, by making each token a row of the batch."""

    def at_positions(x: mx.array, positions: Any) -> mx.array:
        batch, heads, seq, dim = x.shape
        rows = rope(x.swapaxes(1, 2).reshape(-1, heads, 1, dim), positions.reshape(-1))
        return rows.reshape(batch, seq, heads, dim).swapaxes(1, 2)

    return at_positions


def normed(call: Call, weight: mx.array) -> Call:
    def norm(x: mx.array) -> mx.array:
        # Before the transpose, as models do it.
        return mx.fast.rms_norm(x.swapaxes(1, 2), weight, EPS).swapaxes(1, 2)

    return lambda q, k, at: call(norm(q), norm(k), at)


def _backward(call: Call) -> Call:
    def gradients(q: mx.array, k: mx.array, at: Where) -> Sequence[mx.array]:
        def forward(q: mx.array, k: mx.array) -> list[mx.array]:
            return [y.astype(q.dtype) for y in call(q, k, at)]

        return mx.vjp(forward, [q, k], [q, k])[1]

    return gradients


def _compiled(call: Call, offset_moves: bool) -> Call:
    compiled = mx.compile(call)
    # An int argument would be traced again for each value.
    return (lambda q, k, at: compiled(q, k, mx.array(at))) if offset_moves else compiled
