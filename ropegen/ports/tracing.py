"""Finds the RoPE modules that a model really calls, by tracing a short text through it."""

import contextlib
import inspect
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from ropegen.ports.libraries import describe, same_random_state
from ropegen.ports.measuring import takes_positions


@dataclass(frozen=True)
class Call:
    # The paths of the calling module and of the RoPE module.
    block_path: str
    path: str
    width: int
    # Whether it passes no more than heads and their positions.
    is_plain: bool


class _Traced(Exception):
    """Ends a trace before MLX transforms it."""


def rope_calls(model: Any, modules: dict[str, Any]) -> tuple[list[Call], str | None]:
    """The distinct calls in order, and what cut them short. This spoils the weights."""
    paths = {id(module): path for path, module in modules.items()}
    calls: list[Call] = []

    def recording(method: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(method)

        def record(rope: Any, *given: Any, **named: Any) -> Any:
            callers = (
                id(f.f_locals.get("self")) for f, _ in traceback.walk_stack(None)
            )
            block = next(paths[c] for c in callers if c in paths and c != id(rope))
            held = (f"{block}.{key}" for key, v in modules[block].items() if v is rope)
            arguments = signature.bind(rope, *given, **named).arguments
            _, (_, x), *others = arguments.items()
            defaults = {key: p.default for key, p in signature.parameters.items()}
            is_plain = takes_positions(rope) or all(
                key == "offset" or (np.isscalar(value) and value == defaults[key])
                for key, value in others
            )
            width = x.shape[-1]
            if takes_positions(rope) and x.ndim == 3:
                # It is given the hidden state, to make every layer's tables.
                owner = modules[paths[id(rope)].rpartition(".")[0]]
                width = _head_dim(owner) or rope.dim
            calls.append(Call(block, next(held, paths[id(rope)]), width, is_plain))
            return method(rope, *given, **named)

        return record

    ropes = [(module, type(module)) for module in modules.values() if _is_rope(module)]
    for rope, cls in ropes:
        names = filter(dir(cls).__contains__, ("__call__", "apply_rotary"))
        methods = {name: recording(getattr(cls, name)) for name in names}
        rope.__class__ = type(cls.__name__, (cls,), methods)
    failure = _trace(
        model, [module for module in modules.values() if not _is_rope(module)]
    )
    for rope, cls in ropes:
        rope.__class__ = cls
    return list(dict.fromkeys(calls)), failure


def _head_dim(owner: Any) -> int | None:
    """As the module that holds a RoPE module states it, or else the first inside that."""
    inside = (vars(module) for module in (owner, *owner.modules()))
    return next((own["head_dim"] for own in inside if "head_dim" in own), None)


def _is_rope(module: Module) -> bool:
    is_leaf = not any(isinstance(value, Module) for value in module.values())
    return is_leaf and bool(re.search("rope|rotary", type(module).__name__.lower()))


def _trace(model: Any, holders: list[Module]) -> str | None:
    """Under `vmap`, a model that evaluates its weights raises, and fills no memory."""

    def forward(placeholder: mx.array) -> mx.array:
        for module in holders:
            vars(module)["_training"] = False
            for name, weight in module.items():
                if isinstance(weight, mx.array) and weight.ndim > 1:
                    stand_in = placeholder.astype(weight.dtype)
                    module[name] = mx.broadcast_to(stand_in, weight.shape)
        getattr(model, "language_model", model)(mx.array([[1, 2]]))
        raise _Traced

    try:
        with same_random_state(), contextlib.suppress(_Traced):
            mx.vmap(forward)(mx.zeros(1))
    except Exception as error:  # noqa: BLE001 - someone else's code.
        return describe(error)
    return None
