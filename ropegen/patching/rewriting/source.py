"""From a method to its syntax tree, and from a changed tree back to a method."""

import __future__

import ast
import copy
import functools
import linecache
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from ropegen.patching.verdicts import LeftAlone

_FUTURE = __future__.annotations.compiler_flag


def file_tree(function: FunctionType) -> ast.Module:
    """The file that defines a function, as it is now; empty if there is none."""
    lines = linecache.getlines(function.__code__.co_filename, function.__globals__)
    return _parse("".join(lines))


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


def method_tree(method: FunctionType) -> ast.FunctionDef:
    """A fresh tree, shown to be that of the code that runs."""
    if hasattr(method, "__wrapped__"):
        raise LeftAlone(f"{method.__name__} has a decorator")
    return copy.deepcopy(_shared_tree(method))


@functools.cache
def _shared_tree(method: FunctionType) -> ast.FunctionDef:
    code, file = method.__code__, file_tree(method)
    found = [
        (statement, node)
        for statement in file.body
        if statement.end_lineno and statement.end_lineno >= code.co_firstlineno
        for node in (
            ast.walk(statement) if _starts(statement) <= code.co_firstlineno else ()
        )
        if isinstance(node, ast.FunctionDef) and _starts(node) == code.co_firstlineno
    ]
    if not found:
        raise LeftAlone(f"{method.__name__} has no source")
    statement, node = found[0]
    # A notebook compiles each statement apart, which gives other instructions.
    if not any(code in _compiled(body, code) for body in (file.body, [statement])):
        raise LeftAlone(f"the source of {method.__name__} is not the code that runs")
    return node


def _starts(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _compiled(body: list[ast.stmt], like: CodeType) -> Iterator[CodeType]:
    """Every code object in some statements. None of them is run."""
    tree = ast.fix_missing_locations(ast.Module(body, []))
    flags = like.co_flags & _FUTURE
    pending = [compile(tree, like.co_filename, "exec", flags, dont_inherit=True)]
    while pending:
        yield (code := pending.pop(0))
        pending += [inner for inner in code.co_consts if isinstance(inner, CodeType)]


def build_method(
    tree: ast.FunctionDef, cls: type, original: FunctionType, helpers: Mapping[str, Any]
) -> FunctionType:
    """`tree` with the original's globals, closure and defaults, and with `helpers`."""
    old = original.__code__
    cells = dict(zip(old.co_freevars, original.__closure__ or (), strict=True))
    cells |= {name: CellType(helper) for name, helper in helpers.items()}
    # The class gives private names their prefix, and `super()` its cell.
    outer: Any = ast.parse(f"def _({', '.join(cells)}):\n class C: pass").body[0]
    outer.body[0].name, outer.body[0].body = cls.__name__, [tree]
    if cls.__name__ not in cells:
        outer.body.insert(0, ast.Global([cls.__name__]))
    code = next(c for c in _compiled([outer], old) if c.co_name == tree.name)
    closure = tuple(cells[name] for name in code.co_freevars)
    method = FunctionType(
        code, original.__globals__, None, original.__defaults__, closure
    )
    method.__kwdefaults__ = original.__kwdefaults__
    functools.update_wrapper(method, original)
    return method
