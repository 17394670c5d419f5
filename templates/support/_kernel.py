"""Launches a variant's GPU kernels, from the source file beside its module."""

import functools
import re
import zlib
from typing import Any

import mlx.core as mx

from ._arguments import Arrays, Gains, Where, batch_size
from ._table import Table

_SIMD_WIDTH = 32
_THREADGROUP = (256, 1, 1)

# A source file is a shared header and then the bodies, each under a line like:
# // kernel rope(x, table, positions, factors) -> (x_out)
_BODY = re.compile(r"^// kernel (\w+)\((.*)\) -> \((.*)\)\s*$", re.MULTILINE)


class Kernel:
    """One backend's kernels. The file is read on first use."""

    def __init__(
        self,
        backend: str,
        file: str,
        table: Table,
        *,
        lanes: int,
        heads_per_thread: int,
    ) -> None:
        self.backend, self._file, self._table = backend, file, table.floats
        self._lanes, self._heads_per_thread = lanes, heads_per_thread

    def rotate(self, xs: Arrays, where: Where, gains: Gains) -> list[mx.array]:
        entry = "rope" if len(xs) == 1 else "rope_qk"
        return self._launch(entry, xs, (), where, _factors(*gains, 0.0))

    def norm_rotate(self, arrays: Arrays, where: Where, eps: float) -> list[mx.array]:
        factors = _factors(1.0, 1.0, eps)
        return self._launch("norm_rope_qk", arrays[:2], arrays[2:], where, factors)

    def _launch(
        self, entry: str, xs: Arrays, weights: Arrays, where: Where, factors: mx.array
    ) -> list[mx.array]:
        shapes, dtypes, threads = [], [], 0
        for x in xs:
            # As `thread_count` in the kernel source.
            shape = x.shape
            tokens = batch_size(shape) * shape[-2]
            head_groups = -(-x.size // (tokens * shape[-1] * self._heads_per_thread))
            needed = tokens * head_groups * self._lanes
            threads += needed + -needed % _SIMD_WIDTH
            shapes.append(shape)
            dtypes.append(x.dtype)
        positions = _offset_array(where) if isinstance(where, int) else where
        outputs: list[mx.array] = self._entries[entry](
            inputs=[*xs, *weights, self._table, positions, factors],
            output_shapes=shapes,
            output_dtypes=dtypes,
            grid=(threads, 1, 1),
            threadgroup=_THREADGROUP,
        )
        return outputs

    @functools.cached_property
    def _entries(self) -> dict[str, Any]:
        from importlib import resources  # Slow to import, and unused on a CPU.

        file = resources.files(str(__package__)) / self._file
        text = file.read_text(encoding="utf-8-sig")
        header, *bodies = _BODY.split(text)
        define = getattr(mx.fast, f"{self.backend}_kernel")
        return {
            name: define(
                # MLX may look a compiled kernel up by its name alone.
                name=f"{name}_{zlib.crc32(text.encode()):08x}",
                input_names=inputs.split(", "),
                output_names=outputs.split(", "),
                source=source,
                header=header,
                # The kernels read strides, so a transposed input needs no copy.
                ensure_row_contiguous=False,
            )
            for name, inputs, outputs, source in (
                bodies[start : start + 4] for start in range(0, len(bodies), 4)
            )
        }


@functools.lru_cache(maxsize=16)
def _factors(cos_gain: float, sin_gain: float, eps: float) -> mx.array:
    return mx.array([cos_gain, sin_gain, eps], mx.float32)


@functools.lru_cache(maxsize=4)
def _offset_array(offset: int) -> mx.array:
    return mx.array([offset], mx.int32)
