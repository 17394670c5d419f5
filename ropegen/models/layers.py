"""Groups a model's layers by the RoPE parameters that they use."""

from dataclasses import dataclass, replace
from typing import Any

from ropegen.errors import InputError
from ropegen.models.identifying import BY_HAND, TextModel

# Layers may override these, and one variant cannot serve two values.
PER_LAYER_KEYS = ("head_dim", "qk_rope_head_dim", "hidden_size", "num_attention_heads")


@dataclass(frozen=True)
class Layers:
    config: Any  # The transformers configuration that these layers see.
    parameters: dict[str, Any]


def layer_groups(model: TextModel) -> dict[str, Layers]:
    """The groups that rotate, by name. A model with one group leaves the name empty."""
    config = model.config
    if model.family.fixed_base:
        return {"": _unscaled(config, model.family.fixed_base)}
    if config.model_type == "esm":
        return {"": _unscaled(config, config.rope_theta)}
    parameters = config.rope_parameters or {}
    if layer_types := config.nested_rope_parameter_keys(parameters):
        return _by_layer_type(model, layer_types)
    every_layer = Layers(_config_of(model), parameters)
    if config.model_type in ("granite_swa", "granitemoe_swa"):
        return _by_layer_theta(every_layer)
    if config.model_type == "molmo2_text":
        return _by_scaling_layers(every_layer)
    return {"": every_layer}


def _unscaled(config: Any, base: float) -> Layers:
    return Layers(config, {"rope_type": "default", "rope_theta": base})


def _by_layer_type(model: TextModel, layer_types: list[str]) -> dict[str, Layers]:
    config = model.config
    groups = {}
    for name in sorted(layer_types):
        parameters = config.rope_parameters[name]
        # DeepSeek V4 names its two rotations apart from its layer types.
        is_used = name in config.layer_types or config.model_type == "deepseek_v4"
        if parameters is None or not is_used:
            continue
        # transformers looks for YaRN's `truncate` beside the layer types, not in them.
        parameters = parameters | {"truncate": config.rope_parameters.get("truncate")}
        groups[name] = Layers(_config_of(model, name), parameters)
    return groups


def _config_of(model: TextModel, layer_type: str | None = None) -> Any:
    """The configuration that one type of layer sees, or that all of them do."""
    config = model.config
    if not config.is_heterogeneous:
        return config
    layers = [
        layer
        for index, layer in enumerate(config.per_layer_config)
        if layer_type is None or config.layer_types[index] == layer_type
    ] or [config.per_layer_config[0]]
    for key in PER_LAYER_KEYS:
        first = getattr(layers[0], key, None)
        if any(getattr(layer, key, None) != first for layer in layers):
            raise InputError(
                f"{model.label}: per_layer_config: {key} differs between layers of "
                f"one type; {BY_HAND}"
            )
    return layers[0]


def _by_layer_theta(layers: Layers) -> dict[str, Layers]:
    """Granite gives each layer a base, with 0 for no rotation."""
    config = layers.config
    pairs = zip(config.layer_types, config.layer_rope_theta, strict=False)
    used = sorted({(name, theta) for name, theta in pairs if theta})
    names_suffice = len(dict(used)) == len(used)
    return {
        name if names_suffice else f"theta_{theta:.0f}": replace(
            layers, parameters=layers.parameters | {"rope_theta": theta}
        )
        for name, theta in used
    }


def _by_scaling_layers(layers: Layers) -> dict[str, Layers]:
    """Molmo 2 scales the layers that it lists, and no others."""
    config = layers.config
    indices = set(range(config.num_hidden_layers))
    groups = {}
    if indices & set(config.rope_scaling_layers):
        groups["scaled"] = layers
    if indices - set(config.rope_scaling_layers):
        groups["unscaled"] = _unscaled(config, layers.parameters["rope_theta"])
    return groups
