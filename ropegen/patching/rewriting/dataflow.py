"""Finds the norms whose results reach a rotation and nothing else."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ropegen.patching.rewriting.sites import Site
from ropegen.patching.rewriting.syntax import (
    Conditions,
    Scope,
    assigned_name,
    bodies,
    names,
)

# With one of these, any statement may read any variable.
_INTROSPECTION = {"eval", "exec", "locals", "vars"}


@dataclass(eq=False)
class Move:
    """A norm that can wait: `name = transposes(call)`, in `body`."""

    # None for a bare `mx.fast.rms_norm`.
    module: str | None
    name: str
    call: ast.Call
    statement: ast.Assign
    body: list[ast.stmt]
    conditions: Conditions
    # Equal for two norms that one call can apply.
    kind: Any
    # Whether its input or weight might be written to while it waits.
    is_exposed: bool = False
    # The sites that take it, each with 0 for q or 1 for k.
    takers: list[tuple[Site, int]] = field(default_factory=list)
    # The branches that reach no site, each with the variable to normalise there.
    leftovers: list[tuple[list[ast.stmt], str]] = field(default_factory=list)


def find_moves(scope: Scope, sites: list[Site], norms: Mapping[str, Any]) -> list[Move]:
    """`norms` names the block's RMSNorms; those with equal values can share a call."""
    if names(scope.tree) & _INTROSPECTION:
        return []
    flow = _Flow(scope, sites, norms)
    conditions = {id(body): tests for body, tests in bodies(scope.tree.body)}
    moves = []
    for statement, body, rest in flow.outside_loops(scope.tree.body, []):
        move = flow.norm_in(statement, body, conditions[id(body)])
        if move and flow.carry(move, move.name, rest):
            moves.append(move)

    def has_partner(move: Move, site: Site, side: int) -> bool:
        ours, theirs = (
            [m for m in moves if (site, s) in m.takers] for s in (side, 1 - side)
        )
        return len(ours) == len(theirs) == 1 and ours[0].kind == theirs[0].kind

    while lone := [m for m in moves if not all(has_partner(m, *t) for t in m.takers)]:
        moves.remove(lone[0])
    return moves


class _Flow:
    def __init__(
        self, scope: Scope, sites: list[Site], norms: Mapping[str, Any]
    ) -> None:
        self._scope, self._norms = scope, norms
        self._sites: dict[ast.stmt, Site] = {site.statement: site for site in sites}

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
                    self._scope.global_value(manager) is mx.stream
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
    ) -> Move | None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                call = self._before_transposes(value)
                if not isinstance(call, ast.Call) or not call.args:
                    return None
                module = self._scope.attribute(call.func)
                keywords = {keyword.arg: keyword.value for keyword in call.keywords}
                if module and module in self._norms:
                    is_norm = len(call.args) == 1 and not keywords
                    kind = self._norms[module]
                else:
                    is_norm = self._scope.global_value(call.func) is mx.fast.rms_norm
                    is_norm &= keywords.keys() <= {"weight", "eps"}
                    kind = ast.dump(keywords.get("eps", call.args[-1]))
                if is_norm and not any(isinstance(a, ast.Starred) for a in call.args):
                    return Move(module, name, call, statement, body, conditions, kind)
        return None

    def carry(
        self, move: Move, name: str, rest: list[ast.stmt], end: int | None = None
    ) -> bool:
        """Follow `name` through `rest[:end]`. True if a site takes it."""
        for index, statement in enumerate(rest[:end]):
            after = rest[index + 1 :]
            if name not in self._scope.private:
                return False
            if not _uses(statement, name):
                move.is_exposed |= self._may_write(move, statement)
            elif site := self._sites.get(statement):
                if name not in site.arrays or name in names(*site.others):
                    return False
                move.is_exposed |= self._may_write(move, *site.others)
                move.takers.append((site, site.arrays.index(name)))
                return True
            elif isinstance(statement, ast.If) and not _uses(statement.test, name):
                move.is_exposed |= self._may_write(move, statement.test)
                others = []
                for branch in (statement.body, statement.orelse):
                    steps = [step for step, _ in self._in_order(branch)]
                    if not self.carry(move, name, steps + after, len(steps)):
                        others.append(branch)
                if len(others) == 1:
                    move.leftovers.append((others[0], name))
                return len(others) < 2
            elif target := self._transposed_into(statement, name):
                if target != name and name in names(*after):
                    return False
                name = target
            else:
                return False
        return False

    def _may_write(self, move: Move, *nodes: ast.AST) -> bool:
        """Whether they might change the norm's input or weight, under another name."""
        # A layer can reach only an input that some variable still holds.
        is_input_held = move.statement.value is move.call and not (
            self._scope.array_step(move.call.args[0])
        )

        def writes(node: ast.AST) -> bool:
            match node:
                case ast.AugAssign() | ast.Subscript(ctx=ast.Store()):
                    return True
                case ast.Call(function) if layer := self._scope.attribute(function):
                    return is_input_held and layer not in self._norms
                case ast.Call(function):
                    is_norm = self._scope.global_value(function) is mx.fast.rms_norm
                    return not (is_norm or self._scope.array_step(node))
            return False

        return any(writes(part) for node in nodes for part in ast.walk(node))

    def _transposed_into(self, statement: ast.stmt, name: str) -> str | None:
        if assigned := assigned_name(statement):
            source = self._before_transposes(assigned[1])
            if isinstance(source, ast.Name) and source.id == name:
                return assigned[0]
        return None

    def _before_transposes(self, node: ast.expr) -> ast.expr:
        """Strips the steps that leave the last of four axes where it is."""
        while step := self._scope.array_step(node):
            try:
                axes = [ast.literal_eval(argument) for argument in step[2]]
            except ValueError:
                break
            match step[0], axes:
                case "transpose", [_, _, _, 3 | -1] | [[_, _, _, 3 | -1]]:
                    node = step[1]
                case "swapaxes", [int(a), int(b)] if 3 not in (a % 4, b % 4):
                    node = step[1]
                case _:
                    break
        return node


def _uses(node: ast.AST, name: str) -> bool:
    """Whether it touches the variable for more than what a norm leaves as it is."""
    match node:
        case ast.Attribute(ast.Name(), "dtype" | "ndim" | "shape" | "size"):
            return False
        case ast.Name(found):
            return found == name
    return any(_uses(child, name) for child in ast.iter_child_nodes(node))
