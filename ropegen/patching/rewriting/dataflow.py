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
    # The sites that take it, each with 0 for q or 1 for k.
    takers: list[tuple[Site, int]] = field(default_factory=list)
    # The branches that reach no site, each with the variable to normalise there.
    leftovers: list[tuple[list[ast.stmt], str]] = field(default_factory=list)


def find_moves(scope: Scope, sites: list[Site], norms: Mapping[str, Any]) -> list[Move]:
    """`norms` names the block's RMSNorms; those with equal values can share a call."""
    if names(scope.tree) & _INTROSPECTION:
        return []
    flow = _Flow(scope, sites)
    conditions = {id(body): tests for body, tests in bodies(scope.tree.body)}
    moves = []
    for statement, body, rest in _straight_line(scope.tree.body, []):
        move = flow.norm_in(statement, body, conditions[id(body)], norms)
        if move and flow.carry(move, move.name, rest):
            moves.append(move)

    def has_partner(move: Move, site: Site, side: int) -> bool:
        ours, theirs = (
            [m for m in moves if (site, s) in m.takers] for s in (side, 1 - side)
        )
        kinds = [norms.get(m.module or "") for m in (*ours, *theirs)]
        return len(ours) == len(theirs) == 1 and kinds[0] == kinds[1]

    while lone := [m for m in moves if not all(has_partner(m, *t) for t in m.takers)]:
        moves.remove(lone[0])
    return moves


def _straight_line(
    body: list[ast.stmt], after: list[ast.stmt]
) -> Iterator[tuple[ast.stmt, list[ast.stmt], list[ast.stmt]]]:
    """Each statement outside any loop, with its body and with what runs after it."""
    for index, statement in enumerate(body):
        rest = body[index + 1 :] + after
        yield statement, body, rest
        if isinstance(statement, ast.If):
            yield from _straight_line(statement.body, rest)
            yield from _straight_line(statement.orelse, rest)


class _Flow:
    def __init__(self, scope: Scope, sites: list[Site]) -> None:
        self._scope = scope
        self._sites: dict[ast.stmt, Site] = {site.statement: site for site in sites}

    def norm_in(
        self,
        statement: ast.stmt,
        body: list[ast.stmt],
        conditions: Conditions,
        norms: Mapping[str, Any],
    ) -> Move | None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                call = self._before_transposes(value)
                if not isinstance(call, ast.Call) or not call.args:
                    return None
                module = self._scope.attribute(call.func)
                keywords = {keyword.arg for keyword in call.keywords}
                if module in norms:
                    is_norm = len(call.args) == 1 and not keywords
                else:
                    is_norm = self._scope.global_value(call.func) is mx.fast.rms_norm
                    is_norm &= keywords <= {"weight", "eps"}
                if is_norm and not any(isinstance(a, ast.Starred) for a in call.args):
                    return Move(module, name, call, statement, body, conditions)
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
                if _writes_in_place(statement):
                    return False
            elif site := self._sites.get(statement):
                if name not in site.arrays or name in names(*site.others):
                    return False
                move.takers.append((site, site.arrays.index(name)))
                return True
            elif isinstance(statement, ast.If) and not _uses(statement.test, name):
                branches = [statement.body, statement.orelse]
                others = [
                    b for b in branches if not self.carry(move, name, b + after, len(b))
                ]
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


def _writes_in_place(statement: ast.stmt) -> bool:
    """It might change the norm's input or weight, under another name."""
    return any(
        isinstance(node, ast.AugAssign)
        or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        for node in ast.walk(statement)
    )
