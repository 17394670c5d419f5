"""Finds the layers whose results reach a rotation and nothing else: those may be norms."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ropegen.patching.reading.norms import rms_norm_arguments
from ropegen.patching.rewriting.sites import Site
from ropegen.patching.syntax import (
    Conditions,
    Scope,
    assigned_name,
    bodies,
    is_plain,
    names,
    operands,
    stored,
    uses,
)

# With one of these, any statement may read any variable.
_INTROSPECTION = {"eval", "exec", "locals", "vars"}


@dataclass(eq=False)
class Norm:
    """A step that can wait: `variable = transposes(call)`, in `body`."""

    # The block's layer; None for a bare `mx.fast.rms_norm`.
    layer: str | None
    # For the function that defers it: the input, then any dtypes or the norm's own.
    arguments: list[ast.expr]
    variable: str
    call: ast.expr
    statement: ast.Assign
    body: list[ast.stmt]
    conditions: Conditions
    # The sites that take it, each with the position or keyword of the argument.
    takers: list[tuple[Site, Any]] = field(default_factory=list)
    # The branches that reach no site, each with the variable to normalise there.
    leftovers: list[tuple[list[ast.stmt], str]] = field(default_factory=list)


def find_norms(scope: Scope, sites: dict[ast.expr, Site]) -> list[Norm]:
    if names(scope.tree) & _INTROSPECTION:
        return []
    flow = _Flow(scope, sites)
    conditions = {id(body): tests for body, tests in bodies(scope.tree.body)}
    norms = []
    for statement, body, rest in flow.outside_loops(scope.tree.body, []):
        norm = flow.norm_in(statement, body, conditions[id(body)])
        if norm and flow.carry(norm, norm.variable, rest):
            norms.append(norm)
    # An argument has one variable for its norm, so two branches cannot both fill it.
    takers = [taker for norm in norms for taker in norm.takers]
    return [n for n in norms if all(takers.count(taker) == 1 for taker in n.takers)]


class _Flow:
    def __init__(self, scope: Scope, sites: dict[ast.expr, Site]) -> None:
        self._scope, self._sites = scope, sites

    def outside_loops(
        self, body: list[ast.stmt], after: list[ast.stmt]
    ) -> Iterator[tuple[ast.stmt, list[ast.stmt], list[ast.stmt]]]:
        """Each statement that runs once, with its body and with what runs after it."""
        steps = list(self._in_order(body))
        for index, (statement, owner) in enumerate(steps):
            rest = [later for later, _ in steps[index + 1 :]] + after
            yield statement, owner, rest
            if isinstance(statement, ast.If):
                yield from self.outside_loops(statement.body, rest)
                yield from self.outside_loops(statement.orelse, rest)

    def _in_order(
        self, body: list[ast.stmt]
    ) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
        """Each statement and its body, seen through blocks that catch no exception."""
        for statement in body:
            match statement:
                case ast.With([ast.withitem(ast.Call(manager), None)], inner) if (
                    self._scope.value(manager) is mx.stream
                ):
                    yield from self._in_order(inner)
                case ast.Try(inner, [], [], last) if names(*inner) & names(*last) <= {
                    self._scope.self_name
                }:
                    yield from self._in_order(inner)
                    yield from self._in_order(last)
                case _:
                    yield statement, body

    def norm_in(
        self, statement: ast.stmt, body: list[ast.stmt], conditions: Conditions
    ) -> Norm | None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                call = self._before_transposes(value)
                if found := self._layer_and_arguments(call):
                    return Norm(*found, name, call, statement, body, conditions)
        return None

    def _layer_and_arguments(
        self, node: ast.expr
    ) -> tuple[str | None, list[ast.expr]] | None:
        if not isinstance(node, ast.Call) or node in self._sites:
            return None
        match node:
            case ast.Call(target, [x], []) if layer := self._scope.attribute(target):
                return None if isinstance(x, ast.Starred) else (layer, [x])
            case ast.Call(
                ast.Attribute(ast.Call(target, [x], []), "astype"), [outer], []
            ):
                layer, cast = self._scope.attribute(target), self._scope.array_step(x)
                match cast:
                    case "astype", source, [inner] if layer and is_plain(outer):
                        return layer, [source, inner, outer]
        arguments = rms_norm_arguments(self._scope, node)
        return (None, arguments) if arguments else None

    def carry(
        self, norm: Norm, name: str, rest: list[ast.stmt], end: int | None = None
    ) -> bool:
        """Follow `name` through `rest[:end]`. True if a site takes it."""
        for index, statement in enumerate(rest[:end]):
            after = rest[index + 1 :]
            if name not in self._scope.private:
                return False
            if not uses(statement, name):
                continue
            if site := self._sites.get(getattr(statement, "value", None)):  # type: ignore[arg-type]
                slot = _only_use(site.call, name)
                is_last_use = name in stored(statement) or _is_dead(name, after)
                if slot is None or not (
                    is_last_use or isinstance(statement, ast.Return)
                ):
                    return False
                norm.takers.append((site, slot))
                return True
            if isinstance(statement, ast.If) and not uses(statement.test, name):
                others = []
                for branch in (statement.body, statement.orelse):
                    steps = [step for step, _ in self._in_order(branch)]
                    if not self.carry(norm, name, steps + after, len(steps)):
                        others.append(branch)
                if len(others) == 1:
                    norm.leftovers.append((others[0], name))
                return len(others) < 2
            target = self._transposed_into(statement, name)
            if not target or not (target == name or _is_dead(name, after)):
                return False
            name = target
        return False

    def _transposed_into(self, statement: ast.stmt, name: str) -> str | None:
        if assigned := assigned_name(statement):
            source = self._before_transposes(assigned[1])
            if isinstance(source, ast.Name) and source.id == name:
                return assigned[0]
        return None

    def _before_transposes(self, node: ast.expr) -> ast.expr:
        """Strips the steps that leave the last of four or more axes where it is."""
        while step := self._scope.array_step(node):
            try:
                axes = [ast.literal_eval(argument) for argument in step[2]]
            except ValueError:
                break
            match step[0], axes:
                case "transpose", [_, _, _, 3 | -1] | [[_, _, _, 3 | -1]]:
                    node = step[1]
                case "swapaxes", [int(a), int(b)] if {a, b} <= {-4, -3, -2, 0, 1, 2}:
                    node = step[1]
                case _:
                    break
        return node


def _only_use(call: ast.Call, name: str) -> Any:
    """The position or keyword of the argument `name`, if the call has no other use for it."""
    slots = [slot for slot, value in operands(call).items() if uses(value, name)]
    if len(slots) != 1 or uses(call.func, name):
        return None
    before = call.args[: slots[0]] if isinstance(slots[0], int) else []
    is_placed = not any(isinstance(argument, ast.Starred) for argument in before)
    return (
        slots[0]
        if is_placed and isinstance(operands(call)[slots[0]], ast.Name)
        else None
    )


def _is_dead(name: str, statements: list[ast.stmt]) -> bool:
    """Whether they never read the value that the variable has now."""
    for statement in statements:
        if uses(statement, name):
            return (
                isinstance(statement, ast.Assign)
                and not uses(statement.value, name)
                and all(
                    name in stored(t) or not uses(t, name) for t in statement.targets
                )
            )
    return True
