"""From a method to its syntax tree, and from a changed tree back to a method."""

import __future__

import ast
import copy
import functools
import linecache
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from ropegen.patching.refusal import LeftAlone

_FUTURE = __future__.annotations.compiler_flag

# Each function that was put on a class, with the one that it replaced.
_replaced: dict[Any, FunctionType] = {}


def install(cls: type, name: str, ours: Callable[..., Any]) -> None:
    _replaced[ours] = stock_function(vars(cls)[name])
    setattr(cls, name, ours)


def stock_function(function: Any) -> Any:
    """The model's own function, if this one has taken its place."""
    return _replaced.get(function, function)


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
    code = method.__code__
    file = _parse("".join(linecache.getlines(code.co_filename, method.__globals__)))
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
    return with_inner(compile(tree, like.co_filename, "exec", flags, dont_inherit=True))


def build_method(
    tree: ast.FunctionDef, original: FunctionType, helpers: Mapping[str, Any]
) -> FunctionType:
    """`tree` with the original's globals, closure and defaults, and with `helpers`."""
    old = original.__code__
    cells = dict(zip(old.co_freevars, original.__closure__ or (), strict=True))
    cells |= {name: CellType(helper) for name, helper in helpers.items()}
    # A class of the same name gives private names their prefix, and `super()` its cell.
    owner = ["_", *original.__qualname__.split(".")][-2].replace("<locals>", "_")
    outer: Any = ast.parse(f"def _({', '.join(cells)}):\n class C: pass").body[0]
    outer.body[0].name, outer.body[0].body = owner, [tree]
    if owner not in cells:
        outer.body.insert(0, ast.Global([owner]))
    code = next(c for c in _compiled([outer], old) if c.co_name == tree.name)
    closure = tuple(cells[name] for name in code.co_freevars)
    method = FunctionType(
        code, original.__globals__, None, original.__defaults__, closure
    )
    method.__kwdefaults__ = original.__kwdefaults__
    return method


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """Some code, and that of each function inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def mentions(code: CodeType) -> set[str]:
    """The globals, attributes and variables that some code names."""
    return {n for part in with_inner(code) for n in (*part.co_names, *part.co_varnames)}
