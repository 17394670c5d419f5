"""Tells, from its source, that a function has no effect besides its result."""

import ast
import functools
from types import FunctionType, MethodType
from typing import Any

from ropegen.patching.reading.builtin import is_pure_builtin
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.source import method_tree
from ropegen.patching.syntax import Scope


def changes_nothing(callee: Any) -> bool:
    if type(callee) is MethodType:
        callee = callee.__func__
    elif issubclass(type(callee), dict):  # A layer.
        callee = type(callee).__call__
    return (
        _only_computes(callee)
        if type(callee) is FunctionType
        else is_pure_builtin(callee)
    )


@functools.cache
def _only_computes(function: FunctionType) -> bool:
    try:
        scope = Scope(function, method_tree(function))
    except LeftAlone:
        return False
    for node in ast.walk(scope.tree):
        match node:
            case ast.AugAssign() | ast.Global() | ast.Nonlocal() | ast.With():
                return False
            case ast.Attribute(ctx=context) | ast.Subscript(ctx=context):
                if not isinstance(context, ast.Load):
                    return False
            case ast.Call(target):
                if not (scope.array_step(node) or is_pure_builtin(scope.value(target))):
                    return False
    return True
