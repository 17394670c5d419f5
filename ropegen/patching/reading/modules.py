"""Reads each rotation off a loaded model."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from ropegen.config.spec import Spec
from ropegen.patching.finding import (
    Place,
    attributes,
    fingerprint,
    is_rope,
    makes_tables,
    parameter_names,
    places,
    settings,
)
from ropegen.patching.reading.measuring import Hints, measure
from ropegen.patching.reading.record import Record, Rotator, as_q_and_k
from ropegen.patching.reading.shapes import heads_given
from ropegen.patching.reading.tracing import FLOAT_TYPES
from ropegen.patching.runtime.classes import stock_copy
from ropegen.patching.verdicts import LeftAlone, Verdicts
from ropegen.verify.case import to_numpy

_ROW_OFFSETS = np.array([6, 41])


@dataclass(frozen=True, eq=False)
class Reading:
    """What some code was shown to compute."""

    rotator: Rotator
    spec: Spec
    record: Record
    # Whether it answers half-precision inputs in float32.
    widens: bool
    # The rank of the heads that a trial saw the model pass. Without one, even
    # `spec.head_dim` is only what the model's attributes state.
    rank_seen: int | None = None

    @functools.cached_property
    def takes_any_rank(self) -> bool:
        """Whether it reads inputs of other ranks than four as a variant does."""
        if self.rotator.placing == "positions":  # Each such call checks its ranks.
            return True
        shapes = [(2,), (2, 2), (2, 3), (1, 2, 2, 3), (2, 2, 2, 2)]
        trials: list[Any] = [((*s, self.spec.head_dim), 0) for s in shapes]
        if self.rotator.placing == "offset" and self.takes_row_offsets:
            trials += [(s, _ROW_OFFSETS) for s, _ in trials[1:] if s[0] == 2]
        return self.record.holds_for(trials)

    @functools.cached_property
    def takes_row_offsets(self) -> bool:
        """Whether an array gives each row an offset, even with as many rows as tokens."""
        return self.rotator.placing != "offset" or self.record.holds_for(
            ((2, 2, seq, self.spec.head_dim), _ROW_OFFSETS) for seq in (1, 2, 3)
        )

    @functools.cached_property
    def takes_any_width(self) -> bool:
        """Whether, like `nn.RoPE`, it passes on any columns after the rotated ones."""
        wider = self.spec.model_copy(update={"head_dim": self.spec.head_dim + 2})
        return Record(self.rotator, wider).mismatch(wider) < 1

    @functools.cached_property
    def ranks(self) -> frozenset[int]:
        """The ranks of positions for which the spec holds."""
        flat = replace(self.rotator, rank=2, axes=1)
        holds = (
            self.rotator.rank == 3 and Record(flat, self.spec).mismatch(self.spec) < 1
        )
        return frozenset({self.rotator.rank, *([2] if holds else [])})


def model_specs(model: Module) -> dict[str, Spec]:
    """Module path -> spec, for each RoPE module that calling it shows a spec to fit.

    No weight is evaluated, so the model may be built lazily.
    """
    readings = read_modules(model)
    return {p.path: r.spec for p, r in readings.items() if isinstance(r, Reading)}


def read_modules(
    model: Module, widths: Sequence[int] = ()
) -> dict[Place, Reading | LeftAlone]:
    """`widths` are head widths to try where the model shows none."""
    readings: dict[Place, Reading | LeftAlone] = {}
    verdicts = Verdicts()
    for place in filter(is_rope, places(model)):
        seen = heads_given(place)
        tried = seen[-1:] or tuple(dict.fromkeys(_stated_widths(place, widths)))
        read = functools.partial(_read_module, place, tried, len(seen) or None)
        try:
            key = fingerprint(place.module), len(seen), tried
            readings[place] = verdicts.recall(key, read)
        except LeftAlone as reason:
            readings[place] = reason
    return readings


def _read_module(place: Place, widths: Sequence[int], rank_seen: int | None) -> Reading:
    trials = itertools.product(_rotators(place.module), widths)
    reading = read_first(trials, hints_for(place))
    if vars(place.module).get("fused_apply"):
        _check_own_kernel(place.module, reading)
    if rank_seen not in (None, 4) and not reading.takes_any_rank:
        raise LeftAlone(f"no variant reads inputs of {rank_seen} axes as it does")
    return replace(reading, rank_seen=rank_seen)


def hints_for(place: Place) -> Hints:
    own = attributes(place.module).items()
    values = [
        (key, to_numpy(value) if _is_vector(value) else value) for key, value in own
    ]
    return [*values, *settings(place)]


def _is_vector(value: Any) -> bool:
    return isinstance(value, mx.array) and value.ndim == 1


def _rotators(module: Module) -> list[Rotator]:
    if hasattr(sys.modules.get(type(module).__module__), "SPEC"):
        raise LeftAlone("it is a variant's own module")
    if hasattr(module, "apply_rotary"):
        return by_positions(module, lambda m, x, at: as_q_and_k(m.apply_rotary, x, at))
    parameters = parameter_names(module)
    if makes_tables(module) or len(parameters) < 2:
        raise LeftAlone("it is not called as (x, offset) or (q, k)")
    is_single = parameters[1] == "offset"
    if "offset" not in parameters:
        return [Rotator(module, lambda m, x, _: as_q_and_k(m, x), "start")]
    offset = inspect.signature(module).parameters["offset"]

    def call(m: Module, x: mx.array, at: Any) -> Any:
        # So that the default is put to the test as well.
        is_default = (
            isinstance(at, int) and at == 0 and offset.default is not offset.empty
        )
        options = {} if is_default else {"offset": at}
        return [m(x, **options)] if is_single else as_q_and_k(m, x, **options)

    return [Rotator(module, call, "offset", is_single)]


def by_positions(module: Module, call: Callable[..., Any]) -> list[Rotator]:
    """Code that takes positions on several axes, or else on one."""

    def portably(twin: Module, x: mx.array, at: mx.array) -> Any:
        # mlx-vlm's switch for its Metal kernel, which cannot run on the CPU.
        vars(twin)["fused_apply"] = False
        return call(twin, x, at)

    axes = len(getattr(module, "mrope_section", None) or range(3))
    several = Rotator(module, portably, "positions", rank=3, axes=axes)
    return [several, replace(several, rank=2, axes=1)]


def _check_own_kernel(module: Module, reading: Reading) -> None:
    """The kernel must agree with the portable code, as far as a GPU's sin can show."""
    rotator = reading.rotator
    x = np.linspace(-1, 1, 12 * reading.spec.head_dim, dtype=np.float32).reshape(
        1, 2, 6, -1
    )
    positions = rotator.ranked(np.arange(6 * rotator.axes).reshape(-1, 1, 6))
    arrays = mx.array(x), mx.array(x), mx.array(positions, mx.int32)
    try:
        output = stock_copy(module).apply_rotary(*arrays)[0]
        mx.eval(output)
    except Exception as error:
        raise LeftAlone(f"its kernel raised {type(error).__name__}: {error}") from error
    if not np.allclose(
        to_numpy(output), rotator.outputs(x.astype(float), positions)[0], atol=1e-3
    ):
        raise LeftAlone("its kernel and its portable code rotate differently")


def _stated_widths(place: Place, others: Sequence[int]) -> Iterator[int]:
    own = attributes(place.module)
    stated = [
        attributes(place.holders[0]).get("head_dim"),
        own.get("dims"),
        own.get("dim"),
    ]
    stated += [2 * v.size for v in own.values() if _is_vector(v)]
    yield from (width for width in (*stated, *others) if isinstance(width, int))


def read_first(trials: Iterable[tuple[Rotator, int]], hints: Hints) -> Reading:
    """The first rotator and head width that can be read. Else raises the first reason."""
    reasons = []
    for rotator, width in trials:
        try:
            return _read(rotator, width, hints)
        except LeftAlone as reason:
            reasons.append(reason)
    raise reasons[0] if reasons else LeftAlone("nothing shows how wide its heads are")


def _read(rotator: Rotator, width: int, hints: Hints) -> Reading:
    if width > 1024 or width % 2:
        raise LeftAlone(f"no variant takes heads of {width} columns")
    shape, where = (1, 2, 3, width), rotator.from_start(3)
    try:
        graphs = [rotator.graph(shape, where, dtype) for dtype in FLOAT_TYPES]
        other_mode = stock_copy(rotator.module).train(not rotator.module.training)
        if (
            replace(rotator, module=other_mode).graph(shape, where).recipe()
            != graphs[0].recipe()
        ):
            raise LeftAlone("it rotates differently in training")
        spec = measure(rotator, width, hints)
        if rotator.has_state(width):
            raise LeftAlone("one call changes what the next one does")
    except LeftAlone:
        raise
    except Exception as error:
        raise LeftAlone(f"calling it raised {type(error).__name__}: {error}") from error
    graphs[0].check_smooth()
    results = [set(graph.output_types) for graph in graphs]
    widens = results == [{mx.float32}] * len(FLOAT_TYPES)
    if not widens and results != [{dtype} for dtype in FLOAT_TYPES]:
        raise LeftAlone("it changes its input's dtype")
    record = Record(rotator, spec)
    if record.mismatch(spec) >= 1:
        raise LeftAlone(
            "its rotation is not the same at every position and length, "
            "as with dynamic scaling"
        )
    return Reading(rotator, spec, record, widens)
