"""Finds and reads a model's `config.json`: a file, a folder or a Hugging Face id."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from ropegen.config.files import read_input
from ropegen.errors import InputError
from ropegen.models.flags import Flags
from ropegen.models.keys.paths import walk
from ropegen.models.keys.spellings import bears_on_positions
from ropegen.models.quiet import quietly

CONFIG = "config.json"
ADAPTER = "adapter_config.json"
ADAPTER_PREFIX = "adapter_config."
# Where PEFT and mlx-lm name an adapter's base model.
BASE_MODEL_KEYS = ("base_model_name_or_path", "model")
ADAPTER_WEIGHTS = "adapters.safetensors"
# A key in the metadata of a safetensors file.
YARN_RECORD = "ropegen_yarn"
# The folder in which a diffusers pipeline keeps its transformer.
DIFFUSION_PART = "transformer"
# What to look for in a folder, in order. params.json is Mistral's and Meta's own format.
FILES = (CONFIG, ADAPTER, "params.json", f"{DIFFUSION_PART}/{CONFIG}")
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
    # The file that was read. For a hub id, it is in the hub's cache.
    file: Path | None = None
    # Set if the model was named by its id on the hub.
    hub_id: str | None = None
    # The source of an adapter that was named in place of this, its base model.
    adapter: "Source | None" = None
    # The factor of `--yarn` under which that adapter was trained.
    yarn: float | None = None

    @property
    def files(self) -> Path | None:
        """Its folder, or that in the hub's cache. None for a lone JSON file."""
        return self.file.parent if self.file and self.hub_id else self.folder

    def adapted(self, adapter: "Source", weights: Path | None = None) -> "Source":
        """Some trainers record a RoPE setting, and it holds for the adapted model."""
        own = {
            ADAPTER_PREFIX + key: value
            for key, value in adapter.keys.items()
            if bears_on_positions(key)
        }
        assert adapter.file
        yarn = recorded_yarn(weights or adapter.file.with_name(ADAPTER_WEIGHTS))
        keys = self.keys | own
        return replace(self, name=adapter.name, keys=keys, adapter=adapter, yarn=yarn)


def recorded_yarn(weights: Path) -> float | None:
    """What `ropegen run --yarn` left in the header of a file of weights."""
    if weights.suffix != ".safetensors" or not weights.is_file():
        return None
    try:
        metadata: Any = mx.load(str(weights), return_metadata=True)[1]  # type: ignore[index]
        return Flags.checked(yarn=json.loads(metadata.get(YARN_RECORD, "null"))).yarn
    except (RuntimeError, ValueError, InputError):
        raise InputError(
            f"{weights}: not a readable safetensors file; copy or download it again"
        ) from None


def as_source(model: str | Path | dict[str, Any] | Source) -> Source:
    """`model` is what `add` takes, or a file's keys."""
    if isinstance(model, dict):
        return Source(CONFIG, CONFIG, model)
    if isinstance(model, Source):
        return model
    source = load_file(str(model))
    if not source.label.endswith(ADAPTER):
        return source
    base = load_file(_base_model(source))
    if base.label.endswith(ADAPTER):
        raise InputError(
            f"{source.label}: its base model, {base.label}, is an adapter too; "
            "pass the model that they adapt"
        )
    return base.adapted(source)


def load_file(model: str) -> Source:
    if _is_hub_id(model):
        file, path = _download(model)
        label = f"{model}/{file}"
        return Source(label, model, _parse(read_input(path), label), None, path, model)
    path = Path(model)
    if os.path.isdir(path):
        files = (path / file for file in FILES)
        path = next(filter(os.path.lexists, files), path / CONFIG)
    keys = _parse(read_input(path), str(path))
    if path.name not in FILES:
        return Source(str(path), path.stem, keys, None, path)
    folder = path.parent.resolve()
    name = folder.parent.name if folder.name == DIFFUSION_PART else folder.name
    return Source(str(path), name, keys, path.parent, path)


def _base_model(adapter: Source) -> str:
    """The path or the hub id that it names."""
    base = next(filter(None, map(adapter.keys.get, BASE_MODEL_KEYS)), None)
    if not isinstance(base, str) or not base.isprintable():
        raise InputError(
            f"{adapter.label}: base_model_name_or_path: names no model; "
            "pass the base model itself"
        )
    if adapter.folder:
        # A trainer records the path from where it ran, which is often the folder above.
        for folder in (adapter.folder, Path(), adapter.folder.resolve().parent):
            if os.path.exists(folder / base):
                return os.path.join(folder, base)
    if not _is_hub_id(base):
        raise InputError(
            f"{adapter.label}: its base model, {base!r}, is not on this machine; "
            "pass the base model itself"
        )
    return base


def _is_hub_id(model: str) -> bool:
    is_path = os.path.lexists(model) or model.endswith(".json")
    return not is_path and HUB_ID.fullmatch(model) is not None


def _download(model: str) -> tuple[str, Path]:
    """The first of `FILES` that the hub, or else its cache, has, and where it now is."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    unreachable = None
    try:
        for file in FILES:
            try:
                with quietly(), suppress(errors.RemoteEntryNotFoundError):
                    is_offline = unreachable is not None
                    path = hf_hub_download(model, file, local_files_only=is_offline)
                    return file, Path(path)
            except errors.LocalEntryNotFoundError as error:
                unreachable = error
        if unreachable:
            raise unreachable
        problem = f"the hub has no {CONFIG} for it; use the original model's id"
    except errors.GatedRepoError:
        problem = "the model is gated; accept its terms and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "no such path, and no such model on the Hugging Face hub; check it"
    except Exception as error:  # noqa: BLE001 (each HTTP client has its own)
        problem = (
            f"no such path, and the Hugging Face hub is unreachable "
            f"({type(error).__name__}); check the connection and HF_HUB_OFFLINE"
        )
    raise InputError(f"{model}: {problem}, or pass a local {CONFIG}")


def _parse(data: bytes, label: str) -> dict[str, Any]:
    try:
        keys = json.loads(data, object_pairs_hook=_decode_object)
        # transformers copies a configuration recursively.
        if any(len(path) > MAX_DEPTH for path, _ in walk(keys)):
            raise RecursionError
    except UnicodeDecodeError:
        raise InputError(f"{label}: not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(
            f"{label}: nested too deeply; pass a model's {CONFIG}"
        ) from None
    except ValueError as error:
        raise InputError(f"{label}: broken JSON: {error}; fix the syntax") from None
    if not isinstance(keys, dict):
        raise InputError(f"{label}: not a JSON object; pass a model's {CONFIG}")
    return keys


def _decode_object(pairs: list[tuple[str, Any]]) -> Any:
    keys = dict(pairs)
    for key, value in pairs:
        # JSON keeps the last, so a key pasted in above its twin would be lost.
        if (
            value is not keys[key]
            and value not in (None, keys[key])
            and (bears_on_positions(key) or key in ("type", "factor"))
        ):
            raise ValueError(f"{key} is given twice, with different values")
    # transformers saves infinity as `{"__float__": "Infinity"}`.
    return float(str(keys["__float__"])) if list(keys) == ["__float__"] else keys
