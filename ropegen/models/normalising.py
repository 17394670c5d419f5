"""Has transformers fill in a configuration's defaults and settle its spellings."""

import copy
import dataclasses
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ropegen.errors import InputError

# A configuration builds a list this long, so a larger count must not reach it.
MAX_COUNT = 100_000
COUNT_KEY = r"(_layers?|num_labels)$"


@contextmanager
def quietly() -> Iterator[None]:
    """transformers logs advice about torch and unused keys; we say what matters."""
    previous = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def config_class(model_type: object) -> Any:
    """transformers' class for a model type, or None."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    return None


def declared_keys(model_type: object) -> dict[str, Any]:
    """The keys that transformers' class for a type takes by name, with their defaults."""
    cls = config_class(model_type)
    if not dataclasses.is_dataclass(cls):
        return {}
    renamed = dict.fromkeys(getattr(cls, "attribute_map", ()))
    return renamed | {field.name: field.default for field in dataclasses.fields(cls)}


def normalise(keys: dict[str, Any], label: str) -> Any:
    """The transformers configuration for `keys`, whose model type it knows."""
    cls = config_class(keys["model_type"])
    if key := key_past_limit(keys, COUNT_KEY, MAX_COUNT):
        raise InputError(f"{label}: {key}: is past {MAX_COUNT}; correct it")
    keys = respell_numbers(keys, _float_keys(cls))
    try:
        return _construct(cls, keys)
    except Exception as error:  # noqa: BLE001 (each class fails in its own way)
        reason = " ".join(str(error).split())[:300]
    key = _key_at_fault(cls, keys, keys)
    raise InputError(
        f"{label}: {key + ': ' if key else ''}transformers rejects it ({reason}); "
        "correct the value"
    )


def _construct(cls: Any, keys: dict[str, Any]) -> Any:
    config = cls.from_dict(copy.deepcopy(keys))
    text = config.get_text_config(decoder=True)
    if getattr(text, "rope_parameters", None):
        # A model does this again as it starts, which picks up keys outside the block.
        text.standardize_rope_params()
    return config


def _key_at_fault(cls: Any, keys: dict[str, Any], table: dict[str, Any]) -> str:
    """The key in `table` without which `keys` loads: many errors do not name it."""
    for key in list(table)[:500]:
        value = table.pop(key)
        try:
            _construct(cls, keys)
        except Exception:  # noqa: BLE001, S112
            continue
        finally:
            table[key] = value
        inner = _key_at_fault(cls, keys, value) if isinstance(value, dict) else ""
        return f"{key}.{inner}" if inner else key
    return ""


def _float_keys(cls: Any) -> set[str]:
    """The keys of a class and its parts that take `1.0` and refuse `1`."""
    if not dataclasses.is_dataclass(cls):
        return set()
    types = {field.name: str(field.type) for field in dataclasses.fields(cls)}
    own = {key for key, kind in types.items() if "float" in kind and "int" not in kind}
    return own.union(*map(_float_keys, getattr(cls, "sub_configs", {}).values()))


def respell_numbers(value: Any, float_keys: set[str], key: str = "") -> Any:
    """JSON has one kind of number, but models' code tells `1e6` from `1000000`."""
    if isinstance(value, dict):
        float_keys = float_keys | _float_keys(config_class(value.get("model_type")))
        return {k: respell_numbers(v, float_keys, k) for k, v in value.items()}
    if isinstance(value, list):
        return [respell_numbers(item, float_keys, key) for item in value]
    if type(value) not in (int, float) or value % 1 or abs(value) > 1e300:
        return value
    return float(value) if key in float_keys else int(value)


def key_past_limit(keys: dict[str, Any], pattern: str, limit: int) -> str | None:
    """A key, at any depth, that matches `pattern` and counts more than `limit`."""
    for key, value in keys.items():
        if isinstance(value, dict) and (inner := key_past_limit(value, pattern, limit)):
            return f"{key}.{inner}"
        if isinstance(value, int | float) and value > limit and re.search(pattern, key):
            return key
    return None
