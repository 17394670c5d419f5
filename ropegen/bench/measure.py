"""Checks each contender's result, then times them in turn."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.bench.axial import CHAIN, axial_contenders
from ropegen.bench.contenders import (
    FAST,
    FLOOR,
    GENERIC,
    OURS,
    Call,
    Where,
    contenders,
    fast_rope,
)
from ropegen.bench.matrix import Cell, Workload
from ropegen.config.spec import Spec
from ropegen.errors import VerificationError
from ropegen.verify.case import DTYPES, Case
from ropegen.verify.compare import Mismatch, References, generic_module
from ropegen.verify.oracle import Oracle

Arrays = Sequence[mx.array]

# A model calls RoPE once for each layer at every offset, and evaluates them together.
LAYERS = 16
MIN_ROUNDS, MAX_ROUNDS, SECONDS_PER_CELL = 5, 25, 0.6
# Far enough in for a wrong frequency to show.
FIRST_DECODED = 500
# A peer that is further out than this computes something else, and is not timed.
MAX_PEER_ERROR = 0.1


@dataclass(frozen=True)
class Result:
    cell: Cell
    # By contender: the median time of one call, and the worst relative error.
    microseconds: dict[str, float]
    errors: dict[str, float]

    @property
    def fastest_peer(self) -> str:
        peers = self.microseconds.keys() - {OURS, FLOOR}
        return min(peers, key=self.microseconds.__getitem__)

    @property
    def stock(self) -> str:
        """What a model would use in ropegen's place."""
        return FAST if FAST in self.microseconds else CHAIN

    def speedup(self, peer: str) -> float:
        return self.microseconds[peer] / self.microseconds[OURS]


def measure(cell: Cell, variant: Any, spec: Spec) -> Result:
    mx.random.seed(0)
    at = places(cell.workload, spec.max_len)
    first = next(at)
    if cell.workload.where == "tables":
        case, calls = axial_contenders(cell, variant, spec)
    else:
        case, calls = _text_contenders(cell, variant, spec, first)
    errors = _check(cell, spec, case, calls, first)
    calls = {
        name: call
        for name, call in calls.items()
        if name in (OURS, FAST, CHAIN, FLOOR) or errors[name] < MAX_PEER_ERROR
    }

    run = chained if mx.default_device().type == mx.gpu else independent
    times = timed_rounds(calls, case.inputs, at, run, SECONDS_PER_CELL, MIN_ROUNDS)
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    return Result(cell, medians, errors)


def timed_rounds(
    calls: dict[str, Call],
    inputs: Arrays,
    at: Iterator[Where],
    run: Callable[[Call, Arrays, Where, int], list[Arrays]],
    seconds: float,
    least: int,
) -> dict[str, list[float]]:
    """The microseconds of one call in each round: `least` rounds, and all that fit."""
    is_gpu = mx.default_device().type == mx.gpu
    repeats = min(LAYERS, max(1, (2**27 if is_gpu else 2**21) // inputs[0].size))
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, began = np.random.default_rng(0), time.perf_counter()
    for rounds, where in enumerate(itertools.islice(at, MAX_ROUNDS)):
        spent = time.perf_counter() - began
        if rounds >= least and spent + spent / rounds > seconds:
            break
        # Shuffled, so that nobody always inherits the same rival's freed memory.
        for name in order.permutation(list(calls)):
            start = time.perf_counter()
            mx.eval(run(calls[name], inputs, where, repeats))
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return times


def independent(call: Call, inputs: Arrays, where: Where, repeats: int) -> list[Arrays]:
    """A CPU runs one call at a time anyway, and each keeps a model's strides."""
    return [call(inputs[0], inputs[-1], where) for _ in range(repeats)]


def chained(call: Call, inputs: Arrays, where: Where, repeats: int) -> list[Arrays]:
    """Each call takes the last one's results, as a model's layers do.

    A GPU would overlap independent calls, which hides their latency, and stock could not
    update its inputs in place.
    """
    dtype = inputs[0].dtype
    for _ in range(repeats):
        inputs = [y.astype(dtype) for y in call(inputs[0], inputs[-1], where)]
    return [inputs]


def text_inputs(workload: Workload, head_dim: int, dtype: mx.Dtype) -> Arrays:
    """q and k, transposed as models pass them, and a norm weight."""
    q, k = (
        mx.random.normal((workload.batch, workload.seq, heads, head_dim))
        .astype(dtype)
        .swapaxes(1, 2)
        for heads in (max(1, workload.width // (n * head_dim)) for n in (1, 4))
    )
    weight = mx.random.uniform(0.5, 1.5, (head_dim,)).astype(dtype)
    mx.eval(q, k, weight)
    return q, k, weight


def _text_contenders(
    cell: Cell, variant: Any, spec: Spec, where: Any
) -> tuple[Case, dict[str, Call]]:
    workload = cell.workload
    q, k, weight = text_inputs(workload, spec.head_dim, DTYPES[cell.dtype])
    case = Case(
        workload.name,
        "gradient" if cell.entry == "backward" else "rope_qk",
        (q,) if cell.entry == "rope" else (q, k),
        weights=(weight, weight) if cell.entry == "norm_rope_qk" else (),
        **{"positions" if workload.where == "positions" else "offset": where},
    )
    return case, contenders(cell, variant, Oracle(spec), weight)


def places(workload: Workload, max_len: int) -> Iterator[Where]:
    random = np.random.default_rng(0)
    limit = min(max_len, 2 * FIRST_DECODED)
    for step in itertools.count():
        match workload.where:
            case "start" | "tables":
                yield 0
            case "moving offset":
                yield (FIRST_DECODED + step) % max_len
            case "offset vector":
                yield mx.array(random.integers(limit, size=workload.batch), mx.int32)
            case "positions":
                shape = (workload.batch, workload.seq)
                yield mx.array(random.integers(limit, size=shape), mx.int32)


def _check(
    cell: Cell, spec: Spec, whole: Case, calls: dict[str, Call], where: Where
) -> dict[str, float]:
    """Hold ropegen to its bound and find every error. This also warms each call up."""

    def sample(arrays: Arrays) -> tuple[mx.array, ...]:
        # float64 on every head would take longer than the timing.
        return tuple(x[:, :, -1:] if whole.seq_axis == 1 else x[:, -1:] for x in arrays)

    case, outputs = dataclasses.replace(whole, inputs=sample(whole.inputs)), {}
    for name, call in calls.items():
        # In turn, so that a compiled peer captures its eager twin's finished tables; and
        # twice, because ropegen replays from the second call on.
        for _ in range(2):
            outputs[name] = sample(call(whole.inputs[0], whole.inputs[-1], where))
            mx.eval(outputs[name])
    references = References(spec)
    try:
        references.check(case, outputs[OURS])
    except Mismatch as error:
        raise VerificationError(
            f"{cell.variant}, {cell.entry}, {case.name}: {error}"
        ) from None
    return {
        name: references.error(case, ys)
        for name, ys in outputs.items()
        if name != FLOOR
    }


def errors_by_position(variant: Any, spec: Spec) -> dict[str, list[float]]:
    """The worst float32 error of ropegen and its peers, from the start to the limit."""
    oracle, references = Oracle(spec), References(spec)
    fast, generic = fast_rope(oracle), generic_module(oracle)
    seq = min(8, spec.max_len)
    x = mx.random.normal((1, 4, seq, spec.head_dim), key=mx.random.key(0))
    curves: dict[str, list[float]] = {"position": [], OURS: [], FAST: [], GENERIC: []}
    for end in np.unique(
        np.geomspace(seq, spec.max_len, 40).round().astype(int)
    ).tolist():
        case = Case("accuracy", "rope", (x,), end - seq)
        outputs = {
            OURS: variant.rope(x, end - seq),
            FAST: fast(x, end - seq),
            GENERIC: generic(x, x, offset=end - seq)[0],
        }
        curves["position"].append(end - 1)
        for name, y in outputs.items():
            curves[name].append(references.error(case, [y]))
    return curves
