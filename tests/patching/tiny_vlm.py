"""Tiny random models of mlx-vlm's types."""

import dataclasses
import importlib
from pathlib import Path

import mlx.core as mx
import mlx_vlm.models
from mlx.utils import tree_flatten
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.utils import update_module_configs
from tiny_lm import LAYERS, MIXED, OWN_KEYS, filled, joined, with_random_norms

IMAGE, IMAGE_START, IMAGE_END, VIDEO = 49, 48, 47, 46
MROPE = {"type": "default", "rope_type": "default", "mrope_section": [2, 3, 3]}
TOKEN_IDS = {
    "image_token_id": IMAGE,
    "image_token_index": IMAGE,
    "video_token_id": VIDEO,
    "video_token_index": VIDEO,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
VISION = {
    "depth": LAYERS,
    "embed_dim": 64,
    "out_hidden_size": 64,
    "image_size": 8,
    "patch_size": 2,
    "spatial_patch_size": 2,
    "window_size": 8,
    "num_position_embeddings": 16,
    "fullatt_block_indexes": [1],
    "num_key_value_heads": 4,
}
MROPE_KEYS = {
    "rope_scaling": MROPE,
    "rope_parameters": MROPE | {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
    "partial_rotary_factor": 1.0,
}
# Keys for the text and vision models, to be tried in turn on a type.
SETTINGS = [
    (text, vision)
    for vision in ({}, {"model_type": "siglip_vision_model"})
    for text in (MROPE_KEYS, {}, MIXED)
]
MAX_PARAMETERS = 5e7


def model_types():
    folder = Path(mlx_vlm.models.__path__[0])
    return sorted(file.parent.name for file in folder.glob("*/language.py"))


def tiny_vlm(model_type, text=MROPE_KEYS, vision=()):
    module = importlib.import_module(f"mlx_vlm.models.{model_type}")

    def part(name, keys):
        cls = getattr(module, name)
        fields = {field.name: field.default for field in dataclasses.fields(cls)}
        default_type = fields.get("model_type")
        own = {
            "model_type": default_type if isinstance(default_type, str) else model_type
        }
        return filled(cls, own | {k: v for k, v in keys.items() if k in fields})

    text = {"eos_token_id": [0]} | text | OWN_KEYS.get(model_type, {})
    config = part("ModelConfig", TOKEN_IDS | text)
    if hasattr(module, "TextConfig") and module.TextConfig is not module.ModelConfig:
        config["text_config"] = part("TextConfig", text.get("text_config", text))
        config = config["text_config"] | config
    if hasattr(module, "VisionConfig"):
        config["vision_config"] = part("VisionConfig", VISION | dict(vision))
    parts = ["text", "vision"]
    built = update_module_configs(
        module.ModelConfig.from_dict(config), module, config, parts
    )
    mx.random.seed(0)
    model = module.Model(built)
    assert sum(w.size for _, w in tree_flatten(model.parameters())) < MAX_PARAMETERS
    return with_random_norms(model)


def text_logits(model):
    """A prefill and a decode step, for one row and for two."""
    outputs = []
    for tokens in (mx.arange(13)[None], mx.arange(26).reshape(2, 13)):
        outputs += prefill_and_step(model, tokens)
    return joined(outputs)


def prefill_and_step(model, tokens, pixels=None, **grid):
    cache = make_prompt_cache(model.language_model)
    features = model.get_input_embeddings(tokens, pixels, **grid).to_dict()
    given = {name: value for name, value in features.items() if value is not None}
    prefill = model.language_model(tokens, cache=cache, **given).logits
    return prefill, model.language_model(tokens[:, :1], cache=cache).logits


def picture():
    """Patches, and their grid, as Qwen's processors give them."""
    return mx.random.normal((24, 3 * 2 * 2 * 2), key=mx.random.key(0)), mx.array(
        [[1, 4, 6]]
    )


def image_logits(model):
    tokens = mx.array([[1, 2, IMAGE_START, *[IMAGE] * 6, IMAGE_END, 3, 4]])
    pixels, grid = picture()
    outputs = prefill_and_step(model, tokens, pixels, image_grid_thw=grid)
    return joined(outputs)


def tower_outputs(model):
    """For a tower that takes Qwen's patches, whatever the model does with them."""
    tower = next(
        model[name]
        for name in ("vision_tower", "visual", "vision_model")
        if name in model
    )
    outputs = tree_flatten(tower(*picture()))
    return joined(value for _, value in outputs if isinstance(value, mx.array))
