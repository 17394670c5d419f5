"""What `ropegen add` reads from diffusion transformers and vision towers."""

import json

import pytest
from adding import LLAMA, add_keys, added, refusal, run_add, variants_in

FLUX = {"_class_name": "FluxTransformer2DModel"}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("FluxTransformer2DModel", {}, ((16, 56, 56), 10000, 512)),
        ("Flux2Transformer2DModel", {}, ((32, 32, 32, 32), 2000, 512)),
        ("Flux2Transformer2DModel", {"rope_theta": 70}, ((32,) * 4, 70, 512)),
        (
            "QwenImageTransformer2DModel",
            {"attention_head_dim": 16, "axes_dims_rope": [4, 6.0, 6]},
            ((4, 6, 6), 10000, 4096),
        ),
        (
            "WanTransformer3DModel",
            {"rope_max_seq_len": 99, "pos_embed_seq_len": 514},
            ((44, 42, 42), 10000, 99),
        ),
        ("HunyuanVideoTransformer3DModel", {}, ((16, 56, 56), 256, 512)),
        (
            "ZImageTransformer2DModel",
            {"axes_lens": [1536, 512, 512]},
            ((32, 48, 48), 256, 1536),
        ),
    ],
)
def test_diffusers_transformers(name, keys, expected, tmp_path):
    spec = added(tmp_path, {"_class_name": name} | keys)["m"]
    assert (spec.axes_dims, spec.base, spec.max_len) == expected
    assert (spec.head_dim, spec.layout) == (sum(expected[0]), "interleaved")


def test_a_pipelines_folder_names_the_variant(tmp_path):
    part = tmp_path / "FLUX.1-dev" / "transformer"
    part.mkdir(parents=True)
    (part / "config.json").write_text(json.dumps(FLUX))
    for model in (part, part.parent):
        assert run_add(model, "--config", tmp_path / "pyproject.toml").exit_code == 0
    assert list(variants_in(tmp_path)) == ["flux_1_dev"]


@pytest.mark.parametrize(
    ("keys", "flags", "named"),
    [
        ({"in_channels": 4, "attention_head_dim": 16}, "--layout half", "--model-type"),
        (FLUX | {"axes_dims_rope": [15, 57, 56]}, "", "axes_dims_rope"),
        (FLUX | {"attention_head_dim": 64}, "", "add up to 128"),
        (FLUX, "--model-type llama", "axes_dims"),
        (
            {"_class_name": "Homemade"},
            "--layout half --head-dim 8 --rotary-dim 8 --base 9 --max-len 9",
            "axes_dims",
        ),
        (LLAMA | {"model_type": "gemma4_vision"}, "--layout half", "axes_dims"),
        (
            {"vision_config": LLAMA | {"model_type": "homemade"}},
            "--part vision_config --layout half",
            "axes_dims",
        ),
        ({"model_type": "pixtral", "vision_config": PIXTRAL}, "", "--layout"),
    ],
)
def test_no_flag_gives_one_axis_for_several(keys, flags, named, tmp_path):
    assert named in refusal(tmp_path, keys, *flags.split())


@pytest.mark.parametrize("file", [{}, {"_class_name": "Homemade"}])
@pytest.mark.parametrize(
    "flags",
    [
        "--layout interleaved",
        "--model-type WanTransformer3DModel",
        "--model-type cohere",
    ],
)
def test_each_way_to_settle_an_unknown_class_keeps_its_axes(file, flags, tmp_path):
    keys = file | {"attention_head_dim": 12, "axes_dims": [2, 4, 6], "rope_theta": 70}
    assert flags.split()[0] in refusal(tmp_path, keys)
    spec = added(tmp_path, keys, *flags.split(), "--max-len", 9)["m"]
    assert (spec.axes_dims, spec.base, spec.layout) == ((2, 4, 6), 70, "interleaved")


def test_an_axis_without_columns_is_left_out(tmp_path):
    said = add_keys(tmp_path, FLUX | {"axes_dims_rope": [0, 4, 6]}).output
    assert variants_in(tmp_path)["m"].axes_dims == (4, 6)
    assert "no positions for" in said


def test_another_class_can_be_read_as_a_known_one(tmp_path):
    flags = "--model-type", FLUX["_class_name"]
    assert added(tmp_path, {"_class_name": "Homemade"}, *flags) == added(tmp_path, FLUX)


@pytest.mark.parametrize(
    ("model_type", "tower"),
    [
        ("qwen2_vl", {"embed_dim": 160, "hidden_size": 64}),
        ("qwen2_5_vl", {"hidden_size": 160}),
        ("homemade", {"hidden_size": 160, "model_type": "qwen2_5_vl"}),
        ("qwen3_vl", {"hidden_size": 160, "model_type": "qwen3_vl"}),
    ],
)
def test_qwens_towers(model_type, tower, tmp_path):
    keys = LLAMA | {"model_type": model_type, "vision_config": tower | {"num_heads": 2}}
    spec = added(tmp_path, keys, "--part", "vision_config")["m"]
    assert (spec.axes_dims, spec.base, spec.layout) == ((40, 40), 10000, "half")


@pytest.mark.parametrize("wrapper", ["llava", "mistral3", "pixtral"])
def test_pixtrals_tower(wrapper, tmp_path):
    tower = PIXTRAL | {"rope_theta": 16}
    keys = {"model_type": wrapper, "text_config": LLAMA, "vision_config": tower}
    spec = added(tmp_path, keys, "--part", "vision_config")["m"]
    assert (spec.inv_freq, spec.sections) == ((1, 1 / 4, 1 / 2, 1 / 8), (2, 2))
