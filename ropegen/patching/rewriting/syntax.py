"""Questions about expressions that the pass asks before it moves one."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import mlx.core as mx

from ropegen.patching.verdicts import LeftAlone

_ARRAY_METHODS = {"astype", "flatten", "reshape", "squeeze", "swapaxes", "transpose"}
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
    """What the names in one method stand for."""

    cls: type
    method: FunctionType
    tree: ast.FunctionDef

    def __post_init__(self) -> None:
        first = [*self.tree.args.posonlyargs, *self.tree.args.args][:1]
        stored = {
            node.id
            for node in ast.walk(self.tree)
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
        }
        self.self_name = next((a.arg for a in first if a.arg not in stored), None)
        code = self.method.__code__
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._taken = self._locals | names(self.tree)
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

    def reads_property(self, *nodes: ast.AST) -> bool:
        """Whether they run code of the block's, which may answer differently each time."""
        return any(
            hasattr(getattr(self.cls, n.attr, None), "__get__")
            for node in nodes
            for n in ast.walk(node)
            if isinstance(n, ast.Attribute) and names(n) == {self.self_name}
        )

    def global_value(self, node: ast.expr) -> Any:
        """The value of a global name, or of an attribute of one; else None."""
        match node:
            case ast.Name(name) if name not in self._locals:
                return self.method.__globals__.get(name)
            case ast.Attribute(owner, name):
                return getattr(self.global_value(owner), name, None)
        return None

    def array_step(self, node: ast.expr) -> tuple[str, ast.expr, list[ast.expr]] | None:
        """The name, array and other arguments of `x.step(...)` or `mx.step(x, ...)`."""
        match node:
            case ast.Call(ast.Attribute(owner, name), arguments, keywords):
                arguments = [*arguments, *(keyword.value for keyword in keywords)]
                if self.global_value(owner) is mx and arguments:
                    return name, arguments[0], arguments[1:]
                if name in _ARRAY_METHODS:
                    return name, owner, arguments
        return None

    def operand(self, node: ast.expr) -> ast.expr | None:
        """The one array that an index, an array method or a layer works on."""
        match node:
            case ast.Subscript(array, index) if is_plain(index):
                return array
            case ast.Call(layer, [array], []) if self.attribute(layer):
                return array
        step = self.array_step(node)
        return step[1] if step and is_plain(*step[2]) else None

    def chain(self, node: ast.expr | None) -> Iterator[ast.expr]:
        """An expression, its operand, that one's operand, and so on."""
        while node:
            yield node
            node = self.operand(node)

    def settled_value(self, node: ast.expr, block: Any) -> Any:
        """The value for `block` of a plain expression that uses no other name.

        Raises LookupError for any other expression.
        """
        if not is_plain(node) or not names(node) <= {self.self_name}:
            raise LookupError
        code = compile(ast.Expression(node), "<condition>", "eval")
        try:
            return eval(code, {str(self.self_name): block})
        except Exception as error:
            raise LookupError from error

    def may_hold(self, conditions: Conditions, block: Any) -> bool:
        """False if the block's own flags rule the conditions out."""
        for test, wanted in conditions:
            try:
                if bool(self.settled_value(test, block)) != wanted:
                    return False
            except LookupError:
                continue
        return True

    def fixed_arguments(
        self, block: Any, arguments: list[ast.expr], keywords: list[ast.keyword]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The values of arguments that are the same in every call."""
        try:
            rest = tuple(self.settled_value(argument, block) for argument in arguments)
            options = {str(k.arg): self.settled_value(k.value, block) for k in keywords}
            # A copy, and one that holds only literals.
            return ast.literal_eval(repr((rest, options)))  # type: ignore[no-any-return]
        except (LookupError, SyntaxError, ValueError):
            raise LeftAlone(
                "its other arguments may differ from call to call"
            ) from None
