"""Which calls are timed."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ropegen.config.spec import Spec

DTYPES = ("bfloat16", "float32", "float16")
QUICK_CASES = 18
AXIAL_TOKENS = (1024, 2500, 4608)

_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
SUITE = {
    name: Spec.model_validate(keys)
    for name, keys in {
        "d128_long": {"head_dim": 128, "max_len": 131072, "base": 500000},
        "d64": {"head_dim": 64, "max_len": 8192},
        "d128_interleaved": {
            "head_dim": 128,
            "max_len": 2**24,
            "layout": "interleaved",
        },
        "d80_partial": {"head_dim": 80, "rotary_dim": 32, "max_len": 8192},
        "d64_yarn": {
            "head_dim": 64,
            "max_len": 131072,
            "base": 150000,
            "scaling": _YARN,
        },
        "d16_short": {"head_dim": 16, "max_len": 1026},
        "d512": {"head_dim": 512, "max_len": 262144, "base": 1000000},
        "d256_partial_interleaved": {
            "head_dim": 256,
            "rotary_dim": 64,
            "max_len": 2048,
            "layout": "interleaved",
        },
        "flux": {
            "head_dim": 128,
            "max_len": 512,
            "layout": "interleaved",
            "axes_dims": [16, 56, 56],
        },
        "qwen_vision": {"head_dim": 80, "max_len": 512, "axes_dims": [40, 40]},
    }.items()
}


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    seq: int
    where: Literal["start", "moving offset", "offset vector", "positions", "tables"]
    # Columns of q across its heads; k has a quarter as many. With tables: heads of each.
    width: int = 4096


DECODE = Workload("decode", 1, 1, "moving offset")
PREFILL = Workload("prefill 512", 1, 512, "start")
WORKLOADS = (
    DECODE,
    PREFILL,
    Workload("decode x16", 16, 1, "moving offset"),
    Workload("decode x8, offsets", 8, 1, "offset vector"),
    Workload("prefill 17", 1, 17, "start"),
    Workload("positions 2x100", 2, 100, "positions", width=2048),
    Workload("prefill 2048", 1, 2048, "start", width=1024),
    Workload("prefill 8192", 1, 8192, "start", width=1024),
)


@dataclass(frozen=True)
class Cell:
    variant: str
    entry: str
    workload: Workload
    dtype: str


def cells(
    variants: Mapping[str, Spec], entries: tuple[str, ...], full: bool
) -> list[Cell]:
    """Text workloads for most variants, and axial ones for those with `axes_dims`."""
    text = {name: spec for name, spec in variants.items() if not spec.axes_dims}
    axial = [
        _axial_cell(name, spec, seq, dtype)
        for name, spec in variants.items()
        if spec.axes_dims
        for seq in AXIAL_TOKENS[: None if full else 1]
        for dtype in DTYPES[: 2 if full else 1]
    ]
    chosen = _text_cells(text, entries, full) if text else []
    return chosen + [cell for cell in axial if cell.entry in entries]


def _axial_cell(name: str, spec: Spec, seq: int, dtype: str) -> Cell:
    """A diffusion block, with its norm; in the half layout, a vision tower's."""
    entry, heads = ("rope_qk", 16) if spec.layout == "half" else ("norm_rope_qk", 24)
    return Cell(name, entry, Workload(f"axial {seq}", 1, seq, "tables", heads), dtype)


def _text_cells(
    variants: Mapping[str, Spec], entries: tuple[str, ...], full: bool
) -> list[Cell]:
    """The entry points take turns, so that each meets every workload and dtype."""
    chosen = []
    laps = len(WORKLOADS) * len(DTYPES) if full else -(-QUICK_CASES // len(variants))
    for (index, (name, spec)), lap in itertools.product(
        enumerate(variants.items()), range(laps)
    ):
        if full:
            row, column = divmod(lap, len(DTYPES))
            turn = index + row + 2 * column
        else:
            # The longest workloads would take most of a quick run.
            step = index * laps + lap
            row, column, turn = step % 6, (step + step // 6) % 3, step + step // 6
        workload = WORKLOADS[row]
        if workload.seq <= spec.max_len:
            entry = entries[turn % len(entries)]
            chosen.append(Cell(name, entry, workload, DTYPES[column]))
    # A lap at a time, so that a run that stops early has still seen every variant.
    return chosen if full else [c for lap in range(laps) for c in chosen[lap::laps]]
