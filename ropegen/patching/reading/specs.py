"""Writes what was read as a variant's spec."""

import functools
from typing import Any

import numpy as np
from pydantic import ValidationError

from ropegen.config.spec import Spec
from ropegen.patching.refusal import LeftAlone
from ropegen.verify.oracle import Oracle

# Longer texts are as exact. One length for all lets models share a cached variant.
_MAX_LEN = 2**15


def make_spec(width: int, rotated: int, layout: str, **keys: Any) -> Spec:
    """Equal specs are one object, so that a call can tell them apart quickly."""
    shape = {"head_dim": width, "rotary_dim": rotated, "layout": layout}
    try:
        return _interned(Spec.model_validate(shape | keys | {"max_len": _MAX_LEN}))
    except ValidationError as error:
        problem = error.errors()[0]
        what = " ".join([*map(str, problem["loc"][:1]), problem["msg"]])
        raise LeftAlone(f"no variant can express it ({what})") from None


@functools.cache
def _interned(spec: Spec) -> Spec:
    return spec


def with_sections(spec: Spec, pair_axes: Any, axes: int) -> Spec:
    """The spec whose pairs each follow the position axis given for it."""
    shape = spec.head_dim, spec.rotary_dim, spec.layout
    keys = spec.model_dump(include={"inv_freq", "attention_factor"})
    keys["sections"] = np.bincount(pair_axes, minlength=axes).tolist()
    for interleaved in (False, True):
        found = make_spec(*shape, **keys, sections_interleaved=interleaved)
        if np.array_equal(Oracle(found).pair_axes, pair_axes):
            return found
    raise LeftAlone("`sections` cannot express its position axes")
