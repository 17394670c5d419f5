"""Mends a model's config.json: in a copy of its folder, or in place."""

import itertools
import json
import os
from pathlib import Path

from ropegen.audit.copying import copy_folder, new_folder
from ropegen.audit.keys import reads_as
from ropegen.audit.verdicts import Audit
from ropegen.config.files import read_input, replace_file
from ropegen.errors import InputError
from ropegen.models.keys.paths import Keys
from ropegen.models.source import ADAPTER, BASE_MODEL_KEYS, CONFIG, Source

# Where a copy keeps an adapter. Beside the weights, mlx-vlm would load it as one of them.
ADAPTER_FOLDER = "adapters"


def mended(audit: Audit) -> tuple[Keys, list[str]]:
    """The file with the keys that the ports need, and the names of those."""
    source, changed = audit.source, list[str]()
    assert source.file
    # As it is written, since the reading decodes transformers' tagged numbers.
    keys = json.loads(read_input(source.file))
    for remedy in audit.remedies.values():
        keys = _merged(keys, source.keys, remedy.keys_to_save, "", changed)
    for remedy in audit.remedies.values():
        if (yarn := remedy.checkpoint.yarn) and not changed:
            raise InputError(
                f"{source.label}: no keys can state {yarn}, so only `ropegen run` can apply it"
            )
        flags = audit.flags_for(remedy.before.library)
        if changed and not reads_as(source.keys | keys, remedy.checkpoint, flags):
            raise InputError(
                f"{source.label}: the ports read it differently, so no one file serves "
                "both; pass --library with the one that you use"
            )
    return keys, list(dict.fromkeys(changed))


def _merged(keys: Keys, old: Keys, new: Keys, prefix: str, changed: list[str]) -> Keys:
    """`keys` with what `new` changes in `old`; each port may need keys of its own."""
    changed += [prefix + key for key in old if key not in new]
    keys = {key: keys[key] for key in keys if key in new or key not in old}
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            inner = keys.get(key) or {}
            keys[key] = _merged(inner, old[key], value, f"{prefix}{key}.", changed)
        elif key not in old or value != old[key]:
            keys[key] = value
            changed.append(prefix + key)
    return keys


def write_copy(source: Source, keys: Keys, target: Path) -> Path:
    """Returns the folder to load: `target`, or the adapter's in it."""
    model, adapter = _weights(source), source.adapter and _weights(source.adapter)
    originals = [folder.resolve() for folder in (model, adapter) if folder]
    if any(map(target.resolve().is_relative_to, originals)):
        raise InputError(f"--fix: {target} is in the model's own folder; name another")
    with new_folder(target) as folder:
        if model:
            # Adapters that lie there are for the original, and may take the new one's name.
            skipped = [CONFIG, ADAPTER_FOLDER] if adapter else [CONFIG]
            copy_folder(model, folder, [*originals, *map(model.joinpath, skipped)])
        (folder / CONFIG).write_bytes(_encoded(keys))
        if not (source.adapter and adapter):
            return target
        copy_folder(adapter, folder / ADAPTER_FOLDER, [*originals, adapter / ADAPTER])
        own = source.adapter.keys
        base = {key: ".." for key in BASE_MODEL_KEYS if own.get(key)}
        (folder / ADAPTER_FOLDER / ADAPTER).write_bytes(_encoded(own | base))
    return target / ADAPTER_FOLDER


def write_in_place(source: Source, keys: Keys) -> Path:
    """Returns the file that keeps the old text. A link's target is not touched."""
    file = source.file
    assert file
    if source.yarn or source.keys.keys() - keys.keys():
        raise InputError(
            f"--in-place: the adapter has a rotation of its own, which {file} must not "
            "take, since it is the base model's; use --fix DIR"
        )
    _weights(source)
    numbers = itertools.chain([""], itertools.count(2))
    names = (file.with_name(f"{file.name}.orig{number}") for number in numbers)
    kept = next(name for name in names if not os.path.lexists(name))
    replace_file(kept, read_input(file), like=file)
    replace_file(file, _encoded(keys), like=file)
    return kept


def _encoded(keys: Keys) -> bytes:
    return f"{json.dumps(keys, indent=2)}\n".encode()


def _weights(source: Source) -> Path | None:
    """The folder that holds them. Of a model on the hub, the cache may have only a part."""
    folder = source.files
    if folder and source.hub_id:
        shards = {file.name for file in folder.glob("*.safetensors")}
        indices = map(read_input, folder.glob("*.safetensors.index.json"))
        listed = {
            n for index in indices for n in json.loads(index)["weight_map"].values()
        }
        if not shards or (listed - shards and listed & shards):
            raise InputError(
                f"{source.hub_id}: its weights are not all on this machine; "
                f"run `hf download {source.hub_id}`"
            )
    return folder
