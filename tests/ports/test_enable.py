"""`ropegen.enable` corrects what a port gets wrong, and leaves the rest as it is."""

import json
from pathlib import Path

import mlx.core as mx
import mlx_lm.utils
import pytest
from mlx import nn
from mlx_lm.utils import load_model
from tiny_models import (
    DEEPSEEK,
    GEMMA,
    LLAMA,
    PHI3,
    SIZES,
    YARN,
    is_close,
    resaved,
    save,
)

from ropegen.errors import VerificationError
from ropegen.ports.libraries import build
from ropegen.running import hooks

RIGHT = LLAMA | {"rope_theta": 500.0}
# Its port refuses every scaling but a linear one.
STRICT = SIZES | {"model_type": "nemotron", "rope_theta": 500.0}
STRICT |= {"hidden_act": "relu2", "norm_eps": 1e-5, "partial_rotary_factor": 1.0}


@pytest.fixture(autouse=True)
def in_empty_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ROPEGEN_CACHE", str(tmp_path_factory.getbasetemp() / "run"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def said(capsys):
    def lines():
        errors = capsys.readouterr().err.splitlines()
        return [line for line in errors if line.startswith("ropegen: ")]

    return lines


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
        (resaved(LLAMA), {"rope_theta": 77.0}, "did not correct the rotation"),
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
    from ropegen.patching.patch import patch

    model, patched = build("mlx_lm", RIGHT)[0], []
    weights = nn.utils.tree_flatten(model.parameters())
    arguments = {"update": [model.parameters()], "load_weights": [weights]}
    monkeypatch.setattr(
        "ropegen.patching.patch.patch", lambda m: patched.append(m) or patch(m)
    )
    enable()
    getattr(model, method)(*arguments.get(method, []))
    assert len(patched) == len(said()) == 1
    plain = nn.Linear(2, 2)
    for _ in range(3):
        for module in (model, model.layers[0], plain):
            module.update({})
    assert len(patched) == 2 and not said()
