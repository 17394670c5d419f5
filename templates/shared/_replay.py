"""Replays the graph of an earlier call, which skips all its Python and its checks."""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import mlx.core as mx

STAMP = ""

Inputs: TypeAlias = tuple[Any, ...]
Function: TypeAlias = Callable[[Inputs], Any]

_clock = itertools.count()
_last_run = mx.compile(lambda *_: next(_clock), shapeless=True)


def can_replay(*inputs: Any) -> bool:
    """False while a transform is recording one of `inputs`, or compiling is off.

    A compiled function then runs its Python at each call, and otherwise only once.
    """
    return bool(_last_run(*inputs) == _last_run(*inputs))


def replayed(quick: Function, full: Function) -> Function:
    """Replays `quick`, which no transform can follow, or else calls its equal `full`."""
    # While MLX traces, `choose` is given stand-ins, so it has to ask about these.
    real_inputs: Inputs = ()

    @mx.compile
    def choose(*inputs: Any) -> Any:
        return (quick if can_replay(*real_inputs) else full)(inputs)

    def replay(inputs: Inputs) -> Any:
        nonlocal real_inputs
        real_inputs = inputs
        try:
            return choose(*inputs)
        except ValueError:
            # MLX refuses a foreign object, such as NumPy's, before any check names it.
            if not all(x is None or isinstance(x, mx.array) for x in inputs):
                return full(inputs)
            raise
        finally:
            real_inputs = ()

    return replay
