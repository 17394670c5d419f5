"""Turns a layer's scaling, as files spell it, into a variant's `scaling` table."""

import math
import reprlib
from typing import Annotated, Any

from pydantic import Field, StrictBool

from ropegen.config.scalings import (
    SCALINGS,
    AttentionFactor,
    Dynamic,
    LongRope,
    Scaling,
    Yarn,
)
from ropegen.config.schema import Positive, Real, parse
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.emit.frequencies import frequencies
from ropegen.models.keys.paths import Keys
from ropegen.models.keys.spellings import CONTEXT, TRAINED_LENGTH
from ropegen.models.layers import LayerRope
from ropegen.models.request import WRITE_IT_YOURSELF, Request

SCALING_TABLE = "rope_scaling or rope_parameters"
# Keys that some models' code adds to a scaling; `extra_key_changes` follows them.
EXTRA_KEYS = {
    "dynamic": ("alpha",),
    "yarn": ("attn_factor", "apply_yarn_scaling"),
    "longrope": ("short_mscale", "long_mscale"),
}


def takes(kind: Any, key: str) -> bool:
    """Whether we know what the key does in a scaling of this kind."""
    if str(kind) not in SCALINGS:
        return False
    return key in (*SCALINGS[kind].model_fields, *EXTRA_KEYS.get(kind, ()))


def standard_part(table: Keys) -> Keys:
    """The keys of a scaling that transformers' formula for its kind reads."""
    given = {key: value for key, value in table.items() if value is not None}
    kind = given.get("rope_type", "default")
    if str(kind) not in SCALINGS:
        return {} if kind == "default" else given
    read = {*SCALINGS[kind].model_fields, TRAINED_LENGTH}
    if not given.get("mscale") and given.get("mscale_all_dim"):
        read.discard("mscale_all_dim")
    if not given.get("mscale_all_dim") and given.get("mscale") not in (0, 1):
        read.discard("mscale")
    return {key: given[key] for key in given if key in read}


def read_scaling(layer: LayerRope, request: Request) -> Scaling | None:
    if layer.kind == "default":
        return None
    if str(layer.kind) not in SCALINGS:
        raise request.refusal(
            f"{SCALING_TABLE}: unknown rope_type {reprlib.repr(layer.kind)}; change it to "
            f"one of {', '.join(SCALINGS)} if that is the same maths, or {WRITE_IT_YOURSELF}"
        )
    cls, given = SCALINGS[layer.kind], {TRAINED_LENGTH: layer.context} | layer.scaling
    if "partial_rotary_factor" in given and not takes(
        layer.kind, "partial_rotary_factor"
    ):
        raise request.refusal(
            f"partial_rotary_factor: this model stops its slow pairs, which no variant "
            f"does beside {layer.kind} scaling; {WRITE_IT_YOURSELF}"
        )
    keys = {key: given[key] for key in cls.model_fields if given.get(key) is not None}
    for key in ("beta_fast", "beta_slow"):
        if keys.get(key) == 0:  # transformers takes 0 for the default.
            del keys[key]
    scaling = parse(cls, keys, f"{request.source.label}: {SCALING_TABLE}")
    if isinstance(scaling, Yarn | LongRope) and scaling.factor is None:
        if layer.context is None:
            raise request.refusal(f"{CONTEXT}: the scaling needs it; add it")
        # Left out, it would follow max_len, and --max-len would change the outputs.
        factor = layer.context / scaling.original_max_position_embeddings
        return scaling.model_copy(update={"factor": factor})
    return scaling


def reach(layer: LayerRope, request: Request) -> int | None:
    """The model's context, or how far its scaling goes: files often leave the context."""
    context = layer.context
    if (
        context is None
        or str(layer.kind) not in SCALINGS
        or layer.kind == "proportional"
    ):
        return context
    scaling = read_scaling(layer, request)
    assert scaling and scaling.factor
    trained = layer.scaling.get(TRAINED_LENGTH) or context
    trained = request.checked(TRAINED_LENGTH, trained, Positive)
    if isinstance(scaling, Dynamic):
        # Any more would change the frequencies of the texts that fit in it.
        return context if layer.scaling.get("alpha") else int(trained)
    # Llama 3.2 states a context that is shorter than its factor alone would give.
    if layer.kind in ("llama3", "longrope") and context > trained:
        return context
    return max(context, int(min(scaling.factor * trained, POSITION_LIMIT)))


def softmax_factor(layer: LayerRope, spec: Spec) -> float:
    """The part of YaRN that DeepSeek and its like fold into their softmax scale."""
    scaling = spec.scaling
    if not (layer.scales_softmax and isinstance(scaling, Yarn)):
        return 1.0
    return _magnitude(scaling, scaling.mscale_all_dim or 0) ** 2


def _magnitude(scaling: Yarn, weight: float) -> float:
    return 1 + weight * math.log(max(scaling.factor or 1, 1)) / 10


def extra_key_changes(spec: Spec, table: Keys, request: Request) -> Keys:
    """The variant keys to change for `EXTRA_KEYS`."""

    def given(key: str, annotation: Any) -> Any:
        return request.checked(key, table.get(key), annotation | None)

    scaling, attention_factor = spec.scaling, None
    if isinstance(scaling, Dynamic):
        if alpha := given("alpha", Annotated[Real, Field(ge=0, le=1e12)]):
            request.note("the scaling's alpha is folded into base")
            base = spec.base * alpha ** (spec.pairs / (spec.pairs - 1))
            return {"base": base, "scaling": None}
    elif isinstance(scaling, LongRope):
        key = "long_mscale" if has_long_factors(spec) else "short_mscale"
        attention_factor = given(key, AttentionFactor)
    elif isinstance(scaling, Yarn) and scaling.attention_factor is None:
        usual = float(frequencies(spec).attention_factor)
        stated = usual
        if bool(scaling.mscale) != bool(scaling.mscale_all_dim):
            stated = _magnitude(scaling, scaling.mscale or 1)
            stated /= _magnitude(scaling, scaling.mscale_all_dim or 0)
        stated *= given("attn_factor", AttentionFactor) or 1
        if given("apply_yarn_scaling", StrictBool) is False:
            stated = 1
        attention_factor = None if math.isclose(stated, usual) else stated
    if scaling is None or attention_factor is None:
        return {}
    return {"scaling": scaling.model_dump() | {"attention_factor": attention_factor}}


def has_long_factors(spec: Spec) -> bool:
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
    if has_long_factors(spec):
        return (
            f"longrope scaling: these are the long factors, for texts of over {trained} "
            f"tokens; for the short ones, {again} {trained}"
        )
    return (
        f"longrope scaling: these are the short factors, and the variant stops at "
        f"{spec.max_len}; for the long ones, {again} N, with N over {trained}"
    )
