"""Lets an int offset be traced as an array, so that one reading holds for every value."""

from typing import Any

import mlx.core as mx

from ropegen.patching.refusal import LeftAlone


class Offset(mx.array):
    """The offset plus `shift`. Code that branches on its value fails to trace."""

    shift = 0

    def __add__(self, other: Any) -> Any:
        total = super().__add__(other)
        if type(other) is int:
            total = Offset(total)
            total.shift = self.shift + other
        return total

    __radd__ = __iadd__ = __add__


def arange(*bounds: Any, **options: Any) -> mx.array:
    """`mx.arange`, which also takes `(offset, offset + length)`."""
    match bounds:
        case Offset() as start, Offset() as stop:
            return mx.add(mx.arange(stop.shift - start.shift, **options), start)
    return mx.arange(*bounds, **options)


def _as_int(builtin: Any) -> Any:
    def function(value: Any, question: Any, *default: Any) -> Any:
        if type(value) is Offset and builtin is getattr:
            raise LeftAlone("it looks into its offset")
        return builtin(0 if type(value) is Offset else value, question, *default)

    return function


# These would tell it from an int.
BUILTINS = {f.__name__: _as_int(f) for f in (getattr, hasattr, isinstance)}
