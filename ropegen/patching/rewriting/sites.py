"""Gives each rotating call a statement of its own, and finds the two that form a pair."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ropegen.patching.rewriting.candidates import (
    HEADS_NAME,
    callee_name,
    launches_a_kernel,
)
from ropegen.patching.syntax import (
    Conditions,
    Scope,
    assign,
    assigned_name,
    bodies,
    is_plain,
    load,
    names,
    operands,
    replace,
    stored,
)


@dataclass(eq=False)
class Site:
    """A call that may rotate."""

    name: str
    call: ast.Call
    conditions: Conditions = ()
    # The variable that holds the deferred norm of each argument that has one.
    norms: dict[Any, str] = field(default_factory=dict)
    # The variable that was made for its result, if it stood inside an expression.
    temporary: str | None = None
    is_paired: bool = False
    # Whether it seems to be given both q and k.
    takes_both: bool = False
    launches_a_kernel: bool = False


@dataclass
class Pair:
    """`a = first(...)`, the statements `between`, and `b = second(...)`."""

    first: Site
    second: Site
    targets: tuple[str, str]
    # Where it ends in its body.
    end: int
    between: list[ast.stmt]
    # Statements from between that reshape `a`, and must now come last.
    after: list[ast.stmt]
    # The one argument in which the two calls differ.
    slot: Any
    # In `a = wrapper(first(...))`, that function.
    wrapper: ast.expr | None


def gather_sites(scope: Scope, calls: list[ast.Call]) -> dict[ast.expr, Site]:
    sites: dict[ast.expr, Site] = {c: Site(callee_name(scope, c), c) for c in calls}
    for site in sites.values():
        given = [names(argument) for argument in operands(site.call).values()]
        site.takes_both = sum(any(map(HEADS_NAME.search, n)) for n in given) > 1
        site.launches_a_kernel = launches_a_kernel(scope.value(site.call.func))
    for body, conditions in bodies(scope.tree.body):
        for statement in body:  # Inner bodies come later, and refine this.
            for call in sites.keys() & ast.walk(statement):
                sites[call].conditions = conditions
        steps = (step for statement in body for step in _split(statement, scope))
        body[:] = [s for step in steps for s in _unnested(step, scope, sites)]
    return sites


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


def _first_to_run(node: ast.expr | None) -> Iterator[ast.expr]:
    """An expression, the first of its operands that runs any code, that one's, and so on."""
    while node:
        yield node
        match node:
            case ast.Tuple(parts) | ast.List(parts):
                pass
            case ast.Call(function) if is_plain(function):
                parts = list(operands(node).values())
            case ast.Call(ast.Attribute(part)) | ast.Subscript(part) | ast.BinOp(part):
                parts = [part]
            case _:
                return
        node = next(
            (p for p in parts if not isinstance(p, ast.Name | ast.Constant)), None
        )


def _unnested(
    statement: ast.stmt, scope: Scope, sites: dict[ast.expr, Site]
) -> Iterator[ast.stmt]:
    """Moves out whatever runs first anyway: a rotation, or a norm that one is given."""

    def is_layer(node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and bool(
            scope.attribute(node.func) or scope.value(node.func) is mx.fast.rms_norm
        )

    while isinstance(statement, ast.Assign | ast.Return) and statement.value:
        whole, *parts = _first_to_run(statement.value)
        if whole in sites and any(map(is_layer, parts)):
            part, name = parts[0], scope.fresh("normed")
        elif inner := [part for part in parts if part in sites]:
            part, name = inner[0], scope.fresh("rotated")
            sites[part].temporary = name
        else:
            break
        replace(whole, part, load(name))
        yield from _unnested(assign(name, part, statement), scope, sites)
    yield statement


def find_pair(
    body: list[ast.stmt], start: int, scope: Scope, sites: dict[ast.expr, Site]
) -> Pair | None:
    """The first call waits for the second, and so must whatever uses its result."""
    if not ((head := assigned_name(body[start])) and (first := sites.get(head[1]))):
        return None
    target, wrapper, start = head[0], None, start + 1
    match body[start : start + 1]:
        case [ast.Assign([ast.Name(name)], ast.Call(function, [ast.Name(given)], []))]:
            is_array_step = scope.array_step(body[start].value)  # type: ignore[attr-defined]
            if (
                given == target == first.temporary
                and is_plain(function)
                and not is_array_step
            ):
                target, wrapper, start = name, function, start + 1
    waiting = {target}
    between: list[ast.stmt] = []
    after: list[ast.stmt] = []
    for end, statement in enumerate(body[start:], start + 1):
        if not (isinstance(statement, ast.Assign) and waiting <= scope.private):
            return None
        assigned = assigned_name(statement)
        if waiting & names(statement):
            if not (assigned and scope.is_pure(statement.value)):
                return None
            waiting.add(assigned[0])
            after.append(statement)
        elif after and (stored(statement) & names(*after) or not stored(statement)):
            return None
        elif second := sites.get(statement.value):
            ours, theirs = operands(first.call), operands(second.call)
            if not (assigned and first.name == second.name and [*ours] == [*theirs]):
                return None
            slots = [s for s in ours if ast.dump(ours[s]) != ast.dump(theirs[s])] or [0]
            targets = target, assigned[0]
            pair = Pair(first, second, targets, end, between, after, slots[0], wrapper)
            return pair if len(slots) == 1 else None
        else:
            between.append(statement)
    return None
