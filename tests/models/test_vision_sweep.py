"""Diffusion transformers and vision towers, through `add` and the generated code,
against diffusers' and transformers' own layers. Needs torch and diffusers.
"""

import inspect
import json
import re
import sys
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from adding import added
from support import render

from ropegen.emit.loader import scratch_package
from ropegen.models.model_types.table import MODEL_TYPES

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

TEXT, ROWS, COLUMNS = 3, 4, 8


def grid(*axes):
    """(axes, tokens): every combination, the last axis running fastest."""
    return np.stack(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1)


def check(spec, positions, before, after):
    """`before` and `after` are q and k, as (batch, seq, heads, head_dim)."""
    q, k = (mx.array(x.numpy()) for x in before)
    with scratch_package(render({"m": spec})) as load:
        ours = load("m").rope_qk(
            q, k, positions=mx.array(positions[:, None]), seq_axis=1
        )
        for actual, expected, given in zip(ours, after, before, strict=True):
            scale = float(given.abs().max())
            assert (expected - given).abs().max() > 0.5 * scale
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * scale)


def flux(torch, axes):
    ids = torch.randint(0, 60, (TEXT + 9, axes)).float()
    inputs = {"img_ids": ids[TEXT:], "txt_ids": ids[:TEXT]}
    return inputs | {"hidden_states": torch.randn(1, 9, 4)}, ids.numpy().T


def flux1(torch):
    inputs, positions = flux(torch, 3)
    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8}
    return sizes, inputs | {"pooled_projections": torch.randn(1, 8)}, positions


def flux2(torch):
    return {"joint_attention_dim": 8, "guidance_embeds": False}, *flux(torch, 4)


def qwen_image(torch):
    inputs = {
        "hidden_states": torch.randn(1, 2 * ROWS * COLUMNS, 4),
        "img_shapes": [(2, ROWS, COLUMNS)],
    }
    # The image is centred on 0, and the text goes on from its edge, on every axis.
    image = grid(range(2), *(np.arange(n) - n // 2 for n in (ROWS, COLUMNS)))
    text = np.tile(COLUMNS // 2 + np.arange(TEXT), (3, 1))
    return {"joint_attention_dim": 8}, inputs, np.hstack([text, image])


def video(torch):
    inputs = {"hidden_states": torch.randn(1, 4, 3, 2 * ROWS, 2 * COLUMNS)}
    return inputs, grid(range(3), range(ROWS), range(COLUMNS))


def wan(torch):
    return {"text_dim": 8, "ffn_dim": 8}, *video(torch)


def hunyuan_video(torch):
    sizes = {"text_embed_dim": 8, "pooled_projection_dim": 8, "guidance_embeds": False}
    inputs, positions = video(torch)
    inputs["pooled_projections"] = torch.randn(1, 8)
    inputs["encoder_attention_mask"] = torch.ones(1, TEXT)
    # The text follows the video, and does not turn.
    return sizes, inputs, np.hstack([positions, np.zeros((3, TEXT), int)])


def z_image(torch):
    sizes = {
        "dim": 256,
        "n_heads": 2,
        "n_kv_heads": 2,
        "n_layers": 1,
        "cap_feat_dim": 8,
    }
    inputs = {
        "x": [torch.randn(4, 1, 2 * ROWS, 2 * COLUMNS)],
        "cap_feats": [torch.randn(TEXT, 8)],
        "t": torch.ones(1),
    }
    # The image comes after a caption that is padded to 32 tokens and starts at 1.
    return sizes, inputs, grid([33], range(ROWS), range(COLUMNS))


# The sizes that make each class small, its inputs, and its first block's positions.
CASES = {
    "FluxTransformer2DModel": flux1,
    "Flux2Transformer2DModel": flux2,
    "HunyuanVideoTransformer3DModel": hunyuan_video,
    "QwenImageTransformer2DModel": qwen_image,
    "WanTransformer3DModel": wan,
    "ZImageTransformer2DModel": z_image,
}
COMMON_SIZES = {
    "in_channels": 4,
    "num_attention_heads": 2,
    "num_layers": 1,
    "num_single_layers": 1,
}
# Other values for the keys that bear on positions, for the classes that take them.
OTHER_VALUES = {
    "rope_theta": 70.0,
    "rope_axes_dim": [32, 40, 56],
    "axes_dims": [16, 48, 64],
}


class Reached(Exception):
    """Carries q and k out of the first attention."""


def first_attention(model, inputs):
    def stop(q, k, *args, **kwargs):
        raise Reached(q, k)

    module = sys.modules[type(model).__module__]
    with (
        mock.patch.object(module, "dispatch_attention_fn", stop),
        pytest.raises(Reached) as reached,
    ):
        model(**inputs)
    return reached.value.args


def without_rotation(model, torch):
    """Make the model's tables those of position 0."""
    name = next(n for n in ("rope", "rope_embedder", "pos_embed") if hasattr(model, n))
    tables = type(getattr(model, name))
    call = tables.__call__

    def at_zero(*args, **kwargs):
        made = call(*args, **kwargs)
        if torch.is_tensor(made):
            return torch.ones_like(made)
        second = torch.ones_like if made[1].is_complex() else torch.zeros_like
        return torch.ones_like(made[0]), second(made[1])

    return mock.patch.object(tables, "__call__", at_zero)


@pytest.mark.parametrize("keys", ["saved", "left out", "changed"])
@pytest.mark.parametrize(
    "name", [name for name, record in MODEL_TYPES.items() if record.diffusion]
)
def test_diffusers_transformer(name, keys, tmp_path):
    import diffusers
    import torch

    torch.manual_seed(0)
    cls = getattr(diffusers, name)
    sizes, inputs, positions = CASES[name](torch)
    given = COMMON_SIZES | sizes
    if keys == "changed":
        axes_dims = [2, 6, 8, 16][-len(positions) :]
        given |= OTHER_VALUES | {"axes_dims_rope": axes_dims}
        if name != "HunyuanVideoTransformer3DModel":
            given["attention_head_dim"] = sum(axes_dims)
    taken = inspect.signature(cls.__init__).parameters
    given = {key: value for key, value in given.items() if key in taken}
    model = cls(**given).eval().requires_grad_(False)
    if "x" not in inputs:
        inputs["encoder_hidden_states"] = torch.randn(1, TEXT, 8)
        inputs["timestep"] = torch.ones(1)
    saved = json.loads(model.to_json_string())
    file = given | {"_class_name": name} if keys == "left out" else saved

    after = first_attention(model, inputs)
    with without_rotation(model, torch):
        before = first_attention(model, inputs)
    check(added(tmp_path, file)["m"], positions, before, after)


@pytest.mark.parametrize("base", [None, 70.0])
@pytest.mark.parametrize(
    "model_type",
    [name for name, record in MODEL_TYPES.items() if record.is_vision_tower],
)
def test_vision_tower(model_type, base, tmp_path):
    import torch
    from measured_rotation import modelling_module
    from transformers import CONFIG_MAPPING, PreTrainedModel

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "out_hidden_size": 8}
    config = CONFIG_MAPPING[model_type](
        **sizes, **({"rope_theta": base} if base else {})
    )
    module = modelling_module(config)
    cls = next(
        value
        for name, value in vars(module).items()
        if re.search("Vision(Model|Encoder|TransformerPretrainedModel)$", name)
        and issubclass(value, PreTrainedModel)
    )
    model = cls(config).eval().requires_grad_(False)
    side = config.patch_size
    if model_type == "pixtral":
        name = "apply_rotary_pos_emb"
        inputs = [torch.randn(1, 3, ROWS * side, COLUMNS * side)]
        positions = grid(range(ROWS), range(COLUMNS))
    else:
        name = "apply_rotary_pos_emb_vision"
        pixels = torch.randn(ROWS * COLUMNS, 3 * config.temporal_patch_size * side**2)
        inputs = [pixels, torch.tensor([[1, ROWS, COLUMNS]])]
        # Patches come in the blocks of 2 by 2 that are merged later.
        blocks = grid(range(0, ROWS, 2), range(0, COLUMNS, 2), range(2), range(2))
        positions = blocks[:2] + blocks[2:]
    apply = getattr(module, name)

    def stop(q, k, *args, **kwargs):
        raise Reached(q, k, *apply(q, k, *args, **kwargs))

    with mock.patch.object(module, name, stop), pytest.raises(Reached) as reached:
        model(*inputs)
    q, k, *after = (
        x[None] if x.ndim == 3 else x.transpose(1, 2) for x in reached.value.args
    )
    file = {"vision_config": json.loads(config.to_json_string(use_diff=False))}
    spec = added(tmp_path, file, "--part", "vision_config")["m"]
    check(spec, positions, (q, k), after)
