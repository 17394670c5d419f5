"""Corrects a loaded model where keys could not, and says what was done."""

import copy
import re
from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from ropegen.audit.findings import Fault, Finding
from ropegen.audit.keys import Remedy
from ropegen.cache import cached_variant
from ropegen.config.scalings import LongRope
from ropegen.config.spec import Spec
from ropegen.emit.frequencies import frequencies
from ropegen.ports.comparing import differences, inv_freq
from ropegen.ports.libraries import title
from ropegen.ports.measuring import measure, takes_positions
from ropegen.ports.reader import Layer


class Correction:
    """Does all that can fail at once, so that the stock model can still be loaded."""

    def __init__(self, remedy: Remedy) -> None:
        self.remedy = remedy
        after = remedy.after
        self.left = {f: why for f in after.faults if (why := obstacle(f, after))}
        self.faults = [fault for fault in after.faults if fault not in self.left]
        self.modules = {
            layer.path: _replacement(layer, fault)
            for fault in self.faults
            for layer in fault.layers
        }

    def apply(self, model: Any) -> None:
        """Finish a model that was built from `remedy.keys_to_load`."""
        blocks = dict(model.named_modules())
        modules = dict(self.modules)
        for layer in (
            x for fault in self.faults for x in fault.layers if x.index is None
        ):
            # One layer's module made the tables for all, but other calls use their own.
            twins = re.sub(r"\d+", r"\\d+", re.escape(layer.path))
            modules |= {
                p: modules[layer.path] for p in blocks if re.fullmatch(twins, p)
            }
        if modules:
            model.update_modules(tree_unflatten(list(modules.items())))
        for fault in self.faults:
            scaled = {x.block_path: x.softmax_scale_name for x in fault.layers}
            for path, name in scaled.items() if fault.softmax_ratio != 1 else ():
                vars(blocks[path])[name] *= fault.softmax_ratio

    def changes(self) -> list[str]:
        before, after = self.remedy.before, self.remedy.after
        left = {d.what for fault in self.left for d in fault.differences}
        origins = {
            f"the {d.what} from {d.port} to {d.checkpoint}": fault.origin(d)
            for fault in (before if before.port else after).faults
            for d in fault.differences
            if fault.group and d.what not in left
        }
        said = []
        if not before.port:
            library = title(before.library)
            said.append(f"gave {library} the position keys in a form that it loads")
        if origins:
            by_flag = all(origin.key == "--yarn" for origin in origins.values())
            authority = "--yarn" if by_flag else "config.json"
            said.append(f"corrected {' and '.join(origins)}, as {authority} says")
        return said

    def caveats(self) -> list[str]:
        left = [f"left {fault} as it is: {why}" for fault, why in self.left.items()]
        gaps = self.remedy.after.gaps
        return left + [f"not compared with config.json: {gap}" for gap in gaps]


def obstacle(fault: Fault, finding: Finding) -> str | None:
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
