"""Finds the keys to add to a config.json, so that a port rotates as the checkpoint does.

The checkpoint's values are offered in every known spelling, and a key is kept if the
port, measured again, turns out to need it. So nothing here knows one port from another.
"""

import copy
import itertools
import math
from dataclasses import dataclass
from typing import Any

from ropegen.audit.findings import Finding, examine, text_table
from ropegen.config.scalings import Dynamic
from ropegen.emit.frequencies import frequencies, pair_axes
from ropegen.errors import InputError
from ropegen.models.checkpoint import Checkpoint, LayerGroup, read_checkpoint
from ropegen.models.flags import Flags
from ropegen.models.keys import spellings as names
from ropegen.models.keys.paths import Keys, edited

# For a port that insists on a scaling table where the checkpoint has none.
NEUTRAL = {"rope_scaling": {"rope_type": "default", "type": "default", "factor": 1.0}}
# Ministral's port takes these from rope_parameters to scale its queries, whatever the RoPE.
FOR_QUERIES = ("llama_4_scaling_beta", names.TRAINED_LENGTH)


@dataclass(frozen=True)
class Remedy:
    # As it is read for this port.
    checkpoint: Checkpoint
    # The port with the file as it is, with `keys_to_load`, and with `keys_to_save`.
    before: Finding
    after: Finding
    saved: Finding
    # The file with added keys. It reads as the checkpoint, so it may be saved.
    keys_to_save: Keys
    # The same, unless the port loads only a file that says something else.
    keys_to_load: Keys

    @property
    def file(self) -> Keys:
        return self.checkpoint.source.keys

    @property
    def is_about_positions(self) -> bool:
        """False for a file that fails to load for other causes alone."""
        return bool(self.after.port or names.ROPE_WORD.search(self.before.failure))

    def unsaved(self) -> list[str]:
        """What `keys_to_save` cannot mend, of all that the file states."""
        if not self.saved.port:
            return [f"the failure to load ({self.saved.failure})"]
        return [str(f) for f in self.saved.faults if f.group and not f.unstated]

    def make_fit_to_save(self, config: Keys) -> None:
        """`config` is the file or `keys_to_load`, perhaps with a loader's own changes."""
        for key in self.keys_to_load.keys() - self.keys_to_save.keys():
            config.pop(key, None)
        for key, value in self.keys_to_save.items():
            if not value == self.file.get(key, ...) == self.keys_to_load.get(key):
                config[key] = copy.deepcopy(value)


def find_remedy(checkpoint: Checkpoint, flags: Flags) -> Remedy:
    """For the port `flags.library`. Raises UnknownType."""
    library = flags.library
    assert library
    file, text = checkpoint.source.keys, text_table(checkpoint)

    def whole(added: Keys) -> Keys:
        return edited(file, checkpoint.text_path, text | added) if added else file

    def attempt(added: Keys) -> Finding:
        return examine(checkpoint, library, whole(added), flags.max_len is not None)

    before = attempt({})
    if before.port and not before.faults:
        return Remedy(checkpoint, before, before, before, file, file)
    stated, defaults, unscaled = _spellings(checkpoint, text)
    # A default is only for a port that insists on the key. One that refuses the scaling
    # is loaded without it, and then has its modules replaced.
    for scaling, unstated in itertools.product(({}, unscaled, NEUTRAL), ({}, defaults)):
        added = unstated | stated | scaling
        if (after := attempt(added)).port:
            break
    if before.port and (not after.port or _count(after) > _count(before)):
        added, after = {}, before
    if not after.port:  # It fails for some other cause, too or alone.
        return Remedy(checkpoint, before, after, before, file, file)
    # Drop what the port does not need: at once the keys that it has no field for.
    unknown = added.keys() - after.port.keys_read
    for dropped in [unknown, *({key} for key in reversed(added))]:
        fewer = {key: added[key] for key in added if key not in dropped}
        if fewer != added and _behaviour(attempt(fewer)) == _behaviour(after):
            added = fewer

    # transformers lets `rope_scaling` win, so `--yarn` must go into both tables.
    tables = text.keys() | {"rope_scaling"} if checkpoint.yarn else set()
    asked = {key: stated[key] for key in names.SCALING_TABLES if key in tables}
    untabled = {key: added[key] for key in added if key not in names.SCALING_TABLES}
    faithful = (
        k for k in (added | asked, untabled) if reads_as(whole(k), checkpoint, flags)
    )
    kept = next(faithful, {})
    saved = after if kept == added else attempt(kept)
    return Remedy(checkpoint, before, after, saved, whole(kept), whole(added))


def _count(finding: Finding) -> int:
    return sum(len(fault.layers) for fault in finding.faults)


def _behaviour(finding: Finding) -> list[Any]:
    layers = finding.port.layers if finding.port else []
    seen = ((x.path, x.rotation.turns.tobytes(), x.softmax_scale) for x in layers)
    return [finding.failure, *seen]


def reads_as(keys: Keys, checkpoint: Checkpoint, flags: Flags) -> bool:
    def meaning(group: LayerGroup) -> object:
        spec = group.spec
        dynamic = isinstance(spec.scaling, Dynamic) and spec.scaling
        rotation = frequencies(spec), dynamic, pair_axes(spec), spec.layout
        return rotation, group.softmax_factor

    groups = checkpoint.groups.values()
    flags = flags.model_copy(
        update={"yarn": None, "max_len": next(iter(groups)).spec.max_len}
    )
    try:
        read = read_checkpoint(keys, flags).groups.values()
    except InputError:
        return False
    return list(map(meaning, read)) == list(map(meaning, groups))


def _spellings(checkpoint: Checkpoint, text: Keys) -> tuple[Keys, Keys, Keys]:
    """The file's values; the defaults of those that it lacks; its tables less scaling."""
    groups = checkpoint.groups
    local = groups.get("sliding_attention") if len(groups) > 1 else None
    main = next(group for group in groups.values() if group is not local)
    fraction = main.parameters.get("partial_rotary_factor") or 1.0
    values = [
        (main, "base", names.BASE, main.spec.base),
        (local, "base", names.LOCAL_BASE, local and local.spec.base),
        (main, "rotary_dim", names.ROTATED_FRACTION, fraction),
        (main, "rotary_dim", ["rotary_dim"], main.spec.rotary_dim),
        (main, "layout", ["rope_traditional"], main.spec.layout == "interleaved"),
    ]
    stated: Keys = {}
    defaults: Keys = {}
    for group, name, spellings, value in values:
        if group:
            offer = defaults if group.origins[name].is_default else stated
            offer |= dict.fromkeys(spellings, value)
    trained = main.parameters.get(names.TRAINED_LENGTH)
    if trained and not main.origins["scaling"].is_default:
        stated[names.TRAINED_LENGTH] = trained
    for key in text.keys() & names.ATTENTION_TABLES if "rope_theta" in stated else ():
        stated[key] = (text[key] or {}) | {"rope_theta": stated["rope_theta"]}
    written = text.get("rope_parameters") or {}
    if text.get("rope_scaling"):
        others = {key: written[key] for key in FOR_QUERIES if key in written}
        written = others | text["rope_scaling"]

    def tables(is_scaled: bool) -> Keys:
        by_type = {}
        for name, group in groups.items():
            own = written.get(name) or (written if group is main else {})
            by_type[name] = _table(group, own, is_scaled)
        table = by_type[next(name for name in groups if groups[name] is main)]
        has_table = main.spec.sections or (is_scaled and main.spec.scaling)
        return {
            "rope_scaling": table if has_table else None,
            "rope_parameters": by_type if len(groups) > 1 else table,
        }

    is_silent = all(main.origins[name].is_default for name in ("base", "scaling"))
    (defaults if is_silent else stated).update(tables(True))
    return stated, defaults, tables(False)


def _table(group: LayerGroup, written: Keys, is_scaled: bool) -> Keys:
    """The layers' parameters, beside the other keys of the file's own table."""
    entries = (written | group.parameters).items()
    table = {k: v for k, v in entries if v is not None and not isinstance(v, dict)}
    if group.origins["base"].is_default:
        table.pop("rope_theta", None)
    if not is_scaled:
        kept = ["rope_theta", "partial_rotary_factor", *names.MROPE]
        kept += FOR_QUERIES if FOR_QUERIES[0] in table else ()
        table = {key: table[key] for key in kept if key in table}
    kind = table.get("rope_type", "default")
    wanted, factor = table.get("attention_factor"), table.get("factor", 1)
    if kind == "yarn" and wanted and factor > 1 and "mscale_all_dim" not in table:
        # The older way to state it. transformers lets `attention_factor` win.
        table["mscale"] = (wanted - 1) / (0.1 * math.log(factor))
    return table | {"rope_type": kind, "type": kind}
