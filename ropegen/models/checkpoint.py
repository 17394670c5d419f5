"""How a checkpoint rotates: the one reading that `add`, `audit` and `run` share."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ropegen.config.spec import Spec
from ropegen.errors import InputError
from ropegen.models import variants
from ropegen.models.flags import Flags
from ropegen.models.following import follow_file
from ropegen.models.normalising import quietly
from ropegen.models.parts import find_part
from ropegen.models.quirks import quirks_of
from ropegen.models.request import Request
from ropegen.models.source import Source, load
from ropegen.models.specs import changed, make_specs
from ropegen.models.stated import Entry, read_stated

NO_ATTENTION = ("linear_attention", "conv", "mamba", "recurrent")


class NoRope(InputError):
    """The model has no rotary embedding."""


@dataclass(frozen=True)
class Origin:
    """Where a value came from: a key of the file, a flag, or else a library."""

    key: str | None
    value: Any = None
    library: str | None = None

    @property
    def is_default(self) -> bool:
        return self.key is None

    def __str__(self) -> str:
        return self.key or f"the default in {self.library}"


@dataclass(frozen=True)
class LayerGroup:
    spec: Spec
    layers: tuple[int, ...]
    softmax_factor: float
    parameters: dict[str, Any]
    origins: dict[str, Origin]


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    model_type: str | None
    text_path: tuple[str, ...]
    library: str | None
    groups: dict[str, LayerGroup]
    layer_count: int | None
    notes: list[str]

    def group_of(self, layer: int) -> LayerGroup | None:
        return next((g for g in self.groups.values() if layer in g.layers), None)


def read_checkpoint(
    model: str | Path | dict[str, Any],
    flags: Flags = Flags(),  # noqa: B008 (it is frozen)
    *,
    label: str = "config.json",
) -> Checkpoint:
    source = (
        Source(label, label, model) if isinstance(model, dict) else load(str(model))
    )
    request = Request(source.label, flags, source.folder)
    try:
        with quietly():
            return _read(source, request)
    except InputError as error:
        raise NoRope(error.message) if "no RoPE" in error.message else error from None


def _read(source: Source, request: Request) -> Checkpoint:
    part = variants._respelt(find_part(source.keys, request))
    stated = read_stated(part, request)
    model = variants._read_model(part, stated, request)
    if not model.family.fixed_base:
        model = follow_file(model, stated, request)
    if factor := request.flags.yarn:
        for name, rotation in model.rotations.items():
            if rotation.parameters.get("rope_type", "default") != "default":
                raise request.refusal("--yarn: the model has a scaling already")
            if name != "sliding_attention":
                model.rotations[name] = rotation.with_parameters(
                    rope_type="yarn",
                    factor=factor,
                    original_max_position_embeddings=rotation.context,
                )
    count = getattr(model.config, "num_hidden_layers", None)
    count = count or part.keys.get("num_hidden_layers")
    types = getattr(model.config, "layer_types", None) or [""] * (count or 0)
    rotates = getattr(model.config, "no_rope_layers", None) or [1] * len(types)
    groups = {}
    for name, spec in make_specs(model, request).items():
        changes = quirks_of(part.model_type).spec_changes(spec, model.config, request)
        parameters = model.rotations[name].parameters
        weight = parameters.get("mscale_all_dim") or 0
        growth = weight * math.log(max(parameters.get("factor") or 1, 1)) / 10
        is_mla = model.family.width_key == "qk_rope_head_dim"
        table = "rope_scaling" if part.keys.get("rope_scaling") else "rope_parameters"
        scaling = Entry(part.prefix + table, stated.scaling) if spec.scaling else None
        entries = {
            "base": stated.base,
            "rotary_dim": stated.rotated_fraction or stated.rotated_columns,
            "head_dim": stated.rotated_slice,
            "layout": stated.layout,
            "scaling": Entry("--yarn", factor) if factor else scaling,
        }
        groups[name] = LayerGroup(
            changed(spec, changes, request),
            tuple(
                index
                for index, kind in enumerate(types)
                if name in ("", kind) and kind not in NO_ATTENTION and rotates[index]
            ),
            (1 + growth) ** 2 if is_mla else 1.0,
            parameters,
            {
                key: Origin(e.path, e.value) if e else Origin(None, None, model.library)
                for key, e in entries.items()
            },
        )
    path = tuple(filter(None, part.prefix.split(".")))
    return Checkpoint(
        source, part.model_type, path, model.library, groups, count, request.notes
    )
