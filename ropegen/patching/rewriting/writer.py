"""Writes the calls of `calls` and `rope_calls` into a function's tree."""

import ast
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ropegen.patching import calls, rope_calls
from ropegen.patching.reading.effects import changes_nothing
from ropegen.patching.reading.norms import defer_rms_norm, finish_norm
from ropegen.patching.rewriting.norms import Norm
from ropegen.patching.rewriting.sites import Pair, Site, find_pair
from ropegen.patching.syntax import (
    Scope,
    assign,
    bodies,
    call,
    load,
    operands,
    quick_attribute,
    replace,
)


class Writer:
    def __init__(self, scope: Scope, block: str) -> None:
        """`block` is the variable that holds the module."""
        self._scope, self._block = scope, load(block)
        self.helpers: dict[str, Any] = {}

    def helper(self, function: Callable[..., Any], *arguments: Any) -> ast.Call:
        known = (name for name, helper in self.helpers.items() if helper is function)
        name = next(known, None) or self._scope.fresh(function.__name__)
        self.helpers[name] = function
        return call(load(name), *arguments)

    def follow(self, node: ast.Call) -> None:
        node.func = self.helper(calls.follow, self._block, node.func)

    def defer(self, norm: Norm) -> None:
        statement, x = norm.statement, norm.variable
        waiting = self._scope.fresh(norm.layer or f"{x}_norm")
        if norm.layer:
            is_cast = len(norm.arguments) > 1
            function = rope_calls.defer_cast_norm if is_cast else rope_calls.defer_norm
            deferral = self.helper(function, self._block, norm.layer, *norm.arguments)
        else:
            deferral = self.helper(defer_rms_norm, *norm.arguments)
        steps = [assign(f"{x}, {waiting}", deferral, statement)]
        if statement.value is not norm.call:
            steps.append(
                assign(x, replace(statement.value, norm.call, load(x)), statement)
            )
        at = norm.body.index(statement)
        norm.body[at : at + 1] = steps
        if norm.conditions:
            tree = self._scope.tree
            start = ast.get_docstring(tree) is not None
            tree.body.insert(start, assign(waiting, ast.Constant(None), tree.body[0]))
        for branch, name in norm.leftovers:
            finish = self.helper(finish_norm, load(name), load(waiting))
            branch.insert(0, assign(name, finish, statement))
        for site, slot in norm.takers:
            site.norms[slot] = waiting

    def rotate(self, sites: dict[ast.expr, Site]) -> list[Site]:
        """Returns those that were worth rewriting."""
        for body, _ in list(bodies(self._scope.tree.body)):
            start = 0
            while start < len(body):
                if pair := find_pair(body, start, self._scope, sites):
                    body[start : pair.end] = [*self._both(pair), *pair.after]
                start += 1
        # A call of mx.fast.rope by itself is one launch already.
        written = [
            site
            for site in sites.values()
            if site.is_paired
            or site.norms
            or self._scope.value(site.call.func) is not mx.fast.rope
        ]
        for site in written:
            if not site.is_paired:
                vars(site.call).update(vars(self._held(site, calls.rotate)))
        return written

    def _held(self, site: Site, function: Any = calls.hold) -> ast.Call:
        slots: list[Any] = [*map(ast.Constant, site.norms)]
        norms = ast.Dict(slots, [*map(load, site.norms.values())])
        held = self.helper(
            function, self._block, site.name, site.call.func, norms, *site.call.args
        )
        held.keywords = site.call.keywords
        return ast.copy_location(held, site.call)

    def _both(self, pair: Pair) -> list[ast.stmt]:
        first, second = pair.first, pair.second
        first.is_paired = second.is_paired = True
        is_adjacent = not pair.between and all(
            map(self._scope.is_pure, operands(second.call).values())
        )
        steps = self._shared_views(pair) if is_adjacent and not pair.wrapper else []
        held: ast.expr = self._held(first)
        if pair.wrapper:
            held = self.helper(calls.then, held, pair.wrapper)
        if not is_adjacent:
            name = self._scope.fresh("held")
            steps += [assign(name, self.helper(calls.snapshot, held), first.call)]
            steps, held = steps + pair.between, load(name)
        both = self.helper(calls.together, held, self._held(second))
        general = assign(", ".join(pair.targets), both, first.call)
        return [*steps, (is_adjacent and self._quickly(pair, general)) or general]

    def _quickly(self, pair: Pair, general: ast.stmt) -> ast.stmt | None:
        """A shorter way for `self.module(x, offset)`, while that is one `mx.fast.rope`."""
        at, parts = pair.first.call, list[Any]()
        for site in (pair.first, pair.second):
            x, offset, *_ = *operands(site.call).values(), ast.Constant(0)
            parts += [x, load(site.norms[0]) if 0 in site.norms else None, offset]
        if not (
            (module := self._scope.attribute(at.func))
            and [*operands(at)] in ([0], [0, 1], [0, "offset"])
            and all(map(self._scope.is_pure, operands(at).values()))
            and {*pair.first.norms, *pair.second.norms} <= {0}
        ):
            return None
        rope = self._scope.fresh(module)
        known = self.helper(rope_calls.known_rope, self._block, module, *parts[1::3])
        test: ast.expr = ast.NamedExpr(ast.Name(rope, ast.Store()), known)
        rotate = ast.Attribute(load(rope), "rotate", ast.Load())
        quick = call(rotate, self._block, module, *parts)
        steps: list[ast.stmt] = [assign(", ".join(pair.targets), quick, at)]
        if pair.wrapper:
            wrapper = quick_attribute(self._scope, pair.wrapper)
            test = ast.BoolOp(ast.And(), [test, self.helper(changes_nothing, wrapper)])
            steps.append(
                assign(pair.targets[0], call(wrapper, load(pair.targets[0])), at)
            )
        return ast.copy_location(ast.If(test, steps, [general]), at)

    def _shared_views(self, pair: Pair) -> list[ast.stmt]:
        """`cos[:n]` in both calls is taken once, so that they are seen to share it."""
        steps: list[ast.stmt] = []
        ours, theirs = operands(pair.first.call), operands(pair.second.call)
        for slot, view in ours.items():
            is_view = isinstance(view, ast.Subscript | ast.Call)
            if (
                is_view
                and slot != pair.slot
                and not any(
                    isinstance(n, ast.Attribute) and self._scope.attribute(n)
                    for n in ast.walk(view)
                )
            ):
                name = self._scope.fresh("table")
                steps.append(assign(name, view, pair.first.call))
                replace(pair.first.call, view, load(name))
                replace(pair.second.call, theirs[slot], load(name))
        return steps
