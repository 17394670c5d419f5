"""Follows each position key that some implementation reads, and notes the others.

A reader has given us one implementation's layers. A key that they already agree with
needs nothing more. Any other is followed if the model type's record says that some code
reads it, or if the port in use turns out to rotate otherwise when the key is changed.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from ropegen.config.schema import spell
from ropegen.errors import InputError
from ropegen.models.keys import meanings
from ropegen.models.keys import spellings as names
from ropegen.models.keys.entries import Entry
from ropegen.models.keys.parts import Part
from ropegen.models.keys.paths import dotted, flag_argument, matches
from ropegen.models.keys.transformers_config import is_read_by
from ropegen.models.layers import LayerRope, Origin, Reading
from ropegen.models.readers.from_ports import Effect, Ports
from ropegen.models.request import WRITE_IT_YOURSELF, Request
from ropegen.models.source import ADAPTER_PREFIX
from ropegen.models.specs.layer_spec import layer_spec
from ropegen.ports.libraries import title

# None stands for a layer that has lost its RoPE.
Layers = list[LayerRope | None]
# A later meaning builds on an earlier one.
ORDER = ("slice", "local_base", "base", "scaling")
# What a key of each meaning may change without contradicting the key that set it.
REFINED = {"detail": {"scaling"}, "share": {"scaling"}, "layer_bases": {"base"}}


class Contradiction(InputError):
    """Two keys state one value differently, and each has code that reads it."""


@dataclass
class Evidence:
    part: Part
    entries: list[Entry]
    reading: Reading
    ports: Ports
    request: Request

    def __post_init__(self) -> None:
        self.layers = self.reading.layers
        # The keys that stand because the port reads them, though transformers does not.
        self.port_keys: list[str] = []

    def settled_layers(self) -> list[LayerRope]:
        """The keys that the layers agree with go first, so that a rival is noticed."""

        def order(entry: Entry) -> tuple[bool, int, bool]:
            rank = ORDER.index(entry.meaning) if entry.meaning in ORDER else len(ORDER)
            is_late = entry.meaning == "detail" or not self._is_satisfied(entry)
            return is_late, rank, entry.key != "mrope_section"

        for entry in sorted(self.entries, key=order):
            if not self._is_beside_the_point(entry):
                self._settle(entry)
        return self.layers

    def _is_satisfied(self, entry: Entry) -> bool:
        record = self.part.record
        found = [meanings.is_satisfied(entry, layer, record) for layer in self.layers]
        return all(found) if entry.meaning == "layer_bases" else any(found)

    def _is_beside_the_point(self, entry: Entry) -> bool:
        flags, key, path = self.request.flags, entry.key, dotted(entry.path)
        # ChatGLM's rope_ratio has scaled the base in some releases, and positions in others.
        name = "base" if key == "rope_ratio" else meanings.SETS.get(entry.meaning, "")
        if given := getattr(flags, name, None):
            if given != entry.stated:
                self.request.note(f"{spell(name)} replaces {path}")
            return True
        slices = [other.stated for other in self.entries if other.meaning == "slice"]
        has_slice = self.part.record.rotates_slice and not self.part.is_stand_in
        if name == "rotary_dim" and (has_slice or self.layers[0].head_dim in slices):
            if entry.stated not in (1, *slices):
                self.request.note(f"MLA rotates its whole slice, so {path} is unused")
            return True
        if key in names.BESIDE_THE_ROTATION and not self._is_declared(entry):
            remark = names.BESIDE_THE_ROTATION[key]
            self.request.note(remark and f"{path} {remark}")
            return True
        return (
            (flags.text_only and key in names.MROPE + names.HAS_AXES)
            or key in self.part.record.harmless_keys
            or meanings.says_nothing(entry)
            or not any(meanings.is_for(entry, layer) for layer in self.layers)
        )

    def _settle(self, entry: Entry) -> None:
        if entry.meaning == "axes_dims" and 0 in entry.stated:
            self.request.note(f"{entry}: pass no positions for an axis of width 0")
        if self._is_satisfied(entry) or self._is_declared(entry):
            if self.ports.disagree:
                self._effect(entry)
            self.layers = [self._credited(entry, layer) for layer in self.layers]
        elif (reader := self._known_reader(entry)) is not None:
            try:
                self._follow(entry, self._with_usual_meaning(entry), reader)
            except Contradiction:
                if not (self._has_named_port and self._is_the_files_word(entry)):
                    raise
                self._ask_the_port(entry)
        else:
            self._ask_the_port(entry)

    @property
    def _has_named_port(self) -> bool:
        """Whether one port's reading of a key outranks transformers' reading of another."""
        return bool(self.request.flags.library and self.reading.config)

    def _is_the_files_word(self, entry: Entry) -> bool:
        """False for a key that the user or an adapter vouches for."""
        names = self.request.flags.follow
        is_followed = any(matches(name, entry.path) for name in names)
        return not (is_followed or dotted(entry.path).startswith(ADAPTER_PREFIX))

    def _ask_the_port(self, entry: Entry) -> None:
        if not (effect := self._effect(entry)):
            return self._note_unread(entry)
        layers = [self._as_measured(entry, layer, effect) for layer in self.layers]
        reader = f"as {title(effect.library)} does"
        is_changed = self._follow(entry, layers, reader, self._has_named_port)
        if is_changed and self.reading.config:
            self.port_keys.append(dotted(entry.path))

    def _is_declared(self, entry: Entry) -> bool:
        """Whether transformers gives a key of no usual meaning one of its own."""
        config = self.reading.config
        if config is None or entry.meaning != "unknown":
            return False
        path = entry.path[len(self.part.path) :]
        if path[:1] == ("per_layer_config",):
            return entry.key in names.PER_LAYER_KEYS
        return entry.is_own and len(path) == 1 and is_read_by(config, entry.key)

    def _credited(self, entry: Entry, layer: LayerRope) -> LayerRope:
        """The layer, with the key as the origin of the value that they share."""
        if entry.meaning == "unknown":
            value = entry.value
            if isinstance(value, list):
                value = dict(enumerate(value)).get(layer.index or 0)
            is_share = value == layer.share and "rotary" in entry.key
            shared = ["base"] * (value == layer.base) + ["rotary_dim"] * is_share
        elif not meanings.is_satisfied(entry, layer, self.part.record):
            return layer
        elif entry.meaning == "slice":
            shared = ["head_dim", "rotary_dim"]
        else:
            shared = [meanings.SETS.get(entry.meaning, "")]
        return layer.with_origin(entry.origin, *filter(None, shared))

    def _known_reader(self, entry: Entry) -> str | None:
        """If some code is known to read the key: words that say so, or "" for no note."""
        part, record = self.part, self.part.record
        flags = self.request.flags
        if any(matches(name, entry.path) for name in flags.follow):
            return ""
        if entry.is_own and entry.key in record.reads:
            return ""
        if entry.is_own and entry.key in record.own_keys:
            return "as other code for this model type does"
        if entry.is_own and entry.key in record.port_keys and not flags.library:
            return "as mlx-lm does"
        if dotted(entry.path).startswith(ADAPTER_PREFIX):
            return "which the adapter records"
        is_standard = entry.key == "rope_theta" or entry.meaning == "scaling"
        may_be_read = is_standard or not record.file_suffices
        if part.is_stand_in or (self.reading.library is None and may_be_read):
            return "in its usual meaning"
        # Before rope_parameters, this key was the base wherever one served all layers.
        has_one_base = not record.fixed_base and not any(
            lay.table for lay in self.layers
        )
        is_base = entry.path == (*part.path, "rope_theta") and has_one_base
        return "as transformers 4 does" if is_base and self.reading.config else None

    def _with_usual_meaning(self, entry: Entry) -> Layers:
        if not meanings.has_meaning(entry):
            raise self.request.refusal(
                f"{entry}, and ropegen does not know what that does to positions; if the "
                "model's code shows that it leaves the rotation alone, pass "
                f"{self._flag('--ignore', entry)} or else {WRITE_IT_YOURSELF}"
            )
        targets = [layer for layer in self.layers if meanings.is_set_by(entry, layer)]
        name = meanings.SETS.get(entry.meaning, "")
        replaced = {str(layer.values.get(name)) for layer in targets}
        if len(replaced) != 1 and entry.meaning != "layer_bases":
            raise self.request.refusal(
                f"{entry}, and ropegen cannot tell which layers that is for; move it "
                "into a layer type's table in rope_parameters, or pass "
                + self._flag("--ignore", entry)
            )
        return [meanings.followed(entry, lay, self.part.record) for lay in self.layers]

    def _effect(self, entry: Entry) -> Effect | None:
        """What the key does in the ports that read it, which must agree."""
        effects = self.ports.effects(entry, self.reading)
        for layer in self.layers if len(effects) > 1 else []:
            decided = {name for each in effects for name in each.decided(layer.index)}
            # One position axis or several makes no difference to text.
            readings = [
                each.describe(layer.index, decided - {"axes"}) for each in effects
            ]
            if all(readings) and readings[0] != readings[1]:
                raise self.request.refusal(
                    f"{entry}, and the two ports read that differently; pass --library "
                    f"{effects[0].library} for {readings[0]}, or --library "
                    f"{effects[1].library} for {readings[1]}"
                )
        return effects[0] if effects else None

    def _as_measured(
        self, entry: Entry, layer: LayerRope, effect: Effect
    ) -> LayerRope | None:
        changed = effect.decided(layer.index)
        is_scaling = entry.meaning in ("scaling", "detail")
        if changed and is_scaling and meanings.has_meaning(entry):
            # A measurement shows neither exact values, nor how they follow the length.
            return meanings.applied(entry, layer, self.part.record)
        if title(effect.library) == self.reading.library:
            return layer.with_origin(entry.origin, *changed)
        return effect.applied(layer)

    def _follow(
        self, entry: Entry, layers: Layers, reader: str, outranks: bool = False
    ) -> bool:
        """Whether that changes the rotation."""
        before, self.layers = self.layers, self._accepted(entry, layers, outranks)
        library = self.reading.library
        is_changed = [a.values for a in before] != [b.values for b in self.layers]
        if is_changed and reader and library:
            self.request.note(
                f"ropegen follows {dotted(entry.path)}, {reader}; {library} ignores "
                f"it here, and to match that, pass {self._flag('--ignore', entry)}"
            )
        return is_changed

    def _accepted(
        self, entry: Entry, layers: Layers, outranks: bool = False
    ) -> list[LayerRope]:
        """The changed layers, unless the key contradicts one that they already follow."""
        accepted = []
        for before, after in zip(self.layers, layers, strict=True):
            if after is None:
                continue
            changed = [k for k, new in after.values.items() if new != before.values[k]]
            refined = REFINED.get(entry.meaning, set()) | {"axes"}
            rivals = before.origins.keys() & set(changed) - refined
            if rivals and not outranks:
                raise self._contradiction(before.origins[min(rivals)], entry)
            origins = after.origins | dict.fromkeys(rivals, entry.origin)
            after = replace(after, origins=origins).with_origin(entry.origin, *changed)
            accepted.append(self._credited(entry, after))
        if not accepted:
            advice = "; if its code does not read that key, pass "
            raise self.request.no_rope(
                str(entry), advice + self._flag("--ignore", entry)
            )
        return accepted

    def _contradiction(self, origin: Origin, entry: Entry) -> Contradiction:
        first = next(other for other in self.entries if other.origin == origin)
        refusal = self.request.refusal(
            f"{first}, but {entry}, and each has code that reads it; pass "
            f"{self._flag('--ignore', entry)} to follow the first, or "
            f"{self._flag('--ignore', first)} to follow the second"
        )
        return Contradiction(refusal.message)

    def _note_unread(self, entry: Entry) -> None:
        port, model_type = self.request.flags.library, self.part.model_type
        code = f"no known code for {model_type} reads"
        if port and self.reading.config:
            code = f"for {model_type}, neither transformers nor {title(port)} reads"
        note = f"{entry}, but {code} that key, so it changes nothing"
        with suppress(InputError):  # The flag is only offered if it would work.
            trial = replace(self.request, notes=[])
            for layer in self._accepted(entry, self._with_usual_meaning(entry)):
                layer_spec(layer, 1, self.part.record, trial)
            flag = self._flag("--follow", entry)
            note += f"; if this model's own code does, pass {flag}"
        self.request.note(note)

    def _flag(self, flag: str, entry: Entry) -> str:
        return f"{flag} {flag_argument(entry.path, self.request.source.keys)}"
