"""Stands in for `mx.fast.metal_kernel` or `cuda_kernel`, and runs the source on the host.

A request to the compiled program is little-endian int64s: the kernel's index, the grid,
the threadgroup, whether the grid rounds up, and the number of buffers. Each buffer then
has its size, its origin and whether it is an output, followed by its bytes.
"""

import contextlib
import functools
import math
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from ropegen.verify.host.dispatch import DISPATCHERS, Dispatch, Source
from ropegen.verify.host.program import Program, find_compiler

# Reads as NaN, between the elements of a strided input.
GAP_BYTE = 0xFF
# Reads as a huge number, in an output that the kernel has not written.
UNWRITTEN_BYTE = 0x77
# MLX hands a CUDA kernel each shape and each set of strides in an array of this length.
CUDA_AXES = 10

_BITS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """While entered, `mx.compile` does nothing, on any thread."""
    runs: list[None] = []
    # MLX cannot be asked whether compiling is on, but then a repeated call is a replay.
    probe = mx.compile(lambda: runs.append(None))
    probe()
    probe()
    mx.disable_compile()
    try:
        yield
    finally:
        if len(runs) == 1:
            mx.enable_compile()


class Host:
    """While entered, this backend's new kernels run on the host.

    A trace cannot call back into Python, so call them under `uncompiled`.
    """

    def __init__(self, backend: str, compiler: Sequence[str] | None = None) -> None:
        self.launches = 0
        self._backend, self._compiler = backend, compiler or find_compiler(backend)
        self._programs: dict[Source, Program] = {}
        self._collected: list[Source] | None = None
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> "Host":  # noqa: PYI034 - `Self` needs Python 3.11.
        self._folder = Path(self._exits.enter_context(tempfile.TemporaryDirectory()))
        name = f"{self._backend}_kernel"
        self._exits.enter_context(mock.patch.object(mx.fast, name, self._define))
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Source]]:
        """Run nothing, and afterwards compile one variant's kernels all together."""
        sources: list[Source] = []
        self._collected = sources
        try:
            yield sources
        finally:
            self._collected = None
        self._compile(sources)

    def _compile(self, sources: Sequence[Source]) -> None:
        new = [
            source for source in dict.fromkeys(sources) if source not in self._programs
        ]
        if new:
            path = self._folder / f"program_{len(self._programs)}"
            program = Program(self._compiler, self._backend, new, path)
            self._exits.callback(program.wait)
            self._programs.update(dict.fromkeys(new, program))

    def _define(self, **definition: Any) -> Any:
        return functools.partial(self._call, definition)

    def _call(self, definition: dict[str, Any], **call: Any) -> list[mx.array]:
        dispatch = DISPATCHERS[self._backend](definition, call)
        outputs = list(zip(call["output_shapes"], call["output_dtypes"], strict=True))
        if self._collected is not None:
            self._collected.append(dispatch.source)
        if self._collected is not None or _is_stand_in(call["inputs"]):
            return [mx.full(shape, math.nan, dtype) for shape, dtype in outputs]

        buffers: dict[str, bytes] = {}
        for name, array in zip(definition["input_names"], call["inputs"], strict=True):
            buffers |= _input_buffers(name, array, self._backend)
        sizes = [math.prod(shape) * dtype.size for shape, dtype in outputs]
        for name, size in zip(definition["output_names"], sizes, strict=True):
            buffers[name] = _buffer(bytes([UNWRITTEN_BYTE]) * size, is_output=True)
        reply = np.frombuffer(self._run(dispatch, buffers), np.uint8)
        parts = np.split(reply, np.cumsum(sizes)[:-1])
        return [
            mx.array(part).view(dtype).reshape(shape)
            for part, (shape, dtype) in zip(parts, outputs, strict=True)
        ]

    def _run(self, dispatch: Dispatch, buffers: dict[str, bytes]) -> bytes:
        self.launches += 1
        self._compile([dispatch.source])
        program = self._programs[dispatch.source]
        bound = [buffers[p.name] for p in dispatch.source.parameters if p.is_buffer]
        index, rounds_up = (
            program.sources.index(dispatch.source),
            self._backend == "cuda",
        )
        launch = (index, *dispatch.grid, *dispatch.threadgroup, rounds_up, len(bound))
        return program.run(b"".join([struct.pack("<9q", *launch), *bound]))


def _is_stand_in(arrays: list[mx.array]) -> bool:
    """Whether nothing will read the result: `mx.vmap` discards it, and calls its rule."""
    try:
        mx.eval(arrays)
    except ValueError:
        return True
    return False


def _buffer(data: bytes, origin: int = 0, is_output: bool = False) -> bytes:
    return struct.pack("<3q", len(data), origin, is_output) + data


def _input_buffers(name: str, array: mx.array, backend: str) -> dict[str, bytes]:
    """The array as it lies in memory, strides and all, and what MLX passes beside it."""
    view = np.asarray(array.view(_BITS[array.itemsize]))
    reaches = [(n - 1) * step for n, step in zip(view.shape, view.strides, strict=True)]
    origin = -sum(reach for reach in reaches if reach < 0)
    memory = np.full(sum(map(abs, reaches)) + view.itemsize, GAP_BYTE, np.uint8)
    np.ndarray(view.shape, view.dtype, memory.data, origin, view.strides)[...] = view
    padding = [0] * (CUDA_AXES - view.ndim if backend == "cuda" else 0)
    strides = [step // view.itemsize for step in view.strides]
    return {
        name: _buffer(memory.tobytes(), origin),
        f"{name}_shape": _buffer(np.array([*view.shape, *padding], np.int32).tobytes()),
        f"{name}_strides": _buffer(np.array([*strides, *padding], np.int64).tobytes()),
        f"{name}_ndim": _buffer(struct.pack("<i", view.ndim)),
    }
