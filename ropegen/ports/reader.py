"""Says how each layer of a port rotates.

The model is built without weights, and a short text is traced through it. That shows
which RoPE modules each layer really calls, and how wide the heads are that it passes.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_map

from ropegen.ports.libraries import build, describe, same_random_state
from ropegen.ports.measuring import Rotation, Unreadable, measure, takes_positions

DEFAULT_CONTEXT = 2**15
SOFTMAX_SCALE_NAMES = ("scale", "scaling", "sm_scale", "softmax_scale")


@dataclass(frozen=True)
class Layer:
    """One attention block's use of one RoPE module."""

    # The module, and where it is in the model.
    module: Any
    path: str
    # None if one call serves all the layers.
    index: int | None
    head_dim: int
    rotation: Rotation
    softmax_scale: float | None


@dataclass(frozen=True)
class Port:
    # The fields of the model's arguments, and their `layer_types`.
    keys_read: frozenset[str]
    layer_types: list[str]
    layers: list[Layer] = field(default_factory=list)
    # DeepSeek's indexers share their layers' frequencies, but not their layout.
    indexers: list[Layer] = field(default_factory=list)
    # Path -> why it could not be measured.
    unread: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Call:
    block_path: str
    path: str
    width: int
    has_other_arguments: bool


class _Traced(Exception):
    """Ends a trace before MLX transforms it."""


def read_port(library: str, keys: dict[str, Any], context: int | None = None) -> Port:
    """How `library` rotates the text model of this config.json. Raises NotBuilt."""
    model, arguments = build(library, keys)
    modules = dict(model.named_modules())
    parts = [vars(part) for part in _nested_arguments(arguments, modules)]
    layer_types = next(filter(None, (part.get("layer_types") for part in parts)), ())
    port = Port(frozenset(key for part in parts for key in part), list(layer_types))
    try:
        calls = _calls(model, modules)
    except Exception as error:  # noqa: BLE001 - someone else's code.
        port.unread["the model"] = f"it cannot be traced: {describe(error)}"
        return port
    for call in calls:
        try:
            layer = _layer(call, modules, context or DEFAULT_CONTEXT)
            (port.indexers if "indexer" in call.path else port.layers).append(layer)
        except Unreadable as reason:
            port.unread[call.path] = str(reason)
    return port


def _nested_arguments(arguments: Any, modules: dict[str, Any]) -> Iterator[Any]:
    """A wrapper builds its text model's arguments itself, and its modules hold them."""
    held = [value for module in modules.values() for value in vars(module).values()]
    for value in {id(value): value for value in [arguments, *held]}.values():
        if dataclasses.is_dataclass(value):
            yield value


def _layer(call: _Call, modules: dict[str, Any], context: int) -> Layer:
    module, block = modules[call.path], modules[call.block_path]
    if call.has_other_arguments:
        raise Unreadable("it is not called as rope(x, offset)")
    try:
        rotation = measure(module, call.width, context)
    except Unreadable:
        raise
    except Exception as error:  # noqa: BLE001 - someone else's code.
        raise Unreadable(f"calling it raises {describe(error)}") from None
    numbers = [int(name) for name in call.block_path.split(".") if name.isdigit()]
    scales = (vars(block).get(name) for name in SOFTMAX_SCALE_NAMES)
    scale = next((value for value in scales if isinstance(value, float)), None)
    return Layer(
        module, call.path, next(iter(numbers), None), call.width, rotation, scale
    )


def _calls(model: Any, modules: dict[str, Any]) -> list[_Call]:
    """The distinct calls of RoPE modules, in order. `model` is of no use afterwards."""
    paths = {id(module): path for path, module in modules.items()}
    calls: list[_Call] = []

    def record(method: Callable[..., Any], rope: Any, *given: Any, **named: Any) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        callers = (id(frame.f_locals.get("self")) for frame in frames)
        block = next(paths[c] for c in callers if c in paths and c != id(rope))
        held = (f"{block}.{name}" for name, v in modules[block].items() if v is rope)
        _, x, *others = (
            inspect.signature(method).bind(rope, *given, **named).arguments.items()
        )
        is_plain = takes_positions(rope) or {name for name, _ in others} <= {"offset"}
        # M-RoPE's module may be given the hidden state, to make tables for every layer.
        width = rope.dim if x[1].ndim == 3 and takes_positions(rope) else x[1].shape[-1]
        calls.append(_Call(block, next(held, paths[id(rope)]), width, not is_plain))
        return method(rope, *given, **named)

    ropes = {id(m): (m, type(m)) for m in modules.values() if _is_rope(m)}.values()
    for rope, cls in ropes:
        spies = {
            name: functools.partialmethod(functools.partial(record, getattr(cls, name)))
            for name in ("__call__", "apply_rotary")
            if hasattr(cls, name)
        }
        rope.__class__ = type(cls.__name__, (cls,), spies)
    _trace(model)
    for rope, cls in ropes:
        rope.__class__ = cls
    return list(dict.fromkeys(calls))


def _is_rope(module: Module) -> bool:
    is_leaf = not any(isinstance(value, Module) for value in module.values())
    return is_leaf and bool(re.search("rope|rotary", type(module).__name__.lower()))


def _trace(model: Any) -> None:
    """Under `vmap`, a model that evaluates its weights raises, and fills no memory."""

    def forward(placeholder: mx.array) -> mx.array:
        def stand_in(weight: mx.array) -> mx.array:
            filled = mx.broadcast_to(placeholder.astype(weight.dtype), weight.shape)
            return filled if weight.ndim > 1 else weight

        model.update(tree_map(stand_in, model.parameters()))
        model.eval()
        getattr(model, "language_model", model)(mx.array([[1, 2]]))
        raise _Traced

    with same_random_state(), contextlib.suppress(_Traced):
        mx.vmap(forward)(mx.zeros(1))
