"""Launches a variant's GPU kernel, from the source file beside its module."""

import math
from importlib import resources
from typing import Any

import mlx.core as mx

from ._backend import Backend
from ._rotation import Arrays, Call

STAMP = ""

_THREADGROUP = 256
# From this many tokens on, a thread applies its table rows to a run of several heads.
_MANY_TOKENS, _RUN = 32, 4
# MLX passes a smaller input in another address space.
_MIN_DEVICE_SIZE = 8
_MAX_CUDA_GRID = 65535
_THREAD_POSITION = {"metal": "thread_position_in_grid", "cuda": "ropegen::position()"}


class Kernel(Backend):
    """The `metal` or `cuda` backend. The file is read on first use."""

    def __init__(
        self, name: str, file: str, stamp: str, table: mx.array, lanes: int, axes: int
    ) -> None:
        self._name, self._file, self._stamp = name, file, stamp
        self._table, self._lanes, self._axes = table.view(mx.float32), lanes, axes
        mx.eval(self._table)  # A lazy array cannot be used from another thread.
        self._entries: dict[tuple[object, ...], Any] = {}

    def is_default(self) -> bool:
        is_present: bool = getattr(mx, self._name).is_available()
        return is_present and mx.default_device().type == mx.gpu

    def forward(self, call: Call) -> Arrays:
        xs, weights, where = call.xs, call.weights, call.where
        # A thread takes q or k by choosing a pointer, so the two must be of one type.
        if any(len(set(map(_pointer_type, arrays))) > 1 for arrays in (xs, weights)):
            return [self.forward(part)[0] for part in call.split()]
        batch, _, seq, width = xs[0].shape
        source, at = _source_of(where), where[0]
        # Positions for several axes are usually broadcast, and would have to be copied.
        is_one_token = seq == 1 and (source in ("offsets", "given") or len(at) == 1)
        # The one-token kernel counts elements in 32 bits.
        is_one_token = is_one_token and all(x.size < 2**31 for x in xs)
        if not is_one_token and source == "given":
            where = [mx.broadcast_to(t, (batch, *t.shape[1:])) for t in where]
        elif not is_one_token:
            at = at[:, None] if source == "offsets" else at
            where = [mx.broadcast_to(at, (self._axes, batch, seq))]

        run = _RUN if batch * seq >= _MANY_TOKENS and not is_one_token else 1
        heads = [x.shape[1] for x in xs]
        runs = [math.ceil(count / run) for count in heads]
        if self._name == "cuda" and max(batch, sum(runs)) > _MAX_CUDA_GRID:
            raise ValueError(f"CUDA takes up to {_MAX_CUDA_GRID} rows, or heads")
        # Outputs are written in the caller's order, so that nothing need copy them.
        tokens_first = call.seq_axis not in (-2, 2) and not is_one_token
        batch_step = int(len(at) > 1 if source == "given" else at.size > 1)
        sizes = [heads[0], sum(heads[1:]), batch_step, runs[0], run, seq, tokens_first]
        gains, norm = [abs(call.gain), call.gain], [call.eps, call.weight_offset]
        settings = mx.array(sizes, mx.uint32), mx.array(norm if weights else gains)
        across = min(_THREADGROUP, 1 << (seq * self._lanes - 1).bit_length())
        flags = (is_one_token, bool(weights), bool(call.weight_offset))
        outputs: Arrays = self._entry(len(xs), source, flags)(
            inputs=[*xs, *weights, *where, self._table, *settings],
            output_shapes=[
                (batch, seq, count, width) if tokens_first else x.shape
                for x, count in zip(xs, heads, strict=True)
            ],
            output_dtypes=[x.dtype for x in xs],
            grid=(seq * self._lanes, sum(runs), batch),
            threadgroup=(across, _THREADGROUP // across, 1),
        )
        return [y.swapaxes(1, 2) for y in outputs] if tokens_first else outputs

    def _entry(self, count: int, source: str, flags: tuple[bool, bool, bool]) -> Any:
        """One call of the file's `rotate`. MLX binds only the strides that it names."""
        key, (is_one_token, has_norm, _) = (count, source, *flags), flags
        if key in self._entries:
            return self._entries[key]
        xs = ["q", "k"][:count]
        weights = [f"{x}_weight" for x in xs if has_norm]
        where = ["cosines", "sines"] if source == "given" else ["positions"]
        arguments = []
        # Each parameter needs an argument, so an absent array gets a stand-in.
        for names in (xs, weights or ["factors"], where):
            for name in (names[0], names[-1]):
                has_strides = not is_one_token and name != "factors"
                arguments += [name, f"&{name}_strides[0]" if has_strides else "nullptr"]
        arguments += ["table, sizes, factors", f"q_out, {xs[-1]}_out"]
        form = ", ".join([*map(str, flags), f"ropegen::{source}"]).lower()
        thread = _THREAD_POSITION[self._name]
        self._entries[key] = getattr(mx.fast, f"{self._name}_kernel")(
            name="_".join(map(str, ["rope", *key, self._stamp])),
            input_names=[*xs, *weights, *where, "table", "sizes", "factors"],
            output_names=[f"{x}_out" for x in xs],
            source=f"ropegen::rotate<{form}>({thread}, {', '.join(arguments)});",
            header=self._read(),
            # Longer inputs are read where they lie. One token nearly always lies in rows.
            ensure_row_contiguous=is_one_token,
        )
        return self._entries[key]

    def _read(self) -> str:
        file = resources.files(str(__package__)) / self._file
        text = file.read_text(encoding="utf-8-sig") if file.is_file() else ""
        if f"// Stamp: {self._stamp}" not in text:
            raise ImportError(
                f"{file} is missing, or from another build than the module in use; "
                "run `ropegen build`, and start this program again"
            )
        return text


def _source_of(where: Arrays) -> str:
    """The kernel's name for this source of cos and sin."""
    if where[0].ndim == 1 or where[1:]:
        return "given" if where[1:] else "offsets"
    return "fractions" if mx.issubdtype(where[0].dtype, mx.floating) else "positions"


def _pointer_type(array: mx.array) -> tuple[mx.Dtype, bool]:
    return array.dtype, array.size < _MIN_DEVICE_SIZE
