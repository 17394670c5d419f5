"""Calls someone else's code to see what it does, with no compiler and no side effect."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx

from ropegen.patching.verdicts import LeftAlone
from ropegen.verify.case import to_numpy

FLOAT_TYPES = (mx.float32, mx.float16, mx.bfloat16)

# Primitives with no threshold and no say in gradients. A function made of these alone
# cannot agree with a formula on arbitrary inputs and then depart from it on others.
_SMOOTH = frozenset(
    """Add AsType Broadcast Concatenate Contiguous Copy Cos Divide ExpandDims Flatten
    Full Gather GatherAxis Matmul Multiply Negative Power Reduce Reshape Scatter Sin
    Slice SliceUpdate Split Sqrt Square Squeeze Subtract Transpose Unflatten View
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Graph:
    """The operations that a call records on the CPU, where `mx.fast` has no kernels."""

    inputs: list[str]
    output_types: list[mx.Dtype]
    constants: list[mx.array]
    primitives: list[dict[str, Any]]
    # An export leaves this primitive out.
    stops_gradients: bool

    def after_inputs(self) -> Iterator[tuple[dict[str, Any], set[str]]]:
        """Each primitive, with the arrays so far that depend on the inputs."""
        reached = set(self.inputs)
        for primitive in self.primitives:
            if any(name in reached for name, *_ in primitive["inputs"]):
                reached.update(name for name, *_ in primitive["outputs"])
            yield primitive, reached

    def check_smooth(self) -> None:
        if self.stops_gradients:
            raise LeftAlone("it stops gradients")
        for primitive, reached in self.after_inputs():
            if (
                primitive["outputs"][0][0] in reached
                and primitive["name"] not in _SMOOTH
            ):
                raise LeftAlone(f"it applies {primitive['name']} to its input")

    def reaches(self, first: int, last: int) -> bool:
        """Whether any tables that it reads have these rows. MLX checks no index."""
        for primitive, reached in self.after_inputs():
            if primitive["name"] in ("Gather", "Slice"):
                name, shape, _ = primitive["inputs"][0]
                axes = (
                    primitive["arguments"][0] if primitive["name"] == "Gather" else ()
                )
                is_past = first < 0 or any(last >= shape[axis] for axis in axes)
                if is_past and name not in reached:
                    return False
        return True

    def recipe(self) -> tuple[Any, ...]:
        """All but the sizes: equal for two calls that compute alike."""
        steps = [
            (p["name"], p["arguments"][::2] if p["name"] == "Arange" else None)
            for p in self.primitives
        ]
        return repr(steps), *(to_numpy(value).tobytes() for value in self.constants)


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """On the CPU, and with the thread's random state put back afterwards."""
    high, low = cast(Any, mx.random).state[0].tolist()
    try:
        with mx.stream(mx.cpu):
            yield
    finally:
        mx.random.seed(high << 32 | low)


def trace(function: Callable[..., Any], *inputs: mx.array) -> Graph:
    """Nothing that depends on the inputs is evaluated, so they may be of any size."""
    records: list[dict[str, Any]] = []
    drawing = io.StringIO()

    def drawn(*traced: mx.array) -> Any:
        mx.export_to_dot(drawing, outputs := function(*traced))
        return outputs

    with _aside():
        mx.export_function(records.append, drawn, *inputs)
    parts = {record["type"]: record for record in records}
    return Graph(
        [name for name, *_ in parts["inputs"]["inputs"]],
        [dtype for *_, dtype in parts["outputs"]["outputs"]],
        [value for _, value in parts["constants"]["constants"]],
        [record for record in records if record["type"] == "primitive"],
        "StopGradient" in drawing.getvalue(),
    )


def run(function: Callable[..., Any], *inputs: mx.array) -> list[Any]:
    """A call's outputs in float64, from the CPU, where sin is precise.

    `mx.compile` would start a C++ compiler there, but it stands aside for a transform.
    """
    outputs: list[mx.array] = []
    afterwards: list[mx.array] = []

    def keep(*traced: mx.array) -> mx.array:
        outputs.extend(function(*traced))
        afterwards.extend(traced)
        return mx.array(0.0)

    with _aside():
        mx.vjp(keep, list(inputs), [mx.array(0.0)])
        if not all(map(mx.array_equal, inputs, afterwards)):
            raise LeftAlone("it writes into its input")
        return [to_numpy(output) for output in outputs]
