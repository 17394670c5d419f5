"""Builds a model as mlx-lm or mlx-vlm would, from its configuration alone.

A port is named by its library. mlx-vlm's loader for embedding and reranking models picks
another package or class for some types, and then the name is `mlx_vlm:package.Class`.
"""

import contextlib
import copy
import importlib
import importlib.util
import re
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

LIBRARIES = ("mlx_lm", "mlx_vlm")
RERANKER = "SequenceClassificationModel"
# A model builds a module for each of these, so a larger count would take minutes.
MAX_MODULES = 2048
COUNT_KEY = r"(layers?|experts|blocks|loops)$"


class NotBuilt(Exception):
    """Why a library gave no model."""


class UnknownType(NotBuilt):
    """The library has no code for the model, whatever its other keys say."""


def title(library: str) -> str:
    return library.partition(":")[0].replace("_", "-")


def encoder_port(keys: dict[str, Any], packages: dict[str, str], cls: str) -> str:
    """The port that mlx-vlm's `load_encoder_model` takes, given those last two arguments."""
    model_type = str(keys.get("model_type")).lower()
    return f"mlx_vlm:{packages.get(model_type, model_type)}.{cls}"


def port_for(library: str, keys: dict[str, Any]) -> str:
    """The port that serves the file's `architectures`. Raises UnknownType."""
    code, architectures = _code(library, keys), str(keys.get("architectures"))
    if library == "mlx_vlm" and not keys.get("vision_config"):
        if "ForSequenceClassification" in architectures and hasattr(code, RERANKER):
            return encoder_port(keys, {}, RERANKER)
        is_encoder = re.search(r"(?<!Head)Model'|ForMaskedLM", architectures)
        if is_encoder and importlib.util.find_spec("mlx_vlm.embedding_loader"):
            loader = importlib.import_module("mlx_vlm.embedding_loader")
            return encoder_port(keys, loader.EMBEDDING_MODEL_REMAPPING, "Model")
    return library


def build(library: str, keys: dict[str, Any]) -> tuple[Any, Any]:
    """The model and its arguments. Its random weights are lazy, and take no memory."""
    library, _, encoder = library.partition(":")
    package, _, class_name = encoder.rpartition(".")
    keys = copy.deepcopy(keys)  # Both libraries write into it.
    keys |= {"model_type": package} if package else {}
    code = _code(library, keys)
    try:
        with same_random_state():
            if library == "mlx_vlm":
                return _build_vlm(code, class_name or "Model", keys)
            model_class, arguments_class = code
            arguments = arguments_class.from_dict(keys)
            return model_class(arguments), arguments
    except Exception as error:  # noqa: BLE001 - each class fails in its own way.
        raise NotBuilt(f"{title(library)} cannot load it: {describe(error)}") from None


def knows(library: str, keys: dict[str, Any]) -> bool:
    with contextlib.suppress(UnknownType):
        return bool(_code(library.partition(":")[0], keys))
    return False


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    """Leaves this thread's random key as it was. A seed is a key's two words."""
    high, low = mx.random.state[0].tolist()  # type: ignore[index]
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)


def _code(library: str, keys: dict[str, Any]) -> Any:
    if keys.get("model_file"):
        raise UnknownType("its model_file is remote code, which ropegen does not run")
    if key := _count_past_limit(keys):
        raise UnknownType(f"{key} is past {MAX_MODULES}, too many to build")
    if importlib.util.find_spec(library) is None:
        raise UnknownType(f"{title(library)} is not installed")
    unknown = f"{title(library)} does not know the type {keys.get('model_type')!r}"
    try:
        utils = importlib.import_module(f"{library}.utils")
    except Exception as error:  # noqa: BLE001 - a broken install hides no other port.
        raise UnknownType(f"{title(library)} fails to import: {error}") from None
    try:
        if library == "mlx_lm":
            return utils._get_classes(keys)
        # Looked up first, since mlx-vlm would log an error.
        name = getattr(utils, "get_model_type", lambda _: None)(keys)
        if name is None or importlib.util.find_spec(f"mlx_vlm.models.{name}"):
            return utils.get_model_and_args(keys)[0]
    except SystemExit:  # OLMo's module exits if a package is missing.
        raise UnknownType(f"{title(library)} needs another package for it") from None
    except Exception:  # noqa: BLE001 - a type may not even be a name.
        raise UnknownType(unknown) from None
    raise UnknownType(unknown)


def _build_vlm(code: Any, class_name: str, keys: dict[str, Any]) -> tuple[Any, Any]:
    """The steps of mlx-vlm's `load_model`, which cannot be called without weights."""
    keys.setdefault("text_config", keys.pop("llm_config", {}))
    keys = {"vision_config": {}, "audio_config": {}} | keys
    parts = ["text", "vision", "perceiver", "projector", "audio"]
    arguments = importlib.import_module("mlx_vlm.utils").update_module_configs(
        code.ModelConfig.from_dict(keys), code, keys, parts
    )
    return getattr(code, class_name)(arguments), arguments


def _count_past_limit(keys: dict[str, Any]) -> str | None:
    for key, value in keys.items():
        if isinstance(value, dict) and (inner := _count_past_limit(value)):
            return f"{key}.{inner}"
        if isinstance(value, int) and value > MAX_MODULES and re.search(COUNT_KEY, key):
            return key
    return None
