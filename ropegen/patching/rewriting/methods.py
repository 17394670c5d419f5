"""Rewrites a class's methods in place, and the functions through which they rotate."""

import ast
import difflib
import functools
import inspect
import threading
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from ropegen.patching import calls, rope_calls
from ropegen.patching.modules import methods
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.rewriting.candidates import may_rotate, rotating_calls
from ropegen.patching.rewriting.inline import split_off_ending, split_off_formulas
from ropegen.patching.rewriting.norms import Norm, find_norms
from ropegen.patching.rewriting.sites import Site, gather_sites
from ropegen.patching.rewriting.writer import Writer
from ropegen.patching.source import build_method, install, method_tree, stock_function
from ropegen.patching.syntax import Scope, load

INLINE = "its own arithmetic"

_lock = threading.RLock()
# What each method that is in place was rewritten for.
_installed: dict[tuple[type, str], "Layout"] = {}


@dataclass(frozen=True)
class Layout:
    """What a module's methods need to know of it."""

    # The names of its RoPE modules, and of its other modules.
    ropes: frozenset[str] = frozenset()
    layers: frozenset[str] = frozenset()
    is_rope: bool = False


@dataclass(eq=False)
class Rewritten:
    function: FunctionType
    scope: Scope
    sites: list[Site]
    norms: list[Norm]
    diff: str
    # The functions that it calls, and that rotate in their turn.
    followed: list["Rewritten"] = field(default_factory=list)


def rewrite_class(
    cls: type, layout: Layout
) -> dict[tuple[type, str], Rewritten | LeftAlone]:
    """Each method that seems to rotate, or why it cannot be rewritten. None is in place."""
    results: dict[tuple[type, str], Rewritten | LeftAlone] = {}
    for owner, name, method in methods(cls):
        if found := _rewrite(method, owner, layout):
            results[owner, name] = found
    return results


def install_class(cls: type, layout: Layout) -> None:
    """Without notes, an instance runs as before. So this changes no model."""
    with _lock:
        for owner, name, method in methods(cls):
            # Another instance may keep its RoPE modules under other names.
            ropes = layout.ropes | _installed.get((owner, name), layout).ropes
            wanted = Layout(ropes, layout.layers - ropes, layout.is_rope)
            known = _installed.get((owner, name))
            if known and known.ropes == ropes and vars(owner)[name] is not method:
                continue
            if isinstance(found := _rewrite(method, owner, wanted), Rewritten):
                install(owner, name, found.function)
                _installed[owner, name] = wanted


def install_swap(cls: type) -> None:
    """Lets the patched instances of a class of `mx.fast.rope` modules call a variant."""
    owner = next(base for base in cls.__mro__ if "__call__" in vars(base))
    with _lock:
        if (stock := vars(owner)["__call__"]) is stock_function(stock):
            install(owner, "__call__", rope_calls.swapped(stock))


@functools.cache
def _rewrite(
    function: FunctionType, owner: type | None, layout: Layout, depth: int = 0
) -> Rewritten | LeftAlone | None:
    """With no `owner`, it is no method, and its twin takes the block as a keyword."""
    is_applying = layout.is_rope and owner is not None
    if not (is_applying or may_rotate(function, layout.ropes)):
        return None
    try:
        tree = method_tree(function)
    except LeftAlone as reason:
        return reason if may_rotate(function, layout.ropes) else None
    scope, before = Scope(function, tree, owner), ast.unparse(tree)
    if not (block := scope.self_name if owner else calls.BLOCK_KEYWORD):
        return None
    writer = Writer(scope, block)
    found = list(rotating_calls(scope, layout.ropes, layout.layers, layout.is_rope))
    followed = []
    for node in [n for n in ast.walk(tree) if isinstance(n, ast.Call) and depth < 3]:
        inner = _function_called(scope, node)
        twin = inner and _rewrite(
            inner, None, Layout(is_rope=layout.is_rope), depth + 1
        )
        if isinstance(twin, Rewritten):
            calls.TWINS[inner] = twin.function
            followed.append(twin)
            if node not in found:
                writer.follow(node)
    is_inline = owner and not (
        found or followed or "fast" in function.__code__.co_names
    )
    split_off = split_off_ending if layout.is_rope else split_off_formulas
    helpers = split_off(scope) if is_inline else []
    sites = gather_sites(
        scope, found + [node for _, nodes in helpers for node in nodes]
    )
    for helper, nodes in helpers:
        writer.helpers[helper.name] = build_method(helper, function, {})
        for node in nodes:
            node.func = writer.helper(MethodType, node.func, load(block))
            sites[node].name = INLINE
    for norm in reversed(norms := find_norms(scope, sites)):
        writer.defer(norm)
    if not ((written := writer.rotate(sites)) or followed):
        return None
    if owner is None:
        tree.args.kwonlyargs.append(ast.arg(block))
        tree.args.kw_defaults.append(None)
    title = f"{function.__module__}.{function.__qualname__}"
    after = ast.unparse(ast.fix_missing_locations(tree))
    lines = difflib.unified_diff(
        before.splitlines(), after.splitlines(), title, f"{title} (fused)", lineterm=""
    )
    new = functools.update_wrapper(
        build_method(tree, function, writer.helpers), function
    )
    diff = "".join(f"{line}\n" for line in lines)
    return Rewritten(new, scope, written, norms, diff, followed)  # type: ignore[arg-type]


def _function_called(scope: Scope, node: ast.Call) -> Any:
    """A plain function, a static method or a class method. Methods are rewritten anyway."""
    value = scope.value(node.func)
    match node.func:
        case ast.Attribute(ast.Name(owner), name) if owner == scope.self_name:
            if isinstance(inspect.getattr_static(scope.cls, name, None), FunctionType):
                return None
    function = value.__func__ if isinstance(value, MethodType) else value
    return stock_function(function) if type(function) is FunctionType else None
