"""Asks mlx-lm and mlx-vlm how they rotate a model, and what one key does there."""

import itertools
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from ropegen.config.spec import POSITION_LIMIT
from ropegen.models.keys.entries import Entry, own_table
from ropegen.models.keys.parts import Part
from ropegen.models.keys.paths import Keys, edited
from ropegen.models.keys.sizes import stated_size
from ropegen.models.keys.spellings import CONTEXT, TRAINED_LENGTH, bears_on_positions
from ropegen.models.keys.transformers_config import respell_numbers
from ropegen.models.layers import FIELDS, LayerRope, Reading
from ropegen.models.request import Request
from ropegen.models.specs.scalings import standard_part
from ropegen.ports.fitting import fit_spec
from ropegen.ports.libraries import LIBRARIES, NotBuilt, UnknownType, knows, title
from ropegen.ports.measuring import Unreadable
from ropegen.ports.reader import DEFAULT_CONTEXT, Layer, read_port


class Built(dict[int | None, LayerRope]):
    """A port's layers by their numbers. None stands for every layer."""

    def layer(self, index: int | None) -> LayerRope | None:
        return self.get(index) or self.get(None)


@dataclass(frozen=True)
class Effect:
    """What a key does in one port: its layers with the key, and with the key changed."""

    library: str
    given: Built
    varied: Built

    def decided(self, index: int | None) -> Keys:
        """The `values` of a layer that depend on the key."""
        given, varied = self.given.layer(index), self.varied.layer(index)
        if not (given and varied):
            return {}
        return {name: v for name, v in given.values.items() if v != varied.values[name]}

    def describe(self, index: int | None, names: set[str]) -> str:
        given = self.given.layer(index)
        values = given.values if given else {}
        return " and ".join(
            f"{n} {v or 'none'}" for n, v in values.items() if n in names
        )

    def applied(self, layer: LayerRope) -> LayerRope | None:
        """`layer`, with whatever the key decides as this port has it."""
        given = self.given.layer(layer.index)
        if given is None:
            return None if self.varied.layer(layer.index) else layer
        fields = [key for name in self.decided(layer.index) for key in FIELDS[name]]
        return replace(layer, **{key: getattr(given, key) for key in fields})


@dataclass
class Ports:
    """The installed ports. None is imported before it is asked something."""

    part: Part
    # The whole file, less what --ignore names.
    file: Keys
    entries: list[Entry]
    request: Request
    # Whether both know a type that transformers does not, and differ on it.
    disagree: bool = False
    _built: dict[str, Built] = field(default_factory=dict)

    @property
    def libraries(self) -> tuple[str, ...]:
        chosen = self.request.flags.library
        return (chosen,) if chosen else LIBRARIES

    def read(self) -> Reading:
        """The reading of the first port that builds the model. Raises NotBuilt."""
        readings, failures = [], []
        for library in self.libraries:
            try:
                readings.append(self._reading(library))
            except NotBuilt as failure:
                failures.append(str(failure))
        if not readings:
            raise NotBuilt("; ".join(dict.fromkeys(failures)))
        self.disagree = readings[0].layers != readings[-1].layers
        return readings[0]

    def effects(self, entry: Entry, reading: Reading) -> list[Effect]:
        """What the key does, in each port that rotates otherwise once it is changed.

        For a type that transformers knows, only the port in use counts: the one that
        was named, or else the first that has code for the type.
        """
        libraries: Iterable[str] = self.libraries
        if reading.config:
            files = self._forms(self.file)
            able = (x for x in libraries if any(knows(x, file) for file in files))
            libraries = itertools.islice(able, 1)
        found = (self._effect(library, entry, reading) for library in libraries)
        return [effect for effect in found if effect and effect.given != effect.varied]

    def _effect(self, library: str, entry: Entry, reading: Reading) -> Effect | None:
        for is_scaled in (True, False):  # The port may reject the file's scaling.
            file = self._file(is_scaled, reading)
            for value in (_varied(entry.value), None):
                with suppress(NotBuilt):
                    files = file, edited(file, entry.path, value)
                    return Effect(library, *(self._build(library, f) for f in files))
        return None

    def _reading(self, library: str) -> Reading:
        """The layout, widths and bases are the port's, and a scaling is the file's.

        A module cannot show how its scaling depends on the length, so the model is read
        without it, and then with it, only to see which layers it changes.
        """
        plain, scaled = self._build(library, self._file(is_scaled=False)), Built()
        with suppress(NotBuilt):  # A port that rejects a scaling does read the key.
            scaled = self._build(library, self._file(is_scaled=True))
        own = [entry for entry in self.entries if entry.is_own]
        scalings = {
            entry.table: entry.stated for entry in own if entry.meaning == "scaling"
        }
        depth = stated_size(self.part, "num_hidden_layers", self.request)
        layers = []
        for index in range(depth) if depth and None in plain else plain:
            layer, seen = plain.layer(index), scaled.layer(index)
            assert layer
            table = scalings.get(layer.layer_type) or scalings.get("")
            if table and seen != layer:
                # Where the file is silent, the attention factor is the port's.
                factor = seen and (seen.scaling | seen.ladder).get("attention_factor")
                layer = replace(
                    layer,
                    scaling=standard_part({"attention_factor": factor} | table),
                    scales_softmax=bool(
                        seen and seen.softmax_scale != layer.softmax_scale
                    ),
                )
            has_table = any(entry.table == layer.layer_type for entry in own)
            name = layer.layer_type if has_table else ""
            layers.append(replace(layer, index=index, table=name))
        return Reading(layers, depth, title(library))

    def _file(self, is_scaled: bool, reading: Reading | None = None) -> Keys:
        """The file, with the keys that ports insist on and transformers can do without."""
        table, filled = own_table(self.entries, self.part), {}
        if reading and reading.config:
            defaults = json.loads(reading.config.to_json_string(use_diff=False))
            filled = {k: v for k, v in defaults.items() if not bears_on_positions(k)}
            filled["rope_theta"] = reading.layers[0].base
        filled["num_key_value_heads"] = self.part.keys.get("num_attention_heads")
        for key in table.keys() & {"rope_theta", "partial_rotary_factor"}:
            filled[key] = table.pop(key)
        if kind := table.get("rope_type"):
            filled["rope_scaling"] = table | {"type": kind}
        keys = {
            k: v
            for given in (filled, self.part.keys)
            for k, v in given.items()
            if v is not None
        }
        keys = self.part.keys | keys
        if kind and not is_scaled:
            keys["rope_scaling"] = None
            if keys.get("rope_parameters"):
                plain = {"rope_type": "default", "rope_theta": keys.get("rope_theta")}
                keys["rope_parameters"] = plain
        return dict(edited(self.file, self.part.path, keys))

    def _forms(self, file: Keys) -> list[Keys]:
        """The file as a user would load it, then the part as a model of its own."""
        part = self.part
        own = reduce(lambda table, key: table.get(key) or {}, part.path, file)
        is_whole = (
            part.is_text_model or not part.path
        ) and not self.request.flags.model_type
        return [file] * is_whole + [own | {"model_type": part.model_type}]

    def _build(self, library: str, file: Keys) -> Built:
        failures = []
        for keys in self._forms(file):
            try:
                if (name := f"{library} {keys}") not in self._built:
                    self._built[name] = self._measure(library, keys)
                return self._built[name]
            except NotBuilt as failure:
                failures.append(failure)
        raise min(failures, key=lambda failure: isinstance(failure, UnknownType))

    def _measure(self, library: str, keys: Keys) -> Built:
        context = stated_size(self.part, CONTEXT, self.request)
        # Dynamic scaling only shows past the context.
        length = min(2 * (context or DEFAULT_CONTEXT), POSITION_LIMIT)
        keys = respell_numbers(keys, float_keys={"factor"})
        port, built = read_port(library, keys, length), Built()
        try:
            if (
                port.unread.keys() - {layer.path for layer in port.layers}
                or not port.layers
            ):
                raise Unreadable(
                    next(iter(port.unread.values()), "it calls no RoPE module")
                )
            for layer in port.layers:
                rope = _fitted(layer, {TRAINED_LENGTH: context} | keys, length)
                kind = dict(enumerate(port.layer_types)).get(layer.index or 0, "")
                built.setdefault(
                    layer.index, replace(rope, context=context, layer_type=kind)
                )
        except Unreadable as reason:
            raise NotBuilt(f"{title(library)} cannot show it: {reason}") from None
        return built


def _fitted(layer: Layer, hints: Keys, length: int) -> LayerRope:
    spec = fit_spec(layer, hints, length)
    table, axes = spec.to_table(), (
        "interleaved" if spec.sections_interleaved else "chunked"
    )
    listed = {"inv_freq": spec.inv_freq, "attention_factor": spec.attention_factor or 1}
    return LayerRope(
        spec.head_dim,
        spec.layout,
        spec.base,
        context=None,
        columns=None if spec.rotary_dim == spec.head_dim else spec.rotary_dim,
        scaling=table.get("scaling", {}),
        axes=axes if spec.sections else None,
        sections=table.get("sections"),
        ladder=listed if spec.inv_freq else {},
        softmax_scale=layer.softmax_scale,
    )


def _varied(value: Any) -> Any:
    """Another value that a key could have; None, to leave it out."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value // 2 if value >= 4 else value / 2 or 1
    if isinstance(value, dict) and isinstance(value.get("factor"), int | float):
        return value | {"factor": 2.0 * value["factor"]}
    return value[::-1] if isinstance(value, list) and value != value[::-1] else None
