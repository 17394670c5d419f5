"""Launches a variant's GPU kernel, from the source file beside its module."""

import functools
import math
import struct
from importlib import resources
from typing import Any, NamedTuple

import mlx.core as mx

from ._arguments import ArgumentValueError
from ._backend import Backend
from ._call import Arrays, Call, Offsets, Positions, Tables, Variant

STAMP = ""

_THREADGROUP = 256
# From this many tokens on, a thread applies its cos and sin to a run of several heads.
_MANY_TOKENS, _RUN = 32, 4
# MLX puts a smaller input in another address space, and compiles another library for it.
_DEVICE_SIZE = 8
_MAX_CUDA_GRID = 65535
# How each language spells a thread's position, and the number of tokens.
_POSITION_AND_SEQ = {
    "metal": "thread_position_in_grid, threads_per_grid.x / ropegen::lanes",
    "cuda": "ropegen::position(), q_shape[2]",
}

# For each source of cos and sin: the kernel's inputs, and how it hands them on.
_PLACES: dict[type, tuple[list[str], str]] = {
    Offsets: (["offsets"], "offsets"),
    Positions: (["positions"], "ropegen::positions(positions, &positions_strides[1])"),
    Tables: (
        ["cosines", "sines"],
        "ropegen::tables(cosines, &cosines_strides[0], sines, &sines_strides[0])",
    ),
}


class _Settings(NamedTuple):
    """The kernel's `Settings`, field for field."""

    q_heads: int
    k_heads: int
    run: int
    q_runs: int
    batch_step: int
    is_tokens_first: bool
    is_reversed: bool
    is_wide: bool
    gain: float
    eps: float
    weight_offset: float


class Kernel(Backend):
    """The `metal` or `cuda` backend. The file is read on first use."""

    def __init__(
        self, variant: Variant, name: str, file: str, stamp: str, lanes: int
    ) -> None:
        super().__init__(variant)
        self._name, self._file, self._stamp, self._lanes = name, file, stamp, lanes
        self._define = functools.cache(self._new_kernel)

    def is_default(self) -> bool:
        is_present: bool = getattr(mx, self._name).is_available()
        return is_present and mx.default_device().type == mx.gpu

    def start(self, offset: int) -> mx.array:
        return mx.array([[offset]] * _DEVICE_SIZE)

    def forward(self, call: Call) -> Arrays:
        # A thread takes q or k by choosing a pointer, so the two must be of one type.
        if any(len({x.dtype for x in both}) > 1 for both in (call.xs, call.weights)):
            return [self.forward(part)[0] for part in call.split()]
        batch, _, seq, width = call.xs[0].shape
        heads = [x.shape[1] for x in call.xs]
        run = _RUN if batch * seq >= _MANY_TOKENS else 1
        runs = [math.ceil(count / run) for count in heads]
        if self._name == "cuda" and max(batch, sum(runs)) > _MAX_CUDA_GRID:
            raise ArgumentValueError(f"CUDA takes up to {_MAX_CUDA_GRID} rows or heads")
        places, rows = self._places(call)
        settings = _Settings(
            q_heads=heads[0],
            k_heads=sum(heads[1:]),
            run=run,
            q_runs=runs[0],
            batch_step=int(rows > 1),
            # Outputs are written in the caller's order, so that nothing need copy them.
            is_tokens_first=call.is_tokens_first and seq > 1,
            is_reversed=call.is_reversed,
            is_wide=self.variant.is_wide(call.place),
            gain=call.gain,
            eps=call.eps,
            weight_offset=call.weight_offset,
        )
        inputs = [
            *map(_in_device_memory, call.xs),
            # A weight nearly always is contiguous, and then this launches nothing.
            *(_in_device_memory(mx.contiguous(weight)) for weight in call.weights),
            *places,
            _constants(settings, self.variant.table),
        ]
        place: type = type(call.place)
        kernel = self._define(len(heads), bool(call.weights), place)
        across = min(_THREADGROUP, 1 << (seq * self._lanes - 1).bit_length())
        is_swapped = settings.is_tokens_first
        outputs: Arrays = kernel(
            inputs=inputs,
            output_shapes=[
                (batch, seq, count, width) if is_swapped else (batch, count, seq, width)
                for count in heads
            ],
            output_dtypes=[x.dtype for x in call.xs],
            grid=(seq * self._lanes, sum(runs), batch),
            threadgroup=(across, _THREADGROUP // across, 1),
        )
        return [y.swapaxes(1, 2) for y in outputs] if is_swapped else outputs

    def _places(self, call: Call) -> tuple[Arrays, int]:
        """The kernel's inputs for `call.place`, and for how many rows they are."""
        batch, _, seq, _ = call.xs[0].shape
        match call.place:
            case Offsets(starts):
                rows = math.prod(starts.shape[-1:])
                starts = mx.contiguous(starts) if rows > 1 else starts
                if starts.size < _DEVICE_SIZE:
                    starts = mx.broadcast_to(starts, (_DEVICE_SIZE, rows))
                return [starts], rows
            case Positions(values):
                shape = (_DEVICE_SIZE, self.variant.axes, batch, seq)
                return [mx.broadcast_to(values, shape)], batch
        return [*map(_in_device_memory, call.place)], len(call.place.cos)

    def _new_kernel(self, count: int, has_norm: bool, place: type) -> Any:
        """One call of the file's `rotate`. MLX binds only the strides that it names."""
        xs, (places, source) = ["q", "k"][:count], _PLACES[place]
        weights = [f"{x}_weight" for x in xs if has_norm]
        arguments = [_POSITION_AND_SEQ[self._name], "constants"]
        for x in (xs[0], xs[-1]):
            weight = f", {x}_weight" if has_norm else ""
            arguments += [f"ropegen::operand({x}, &{x}_strides[0], {x}_out{weight})"]
        arguments += [source]
        return getattr(mx.fast, f"{self._name}_kernel")(
            name="_".join(["rope", *xs, *weights, *places, self._stamp]),
            input_names=[*xs, *weights, *places, "constants"],
            output_names=[f"{x}_out" for x in xs],
            source=f"ropegen::rotate<{str(has_norm).lower()}>({', '.join(arguments)});",
            header=self._read(),
            ensure_row_contiguous=False,  # Or MLX would first copy each strided input.
        )

    def _read(self) -> str:
        file = resources.files(str(__package__)) / self._file
        text = file.read_text(encoding="utf-8-sig") if file.is_file() else ""
        if f"// Stamp: {self._stamp}" not in text:
            raise ImportError(
                f"{file} is missing, or from another build than the module in use; "
                "run `ropegen build`, and start this program again"
            )
        return text


@functools.lru_cache(maxsize=32)
def _constants(settings: _Settings, table: bytes) -> mx.array:
    """Both in one buffer, which saves a binding. A model needs only a few of these."""
    words: Any = memoryview(struct.pack("<8I3f4x", *settings) + table).cast("I")
    return mx.array(words)


def _in_device_memory(array: mx.array) -> mx.array:
    """A view that MLX takes to be large enough. The kernel ignores the added axis."""
    if array.size >= _DEVICE_SIZE:
        return array
    return mx.broadcast_to(array[..., None], (*array.shape, _DEVICE_SIZE))
