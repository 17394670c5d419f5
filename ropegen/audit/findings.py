"""Compares each layer of one port with the checkpoint's reading."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

from ropegen.config.scalings import Dynamic, LongRope
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.emit.frequencies import frequencies
from ropegen.models.checkpoint import Checkpoint, LayerGroup, Origin
from ropegen.models.keys.paths import Keys, edited, walk
from ropegen.models.keys.spellings import ROTATED_FRACTION, SCALING_TABLES
from ropegen.ports.comparing import Difference, differences, for_length, is_close
from ropegen.ports.libraries import NotBuilt, UnknownType, build, title
from ropegen.ports.measuring import Rotation
from ropegen.ports.reader import Layer, Port, read_port

SUBJECTS = {"base": "base", "rotated width": "rotary_dim", "layout": "layout"}
SOFTMAX = "factor in the softmax scale"


@dataclass(eq=False)
class Fault:
    """Layers that differ from the checkpoint in one way."""

    # None if the checkpoint has no RoPE in them.
    group: LayerGroup | None
    differences: tuple[Difference, ...]
    # What the port's softmax scale must be multiplied by.
    softmax_ratio: float = 1.0
    # Where the file is silent, so that the port's own default may be the right one.
    unstated: list[Difference] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)

    def subject(self, difference: Difference) -> str:
        """The value of the reading that a difference concerns."""
        assert self.group
        # Frequencies that fit no base may yet come from another default for it.
        if "frequency" in difference.what and self.group.origins["base"].is_default:
            return "base"
        return SUBJECTS.get(difference.what, "scaling")

    def origin(self, difference: Difference) -> Origin:
        assert self.group
        return self.group.origins[self.subject(difference)]

    def __str__(self) -> str:
        values = (
            f"the {d.what} ({d.port}, not {d.checkpoint})" for d in self.differences
        )
        return " and ".join(values)


@dataclass(frozen=True)
class Finding:
    library: str
    # None if the library cannot load the file, for the reason in `failure`.
    port: Port | None
    failure: str = ""
    faults: list[Fault] = field(default_factory=list)
    # What was not compared, and why.
    gaps: list[str] = field(default_factory=list)
    # "long" or "short", if the port keeps to those of LongRoPE's factors at every length.
    longrope: str = ""


def examine(
    checkpoint: Checkpoint, library: str, keys: Keys, is_length_given: bool
) -> Finding:
    """Build `keys` in `library`, and compare. Raises UnknownType."""
    if not is_length_given:
        checkpoint = _as_far_as_it_reaches(checkpoint)
    groups = list(checkpoint.groups.values())
    try:
        port = read_port(library, keys, groups[0].spec.max_len)
    except UnknownType:
        raise
    except NotBuilt as failure:
        return Finding(library, None, str(failure))
    comparison = _Comparison(library, keys, is_length_given)
    faults: dict[object, Fault] = {}
    for layer in port.layers + port.indexers:
        for group in (
            groups if layer.index is None else [checkpoint.group_of(layer.index)]
        ):
            if (fault := comparison.fault(layer, group)).differences:
                faults.setdefault((id(group), fault.differences), fault).layers.append(
                    layer
                )
    for fault in faults.values():
        fault.unstated = _unstated(fault, checkpoint, port)
    gaps = _gaps(checkpoint, library, port)
    return Finding(library, port, "", list(faults.values()), gaps, comparison.longrope)


def _as_far_as_it_reaches(checkpoint: Checkpoint) -> Checkpoint:
    """A reading stops at the trained length, which is where dynamic scaling begins."""
    reaches = [
        max(scaling.factor, 2) * scaling.original_max_position_embeddings
        for group in checkpoint.groups.values()
        if isinstance(scaling := group.spec.scaling, Dynamic)
    ]
    if not reaches:
        return checkpoint
    length = min(max(reaches), POSITION_LIMIT)
    groups = {
        name: replace(group, spec=for_length(group.spec, length))
        for name, group in checkpoint.groups.items()
    }
    return replace(checkpoint, groups=groups)


class _Comparison:
    def __init__(self, library: str, keys: Keys, is_length_given: bool) -> None:
        self.library, self.keys, self.is_length_given = library, keys, is_length_given
        self.longrope = ""
        self.differences = functools.cache(self._differences)

    def fault(self, layer: Layer, group: LayerGroup | None) -> Fault:
        if group is None:
            return Fault(None, (Difference("rotation", "applied", "left out"),))
        found = self.differences(layer.rotation, group.spec)
        if layer.is_indexer:
            return Fault(group, tuple(d for d in found if d.what != "layout"))
        share, wanted = self._softmax_share(layer, group.spec), group.softmax_factor
        if is_close(share, wanted):
            return Fault(group, tuple(found))
        # If whole heads rotate, a factor on q and k equals its square in the softmax.
        ratio = (
            layer.rotation.attention_factor / frequencies(group.spec).attention_factor
        )
        if (
            [difference.what for difference in found] == ["attention factor"]
            and is_close(layer.softmax_scale or 0, share * group.spec.rotary_dim**-0.5)
            and is_close(share * ratio**2, wanted)
        ):
            return Fault(group, ())
        softmax = Difference(SOFTMAX, f"{share:.4g}", f"{wanted:.4g}")
        return Fault(group, (*found, softmax), wanted / share)

    def _differences(self, rotation: Rotation, spec: Spec) -> list[Difference]:
        """Unless told the length, a port may keep to either of LongRoPE's sets of factors."""
        found = differences(rotation, spec)
        if self.is_length_given or not isinstance(spec.scaling, LongRope):
            return found
        trained = spec.scaling.original_max_position_embeddings
        short = for_length(spec, min(trained, spec.max_len))
        is_long, is_short = (
            not any(map(Difference.is_of_frequencies, each))
            for each in (found, differences(rotation, short))
        )
        if is_long != is_short:
            self.longrope = "long" if is_long else "short"
        return [d for d in found if not (is_short and d.is_of_frequencies())]

    def _softmax_share(self, layer: Layer, spec: Spec) -> float:
        """The part of the softmax scale that goes when the scaling's factor is 1."""
        scale = layer.softmax_scale
        if not (scale and spec.scaling) or is_close(scale, layer.head_dim**-0.5):
            return 1.0
        block = self._unscaled_blocks.get(layer.block_path)
        return 1.0 if block is None else scale / vars(block)[layer.softmax_scale_name]

    @functools.cached_property
    def _unscaled_blocks(self) -> dict[str, Any]:
        keys = self.keys
        for path, _ in walk(self.keys):
            if path[-1] == "factor" and not set(path).isdisjoint(SCALING_TABLES):
                keys = edited(keys, path, 1.0)
        try:
            return dict(build(self.library, keys)[0].named_modules())
        except NotBuilt:
            return {}


def _unstated(fault: Fault, checkpoint: Checkpoint, port: Port) -> list[Difference]:
    if fault.group is None:
        return []
    settled = set()
    if port.keys_read.isdisjoint(ROTATED_FRACTION):
        settled.add("rotary_dim")  # A port with no key for it has no default either.
    if not fault.group.spec.scaling and text_table(checkpoint).keys() & SCALING_TABLES:
        settled.add("scaling")  # A null or plain table states that there is none.
    return [
        d
        for d in fault.differences
        if fault.origin(d).is_default and fault.subject(d) not in settled
    ]


def text_table(checkpoint: Checkpoint) -> Keys:
    path, file = checkpoint.text_path, checkpoint.source.keys
    return functools.reduce(lambda table, key: table.get(key) or {}, path, file)


def _gaps(checkpoint: Checkpoint, library: str, port: Port) -> list[str]:
    groups = checkpoint.groups.values()
    has_base = not any(group.origins["base"].is_default for group in groups)
    if checkpoint.library == title(library) and not has_base:
        return ["only this port knows the model's type, and the file states no base"]
    if port.unread:
        return ["{}: {}".format(*next(iter(port.unread.items())))]
    seen = {layer.index for layer in port.layers}
    missing = {index for group in groups for index in group.layers} - seen
    if not seen:
        return ["the port calls no RoPE module"]
    if missing and None not in seen:
        return [f"the port calls no RoPE module in {name_layers(missing)}"]
    return []


def longrope_note(checkpoint: Checkpoint, factors: str) -> str:
    """Which set is in use; "" for `factors` stands for each in its place."""
    scalings = (group.spec.scaling for group in checkpoint.groups.values())
    if not (scaling := next((s for s in scalings if isinstance(s, LongRope)), None)):
        return ""
    trained = scaling.original_max_position_embeddings
    if factors == "short":
        used, length, other = "short factors", 2 * trained, "the long ones"
    else:
        used = (
            "long factors at every length"
            if factors
            else "factors by each text's length"
        )
        length, other = trained, "the short ones, for texts of up to that many tokens"
    return (
        f"the model takes LongRoPE's {used}; under `ropegen run`, --max-len {length} "
        f"gives it {other}"
    )


def name_layers(indices: set[int]) -> str:
    first, last = min(indices), max(indices)
    if len(indices) == last - first + 1:
        return f"layers {first} to {last}" if last > first else f"layer {first}"
    return f"layers {', '.join(map(str, sorted(indices)))}"
