"""Swaps generated variants into a loaded model."""

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from mlx.nn.layers.base import Module

from ropegen.patching.probe import Probe, takes_offset

ROPE_NAME = re.compile(r"(?<![a-z])rope|Rope|RoPE|[Rr]otary")


@dataclass
class PatchReport:
    # Module paths.
    swapped: list[str] = field(default_factory=list)
    # Module path -> reason.
    skipped: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Site:
    """A RoPE module, found at `container[key]` inside the module `owner`."""

    path: str
    owner: Module
    container: Any
    key: str | int


class _NoMatch(Exception):
    """Why a module stays as it is."""


def patch(model: Module, *variants: ModuleType) -> PatchReport:
    """Replace each RoPE module of `model` with the variant that computes the same thing.

    Modules that no variant matches are left alone. Raises ValueError if all are.
    """
    if not variants or not all(hasattr(variant, "SPEC") for variant in variants):
        raise TypeError(
            "pass one or more generated modules: patch(model, generated.NAME)"
        )
    probes, report = [Probe(variant) for variant in variants], PatchReport()
    for site in list(_find_sites(model, model, "")):
        try:
            site.container[site.key] = _replacement(site, probes)
        except _NoMatch as reason:
            report.skipped[site.path] = str(reason)
        else:
            report.swapped.append(site.path)
    if not report.swapped:
        first = next((f"{path}: {why}" for path, why in report.skipped.items()), None)
        raise ValueError(
            f"nothing was replaced: {first or 'the model holds no RoPE module'}. "
            "`ropegen add MODEL` writes the variants that a model needs."
        )
    return report


def _find_sites(container: Any, owner: Module, prefix: str) -> Iterator[_Site]:
    entries = container.items() if isinstance(container, dict) else enumerate(container)
    for key, child in entries:
        path = f"{prefix}{key}"
        if isinstance(child, Module) and _is_rope(child, path):
            yield _Site(path, owner, container, key)
        elif isinstance(child, dict | list):
            yield from _find_sites(
                child, child if isinstance(child, Module) else owner, f"{path}."
            )


def _is_rope(module: Module, path: str) -> bool:
    """Named like one, and with no weights of its own, unlike a `RoPEAttention`."""
    named = ROPE_NAME.search(type(module).__name__) or ROPE_NAME.search(
        path.split(".")[-1]
    )
    has_layers = len(module.modules()) > 1  # type: ignore[no-untyped-call]
    return bool(named) and not has_layers and "weight" not in module


def _replacement(site: _Site, probes: list[Probe]) -> Module:
    original = site.container[site.key]
    variant = _best_match(original, probes, site.owner)
    if takes_offset(original):
        # Like the module that it replaces, it must take whatever width it is given.
        replacement: Module = variant.RoPE(any_width=True)
    else:
        replacement = variant.RotaryEmbedding()
    served = inspect.signature(replacement).parameters
    unserved = inspect.signature(original).parameters.keys() - served.keys()
    if passed := unserved & _keywords_passed_to_rope(inspect.getmodule(site.owner)):
        raise _NoMatch(
            f"the model calls it with {', '.join(sorted(passed))}, which no variant takes"
        )
    # Some models read `base`, `dims` and the like off the module. None is a parameter.
    for name, value in {**vars(original), **original}.items():
        if not hasattr(replacement, name):
            object.__setattr__(replacement, name, value)
    replacement.train(original.training)
    return replacement


def _best_match(module: Module, probes: list[Probe], owner: Module) -> Any:
    mismatches, failure = {}, None
    for probe in probes:
        try:
            mismatches[probe.variant] = probe.mismatch(module)
        except Exception as error:  # noqa: BLE001 - someone else's code.
            failure = f"calling it raised {type(error).__name__}: {error}"
    matches = [variant for variant, mismatch in mismatches.items() if mismatch < 1]
    if not matches:
        tried = ", ".join(variant.__name__ for variant in mismatches)
        raise _NoMatch(f"it rotates differently from {tried}" if tried else failure)
    width = getattr(owner, "head_dim", None)
    return min(matches, key=lambda v: (width != v.HEAD_DIM, -v.MAX_LEN, mismatches[v]))


@functools.cache
def _keywords_passed_to_rope(code: ModuleType | None) -> frozenset[str | None]:
    """The keywords that a model's source passes to anything named like RoPE."""
    try:
        tree = ast.parse(inspect.getsource(code))  # type: ignore[arg-type]
    except (OSError, TypeError):
        return frozenset()
    return frozenset(
        keyword.arg
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and re.fullmatch(r"(self\.)?(index_)?(rope|rotary_emb)", ast.unparse(node.func))
        for keyword in node.keywords
    )
