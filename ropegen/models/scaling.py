"""Turns a layer type's RoPE parameters into a variant's `scaling` table."""

import math
import reprlib
from typing import Annotated, Any

from pydantic import Field, StrictBool

from ropegen.config.scalings import (
    SCALINGS,
    AttentionFactor,
    Dynamic,
    Linear,
    Llama3,
    LongRope,
    Scaling,
    Yarn,
)
from ropegen.config.schema import Positive, Real, parse
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.emit.frequencies import frequencies
from ropegen.models import position_keys as names
from ropegen.models.request import WRITE_IT_YOURSELF, Request

SCALING_TABLE = "rope_scaling or rope_parameters"
TRAINED_LENGTH = "original_max_position_embeddings"

# Keys of the table that are not the scaling's to read.
READ_ELSEWHERE = (
    "type",
    "rope_type",
    "rope_theta",
    "partial_rotary_factor",
    "max_position_embeddings",
    "interleaved",
    TRAINED_LENGTH,
    *names.MROPE,
    *names.HAS_AXES,
)
# Keys beyond transformers' own that a scaling takes; `apply_extra_keys` follows them.
EXTRA_KEYS = {
    "dynamic": ("alpha",),
    "yarn": ("attn_factor", "apply_yarn_scaling"),
    "longrope": ("short_mscale", "long_mscale"),
}
# Keys that only tune one scaling, and so mean nothing when the table names another;
# and the usual value of each, which is not worth a note.
TUNING_KEYS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "mscale": 1,
    "mscale_all_dim": 1,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
}
# Keys that change nothing when they are 1.
MULTIPLIERS = ("factor", "attention_factor", "attn_factor", "extrapolation_factor")


def read_scaling(
    parameters: dict[str, Any], context: int | None, request: Request
) -> Scaling | None:
    """`context` is the model's max_position_embeddings."""
    given = {key: value for key, value in parameters.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind != "default" and (not isinstance(kind, str) or kind not in SCALINGS):
        raise request.refusal(
            f"{SCALING_TABLE}: unknown rope_type {reprlib.repr(kind)}; change it to one "
            f"of {', '.join(SCALINGS)} if that is the same maths, or {WRITE_IT_YOURSELF}"
        )
    fields = SCALINGS[kind].model_fields if kind in SCALINGS else {}
    for key, value in given.items():
        if key not in (*fields, *READ_ELSEWHERE, *EXTRA_KEYS.get(kind, ())):
            _account_for(key, value, kind, request)
    if kind == "default":
        return None
    keys = {key: given[key] for key in fields if key in given} | {"rope_type": kind}
    if TRAINED_LENGTH in fields and context:
        keys.setdefault(TRAINED_LENGTH, context)
    for key in ("beta_fast", "beta_slow"):
        if keys.get(key) == 0:  # transformers takes 0 for the default.
            del keys[key]
    scaling = parse(SCALINGS[kind], keys, f"{request.label}: {SCALING_TABLE}")
    if isinstance(scaling, Yarn | LongRope) and scaling.factor is None:
        if context is None:
            raise request.refusal(
                "max_position_embeddings: the scaling needs it; add it"
            )
        # Left out, it would follow max_len, and --max-len would change the outputs.
        factor = context / scaling.original_max_position_embeddings
        return scaling.model_copy(update={"factor": factor})
    return scaling


def _account_for(key: str, value: Any, kind: str, request: Request) -> None:
    """A key in the table that the scaling `kind` does not take."""
    if key in names.BESIDE_THE_ROTATION:
        if remark := names.BESIDE_THE_ROTATION[key]:
            request.note(f"{key} {remark}")
    elif key in TUNING_KEYS:
        if value != TUNING_KEYS[key]:
            request.note(f"{key} is not used: rope_type {kind!r} has no such setting")
    elif not (key in MULTIPLIERS and value == 1):
        raise request.refusal(
            f"{SCALING_TABLE}: {key} is {reprlib.repr(value)}, and ropegen does not know "
            f"what that does with rope_type {kind!r}; correct it, pass --ignore {key}, "
            f"or {WRITE_IT_YOURSELF}"
        )


def default_max_len(
    scaling: Scaling | None, parameters: dict[str, Any], context: int, request: Request
) -> int:
    """How far the scaling reaches; files often leave max_position_embeddings as it was."""
    if isinstance(scaling, Dynamic) and not parameters.get("alpha"):
        # Any more would change the frequencies of the texts that fit in it.
        return scaling.original_max_position_embeddings
    reach = 0.0
    if isinstance(scaling, Linear):
        trained = parameters.get(TRAINED_LENGTH) or context
        reach = scaling.factor * request.checked(TRAINED_LENGTH, trained, Positive)
    elif isinstance(scaling, Yarn | Llama3 | LongRope):
        trained = scaling.original_max_position_embeddings
        # Llama 3.2 states a context that is shorter than its factor alone would give.
        if isinstance(scaling, Yarn) or context <= trained:
            reach = (scaling.factor or 1) * trained
    return max(context, int(min(reach, POSITION_LIMIT)))


def apply_extra_keys(
    spec: Spec, parameters: dict[str, Any], request: Request
) -> dict[str, Any]:
    """The variant keys to change for `EXTRA_KEYS`."""

    def given(key: str, annotation: Any) -> Any:
        return request.checked(key, parameters.get(key), annotation | None)

    scaling, attention_factor = spec.scaling, None
    if isinstance(scaling, Dynamic):
        if alpha := given("alpha", Annotated[Real, Field(ge=0, le=1e12)]):
            request.note("the scaling's alpha is folded into base")
            base = spec.base * alpha ** (spec.pairs / (spec.pairs - 1))
            return {"base": base, "scaling": None}
    elif isinstance(scaling, LongRope):
        key = "long_mscale" if _has_long_factors(spec) else "short_mscale"
        attention_factor = given(key, AttentionFactor)
    elif isinstance(scaling, Yarn) and scaling.attention_factor is None:
        usual = float(frequencies(spec).attention_factor)
        stated = _lone_mscale(scaling) or usual
        stated *= given("attn_factor", AttentionFactor) or 1
        if given("apply_yarn_scaling", StrictBool) is False:
            stated = 1
        if not math.isclose(stated, usual):
            attention_factor = stated
            request.note(
                f"the scaling's keys make the attention factor {stated:.6g}; "
                f"transformers does not read them all, and takes {usual:.6g}"
            )
    if scaling is None or attention_factor is None:
        return {}
    return {"scaling": scaling.model_dump() | {"attention_factor": attention_factor}}


def _lone_mscale(scaling: Yarn) -> float | None:
    """DeepSeek's attention factor. transformers computes it only if both keys are set."""
    if bool(scaling.mscale) == bool(scaling.mscale_all_dim):
        return None
    growth = math.log(max(scaling.factor or 1, 1)) / 10
    weights = scaling.mscale or 1, scaling.mscale_all_dim or 0
    return (1 + weights[0] * growth) / (1 + weights[1] * growth)


def _has_long_factors(spec: Spec) -> bool:
    assert isinstance(spec.scaling, LongRope)
    return spec.max_len > spec.scaling.original_max_position_embeddings


def length_note(spec: Spec) -> str:
    """Which frequencies a length-dependent scaling took, and how to get the others."""
    scaling = spec.scaling
    if not isinstance(scaling, Dynamic | LongRope):
        return ""
    trained = scaling.original_max_position_embeddings
    again = "add the model again with another --name and --max-len"
    if isinstance(scaling, Dynamic) and spec.max_len <= trained:
        return (
            f"dynamic scaling: these are the unscaled frequencies, right for up to "
            f"{trained} tokens, and the variant stops at {spec.max_len}; for a longer "
            f"text, {again} N, such as {max(scaling.factor, 2) * trained:.0f}"
        )
    if isinstance(scaling, Dynamic):
        return (
            f"dynamic scaling: these are the frequencies for a text of {spec.max_len} "
            f"tokens, where the variant stops; for the unscaled ones, {again} {trained}"
        )
    if _has_long_factors(spec):
        return (
            f"longrope scaling: these are the long factors, for texts of over {trained} "
            f"tokens; for the short ones, {again} {trained}"
        )
    return (
        f"longrope scaling: these are the short factors, and the variant stops at "
        f"{spec.max_len}; for the long ones, {again} N, with N over {trained}"
    )
