"""Compares each layer of one port with the checkpoint's reading."""

import functools
from dataclasses import dataclass, field
from typing import Any

from ropegen.config.scalings import LongRope
from ropegen.config.spec import Spec
from ropegen.models.checkpoint import Checkpoint, LayerGroup, Origin
from ropegen.models.keys.paths import Keys, edited, walk
from ropegen.models.keys.spellings import ROTATED_FRACTION, SCALING_TABLES
from ropegen.ports.comparing import Difference, differences, is_close
from ropegen.ports.libraries import NotBuilt, UnknownType, build, title
from ropegen.ports.measuring import Rotation
from ropegen.ports.reader import Layer, Port, read_port, softmax_scale_name

# The value of the reading that each kind of difference concerns; any other, the scaling.
ORIGIN_NAMES = {"base": "base", "rotated width": "rotary_dim", "layout": "layout"}


@dataclass(frozen=True, eq=False)
class Fault:
    """Layers that differ from the checkpoint in one way."""

    # None if the checkpoint has no RoPE in them.
    group: LayerGroup | None
    differences: tuple[Difference, ...]
    # What the port's softmax scale must be multiplied by.
    softmax_ratio: float = 1.0
    layers: list[Layer] = field(default_factory=list)

    def origin(self, difference: Difference) -> Origin:
        assert self.group
        return self.group.origins[ORIGIN_NAMES.get(difference.what, "scaling")]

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
    notes: list[str] = field(default_factory=list)

    @property
    def is_faultless(self) -> bool:
        return self.port is not None and not self.faults

    def is_unstated(self, fault: Fault, difference: Difference) -> bool:
        """Whether the file is silent, so that the port's value may be the right one."""
        # A port with no key for the width has no default for it either.
        has_no_key = self.port and self.port.keys_read.isdisjoint(ROTATED_FRACTION)
        if fault.group is None or (difference.what == "rotated width" and has_no_key):
            return False
        return fault.origin(difference).is_default


def examine(
    checkpoint: Checkpoint, library: str, keys: Keys, is_length_given: bool
) -> Finding:
    """Build `keys` in `library`, and compare. Raises UnknownType."""
    context = max(group.spec.max_len for group in checkpoint.groups.values())
    try:
        port = read_port(library, keys, context)
    except UnknownType:
        raise
    except NotBuilt as failure:
        return Finding(library, None, str(failure))
    finding = Finding(library, port, gaps=_gaps(checkpoint, library, port))
    unscaled = functools.cache(functools.partial(_unscaled_blocks, library, keys))

    @functools.cache
    def compare(rotation: Rotation, spec: Spec) -> list[Difference]:
        found = differences(rotation, spec)
        if isinstance(spec.scaling, LongRope) and not is_length_given:
            return _excusing_fixed_factors(found, rotation, spec, finding)
        return found

    faults: dict[object, Fault] = {}
    for layer in port.layers + port.indexers:
        every = list(checkpoint.groups.values())
        for group in (
            every if layer.index is None else [checkpoint.group_of(layer.index)]
        ):
            if group is None:
                fault = Fault(None, (Difference("rotation", "applied", "left out"),))
            elif "indexer" in layer.path:
                found = compare(layer.rotation, group.spec)
                fault = Fault(group, tuple(d for d in found if d.what != "layout"))
            else:
                share = _softmax_share(layer, group, unscaled)
                fault = _fault(group, compare(layer.rotation, group.spec), share)
            if fault.differences:
                kind = id(group), fault.differences
                faults.setdefault(kind, fault).layers.append(layer)
    finding.faults.extend(faults.values())
    return finding


def _fault(group: LayerGroup, found: list[Difference], share: float) -> Fault:
    if is_close(share, group.softmax_factor):
        return Fault(group, tuple(found))
    values = (f"{value:.4g}" for value in (share, group.softmax_factor))
    softmax = Difference("factor in the softmax scale", *values)
    return Fault(group, (*found, softmax), group.softmax_factor / share)


def _gaps(checkpoint: Checkpoint, library: str, port: Port) -> list[str]:
    bases = (group.origins["base"] for group in checkpoint.groups.values())
    if checkpoint.library == title(library) and any(b.is_default for b in bases):
        return ["only this port knows the model's type, and the file states no base"]
    if port.unread:
        return ["{}: {}".format(*next(iter(port.unread.items())))]
    seen = {layer.index for layer in port.layers}
    expected = {index for g in checkpoint.groups.values() for index in g.layers}
    if not seen:
        return ["the port calls no RoPE module"]
    if None not in seen and (missing := expected - seen):
        return [f"the port calls no RoPE module in {name_layers(missing)}"]
    return []


def name_layers(indices: set[int]) -> str:
    first, last = min(indices), max(indices)
    if len(indices) == last - first + 1:
        return f"layers {first} to {last}" if last > first else f"layer {first}"
    return f"layers {', '.join(map(str, sorted(indices)))}"


def _excusing_fixed_factors(
    found: list[Difference], rotation: Rotation, spec: Spec, finding: Finding
) -> list[Difference]:
    """A port may keep to either of LongRoPE's sets of factors, whatever the length."""
    assert isinstance(spec.scaling, LongRope)
    trained = spec.scaling.original_max_position_embeddings
    short = spec.model_copy(update={"max_len": min(trained, spec.max_len)})
    is_long, is_short = (
        not any(map(Difference.is_of_frequencies, each))
        for each in (found, differences(rotation, short))
    )
    if is_long != is_short:
        note = (
            f"{title(finding.library)} uses LongRoPE's {'long' if is_long else 'short'} "
            f"factors at every length. The checkpoint has short ones for texts of up to "
            f"{trained} tokens and long ones past that; `ropegen run --max-len N` picks"
        )
        finding.notes[:] = [note]
    return [d for d in found if not (is_short and d.is_of_frequencies())]


def _softmax_share(layer: Layer, group: LayerGroup, unscaled: Any) -> float:
    """The part of the softmax scale that goes when the scaling's factor is 1."""
    scale = layer.softmax_scale
    if not (scale and group.spec.scaling) or is_close(scale, layer.head_dim**-0.5):
        return 1.0
    block = unscaled().get(layer.block_path)
    return (
        1.0 if block is None else scale / float(vars(block)[softmax_scale_name(block)])
    )


def _unscaled_blocks(library: str, keys: Keys) -> dict[str, Any]:
    for path, _ in list(walk(keys)):
        if path[-1] == "factor" and not set(path).isdisjoint(SCALING_TABLES):
            keys = edited(keys, path, 1.0)
    try:
        return dict(build(library, keys)[0].named_modules())
    except NotBuilt:
        return {}
