"""Writes a model folder whose config.json has the keys that the ports read."""

import json
import os
from pathlib import Path
from typing import Any

from ropegen.audit.verdicts import Audit
from ropegen.errors import InputError
from ropegen.models.source import ADAPTER_PREFIX, CONFIG, Source


def write_fixed(audit: Audit, target: Path) -> list[str]:
    """Links to the model's files, beside a new config.json. Returns the keys that it set."""
    source = audit.checkpoint.source
    keys = {k: v for k, v in source.keys.items() if not k.startswith(ADAPTER_PREFIX)}
    added: list[str] = []
    for remedy in audit.remedies.values():
        keys = _merged(keys, source.keys, remedy.keys_to_save, "", added)
    if audit.flags.yarn and not added:
        raise InputError(
            f"{source.label}: no keys can state --yarn; use `ropegen run --yarn`"
        )
    folder = _folder(source)
    if folder and target.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"--fix: {target} is in the model's own folder; name another")
    try:
        files = (
            [f for f in folder.iterdir() if not f.name.startswith(".")]
            if folder
            else []
        )
        links = {target / f.name: f.resolve() for f in files if f.name != CONFIG}
        for path in filter(os.path.lexists, [target / CONFIG, *links]):
            raise InputError(
                f"--fix: {path} exists already; name a new or empty folder"
            )
        target.mkdir(parents=True, exist_ok=True)
        for link, file in links.items():
            link.symlink_to(file)
        (target / CONFIG).write_text(json.dumps(keys, indent=2) + "\n")
    except OSError as error:
        raise InputError(f"--fix: {error.filename}: {error.strerror}") from None
    return list(dict.fromkeys(added))


def _merged(
    keys: dict[str, Any],
    old: dict[str, Any],
    new: dict[str, Any],
    prefix: str,
    added: list[str],
) -> dict[str, Any]:
    """`keys` with what `new` changes in `old`; each port may need keys of its own."""
    keys = dict(keys)
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            keys[key] = _merged(keys[key], old[key], value, f"{prefix}{key}.", added)
        elif key not in old or value != old[key]:
            keys[key] = value
            added.append(prefix + key)
    return keys


def _folder(source: Source) -> Path | None:
    """None for a lone JSON file."""
    if source.folder or os.path.exists(source.label):
        return source.folder
    from huggingface_hub import try_to_load_from_cache

    model = source.label.rpartition("/")[0]
    config = try_to_load_from_cache(model, CONFIG)
    if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
        return Path(config).parent
    raise InputError(
        f"--fix links to the weights, which are not on this machine; run `hf download {model}`"
    )
