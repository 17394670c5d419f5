"""Measures a rotation by calling it, and writes it as the most exact spec that fits."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from ropegen.config.scalings import SCALINGS
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.patching.reading.record import Rotator
from ropegen.patching.verdicts import LeftAlone
from ropegen.verify.oracle import Floats, Oracle

# How far float32 `exp` and `pow` leave a frequency from its formula.
FREQUENCY_NOISE = 5e-6
DEFAULT_MAX_LEN = 2**15

# Keys and values from a module and its model's configuration. They only suggest specs.
Hints = Sequence[tuple[str, Any]]


def measure(rotator: Rotator, width: int, hints: Hints) -> Spec:
    """The rotation from position 0 to 1, as a spec. It remains to be confirmed."""
    step = _step(rotator, width, rotator.from_start(2))
    partners = np.flatnonzero(step[0, 1:]) + 1
    if len(partners) != 1 or 2 * partners[0] > width:
        raise LeftAlone("it does not rotate pairs of columns")
    if partners[0] > 1:
        layout, first = "half", np.arange(partners[0])
    else:
        moved = np.flatnonzero((step != np.eye(width)).any(axis=0))
        layout, first = "interleaved", np.arange(0, moved[-1], 2)
    second = first + partners[0]
    turns = step[first, first] + 1j * step[first, second]
    shape = {
        "head_dim": width,
        "rotary_dim": 2 * len(first),
        "layout": layout,
        "max_len": _max_len(hints),
    }
    if rotator.axes > 1:
        alone = np.eye(rotator.axes, dtype=int)[:, :, None, None] * np.arange(2)
        sines = [_step(rotator, width, where)[first, second] for where in alone]
        shape |= _sections(shape, np.abs(sines).argmax(axis=0), rotator.axes)
    inv_freq, factor = np.angle(turns), float(np.median(np.abs(turns)))
    for keys in _formulas(inv_freq, factor, hints):
        with contextlib.suppress(ValidationError):
            oracle = Oracle(spec := Spec.model_validate(shape | keys))
            if spec.position_limit == POSITION_LIMIT and np.allclose(
                [*oracle.inv_freq, oracle.attention_factor],
                [*inv_freq, factor],
                rtol=FREQUENCY_NOISE,
                atol=0,
            ):
                return spec
    raise LeftAlone("no variant can express its rotation")


def _step(rotator: Rotator, width: int, where: Any) -> Floats:
    """Row `i` is what becomes of column `i` in the second token."""
    basis = np.repeat(np.eye(width)[None, :, None], 2, axis=2)
    output = rotator.outputs(basis, where)[0]
    if output.shape != basis.shape:
        raise LeftAlone("it changes its input's shape")
    return output[0, :, 1]


def _max_len(hints: Hints) -> int:
    lengths = (value for key, value in hints if key == "max_position_embeddings")
    usable = (n for n in lengths if isinstance(n, int) and n > 0)
    return min(max(usable, default=DEFAULT_MAX_LEN), POSITION_LIMIT)


def _sections(shape: dict[str, Any], pair_axes: Any, axes: int) -> dict[str, Any]:
    sections = np.bincount(pair_axes, minlength=axes).tolist()
    for interleaved in (False, True):
        keys = {"sections": sections, "sections_interleaved": interleaved}
        if (Oracle(Spec.model_validate(shape | keys)).pair_axes == pair_axes).all():
            return keys
    raise LeftAlone("`sections` cannot express its position axes")


def _formulas(
    inv_freq: Floats, factor: float, hints: Hints
) -> Iterator[dict[str, Any]]:
    """Keys that may give these frequencies, the exact ones first."""
    bases = [v for key, v in hints if re.search("theta|base", key) and _is_number(v)]
    turning = inv_freq[inv_freq > 0]
    if len(turning) > 1:
        with np.errstate(over="ignore"):
            bases.append(_rounded((turning[0] / turning[1]) ** len(inv_freq), 4))
    scalings = [None, *_scalings(inv_freq, factor, hints)]
    for scaling, base in itertools.product(scalings, dict.fromkeys(bases)):
        yield {"base": base, "scaling": scaling}
    gain = {} if _rounded(factor, 6) == 1 else {"attention_factor": _rounded(factor, 8)}
    for _, stored in hints:
        if isinstance(stored, np.ndarray) and stored.shape == inv_freq.shape:
            yield {"inv_freq": stored.tolist(), **gain}
            yield {"inv_freq": [1 / f if f else 0 for f in stored.tolist()], **gain}
    yield {"inv_freq": [_rounded(f, 8) for f in inv_freq], **gain}


def _scalings(
    inv_freq: Floats, factor: float, hints: Hints
) -> Iterator[dict[str, Any]]:
    stretch = _rounded(1 / inv_freq[0], 6)
    yield {"rope_type": "linear", "factor": stretch}
    share = np.count_nonzero(inv_freq) / len(inv_freq)
    yield {
        "rope_type": "proportional",
        "factor": stretch,
        "partial_rotary_factor": share,
    }
    trained = {k: v for k, v in hints if k == "original_max_position_embeddings"}
    tables = [
        v for k, v in hints if isinstance(v, Mapping) and "factor" in str(list(v))
    ]
    for table, kind in itertools.product(tables, ("llama3", "yarn", "longrope")):
        keys = {**trained, **table, "rope_type": kind}
        fields = SCALINGS[kind].model_fields
        scaling = {k: v for k, v in keys.items() if k in fields and v is not None}
        yield scaling
        yield scaling | {"truncate": True}  # mlx-lm's YaRN ignores this key.
        yield scaling | {"attention_factor": _rounded(factor, 8)}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
