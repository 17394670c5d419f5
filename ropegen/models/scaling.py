"""Turns transformers' RoPE parameters into a variant's `scaling` table."""

import reprlib
from typing import Any

from ropegen.config.scalings import SCALINGS, LongRope, Scaling, Yarn
from ropegen.config.schema import parse
from ropegen.errors import InputError
from ropegen.models.identifying import BY_HAND

BLOCK = "rope_scaling or rope_parameters"


def read_scaling(
    parameters: dict[str, Any], context: int, label: str
) -> Scaling | None:
    """`context` is the model's max_position_embeddings."""
    kind = parameters.get("rope_type")
    if kind == "default":
        return None
    if not isinstance(kind, str) or kind not in SCALINGS:
        raise InputError(
            f"{label}: {BLOCK}: unknown rope_type {reprlib.repr(kind)}; change it to one "
            f"of {', '.join(SCALINGS)} if that is the same maths, or {BY_HAND}"
        )
    # Like transformers, pass over null values and keys that the scaling does not read.
    keys = {
        key: parameters[key]
        for key in SCALINGS[kind].model_fields
        if parameters.get(key) is not None
    }
    if kind == "dynamic":
        keys["original_max_position_embeddings"] = context
    for key in ("beta_fast", "beta_slow"):
        if keys.get(key) == 0:  # transformers takes 0 for the default.
            del keys[key]
    scaling = parse(SCALINGS[kind], keys, f"{label}: {BLOCK}")
    if isinstance(scaling, Yarn | LongRope) and scaling.factor is None:
        # Left out, it would follow max_len, and --max-len would change the outputs.
        factor = context / scaling.original_max_position_embeddings
        return scaling.model_copy(update={"factor": factor})
    return scaling


def extended_context(scaling: Scaling | None) -> int:
    """How far YaRN reaches; files often leave max_position_embeddings as it was."""
    if isinstance(scaling, Yarn) and scaling.factor:
        return int(
            min(scaling.factor * scaling.original_max_position_embeddings, 2**24)
        )
    return 0
