"""The copies that MLX makes inside an operation, which its graph does not show.

An array's strides are followed through the graph with NumPy views. Any other result
is taken to be row-contiguous, as it is at one token. The rules are those of MLX's Metal
backend.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias
from unittest import mock

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ropegen.verify.host.dispatch import launches, record_graph
from ropegen.verify.host.emulator import uncompiled

Record: TypeAlias = dict[str, Any]
# One byte an element, so that its strides count elements.
Layout: TypeAlias = NDArray[np.uint8]

_RESHAPES = {"ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"}


def dispatch_count(new_call: Callable[[], Callable[[], Any]]) -> int:
    """A call's launches and hidden copies. It is made twice, each from `new_call`."""
    return len(launches(new_call())) + len(hidden_copies(graph_of(new_call())))


def graph_of(call: Callable[[], Any]) -> list[Record]:
    """MLX cannot export a fused loop, a custom function or `mx.contiguous` as it is."""
    with (
        uncompiled(),
        mock.patch.multiple(
            mx,
            custom_function=lambda function: mock.Mock(side_effect=function),
            contiguous=lambda x, *_, **__: stand_in("Contiguous", x),
        ),
    ):
        graph = record_graph(lambda _: call(), mx.array(0))
    for record in graph:
        name = record["arguments"][0] if record["name"] == "CustomKernel" else ""
        if found := re.match(r"custom_kernel_standin_([A-Za-z]+)(\d+)", name):
            record |= {"name": found[1], "arguments": [int(found[2])]}
    return graph


def stand_in(name: str, x: mx.array, *others: mx.array, argument: int = 0) -> mx.array:
    """An array like `x`, which `graph_of` reports as made by the operation `name`."""
    names = [f"x{index}" for index in range(1 + len(others))]
    kernel: Any = mx.fast.metal_kernel(f"standin_{name}{argument}", names, ["y"], "")
    one = (1, 1, 1)
    y: mx.array = kernel(
        inputs=[x, *others],
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
        grid=one,
        threadgroup=one,
    )[0]
    return y


def hidden_copies(graph: Iterable[Record]) -> list[str]:
    """For each copy, the operation that makes it."""
    views: dict[str, Layout] = {}
    copies = []
    for record in graph:
        inputs = [
            views[name] if name in views else np.empty(shape, np.uint8)
            for name, shape, _ in record["inputs"]
        ]
        outputs = _views(record, inputs)
        views |= zip((name for name, _, _ in record["outputs"]), outputs, strict=False)
        if record["name"] in _RESHAPES:
            count = int(
                inputs[0].size and not np.may_share_memory(inputs[0], outputs[0])
            )
        else:
            count = _copied_inputs(record, inputs)
        copies += [record["name"]] * count
    return copies


def _views(record: Record, inputs: list[Layout]) -> list[Layout]:
    shape = record["outputs"][0][1]
    match record["name"], record["arguments"]:
        case "Transpose", [axes]:
            return [inputs[0].transpose(axes)]
        case "Broadcast", _:
            return [np.broadcast_to(inputs[0], shape)]
        case "Split", [indices, axis]:
            return np.split(inputs[0], indices, axis)
        case "Slice", [starts, _, steps]:
            rest = tuple(slice(a, None, b) for a, b in zip(starts, steps, strict=True))
            return [inputs[0][rest][tuple(map(slice, shape))]]
    return [inputs[0].reshape(shape)] if record["name"] in _RESHAPES else []


def _copied_inputs(record: Record, inputs: list[Layout]) -> int:
    strided = [x for x in inputs if not x.flags.c_contiguous]
    match record["name"], record["arguments"]:
        case "Contiguous", _:
            return len(strided)
        case "CustomKernel", [_, _, *rest]:
            # `ensure_row_contiguous` comes just after the one list.
            end = next(i for i, value in enumerate(rest) if isinstance(value, list))
            return len(strided) if rest[end + 1] else 0
        case "RMSNorm", _:
            x = inputs[0]
            has_gaps = not x.transpose(np.argsort(x.strides)).flags.f_contiguous
            return int(has_gaps or x.strides[-1] != 1)
        case "RoPE", [dims, *_] if not inputs[0].flags.c_contiguous:
            x = inputs[0]
            is_one_row = all(size == 1 for size in x.shape[:-3])
            is_transposed = x.ndim == 4 and x.swapaxes(1, 2).flags.c_contiguous
            return int(dims < x.shape[-1] or not (is_one_row or is_transposed))
    return 0
