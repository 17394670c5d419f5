"""Turns a rotation that is written out inside a method into a helper of its own.

The method keeps all else: its caches, its checks and its look-ups in tables.
"""

import ast
import copy
import re
from typing import Any

from ropegen.patching.rewriting.candidates import HEADS_NAME
from ropegen.patching.syntax import Scope, assign, load, names, replace, stored, uses

_INPUT_NAME = re.compile(r"[xth]|tensor|inputs?|hidden_states")


# Each new helper, with the calls of it that the method now has.
Helpers = list[tuple[ast.FunctionDef, list[ast.Call]]]


def split_off_formulas(scope: Scope) -> Helpers:
    """Each `q = q * cos + rotate_half(q) * sin`. Those for q and for k share a helper."""
    helpers: dict[str, tuple[ast.FunctionDef, list[ast.Call]]] = {}
    for step in [node for node in ast.walk(scope.tree) if isinstance(node, ast.Assign)]:
        used = names(step.value) & scope.locals
        tables = sorted(name for name in used if re.search("cos|sin", name))
        heads = [name for name in used - {*tables} if HEADS_NAME.search(name)]
        if not (len(tables) == 2 == len(used) - 1 and heads and _multiplies(step)):
            continue
        formula, x = copy.deepcopy(step.value), "_heads"
        for node in ast.walk(formula):
            if isinstance(node, ast.Name) and node.id == heads[0]:
                node.id = x
        if (key := ast.dump(formula)) not in helpers:
            body: list[ast.stmt] = [ast.copy_location(ast.Return(formula), step)]
            helpers[key] = _define(scope, [x, *tables], body), []
        helper, calls = helpers[key]
        calls.append(ast.Call(load(helper.name), [*map(load, heads + tables)], []))
        step.value = calls[-1]
    return [*helpers.values()]


def _define(
    scope: Scope, parameters: list[str], body: list[ast.stmt]
) -> ast.FunctionDef:
    """It takes `self` first, like the method that it comes from."""
    header = ", ".join([str(scope.self_name), *parameters])
    helper: Any = ast.parse(f"def {scope.fresh('formula')}({header}): pass").body[0]
    helper.body = body
    return helper  # type: ignore[no-any-return]


def split_off_ending(scope: Scope) -> Helpers:
    """All of a RoPE module's method from where it first computes with its input."""
    body = scope.tree.body
    parameters = [a.arg for a in ast.walk(scope.tree.args) if isinstance(a, ast.arg)]
    inputs = [p for p in parameters if _INPUT_NAME.fullmatch(p) or HEADS_NAME.search(p)]
    views, heads, start = _leading_views(scope, inputs)
    kept, tail = [step for step in body[:start] if step not in views], body[start:]
    bound = {*parameters, *_surely_assigned(kept)}
    if not (
        any(uses(step, *heads) for step in tail)
        and any(map(_multiplies, tail))
        and isinstance(tail[-1], ast.Return)
        and names(*tail) & stored(*kept) <= bound
        and not {"super", "locals"} & names(*tail)
    ):
        return []
    tables = _cos_and_sin(scope, tail, bound - heads - stored(*tail))
    needed = names(*views, *tail) & (bound | stored(*tables)) - {scope.self_name}
    order = sorted(needed, key=lambda n: ([*inputs, n].index(n), n))
    helper = _define(scope, order, [*copy.deepcopy(views), *tail])
    call = ast.Call(load(helper.name), [*map(load, order)], [])
    if not names(*kept) & heads - {*inputs}:
        body[:start] = [step for step in body[:start] if not stored(step) & heads]
    body[-len(tail) :] = [*tables, ast.copy_location(ast.Return(call), tail[0])]
    return [(helper, [call])]


def _leading_views(
    scope: Scope, inputs: list[str]
) -> tuple[list[ast.stmt], set[str], int]:
    """Where the arithmetic starts, and the statements before it that only take views or
    sizes of the inputs. Also the variables that hold the inputs, or such views."""
    views: list[ast.stmt] = []
    heads, known = {*inputs}, {*inputs}
    for index, step in enumerate(scope.tree.body):
        if (
            isinstance(step, ast.Assign)
            and scope.is_pure(step.value)
            and set() < names(step.value) & scope.locals <= known
            and not (
                _multiplies(step) or stored(step) & names(*scope.tree.body[:index])
            )
            and not stored(step) & known
        ):
            views.append(step)
            known |= stored(step)
            heads |= stored(step) if uses(step.value, *heads) else set()
        elif uses(step, *heads) or stored(step) & known:
            return views, heads, index
    return views, heads, len(scope.tree.body)


def _multiplies(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Mult) for part in ast.walk(node))


def _surely_assigned(steps: list[ast.stmt]) -> set[str]:
    found = stored(*(step for step in steps if isinstance(step, ast.Assign)))
    for step in steps:
        if isinstance(step, ast.If):
            found |= _surely_assigned(step.body) & _surely_assigned(step.orelse)
    return found


def _cos_and_sin(
    scope: Scope, tail: list[ast.stmt], angles: set[str]
) -> list[ast.stmt]:
    """Takes `cos(angles)` out of the arithmetic, so that the tables become arguments."""
    steps: dict[str, ast.Assign] = {}
    for step in tail:
        if not (isinstance(step, ast.Assign | ast.Return) and step.value):
            break
        for node in list(ast.walk(step.value)):
            text = ast.unparse(node) if isinstance(node, ast.Call) else ""
            found = re.fullmatch(
                r"mx\.(?:cos|sin)\((\w+)\)|(\w+)\.(?:cos|sin)\(\)", text
            )
            if (
                found
                and (found[1] or found[2]) in angles
                and isinstance(node, ast.Call)
            ):
                if text not in steps:
                    steps[text] = assign(scope.fresh("table"), node, step)
                step.value = replace(step.value, node, load(*stored(steps[text])))
    return [*steps.values()]
