"""Finds where a method rotates q and k, and makes that one statement."""

import ast
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import NamedTuple, cast

from ropegen.patching.rewriting.syntax import (
    Conditions,
    Scope,
    assign,
    assigned_name,
    bodies,
    is_plain,
    load,
    names,
    replace,
)


class Callee(NamedTuple):
    """`self.module(...)`, `self.module.function(...)` or a global `function(...)`."""

    module: str | None
    function: str | None

    def __str__(self) -> str:
        return ".".join(filter(None, self))


@dataclass(eq=False)
class Site:
    """The statement `q, k = callee(q, k, ...)`."""

    callee: Callee
    # Whether it stands for two calls, `callee(q, ...)` and `callee(k, ...)`.
    is_twice: bool
    arrays: tuple[str, str]
    call: ast.Call
    statement: ast.Assign
    conditions: Conditions
    # The variables that hold q's and k's deferred norms.
    norms: list[str | None] = field(default_factory=lambda: [None, None])

    @property
    def others(self) -> list[ast.expr]:
        return [*self.call.args[2:], *(keyword.value for keyword in self.call.keywords)]


def callee_of(node: ast.AST, scope: Scope) -> Callee | None:
    match node:
        case ast.Call(target) if module := scope.attribute(target):
            return Callee(module, None)
        case ast.Call(ast.Attribute(owner, name)) if module := scope.attribute(owner):
            return Callee(module, name)
        case ast.Call(ast.Name(name) as target):
            if isinstance(scope.global_value(target), FunctionType):
                return Callee(None, name)
    return None


def gather_sites(scope: Scope, rotates: Callable[[Callee, bool], bool]) -> list[Site]:
    """Gives each site a statement. `rotates` is asked about a callee and `is_twice`."""
    finder = _Finder(scope, rotates)
    for body, conditions in bodies(scope.tree.body):
        steps = [step for statement in body for step in finder.unnested(statement)]
        body[:] = finder.merged(steps, conditions)
    return finder.sites


def _split(statement: ast.stmt, scope: Scope) -> list[ast.stmt]:
    """`a, b = f(a), g(b)` or `a: T = f(a)` as plain assignments, where none can tell."""
    match statement:
        case ast.AnnAssign(ast.Name(name), _, ast.Call() as value):
            return [assign(name, value, statement)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            ids = [t.id for t in targets if isinstance(t, ast.Name)]
            if (
                len(ids) == len(targets) == len(values)
                and sum(isinstance(value, ast.Call) for value in values) > 1
                and not any(isinstance(value, ast.Starred) for value in values)
                and all(
                    name in scope.private and name not in names(*values[index + 1 :])
                    for index, name in enumerate(ids[:-1])
                )
            ):
                pairs = zip(ids, values, strict=True)
                return [assign(name, value, statement) for name, value in pairs]
    return [statement]


def _first_evaluated(node: ast.expr | None) -> Iterator[list[ast.expr]]:
    """The operands of an expression, from the first that runs code; then that one's."""
    while node:
        match node:
            case ast.Tuple(parts) | ast.List(parts):
                pass
            case ast.Call(function, parts) if is_plain(function):
                pass
            case ast.Call(ast.Attribute(owner)):
                parts = [owner]
            case _:
                return
        rest = list(
            itertools.dropwhile(lambda p: isinstance(p, ast.Name | ast.Constant), parts)
        )
        yield rest
        node = rest[0] if rest else None


class _Finder:
    def __init__(self, scope: Scope, rotates: Callable[[Callee, bool], bool]) -> None:
        self._scope, self._rotates = scope, rotates
        self.sites: list[Site] = []

    def unnested(self, statement: ast.stmt) -> list[ast.stmt]:
        """With a statement each for two rotations, as in `f(rope(q), rope(k), v)`."""
        steps = _split(statement, self._scope)
        if steps == [statement] and isinstance(statement, ast.Assign | ast.Return):
            for operands in _first_evaluated(statement.value):
                if len(operands) > 1 and all(map(self._rotation_in, operands[:2])):
                    for side, value in zip("qk", operands, strict=False):
                        name = self._scope.fresh(f"rotated_{side}")
                        steps.insert(-1, assign(name, value, statement))
                        replace(cast(ast.expr, statement.value), value, load(name))
                    break
        return steps

    def merged(
        self, body: list[ast.stmt], conditions: Conditions
    ) -> Iterator[ast.stmt]:
        while body:
            first = body.pop(0)
            if joint := self._joint(first, conditions):
                yield from joint
            elif body and (pair := self._pair(first, body[0], conditions)):
                del body[0]
                yield from pair
            else:
                yield first

    def _callee(self, node: ast.expr, is_twice: bool = True) -> Callee | None:
        callee = callee_of(node, self._scope)
        if not (
            callee and self._rotates(callee, is_twice) and isinstance(node, ast.Call)
        ):
            return None
        is_unpacking = any(isinstance(arg, ast.Starred) for arg in node.args)
        is_unpacking |= any(keyword.arg is None for keyword in node.keywords)
        return callee if node.args and not is_unpacking else None

    def _joint(self, statement: ast.stmt, conditions: Conditions) -> list[ast.stmt]:
        match statement:
            case ast.Assign(
                [ast.Tuple([ast.Name(a), ast.Name(b)])], ast.Call(_, [q, k, *_]) as call
            ) if a != b and (callee := self._callee(call, is_twice=False)):
                outputs = [(a, call, call), (b, call, call)]
                return self._site(callee, call, (q, k), outputs, conditions)
        return []

    def _pair(
        self, first: ast.stmt, second: ast.stmt, conditions: Conditions
    ) -> list[ast.stmt]:
        one, two = self._rotation(first), self._rotation(second)
        if not (one and two):
            return []
        (a, after_q, q_call), (b, _, k_call) = one, two
        callee, k = self._callee(q_call), k_call.args[0]
        shared = [*q_call.args[1:], *q_call.keywords]
        # k is now computed before q's rotation and what follows it, and the shared
        # arguments once, after k. So none of these may read or change another.
        steps = itertools.takewhile(
            lambda n: n is not q_call, self._scope.chain(after_q)
        )
        *k_steps, k_source = self._scope.chain(k)
        if not (
            callee
            and callee == self._callee(k_call)
            and (not callee.module or _is_offset(shared))
            and a != b
            and {a, b} <= self._scope.private
            and _same(shared, [*k_call.args[1:], *k_call.keywords])
            and is_plain(*shared, k_source)
            and not self._scope.reads_property(*shared)
            and a not in names(k, *shared)
            and b not in names(after_q)
            and not (self._has_layer(list(steps)) and self._has_layer(k_steps))
        ):
            return []
        q = q_call.args[0]
        call = ast.Call(q_call.func, [q, k, *q_call.args[1:]], q_call.keywords)
        return self._site(
            callee, ast.copy_location(call, q_call), (q, k), [one, two], conditions
        )

    def _has_layer(self, steps: list[ast.expr]) -> bool:
        """Layers may draw random numbers, so they keep their order."""
        return any(callee_of(step, self._scope) for step in steps)

    def _rotation(self, statement: ast.stmt) -> tuple[str, ast.expr, ast.Call] | None:
        """The target, value and rotation of `target = steps(rotation(...))`."""
        if (assigned := assigned_name(statement)) and (
            call := self._rotation_in(assigned[1])
        ):
            return *assigned, call
        return None

    def _rotation_in(self, value: ast.expr) -> ast.Call | None:
        steps = self._scope.chain(value)
        return next(
            (n for n in steps if isinstance(n, ast.Call) and self._callee(n)), None
        )

    def _site(
        self,
        callee: Callee,
        call: ast.Call,
        inputs: tuple[ast.expr, ast.expr],
        outputs: Sequence[tuple[str, ast.expr, ast.Call]],
        conditions: Conditions,
    ) -> list[ast.stmt]:
        before, after, arrays = [], [], []
        for given, (target, value, rotation) in zip(inputs, outputs, strict=True):
            is_in_place = isinstance(given, ast.Name) and given.id == target
            arrays.append(array := target if is_in_place else self._scope.fresh(target))
            if not is_in_place:
                before.append(assign(array, given, call))
            if not is_in_place or value is not rotation:
                after.append(
                    assign(target, replace(value, rotation, load(array)), call)
                )
        call.args[:2] = map(load, arrays)
        statement = assign(", ".join(arrays), call, call)
        is_twice = outputs[0][2] is not call
        pair = arrays[0], arrays[1]
        self.sites.append(Site(callee, is_twice, pair, call, statement, conditions))
        return [*before, statement, *after]


def _is_offset(arguments: Sequence[ast.AST]) -> bool:
    match arguments:
        case [] | [ast.expr()] | [ast.keyword("offset")]:
            return True
    return False


def _same(ours: list[ast.AST], theirs: list[ast.AST]) -> bool:
    return list(map(ast.dump, ours)) == list(map(ast.dump, theirs))
