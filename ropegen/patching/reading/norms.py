"""Lets an RMSNorm wait for the rotation that follows it."""

import ast
import contextlib
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.reading.written_norms import Deferred, Waiting, WrittenOut
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.source import build_method, method_tree
from ropegen.patching.syntax import Scope, load, quick_attribute, uses

# For a norm with no weight, which takes every width.
_ANY_WIDTH = 16
_handle = mx.array.__copy__


def defer_rms_norm(
    x: mx.array, weight: mx.array | None, eps: float, shift: float = 0.0
) -> Waiting:
    """`mx.fast.rms_norm(x, shift + weight, eps)`, left for later if it keeps x's dtype."""
    # With fewer axes, the transposes that may follow could move the last one.
    if x.ndim > 3:
        # Handles of their own, which no write in place can reach. No data is copied.
        if weight is None:
            return _handle(x), (None, (eps, shift))
        if weight.dtype == x.dtype or (
            x.dtype == mx.float32 and weight.itemsize == 2 and not shift
        ):
            return _handle(x), (_handle(weight), (eps, shift))
    return _normalised(x, weight, eps, shift), None


def finish_norm(x: mx.array, norm: Deferred) -> mx.array:
    return x if norm is None else _normalised(x, norm[0], *norm[1]).astype(x.dtype)


def _normalised(x: mx.array, weight: Any, eps: float, shift: float) -> mx.array:
    return mx.fast.rms_norm(x, shift + weight if shift else weight, eps)


@functools.cache
def waiting_form(cls: type, call: Any) -> Callable[[Module, mx.array], Waiting]:
    """What to call in place of a layer of this class and `__call__`, so that its norm may wait."""
    with contextlib.suppress(LeftAlone):
        if twin := type(call) is FunctionType and _with_last_step_deferred(cls, call):
            return twin
    return WrittenOut()


def is_norm(module: Module) -> bool:
    """Whether it can wait, as far as that shows before a call. No weight is evaluated."""
    form = waiting_form(type(module), type(module).__call__)
    if not isinstance(form, WrittenOut):
        return True
    weight = module.get("weight", mx.zeros(_ANY_WIDTH))
    x = mx.zeros((1, 1, 1, *weight.shape), weight.dtype)
    return weight.ndim == 1 and form.find(module, x) is not None


def _with_last_step_deferred(cls: type, call: FunctionType) -> FunctionType | None:
    """For a layer that ends in `return mx.fast.rms_norm(...)`. All its own code runs."""
    if "rms_norm" not in call.__code__.co_names:
        return None
    scope = Scope(call, tree := method_tree(call), cls)
    *earlier, last = tree.body
    match tree.args.args, last:
        case [_, ast.arg(x), *_], ast.Return(ast.Call() as norm):
            arguments = rms_norm_arguments(scope, norm)
            steps = (node for step in earlier for node in ast.walk(step))
            if (
                arguments
                and ast.unparse(arguments[0]) == x
                and not any(uses(node, x) for node in [*earlier, *arguments[1:]])
                and not any(isinstance(node, ast.Return) for node in steps)
            ):
                norm.func = load(name := scope.fresh("defer_rms_norm"))
                norm.args, norm.keywords = arguments, []
                return build_method(tree, call, {name: defer_rms_norm})
    return None


def rms_norm_arguments(scope: Scope, call: ast.Call) -> list[ast.expr] | None:
    """The arguments for `defer_rms_norm`, if this is a call of `mx.fast.rms_norm`."""
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    keywords = [keyword.arg for keyword in call.keywords]
    if (
        scope.value(call.func) is not mx.fast.rms_norm
        or keywords != ["x", "weight", "eps"][len(call.args) :]
        or len(arguments) != 3
    ):
        return None
    x, weight, eps = arguments
    match weight:
        case ast.BinOp(ast.Constant(1), ast.Add(), inner) | ast.BinOp(
            inner, ast.Add(), ast.Constant(1)
        ) if scope.attribute(inner):
            return [x, quick_attribute(scope, inner), eps, ast.Constant(1.0)]
    return [x, quick_attribute(scope, weight), eps]
