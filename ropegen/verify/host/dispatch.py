"""What MLX would hand to the GPU for a custom-kernel call, found without a GPU."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.core as mx

_METAL_KERNEL = mx.fast.metal_kernel  # Kept here because emulation replaces it.

T = TypeVar("T")

# These only describe an array anew, where its strides allow.
VIEWS = {
    "Broadcast",
    "Contiguous",
    "CustomTransforms",
    "ExpandDims",
    "Flatten",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "StopGradient",
    "Transpose",
    "Unflatten",
}

_CUDA_TYPES = {mx.float32: "float", mx.float16: "__half", mx.bfloat16: "__nv_bfloat16"}


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    is_buffer: bool = True


@dataclass(frozen=True)
class Source:
    """One kernel's text: `header`, then the `definition` of the function `name`."""

    header: str
    definition: str
    name: str
    parameters: tuple[Parameter, ...]


@dataclass(frozen=True)
class Dispatch:
    source: Source
    grid: Sequence[int]
    threadgroup: Sequence[int]


def record_graph(
    function: Callable[..., Any], *inputs: mx.array
) -> list[dict[str, Any]]:
    """The primitives that a call adds to the graph. Nothing is run."""
    records: list[dict[str, Any]] = []
    mx.export_function(records.append, function, *inputs)
    return [record for record in records if record["type"] == "primitive"]


def with_metal_graphs(function: Callable[[], T]) -> T:
    """Call `function` while MLX exports, when it takes Metal kernels without a GPU."""
    results = []

    def exported(unused: mx.array) -> mx.array:
        results.append(function())
        return unused

    record_graph(exported, mx.array(0))
    return results[0]


def launches(function: Callable[..., Any], *inputs: Any) -> list[str]:
    """The primitives that a call adds to the graph, less those that move no data."""

    def draw() -> str:
        graph = io.StringIO()
        mx.export_to_dot(graph, function(*inputs))
        return graph.getvalue()

    mx.eval(inputs)
    names = re.findall(r'label ="(\w+)', with_metal_graphs(draw))
    return [name for name in names if name not in VIEWS]


def metal_dispatch(definition: dict[str, Any], call: dict[str, Any]) -> Dispatch:
    """Exactly what MLX records, since it can trace a Metal kernel on any machine."""
    kernel = _METAL_KERNEL(**definition)
    blanks = [mx.zeros(array.shape, array.dtype) for array in call["inputs"]]
    graph = record_graph(lambda *xs: kernel(**{**call, "inputs": xs}), *blanks)  # type: ignore[operator]
    (record,) = (record for record in graph if record["name"] == "CustomKernel")
    name, text, *rest = record["arguments"]
    # The grid and the threadgroup come just before the one list.
    end = next(index for index, value in enumerate(rest) if isinstance(value, list))
    header = definition["header"]
    function = text.removeprefix(header)
    declared = re.findall(
        r"^  (.+) (\w+) \[\[(\w+)", function.split(") {\n")[0], re.MULTILINE
    )
    parameters = (Parameter(kind, n, role == "buffer") for kind, n, role in declared)
    source = Source(header, function, name, tuple(parameters))
    return Dispatch(source, rest[end - 6 : end - 3], rest[end - 3 : end])


def cuda_dispatch(definition: dict[str, Any], call: dict[str, Any]) -> Dispatch:
    """MLX's rules for a CUDA signature, restated: its CPU build will not trace one."""

    def element(dtype: mx.Dtype) -> str:
        return _CUDA_TYPES.get(dtype) or f"{str(dtype).split('.')[-1]}_t"

    body, parameters = definition["source"], []
    for name, array in zip(definition["input_names"], call["inputs"], strict=True):
        parameters.append(Parameter(f"const {element(array.dtype)}*", name))
        for kind, suffix in [
            ("Shape", "shape"),
            ("Strides", "strides"),
            ("int", "ndim"),
        ]:
            if array.ndim and f"{name}_{suffix}" in body:
                kind = f"const __grid_constant__ {kind}"
                parameters.append(Parameter(kind, f"{name}_{suffix}"))
    for name, dtype in zip(
        definition["output_names"], call["output_dtypes"], strict=True
    ):
        parameters.append(Parameter(f"{element(dtype)}*", name))
    name = f"custom_kernel_{definition['name']}"
    signature = ", ".join(f"{p.type} {p.name}" for p in parameters)
    function = f"__global__ void {name}({signature}) {{\n{body}\n}}\n"
    source = Source(definition["header"], function, name, tuple(parameters))
    return Dispatch(source, call["grid"], call["threadgroup"])


DISPATCHERS = {"metal": metal_dispatch, "cuda": cuda_dispatch}
