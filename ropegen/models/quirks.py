"""Model types whose frequencies are not the ones that their parameters describe."""

from pathlib import Path
from typing import Any

from ropegen.config.scalings import Dynamic, LongRope
from ropegen.config.schema import parse
from ropegen.config.spec import Spec
from ropegen.emit.frequencies import frequencies
from ropegen.errors import InputError
from ropegen.models import esm
from ropegen.models.flags import Flags
from ropegen.models.identifying import BY_HAND, TextModel
from ropegen.models.values import Values

HUNYUAN = ("hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text")

# Keys to set in a variant's table, None to remove one; and a note for the user.
Change = tuple[dict[str, Any], str]


def apply_quirk(
    spec: Spec, model: TextModel, values: Values, flags: Flags, folder: Path | None
) -> tuple[Spec, str]:
    model_type = model.config.model_type
    if model_type == "dbrx" and flags.base is None:
        _check_dbrx_base(spec, model)
    if model_type == "esm" and flags.base is None:
        inv_freq, note = esm.stored_frequencies(spec, model.config.vocab_size, folder)
        changes = _listed(inv_freq) if inv_freq else {}
    elif model_type == "phimoe" and spec.scaling:
        changes, note = _phimoe(spec, values, model.label)
    elif model_type in HUNYUAN and isinstance(spec.scaling, Dynamic) and values.alpha:
        changes, note = _ntk_alpha(spec, values.alpha)
    elif model.family.turns_backwards:
        changes, note = _backwards(spec, model.label)
    else:
        return spec, ""
    table = {k: v for k, v in (spec.to_table() | changes).items() if v is not None}
    return parse(Spec, table, model.label), note


def _listed(inv_freq: list[float]) -> dict[str, Any]:
    return {"inv_freq": inv_freq, "base": None, "scaling": None}


def _check_dbrx_base(spec: Spec, model: TextModel) -> None:
    stated = getattr(model.config.attn_config, "rope_theta", spec.base)
    if stated != spec.base:
        raise InputError(
            f"{model.label}: attn_config.rope_theta is {stated!r}, but transformers "
            f"rotates with {spec.base:g}; choose one with --base"
        )


def _phimoe(spec: Spec, values: Values, label: str) -> Change:
    scaling = spec.scaling
    if not isinstance(scaling, LongRope):
        raise InputError(f"{label}: rope_type: phimoe takes longrope alone; {BY_HAND}")
    is_long = spec.max_len > scaling.original_max_position_embeddings
    table = scaling.model_dump() | {
        "attention_factor": values.long_mscale if is_long else values.short_mscale,
        "long_factor": scaling.short_factor,
    }
    note = (
        "transformers runs PhiMoE with short_factor at every length, and so does this"
    )
    return {"scaling": table}, note if is_long else ""


def _ntk_alpha(spec: Spec, alpha: float) -> Change:
    base = spec.base * alpha ** (spec.pairs / (spec.pairs - 1))
    return {"base": base, "scaling": None}, "the scaling's alpha is folded into base"


def _backwards(spec: Spec, label: str) -> Change:
    forwards = frequencies(spec)
    if forwards.attention_factor != 1:
        raise InputError(
            f"{label}: rope_type: this model turns its pairs backwards, and no variant "
            "does that with an attention factor; set attention_factor to 1 and "
            "multiply by it in the model"
        )
    inv_freq = [-float(f) for f in forwards.inv_freq]
    return (
        _listed(inv_freq),
        "this model turns its pairs backwards: inv_freq is negative",
    )
