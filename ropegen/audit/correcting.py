"""Corrects a loaded model where keys could not, and says what was done."""

import copy
import hashlib
import json
import re
from collections.abc import Collection
from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from ropegen.audit.dynamic import DynamicRoPE
from ropegen.audit.findings import Fault, Finding, longrope_note
from ropegen.audit.keys import Remedy
from ropegen.cache import cached_variant
from ropegen.config.scalings import Dynamic, LongRope
from ropegen.config.spec import Spec
from ropegen.emit.frequencies import frequencies
from ropegen.models.checkpoint import YARN_ORIGINS, Origin
from ropegen.models.source import ADAPTER, ADAPTER_PREFIX, CONFIG
from ropegen.models.specs.scalings import has_long_factors
from ropegen.ports.comparing import differences, inv_freq
from ropegen.ports.libraries import title
from ropegen.ports.measuring import measure, takes_positions
from ropegen.ports.reader import Layer


class Correction:
    """Does all that can fail at once, so that the stock model can still be loaded."""

    def __init__(self, remedy: Remedy, is_length_given: bool) -> None:
        self.remedy, self._is_length_given = remedy, is_length_given
        after = remedy.after
        self.left = obstacles(after)
        self.faults = [fault for fault in after.faults if fault not in self.left]
        self.layers = [layer for fault in self.faults for layer in fault.layers]
        self.modules = _dynamic_modules(remedy) | {
            layer.path: _replacement(layer, fault)
            for fault in self.faults
            for layer in fault.layers
        }

    def apply(self, model: Any) -> None:
        """Finish a model that was built from `remedy.keys_to_load`."""
        self._install(model, self.layers, self.modules)

    def transplant(self, model: Any) -> None:
        """Give the whole rotation to a model that was built from other position keys."""
        port = self.remedy.after.port
        assert port
        layers = port.layers + port.indexers
        self._install(model, layers, {x.path: x.module for x in layers} | self.modules)

    def _install(
        self, model: Any, layers: list[Layer], modules: dict[str, Any]
    ) -> None:
        blocks, modules = dict(model.named_modules()), dict(modules)
        for layer in (layer for layer in layers if layer.index is None):
            # One layer's module made the tables for all, but other calls use their own.
            twins = re.sub(r"\d+", r"\\d+", re.escape(layer.path))
            modules |= {
                p: modules[layer.path] for p in blocks if re.fullmatch(twins, p)
            }
        # A shard holds only some of the layers.
        if held := [(path, new) for path, new in modules.items() if path in blocks]:
            model.update_modules(tree_unflatten(held))
        ratios = {x.block_path: f.softmax_ratio for f in self.faults for x in f.layers}
        for layer in layers:
            if layer.softmax_scale and layer.block_path in blocks:
                scale = layer.softmax_scale * ratios.get(layer.block_path, 1)
                vars(blocks[layer.block_path])[layer.softmax_scale_name] = scale

    @property
    def is_needed(self) -> bool:
        """Whether the model then rotates otherwise than the stock one."""
        return bool(self.modules) or self.remedy.keys_to_load != self.remedy.file

    @property
    def yarn(self) -> float | None:
        """The factor of `--yarn`, if the model gets it."""
        origin = self.remedy.checkpoint.yarn
        left = (f.origin(d) for f in self.left if f.group for d in f.differences)
        return (
            origin.value if origin and self.is_needed and origin not in left else None
        )

    @property
    def longrope(self) -> str:
        """Which of LongRoPE's factors are in use: "long", "short", or "" for either."""
        for group in self.remedy.checkpoint.groups.values():
            spec = group.spec
            if isinstance(spec.scaling, LongRope) and (
                self._is_length_given or self.faults
            ):
                return "long" if has_long_factors(spec) else "short"
        return self.remedy.after.longrope

    def digest(self) -> str:
        """Equal for two models that rotate alike, whatever their files say."""
        groups = [
            (group.spec.to_table() | {"max_len": 0}, group.softmax_factor, group.layers)
            for group in self.remedy.checkpoint.groups.values()
        ]
        rotation = json.dumps([groups, self.longrope, [*map(str, self.left)]])
        return hashlib.sha256(rotation.encode()).hexdigest()[:16]

    def changes(self, chosen: Collection[str] = ()) -> list[str]:
        """`chosen` has the keys that the program set itself."""
        before, after = self.remedy.before, self.remedy.after
        left = {d.what for fault in self.left for d in fault.differences}
        by_authority: dict[str, dict[str, None]] = {}
        for fault in (before if before.port else after).faults:
            for d in fault.differences if fault.group else ():
                if d.what not in left:
                    changes = by_authority.setdefault(
                        _authority(fault.origin(d), chosen), {}
                    )
                    changes[f"the {d.what} from {d.port} to {d.checkpoint}"] = None
        said = []
        if not before.port:
            library = title(before.library)
            said.append(f"gave {library} the position keys in a form that it loads")
            if yarn := self.yarn and self.remedy.checkpoint.yarn:
                scaling = {f"the scaling to yarn by {yarn.value:g}": None}
                by_authority.setdefault(str(yarn), scaling)
        return said + [
            f"corrected {' and '.join(changes)}, as {authority} says"
            for authority, changes in by_authority.items()
        ]

    def caveats(self) -> list[str]:
        left = [f"left {fault} as it is: {why}" for fault, why in self.left.items()]
        gaps = self.remedy.after.gaps
        return left + [f"not compared with config.json: {gap}" for gap in gaps]

    def remarks(self, chosen: Collection[str] = ()) -> list[str]:
        """All that `run` has to say of the rotation."""
        checkpoint, library = self.remedy.checkpoint, title(self.remedy.before.library)
        kept = [
            f"kept {key}, which {library} reads and transformers ignores"
            for key in checkpoint.port_keys
            if key.partition(".")[0] not in chosen
        ]
        factors = longrope_note(checkpoint, self.longrope)
        # Which factors are in use is only known if every layer was found right.
        last = self.caveats() or filter(None, [factors])
        return [*self.changes(chosen), *kept, *last]


def _authority(origin: Origin, chosen: Collection[str]) -> str:
    root = str(origin.key).partition(".")[0]
    if origin.key in YARN_ORIGINS:
        return str(origin)
    if f"{root}." == ADAPTER_PREFIX:
        return ADAPTER
    return "the program" if root in chosen else CONFIG


def _dynamic_modules(remedy: Remedy) -> dict[str, Any]:
    """Ours, even where keys would do: mlx-lm's own module raises on a batch of requests."""
    port = remedy.after.port
    if port is None or remedy.keys_to_load == remedy.file:
        return {}
    faulty = {layer.path for fault in remedy.after.faults for layer in fault.layers}
    return {
        layer.path: DynamicRoPE(group.spec)
        for layer in port.layers
        if layer.path not in faulty and not takes_positions(layer.module)
        if (group := remedy.checkpoint.group_of(layer.index or 0))
        if isinstance(group.spec.scaling, Dynamic)
    }


def obstacles(finding: Finding) -> dict[Fault, str]:
    return {
        fault: why for fault in finding.faults if (why := _obstacle(fault, finding))
    }


def is_better_unloaded(remedy: Remedy) -> bool:
    """Whether a model that stock refuses would load without its scaling, and be wrong."""
    is_incomplete = remedy.after.gaps or obstacles(remedy.after)
    return bool(not remedy.before.port and remedy.unsaved() and is_incomplete)


def _obstacle(fault: Fault, finding: Finding) -> str | None:
    """Why no other module can, or should, mend this fault."""
    if fault.group is None:
        return "the port's own code decides which layers rotate"
    for difference in fault.unstated:
        return (
            f"config.json does not state the {fault.subject(difference)}, and the defaults of "
            f"{title(finding.library)} and {fault.origin(difference).library} differ. "
            "If you know the right value, add it to the file"
        )
    spec, layer = fault.group.spec, fault.layers[0]
    if layer.head_dim < spec.rotary_dim:
        return f"{layer.block_path} gives its RoPE module only {layer.head_dim} columns"
    if fault.softmax_ratio != 1 and layer.softmax_scale is None:
        return f"{layer.block_path} does not show its softmax scale"
    if takes_positions(layer.module) and (
        spec.rotary_dim != layer.rotation.rotary_dim
        or differences(
            measure(_retuned(layer, spec), layer.head_dim, spec.max_len), spec
        )
    ):
        return f"{layer.path} cannot be given that rotation"
    return None


def _replacement(layer: Layer, fault: Fault) -> Any:
    assert fault.group
    spec = fault.group.spec
    if takes_positions(layer.module):
        return _retuned(layer, spec)
    # The call site's own width, on one axis.
    changes: dict[str, Any] = {
        "head_dim": layer.head_dim,
        "sections": None,
        "sections_interleaved": False,
    }
    if all(difference.what != "layout" for difference in fault.differences):
        changes["layout"] = layer.rotation.layout
    if isinstance(spec.scaling, Dynamic):
        return DynamicRoPE(spec.model_copy(update=changes))
    if isinstance(spec.scaling, LongRope):  # The short factors hold this far.
        trained = spec.scaling.original_max_position_embeddings
        changes["max_len"] = max(spec.max_len, trained)
    has_norms = any(re.fullmatch(r"(k|key)_\w*norm", name) for name in layer.block)
    return cached_variant(spec.model_copy(update=changes), norm=has_norms).RoPE()


def _retuned(layer: Layer, spec: Spec) -> Any:
    """mlx-vlm's M-RoPE module has many kinds of caller, so it only gets new frequencies."""
    module = copy.copy(layer.module)
    module._inv_freq = mx.array(inv_freq(spec).tolist())
    module.attention_scaling = float(frequencies(spec).attention_factor)
    if module.attention_scaling != 1:
        module.fused_apply = False  # Its own Metal kernel leaves the factor out.
    return module
