"""From a model's file to the specs of its variants."""

from dataclasses import replace
from typing import Any

from ropegen.config.spec import Spec
from ropegen.models import from_diffusers, from_flags, from_mlx_lm, from_transformers
from ropegen.models.following import follow_file
from ropegen.models.normalising import quietly
from ropegen.models.parts import Part, find_part
from ropegen.models.quirks import quirks_of
from ropegen.models.request import Request
from ropegen.models.rotation import Model
from ropegen.models.scaling import length_note
from ropegen.models.specs import changed, make_specs
from ropegen.models.stated import Stated, read_stated


def read_specs(keys: dict[str, Any], request: Request) -> dict[str, Spec]:
    """A spec for each layer type. What the user should know goes in `request.notes`."""
    flags, file = request.flags, keys
    for ignored in flags.ignore:
        if _without(file, f".{ignored}") == file:
            raise request.refusal(f"--ignore: there is no key {ignored!r}; check it")
        keys = _without(keys, f".{ignored}")
    with quietly():
        if from_diffusers.is_diffusers(keys, request):
            part = Part(keys, model_type=None)
            stated = read_stated(part, request)
            model = from_diffusers.read_model(part, request)
        else:
            part = _respelt(find_part(keys, request))
            stated = read_stated(part, request)
            model = _read_model(part, stated, request)
        specs = make_specs(follow_file(model, stated, request), request)
        quirks = quirks_of(part.model_type)
        for name, spec in specs.items():
            changes = quirks.spec_changes(spec, model.config, request)
            specs[name] = changed(spec, changes, request)
            request.note(length_note(specs[name]))
        is_language_model = model.library not in (None, from_diffusers.LIBRARY)
        if is_language_model and not flags.change_the_rotation:
            from_mlx_lm.note_differences(file, specs, request)
    return specs


def _read_model(part: Part, stated: Stated, request: Request) -> Model:
    if model := from_transformers.read_model(part, stated, request):
        return model
    if part.is_vision_tower:
        raise request.refusal(
            f"model_type: ropegen does not know how the vision tower {part.model_type!r} "
            "shares its pairs between rows and columns; pass --model-type with one that "
            "rotates the same way, such as qwen2_5_vl_vision or pixtral, or write the "
            "variant's table yourself, with axes_dims"
        )
    try:
        return from_mlx_lm.read_model(part, stated, request)
    except from_mlx_lm.NotBuilt as reason:
        return from_flags.read_model(part, stated, request, str(reason))


def _without(value: Any, ending: str, path: str = "") -> Any:
    """`value` less every key whose dotted path has this ending."""
    if isinstance(value, list):
        return [_without(item, ending, f"{path}.{i}") for i, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    return {
        key: _without(item, ending, f"{path}.{key}")
        for key, item in value.items()
        if not f"{path}.{key}".endswith(ending)
    }


def _respelt(part: Part) -> Part:
    keys = quirks_of(part.model_type).file_keys(part.keys)
    if keys.get("model_type") != part.keys.get("model_type"):
        part = part.as_type(keys["model_type"])
    return replace(part, keys=keys)
