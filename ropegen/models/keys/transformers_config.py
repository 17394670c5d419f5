"""Has transformers fill in a configuration's defaults and settle its spellings."""

import copy
import dataclasses
import re
from typing import Any

from ropegen.models.keys.paths import KeyPath, Keys, dotted, edited, walk
from ropegen.models.keys.spellings import SIZES, bears_on_positions
from ropegen.models.request import Request

# A configuration builds a list this long, so a larger count must not reach it.
MAX_COUNT = 100_000
COUNT_KEY = re.compile(r"(_layers?|num_labels)$")
# Besides the position keys, these decide how wide a head is, and which layers rotate.
SHAPE_KEY = re.compile(r"layer(?!_?norm)|window|attention_interval|head_dim|_config$")
# How many keys to try in the search for one that transformers rejects.
MAX_TRIES = 500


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


def is_read_by(config: Any, key: str) -> bool:
    """A configuration keeps the keys that it has no use for as undeclared attributes."""
    return key in declared_keys(config.model_type) or key not in vars(config)


def normalise(keys: Keys, request: Request) -> Any:
    """The transformers configuration for `keys`, less unrelated keys that it rejects."""
    cls = config_class(keys["model_type"])
    for path, value in walk(keys):
        is_large = isinstance(value, int | float) and value > MAX_COUNT
        if is_large and COUNT_KEY.search(path[-1]):
            raise request.refusal(f"{dotted(path)}: is past {MAX_COUNT}; correct it")
    keys = respell_numbers(keys, _float_keys(cls))
    while isinstance(outcome := _construct(cls, keys), str):
        # Many errors do not name their key, so find one without which the error changes.
        paths = sorted(
            (path for path, _ in walk(keys)), key=lambda p: p[-1] not in outcome
        )
        changes = (
            path
            for path in paths[:MAX_TRIES]
            if _construct(cls, edited(keys, path, None)) != outcome
        )
        path = next(changes, ())
        if not path or _bears_on_rotation(path):
            problem = f"transformers rejects it ({outcome}); correct the value"
            raise request.refusal(f"{dotted(path)}: {problem}" if path else problem)
        keys = edited(keys, path, None)
    return outcome


def _bears_on_rotation(path: KeyPath) -> bool:
    sizes = {"model_type", *SIZES, *(key for keys in SIZES.values() for key in keys)}
    is_shape = path[-1] in sizes or SHAPE_KEY.search(path[-1])
    return bool(is_shape) or any(bears_on_positions(str(key)) for key in path)


def _construct(cls: Any, keys: Keys) -> Any:
    """The configuration, or the words in which its class rejects the keys."""
    try:
        config = cls.from_dict(copy.deepcopy(keys))
        text = config.get_text_config(decoder=True)
        if getattr(text, "rope_parameters", None):
            # A model does this again as it starts, which picks up keys outside the block.
            text.standardize_rope_params()
    except Exception as error:  # noqa: BLE001 (each class fails in its own way)
        return " ".join(str(error).split())[:300]
    return config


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
