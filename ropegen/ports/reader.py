"""Says how each layer of a port rotates.

The model is built without weights, and a short text is traced through it. That shows
which RoPE modules each layer really calls, and how wide the heads are that it passes.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ropegen.ports.libraries import build, describe
from ropegen.ports.measuring import Rotation, Unreadable, measure
from ropegen.ports.tracing import Call, rope_calls

DEFAULT_CONTEXT = 2**15
SOFTMAX_SCALE_NAMES = ("scale", "scaling", "sm_scale", "softmax_scale")


@dataclass(frozen=True)
class Layer:
    """One attention block's use of one RoPE module."""

    module: Any
    path: str
    block: Any
    block_path: str
    head_dim: int
    # Layers with equal modules share one object.
    rotation: Rotation

    @property
    def softmax_scale_name(self) -> str:
        """The block's attribute that holds it, or "" if there is none."""
        values = vars(self.block)
        return next(
            (n for n in SOFTMAX_SCALE_NAMES if isinstance(values.get(n), float)), ""
        )

    @property
    def softmax_scale(self) -> float | None:
        name = self.softmax_scale_name
        return float(vars(self.block)[name]) if name else None

    @property
    def is_indexer(self) -> bool:
        return "indexer" in self.block_path

    @property
    def index(self) -> int | None:
        """None if one call serves all the layers."""
        return next(map(int, filter(str.isdigit, self.block_path.split("."))), None)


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


def read_port(library: str, keys: dict[str, Any], context: int | None = None) -> Port:
    """How `library` rotates the text model of this config.json. Raises NotBuilt."""
    model, arguments = build(library, keys)
    modules = dict(model.named_modules())
    # A wrapper makes its text model's arguments itself, and its modules hold them.
    held = [value for module in modules.values() for value in vars(module).values()]
    parts = [vars(p) for p in (arguments, *held) if dataclasses.is_dataclass(p)]
    layer_types = next(filter(None, (part.get("layer_types") for part in parts)), ())
    port = Port(frozenset().union(*parts), list(layer_types))
    calls, failure = rope_calls(model, modules)
    if failure:
        port.unread["the model"] = f"it cannot be traced to its end: {failure}"
    measured: dict[str, Rotation] = {}
    for call in calls:
        module, block = modules[call.path], modules[call.block_path]
        try:
            if (key := _fingerprint(module, call)) not in measured:
                measured[key] = _measure(module, call, context or DEFAULT_CONTEXT)
        except Unreadable as reason:
            port.unread[call.path] = str(reason)
            continue
        layer = Layer(
            module, call.path, block, call.block_path, call.width, measured[key]
        )
        (port.indexers if layer.is_indexer else port.layers).append(layer)
    return port


def _fingerprint(module: Any, call: Call) -> str:
    entries: Any = tree_flatten(dict(module))
    values = [bytes(v) if isinstance(v, mx.array) else v for _, v in entries]
    return repr([type(module), vars(module), values, call.width, call.is_plain])


def _measure(module: Any, call: Call, context: int) -> Rotation:
    if not call.is_plain:
        raise Unreadable("it is not called as rope(x, offset)")
    try:
        return measure(module, call.width, context)
    except Unreadable:
        raise
    except Exception as error:  # noqa: BLE001 - someone else's code.
        raise Unreadable(f"calling it raises {describe(error)}") from None
