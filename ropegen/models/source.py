"""Finds and reads a model's `config.json`: a file, a folder or a Hugging Face id."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ropegen.config.files import read_input
from ropegen.errors import InputError
from ropegen.models.normalising import quietly

CONFIG = "config.json"
MAX_DEPTH = 32
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    # How messages name the file.
    label: str
    # The hub id, or the name of the folder or file: never a path on this machine.
    name: str
    keys: dict[str, Any]
    # Where the checkpoint's weights are, if they are on this machine.
    folder: Path | None = None


def load(model: str) -> Source:
    if _is_hub_id(model):
        label = f"{model}/{CONFIG}"
        return Source(label, model, _parse(read_input(_download(model)), label))
    path = Path(model, CONFIG) if os.path.isdir(model) else Path(model)
    keys = _parse(read_input(path), str(path))
    if path.name != CONFIG:
        return Source(str(path), path.stem, keys)
    return Source(str(path), path.parent.resolve().name, keys, path.parent)


def _is_hub_id(model: str) -> bool:
    is_path = os.path.lexists(model) or model.endswith(".json")
    return not is_path and HUB_ID.fullmatch(model) is not None


def _download(model: str) -> Path:
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        with quietly():
            return Path(hf_hub_download(model, CONFIG))
    except errors.GatedRepoError:
        problem = "the model is gated; accept its terms and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "no such path, and no such model on the Hugging Face hub; check it"
    except errors.RemoteEntryNotFoundError:
        problem = f"the hub has no {CONFIG} for it; use the original model's id"
    except Exception as error:  # noqa: BLE001 (each HTTP client has its own)
        problem = (
            f"no such path, and the Hugging Face hub is unreachable "
            f"({type(error).__name__}); check the connection and HF_HUB_OFFLINE"
        )
    raise InputError(f"{model}: {problem}, or pass a local {CONFIG}")


def _parse(data: bytes, label: str) -> dict[str, Any]:
    try:
        keys = json.loads(data, object_hook=_decode_special_float)
    except UnicodeDecodeError:
        raise InputError(f"{label}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{label}: broken JSON: {error}; fix the syntax") from None
    if not isinstance(keys, dict):
        raise InputError(f"{label}: not a JSON object; pass a model's {CONFIG}")
    if _is_too_deep(keys):
        raise InputError(f"{label}: nested too deeply; pass a model's {CONFIG}")
    return keys


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    """transformers copies a configuration recursively."""
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list) and (
        depth > MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)
    )


def _decode_special_float(keys: dict[str, Any]) -> Any:
    """transformers saves infinity as `{"__float__": "Infinity"}`."""
    return float(str(keys["__float__"])) if list(keys) == ["__float__"] else keys
