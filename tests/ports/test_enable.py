"""`ropegen.enable` corrects what a port gets wrong, and leaves the rest as it is."""

import copy
import json
import re
from pathlib import Path

import mlx.core as mx
import mlx_lm.utils
import pytest
from mlx import nn
from mlx_lm.utils import load_model
from support import assert_close, draw
from tiny_models import (
    DEEPSEEK,
    DYNAMIC,
    GEMMA,
    LLAMA,
    PHI3,
    RIGHT,
    SIZES,
    YARN,
    is_close,
    resaved,
    save,
)

import ropegen
from ropegen.audit.dynamic import DynamicRoPE
from ropegen.config.spec import Spec
from ropegen.errors import VerificationError
from ropegen.ports.libraries import build
from ropegen.running import hooks

# Its port refuses every scaling but a linear one.
STRICT = SIZES | {"model_type": "nemotron", "rope_theta": 500.0}
STRICT |= {"hidden_act": "relu2", "norm_eps": 1e-5, "partial_rotary_factor": 1.0}


def with_ports_own_yarn(folder, keys):
    """The same weights, with mlx-lm's own YaRN module put in by hand."""
    from mlx_lm.models.rope_utils import initialize_rope

    model = load_model(save(folder, keys))[0]
    for layer in model.layers:
        layer.self_attn.rope = initialize_rope(16, 500.0, False, YARN, 1024)
    return model


def test_a_base_is_corrected_and_the_model_fused(enable, said):
    right = load_model(save("right", RIGHT))[0]
    folder = save("model", resaved(LLAMA))
    enable()
    # This file imported the loader by name before `enable` was called.
    assert is_close(load_model(folder)[0], right)
    (line,) = said()
    assert line.startswith(
        "ropegen: corrected the base from 10000 to 500, as config.json says; "
    )
    enable(correct=False, fuse=False)
    assert not is_close(load_model(folder)[0], right)


@pytest.mark.parametrize("keys", [GEMMA, STRICT], ids=["ignored", "refused"])
@pytest.mark.parametrize("is_flag", [False, True], ids=["block", "flag"])
def test_a_variant_serves_where_no_key_can(enable, said, keys, is_flag):
    right = with_ports_own_yarn("right", keys)
    file = keys if is_flag else keys | {"rope_scaling": YARN}
    folder = save("model", file, weights_of=keys)
    enable(fuse=False, yarn=4 if is_flag else None)
    model, config = load_model(folder)
    assert is_close(model, right)
    assert "corrected the scaling from none to yarn by 4" in said()[0]
    mlx_lm.utils.save_config(config, "saved.json")
    assert "under `ropegen run` too" in said()[0]
    assert (
        YARN.items()
        <= json.loads(Path("saved.json").read_text())["rope_scaling"].items()
    )


def test_a_corrected_rotation_is_fused_like_any_other(enable, said):
    right = with_ports_own_yarn("right", GEMMA)
    folder = save("model", GEMMA)
    enable(yarn=4)
    assert is_close(load_model(folder)[0], right)
    assert "as --yarn says; fused 2 of 2" in said()[0]


def test_a_scaling_is_never_dropped_to_make_a_model_load(enable, said, monkeypatch):
    def fail(*_, **__):
        raise VerificationError("the build failed")

    folder = save("model", STRICT | {"rope_scaling": YARN}, weights_of=STRICT)
    monkeypatch.setattr("ropegen.audit.correcting.cached_variant", fail)
    enable(fuse=False)
    with pytest.raises(ValueError, match="rope_scaling"):
        load_model(folder)
    assert said() == ["ropegen: did not correct the rotation: the build failed"]


def test_the_softmax_scale_is_corrected_with_the_scaling(enable):
    yarn = YARN | {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    keys = DEEPSEEK | {"rope_theta": 500.0, "rope_scaling": yarn}
    right, folder = load_model(save("right", keys))[0], save(
        "model", resaved(DEEPSEEK, **yarn)
    )
    enable(fuse=False)
    assert is_close(load_model(folder)[0], right)


def test_max_len_picks_longropes_factors(enable):
    short = PHI3["rope_scaling"] | {"long_factor": PHI3["rope_scaling"]["short_factor"]}
    right = load_model(save("right", PHI3 | {"rope_scaling": short}))[0]
    folder = save("model", PHI3)
    for max_len, is_short in [(None, False), (1025, False), (30, True)]:
        enable(fuse=False, max_len=max_len)
        assert is_close(load_model(folder)[0], right) == is_short


@pytest.mark.parametrize(
    "keys, overrides, remark",
    [
        (RIGHT, None, "nothing was corrected"),
        (SIZES | {"model_type": "qwen2"}, None, "does not state the base"),
        (resaved(LLAMA, rope_type="nonesuch"), None, "did not correct the rotation"),
        (resaved(LLAMA), {"rope_theta": 77.0}, "nothing was corrected"),
    ],
    ids=["right", "unstated", "unreadable", "the program's own choice"],
)
def test_what_is_not_known_to_be_wrong_is_stocks(enable, said, keys, overrides, remark):
    def load():
        mx.random.seed(3)
        return load_model(folder, model_config=overrides)[0], mx.random.uniform().item()

    folder = save("model", keys)
    stock, next_number = load()
    enable(fuse=False)
    model, number = load()
    assert is_close(model, stock) and number == next_number
    (line,) = said()
    assert remark in line and "--ignore" not in line


def test_a_model_that_cannot_be_extended_is_still_corrected(enable, said):
    right = load_model(save("right", RIGHT | {"rope_scaling": YARN}))[0]
    folder = save("model", resaved(LLAMA, **YARN))
    enable(fuse=False, yarn=2)
    assert is_close(load_model(folder)[0], right)
    assert "did not extend it" in said()[0]


def test_the_added_keys_are_saved(enable, said):
    folder = save("model", resaved(LLAMA))
    enable(fuse=False)
    mlx_lm.utils.save_config(load_model(folder)[1], "saved.json")
    assert json.loads(Path("saved.json").read_text()) == resaved(RIGHT)
    assert len(said()) == 1


@pytest.mark.parametrize("method", hooks.MODULE_METHODS)
def test_a_programs_own_model_is_patched_once(enable, said, monkeypatch, method):
    from ropegen.patching.patch import patch_unpinned

    model, patched = build("mlx_lm", RIGHT)[0], []
    weights = nn.utils.tree_flatten(model.parameters())
    arguments = {"update": [model.parameters()], "load_weights": [weights]}
    monkeypatch.setattr(
        "ropegen.patching.patch.patch_unpinned",
        lambda m: patched.append(m) or patch_unpinned(m),
    )
    enable()
    getattr(model, method)(*arguments.get(method, []))
    assert len(patched) == len(said()) == 1
    plain = nn.Linear(2, 2)
    for _ in range(3):
        for module in (model, model.layers[0], plain):
            module.update({})
    assert len(patched) == 2 and not said()


def test_the_line_names_longropes_factors(enable, said):
    folder = save("model", PHI3)
    for max_len, remark in [
        (None, "long factors.*--max-len 1024"),
        (30, "short.*--max-len"),
    ]:
        enable(fuse=False, max_len=max_len)
        load_model(folder)
        assert re.search(remark, said()[0])


def test_the_flag_and_the_file_each_get_their_own_credit(enable, said):
    folder = save("model", resaved(LLAMA))
    enable(fuse=False, yarn=4)
    load_model(folder)
    by_file, by_flag = said()[0].split("; ")
    assert by_file.endswith("the base from 10000 to 500, as config.json says")
    assert "yarn by 4" in by_flag and by_flag.endswith("as --yarn says")


@pytest.mark.parametrize("port", [LLAMA, GEMMA], ids=["by keys", "by a module"])
def test_a_dynamic_scaling_follows_each_texts_length(enable, port):
    def at_base(base):
        return load_model(save(f"{base}", short | {"rope_theta": base}))[0]

    short = port | {"max_position_embeddings": 16, "rope_theta": 500.0}
    # At 40 tokens, the growth is 1 + 4 * (40 - 16) / 16.
    unscaled, grown = at_base(500.0), at_base(500 * 7 ** (16 / 14))
    folder = save("model", resaved(short, **DYNAMIC))
    enable(fuse=False)
    model, tokens = load_model(folder)[0], mx.arange(16)[None]
    assert is_close(model, grown) and not is_close(model, unscaled)
    assert mx.allclose(model(tokens), unscaled(tokens), atol=2e-5)
    assert (
        type(model.layers[0].self_attn.rope) is DynamicRoPE
    )  # mlx-lm's takes no batch.


@pytest.mark.parametrize("layout", ["half", "interleaved"])
def test_each_row_of_a_batch_is_scaled_for_its_own_length(layout):
    scaling = DYNAMIC | {"original_max_position_embeddings": 16}
    rope = DynamicRoPE(
        Spec(head_dim=16, rotary_dim=8, max_len=16, layout=layout, scaling=scaling)
    )
    x = draw(2, 3, 5, 16)
    apart = mx.concatenate([rope(x[:1], 3), rope(x[1:], 39)])
    assert_close(rope(x, mx.array([3, 39])), apart, 1e-4)
    assert_close(rope(x, mx.array(39)), rope(x, 39), 1e-4)


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "file, chosen, right",
    [
        (resaved(LLAMA, **YARN), {"rope_scaling": None}, {}),
        (resaved(LLAMA, **YARN), {"rope_scaling": {"rope_type": "default"}}, {}),
        (resaved(LLAMA, **YARN), {"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
        (resaved(GEMMA, **YARN), {"rope_scaling": None}, {}),
        (resaved(LLAMA), {"rope_traditional": True}, {"rope_traditional": True}),
        (
            resaved(LLAMA, **YARN),
            {"rope_theta": 10000.0},
            {"rope_theta": 10000.0, "rope_scaling": YARN},
        ),
    ],
)
def test_the_programs_values_stand_and_the_rest_is_corrected(
    enable, file, chosen, right
):
    right = load_model(
        save("right", RIGHT | {"model_type": file["model_type"]} | right)
    )[0]
    folder = save("model", file)
    enable(fuse=False)
    assert is_close(load_model(folder, model_config=chosen)[0], right)


@pytest.mark.parametrize("part", ["model", "a layer", "a copy", "after run"])
def test_the_programs_own_patch_stands(enable, part, tmp_path):
    model = build("mlx_lm", RIGHT | {"num_hidden_layers": 1})[0]
    enable()
    if part == "after run":
        model.eval()
    ropegen.patch(model.layers[0] if part == "a layer" else model, backend="mlx")
    model = copy.deepcopy(model) if part == "a copy" else model
    mx.eval(model.layers[0].parameters(), model.parameters())
    # Only the `mlx` backend can be exported.
    mx.export_function(
        file := "model.mlxfn", lambda x: model(x), tokens := mx.array([[1, 2]])
    )
    assert mx.allclose(mx.import_function(file)(tokens)[0], model(tokens), atol=1e-5)


def test_a_model_that_is_only_fused_is_not_said_to_be_right(enable, said):
    folder = save("model", RIGHT)
    for correct in (True, False):
        enable(correct=correct)
        load_model(folder)
        assert ("not compared with its config.json" in said()[0]) != correct
