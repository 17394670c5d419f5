"""Picks the text model out of a `config.json`, and the family that it belongs to."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from ropegen.config.schema import Positive, Table, Whole, parse, spell
from ropegen.errors import InputError
from ropegen.models.families import (
    FAMILIES,
    INEXPRESSIBLE,
    PARTIAL,
    WITHOUT_ROPE,
    Family,
)
from ropegen.models.flags import Flags
from ropegen.models.normalising import config_class, normalise

# Where a wrapper that transformers does not know keeps its text model.
TEXT_KEYS = ("text_config", "llm_config", "language_config")
STANDARD_KEYS = (
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "max_position_embeddings",
    "original_max_position_embeddings",
)
ROPE_WORD = re.compile(r"rotary|(?<![a-z])m?rope")
POSITION_WORD = re.compile(
    rf"{ROPE_WORD.pattern}|alibi|ntk|pos_emb|position_embedding_type|kv_channels"
)
BY_HAND = "write the variant's table yourself, with inv_freq"


@dataclass(frozen=True)
class TextModel:
    config: Any  # A transformers configuration.
    family: Family
    label: str


def identify(keys: dict[str, Any], flags: Flags, label: str) -> TextModel:
    keys = _chosen_part(keys, flags, label)
    if config_class(keys.get("model_type")) is None:
        return _unlisted(keys, flags, label)
    config = normalise(keys, label)
    if config.model_type not in FAMILIES and _has_text_part(config):
        config = config.get_text_config(decoder=True)
    model_type = config.model_type
    if model_type in FAMILIES:
        _check_switch(config, FAMILIES[model_type], label)
        return TextModel(config, FAMILIES[model_type], label)
    if model_type in INEXPRESSIBLE:
        raise InputError(
            f"{label}: model_type: {model_type!r} {INEXPRESSIBLE[model_type]}; {BY_HAND}"
        )
    settled = config.to_dict()
    if model_type in WITHOUT_ROPE or not _mentions_rope(settled):
        raise InputError(
            f"{label}: model_type: {model_type!r} has no RoPE, "
            "so there is no variant to add"
        )
    if parts := [key for key in config.sub_configs if _mentions_rope(settled[key])]:
        raise InputError(
            f"{label}: {model_type!r} has RoPE in its parts; "
            f"choose one with --part {' or --part '.join(parts)}"
        )
    return _unlisted(settled, flags, label)


def _chosen_part(keys: dict[str, Any], flags: Flags, label: str) -> dict[str, Any]:
    is_known = config_class(keys.get("model_type")) is not None
    if flags.part is not None:
        keys = normalise(keys, label).to_dict() if is_known else keys
        for key in flags.part.split("."):
            if not isinstance(keys.get(key), dict):
                parts = [key for key in keys if isinstance(keys[key], dict)]
                raise InputError(
                    f"{label}: --part {key!r} is not a nested configuration; "
                    f"drop the flag, or use one of {reprlib.repr(parts)}"
                )
            keys = keys[key]
    elif not is_known:
        nested = (keys[key] for key in TEXT_KEYS if isinstance(keys.get(key), dict))
        keys = next(nested, keys)
    if flags.model_type is None:
        return keys
    if config_class(flags.model_type) is None:
        raise InputError(
            f"--model-type: transformers does not know {flags.model_type!r}; "
            "use a type such as llama or deepseek_v3"
        )
    return keys | {"model_type": flags.model_type}


def _has_text_part(config: Any) -> bool:
    """An encoder-decoder with flat keys gives a copy of itself as its text model."""
    return type(config.get_text_config(decoder=True)) is not type(config)


def _mentions_rope(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return any(
        (item and ROPE_WORD.search(key))
        or (key.startswith("position_emb") and ROPE_WORD.search(str(item)))
        or _mentions_rope(item)
        for key, item in value.items()
        if isinstance(key, str) and key != "label2id"
    )


def _check_switch(config: Any, family: Family, label: str) -> None:
    switch = family.switch
    if switch and not switch.is_on(value := getattr(config, switch.key)):
        raise InputError(
            f"{label}: {switch.key} is {reprlib.repr(value)}, so this model has no RoPE "
            "and there is no variant to add"
        )


class _Heads(Table):
    hidden_size: Whole
    num_attention_heads: Positive


def _unlisted(keys: dict[str, Any], flags: Flags, label: str) -> TextModel:
    """A type whose code we have not read. The flags must say what the file does not."""
    if needed := _unsettled(keys, flags):
        model_type = keys.get("model_type")
        problem = (
            "is missing"
            if model_type is None
            else f"ropegen does not know how {reprlib.repr(model_type)} rotates"
        )
        wanted = " ".join(
            f"{spell(key)} {'half|interleaved' if key == 'layout' else 'N'}"
            for key in needed
        )
        raise InputError(
            f"{label}: model_type: {problem}; see the model's code and pass {wanted}, "
            "or pass --model-type with a known type that rotates the same way"
        )
    head_dim = flags.head_dim or keys.get("head_dim")
    if head_dim is None:
        heads = parse(_Heads, {key: keys[key] for key in _Heads.model_fields}, label)
        head_dim = heads.hidden_size // heads.num_attention_heads
    # Llama's class reads the standard keys and adds nothing to them.
    standard = {key: keys[key] for key in STANDARD_KEYS if key in keys}
    stand_in = {"model_type": "llama", "head_dim": head_dim}
    config = normalise(stand_in | standard, label)
    is_scaled = config.rope_parameters["rope_type"] != "default"
    if is_scaled and "max_position_embeddings" not in keys:
        raise InputError(
            f"{label}: max_position_embeddings: the scaling needs it; add it"
        )
    return TextModel(config, Family(width=PARTIAL), label)


def _unsettled(keys: dict[str, Any], flags: Flags) -> list[str]:
    block = keys.get("rope_scaling") or keys.get("rope_parameters")
    has_base = "rope_theta" in keys or (
        isinstance(block, dict) and "rope_theta" in block
    )
    has_width = keys.get("head_dim") or set(_Heads.model_fields) <= set(keys)
    has_own_keys = any(
        POSITION_WORD.search(key) for key in keys if key not in STANDARD_KEYS
    )
    needed = ["layout"]
    if has_own_keys or not has_base or not has_width:
        needed += ["head_dim", "rotary_dim", "base"]
    if "max_position_embeddings" not in keys:
        needed.append("max_len")
    return [key for key in needed if getattr(flags, key) is None]
