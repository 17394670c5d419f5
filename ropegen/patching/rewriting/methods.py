"""Rewrites a block's methods, and makes the class that has them."""

import ast
import contextlib
import difflib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from mlx.nn.layers.base import Module

from ropegen.patching.finding import methods
from ropegen.patching.rewriting.dataflow import Move, find_moves
from ropegen.patching.rewriting.sites import Callee, Site, gather_sites
from ropegen.patching.rewriting.source import build_method, method_tree
from ropegen.patching.rewriting.syntax import Scope, assign, load, replace
from ropegen.patching.runtime import calls, tables
from ropegen.patching.runtime.classes import Override, stand_in, subclass
from ropegen.patching.verdicts import LeftAlone


@dataclass(frozen=True)
class Plan:
    """What to rewrite. The result is right for any instance, since its calls check."""

    # Each as the name of its class and its own.
    methods: frozenset[tuple[str, str]]
    # Each with `Site.is_twice`.
    callees: frozenset[tuple[Callee, bool]]
    # Each RMSNorm's name, with its eps and weight offset.
    norms: frozenset[tuple[str, tuple[float, float]]]


@dataclass(frozen=True)
class Rewritten:
    method: FunctionType
    scope: Scope
    sites: list[Site]
    moves: list[Move]
    diff: str


def fused_class(stock: type, plan: Plan) -> type[Module]:
    return _fused_class(stock, plan, tuple(methods(stock)))


@functools.cache
def _fused_class(stock: type, plan: Plan, _methods: object) -> type[Module]:
    """A subclass for each class with a rewritten method, so that `super()` finds them."""
    members: dict[type, dict[str, Any]] = {stock: {}}
    for cls, name, rewritten in rewrites(stock, plan):
        members.setdefault(cls, {})[name] = Override(rewritten.method, cls, name)
    own = members.pop(stock)
    layers = [subclass((cls,), names) for cls, names in members.items()]
    return stand_in((stock, *layers), own, fused_class, stock, plan)


def rewrites(stock: type, plan: Plan) -> Iterator[tuple[type, str, Rewritten]]:
    for cls, name, method in methods(stock):
        if (cls.__qualname__, name) in plan.methods:
            # A model may be unpickled where the method has no source.
            with contextlib.suppress(LeftAlone):
                yield cls, name, _rewrite(stock, cls, method, plan)


@functools.cache
def _rewrite(stock: type, cls: type, method: FunctionType, plan: Plan) -> Rewritten:
    scope = Scope(stock, method, tree := method_tree(method))
    before = ast.unparse(tree)
    sites = gather_sites(scope, lambda *callee: callee in plan.callees)
    moves = find_moves(scope, sites, dict(plan.norms))
    writer = _Writer(scope)
    for move in reversed(moves):
        writer.defer(move)
    for site in sites:
        writer.fuse(site)
    title = f"{cls.__module__}.{cls.__qualname__}.{tree.name}"
    after = ast.unparse(ast.fix_missing_locations(tree))
    lines = difflib.unified_diff(
        before.splitlines(), after.splitlines(), title, f"{title} (fused)", lineterm=""
    )
    new = build_method(tree, cls, method, writer.helpers)
    return Rewritten(new, scope, sites, moves, "".join(f"{line}\n" for line in lines))


class _Writer:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._self = scope, load(str(scope.self_name))
        self.helpers: dict[str, Callable[..., Any]] = {}

    def _helper(self, function: Callable[..., Any]) -> ast.Name:
        known = (name for name, helper in self.helpers.items() if helper is function)
        name = next(known, None) or self._scope.fresh(function.__name__)
        self.helpers[name] = function
        return load(name)

    def defer(self, move: Move) -> None:
        call, statement = move.call, move.statement
        norm = self._scope.fresh(move.module or f"{move.name}_norm")
        if move.module:
            head = [self._self, ast.Constant(move.module)]
            call.func, call.args = self._helper(calls.defer_norm), [*head, *call.args]
        else:
            call.func = self._helper(calls.defer_rms_norm)
        steps = [assign(f"{move.name}, {norm}", call, statement)]
        if move.is_exposed:
            held: list[ast.expr] = [load(move.name), load(norm)]
            copies = ast.Call(self._helper(calls.snapshot), held, [])
            steps.append(assign(f"{move.name}, {norm}", copies, statement))
        if statement.value is not call:
            transposed = replace(statement.value, call, load(move.name))
            steps.append(assign(move.name, transposed, statement))
        at = move.body.index(statement)
        move.body[at : at + 1] = steps
        if move.conditions:
            tree = self._scope.tree
            start = ast.get_docstring(tree) is not None
            tree.body.insert(start, assign(norm, ast.Constant(None), tree.body[0]))
        for branch, name in move.leftovers:
            finish = self._helper(calls.finish_norm)
            value = ast.Call(finish, [load(name), load(norm)], [])
            branch.insert(0, assign(name, value, statement))
        for site, side in move.takers:
            site.norms[side] = norm

    def fuse(self, site: Site) -> None:
        call, (module, function) = site.call, site.callee
        helper: Callable[..., Any]
        head: list[ast.expr]
        if module and site.is_twice:
            helper, head = calls.rotate_twice, [self._self, ast.Constant(module)]
        elif module:
            helper = calls.rotate_pair
            head = [self._self, ast.Constant(module), ast.Constant(function)]
        elif site.is_twice:
            helper, head = tables.rotate_by_angles, [self._self, call.func]
        else:
            helper, head = tables.rotate_by_tables, [call.func]
        norms = [load(name) if name else ast.Constant(None) for name in site.norms]
        site.statement.value = ast.copy_location(
            ast.Call(
                self._helper(helper),
                [*head, *call.args[:2], *norms, *call.args[2:]],
                call.keywords,
            ),
            call,
        )
