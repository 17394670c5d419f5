"""Fuses elementwise code, and tells when a transform stops MLX from doing so."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import mlx.core as mx

from ._arguments import Arrays, Where

P = ParamSpec("P")
T = TypeVar("T")

# `ropegen verify` replaces this to run most of its cases unfused, since on a CPU each
# fused loop costs a C++ compile.
compile_graph: Callable[..., Any] = mx.compile


def replayed(function: Callable[P, T]) -> Callable[P, T]:
    """Compile for each shape: replaying a trace costs less than the Python that made it.

    MLX keeps every trace for ever, so this is only for calls that take few shapes.
    """
    return cast(Callable[P, T], compile_graph(function))


def fused(function: Callable[P, T]) -> Callable[P, T]:
    """Compile without shapes, so that one trace serves every length.

    Only for elementwise code: a slice would raise here, and `mx.take` would go wrong.
    """
    return cast(Callable[P, T], compile_graph(function, shapeless=True))


_clock = itertools.count()


@functools.partial(mx.compile, shapeless=True)
def _last_run(*arrays: mx.array) -> int:
    return next(_clock)


def is_traced(arrays: Arrays, where: Where) -> bool:
    """Whether a transform is recording any of these.

    A compiled function runs its Python body again only for a transform's arrays, or for
    a rank and dtype that it has not seen; asking twice rules out the latter.
    """
    if not isinstance(where, int):
        arrays = (*arrays, where)
    now = next(_clock)
    if _last_run(*arrays) < now:
        return False
    return bool(next(_clock) < _last_run(*arrays))
