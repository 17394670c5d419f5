"""Writes a measured rotation as a spec, for model types that only a port knows."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import ValidationError

from ropegen.config.scalings import SCALINGS
from ropegen.config.spec import Spec
from ropegen.ports.comparing import differences, ladder_base
from ropegen.ports.measuring import Rotation, Unreadable
from ropegen.ports.reader import Layer


def fit_spec(layer: Layer, keys: dict[str, Any], max_len: int) -> Spec:
    """The first spec that agrees with the layer; the file's `keys` only suggest some."""
    rotation = layer.rotation
    shape = {
        "head_dim": layer.head_dim,
        "rotary_dim": rotation.rotary_dim,
        "layout": rotation.layout,
        "max_len": max_len,
    }
    hints = [*vars(layer.module).items(), *_entries(keys)]
    for formula, axes in itertools.product(_formulas(rotation, hints), _axes(rotation)):
        with contextlib.suppress(ValidationError):
            spec = Spec.model_validate(shape | formula | axes)
            if not differences(rotation, spec):
                return spec
    raise Unreadable("no variant can express its rotation")


def _entries(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield str(key), value
        if isinstance(value, dict):
            yield from _entries(value)


def _axes(rotation: Rotation) -> list[dict[str, Any]]:
    if not rotation.pair_axes or not any(rotation.pair_axes):
        return [{}]
    sections = np.bincount(rotation.pair_axes).tolist()
    return [{"sections": sections, "sections_interleaved": b} for b in (False, True)]


def _formulas(
    rotation: Rotation, hints: list[tuple[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Keys that may give the rotation's frequencies, the exact ones first."""
    inv_freq, factor = rotation.inv_freq, float(f"{rotation.attention_factor:.6g}")
    stated = (value for key, value in hints if re.search("theta|base", key))
    bases = [base for base in stated if isinstance(base, int | float)]
    tables = [v for _, v in hints if isinstance(v, dict) and "factor" in str(list(v))]
    lengths = {k: v for k, v in hints if k == "original_max_position_embeddings"}
    linear = {"rope_type": "linear", "factor": float(f"{1 / inv_freq[0]:.6g}")}
    share = np.count_nonzero(inv_freq) / len(inv_freq)
    scalings: list[Any] = [None]
    for table, (kind, scaling) in itertools.product(tables, SCALINGS.items()):
        given = (lengths | table | {"rope_type": kind}).items()
        known = {k: v for k, v in given if k in scaling.model_fields and v is not None}
        scalings += [known, known | {"attention_factor": factor}]
    scalings += [
        linear,
        linear | {"rope_type": "proportional", "partial_rotary_factor": share},
    ]
    for base, scaling in itertools.product(
        dict.fromkeys([*bases, ladder_base(inv_freq)]), scalings
    ):
        yield {"base": base, "scaling": scaling}
    listed = [float(f"{frequency:.8g}") for frequency in inv_freq]
    yield {"inv_freq": listed, "attention_factor": None if factor == 1 else factor}
