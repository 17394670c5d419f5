"""Questions about expressions that the pass asks before it moves one."""

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import mlx.core as mx

_ARRAY_STEPS = {
    *("astype", "contiguous", "expand_dims", "flatten", "moveaxis", "reshape", "split"),
    *("squeeze", "swapaxes", "transpose", "unflatten"),
}
_PLAIN_NODES = (
    *(ast.Name, ast.Attribute, ast.Constant, ast.Subscript, ast.Slice, ast.Tuple),
    *(ast.List, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.keyword, ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)

# The tests of the `if` statements around a statement, with the way that each must go.
Conditions = tuple[tuple[ast.expr, bool], ...]


def names(*nodes: ast.AST) -> set[str]:
    return {n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name)}


def is_plain(*nodes: ast.AST) -> bool:
    """With no call in it, so that evaluating it once does for twice."""
    return all(isinstance(n, _PLAIN_NODES) for node in nodes for n in ast.walk(node))


def stored(*nodes: ast.AST) -> set[str]:
    found = (n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name))
    return {name.id for name in found if not isinstance(name.ctx, ast.Load)}


def uses(node: ast.AST, *variables: str) -> bool:
    """Whether it touches one of these arrays for more than its shape and dtype."""
    match node:
        case ast.Attribute(ast.Name(), "dtype" | "ndim" | "shape" | "size"):
            return False
        case ast.Name(found):
            return found in variables
    return any(uses(child, *variables) for child in ast.iter_child_nodes(node))


def assigned_name(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    match statement:
        case ast.Assign([ast.Name(name)], value):
            return name, value
    return None


def assign(targets: str, value: ast.expr, at: ast.AST) -> ast.Assign:
    """`targets = value`, on the line of `at`, so that tracebacks point there."""
    statement: Any = ast.parse(f"{targets} = 0").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    statement.value = value
    assert isinstance(statement, ast.Assign)
    return statement


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def call(function: ast.expr, *arguments: ast.expr | str | None) -> ast.Call:
    """A str or None among the arguments is written as a constant."""
    nodes = [a if isinstance(a, ast.expr) else ast.Constant(a) for a in arguments]
    return ast.Call(function, nodes, [])


def operands(node: ast.Call) -> dict[Any, ast.expr]:
    """A call's arguments, by position or keyword."""
    return dict(enumerate(node.args)) | {k.arg: k.value for k in node.keywords}


def replace(tree: ast.expr, old: ast.expr, new: ast.expr) -> ast.expr:
    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return new if node is old else self.generic_visit(node)

    result = Replacer().visit(tree)
    assert isinstance(result, ast.expr)
    return result


def bodies(
    body: list[ast.stmt], conditions: Conditions = ()
) -> Iterator[tuple[list[ast.stmt], Conditions]]:
    """Each list of statements, but for inner functions and those that `except` guards."""
    yield body, conditions
    for statement in list(body):
        if isinstance(statement, ast.If):
            yield from bodies(statement.body, (*conditions, (statement.test, True)))
            yield from bodies(statement.orelse, (*conditions, (statement.test, False)))
        elif isinstance(statement, ast.For | ast.While | ast.With):
            yield from bodies(statement.body, conditions)
        elif isinstance(statement, ast.Try) and not statement.handlers:
            yield from bodies(statement.body, conditions)
            yield from bodies(statement.finalbody, conditions)


@dataclass
class Scope:
    """What the names in one function stand for. Only a method has a `cls` and a `self`."""

    function: FunctionType
    tree: ast.FunctionDef
    cls: type | None = None

    def __post_init__(self) -> None:
        bound = [
            node.arg if isinstance(node, ast.arg) else node.id
            for node in ast.walk(self.tree)
            if isinstance(node, ast.arg)
            or (isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load))
        ]
        first = [*self.tree.args.posonlyargs, *self.tree.args.args][: bool(self.cls)]
        self.self_name = next((a.arg for a in first if bound.count(a.arg) == 1), None)
        code = self.function.__code__
        self.locals = {*code.co_varnames, *code.co_cellvars}
        self._taken = self.locals | {*code.co_freevars} | names(self.tree)
        # Locals that no inner function can read.
        self.private = set(code.co_varnames) - set(code.co_cellvars)

    def fresh(self, name: str) -> str:
        name = f"_{name.lstrip('_')}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self.private.add(name)
        return name

    def attribute(self, node: ast.expr) -> str | None:
        """The `name` of `self.name`, if it belongs to the instance."""
        match node:
            case ast.Attribute(ast.Name(owner), name) if owner == self.self_name:
                is_own = not hasattr(self.cls, name) and not name.startswith("__")
                return name if is_own else None
        return None

    def value(self, node: ast.expr) -> Any:
        """What a global name, or an attribute of one or of the class, is now; else None."""
        match node:
            case ast.Name(name) if name == self.self_name:
                return self.cls
            case ast.Name(name) if name not in self.locals:
                return self.function.__globals__.get(name)
            case ast.Attribute(owner, name):
                found = self.value(owner)
                if isinstance(found, type | ModuleType):
                    return getattr(found, name, None)
        return None

    def array_step(self, node: ast.expr) -> tuple[str, ast.expr, list[ast.expr]] | None:
        """The name, array and other arguments of `x.step(...)` or `mx.step(x, ...)`."""
        match node:
            case ast.Call(ast.Attribute(owner, name), arguments, keywords):
                arguments = [*arguments, *(keyword.value for keyword in keywords)]
                if self.value(owner) is mx and name in _ARRAY_STEPS and arguments:
                    return name, arguments[0], arguments[1:]
                if name in _ARRAY_STEPS:
                    return name, owner, arguments
        return None

    def is_pure(self, node: ast.expr) -> bool:
        """Plain but for steps that reshape or cast, and so without effect on anything."""
        if step := self.array_step(node):
            return all(map(self.is_pure, [step[1], *step[2]]))
        parts = (n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr))
        return isinstance(node, _PLAIN_NODES) and all(map(self.is_pure, parts))

    def may_hold(self, conditions: Conditions, block: Any) -> bool:
        """False if the block's own flags rule the conditions out."""
        for test, wanted in conditions:
            reads = [n for n in ast.walk(test) if isinstance(n, ast.Attribute)]
            if is_plain(test) and names(test) == {self.self_name}:
                code = compile(ast.Expression(test), "<condition>", "eval")
                # An attribute may not be there before the first call.
                with contextlib.suppress(AttributeError, TypeError, ValueError):
                    if all(map(self.attribute, reads)) and wanted != bool(
                        eval(code, {str(self.self_name): block})
                    ):
                        return False
        return True


def quick_attribute(scope: Scope, node: ast.expr) -> ast.expr:
    """`self.name`, without `Module.__getattr__`, which runs only after a failed look-up."""
    if not (name := scope.attribute(node)):
        return node
    owner, key = load(str(scope.self_name)), ast.Constant(name)
    is_item = ast.Compare(key, [ast.In()], [owner])
    return ast.IfExp(is_item, ast.Subscript(owner, key, ast.Load()), node)
