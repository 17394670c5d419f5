"""`ropegen audit`, on tiny files."""

import re

import pytest
from tiny_models import (
    DEEPSEEK,
    GEMMA,
    LLAMA,
    MLA_YARN,
    PHI3,
    RIGHT,
    SIZES,
    YARN,
    resaved,
    save,
)

from ropegen.ports import libraries


@pytest.mark.parametrize(
    "keys",
    [
        LLAMA | {"rope_theta": 500},
        LLAMA | {"rope_scaling": YARN},
        LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}},
        DEEPSEEK | {"rope_theta": 500.0, "rope_scaling": MLA_YARN},
        SIZES
        | {"model_type": "smollm3", "rope_theta": 500.0, "no_rope_layers": [1, 0]},
    ],
    ids=["plain", "yarn", "linear", "softmax share", "a layer without rope"],
)
def test_a_right_port_passes(audit, keys):
    status, text, found = audit(keys)
    assert (status, found["verdict"]) == (0, "agrees") and text.startswith(
        "OK in mlx-lm"
    )


def test_a_wrong_base_is_shown_with_its_key_its_harm_and_its_cure(audit):
    status, text, found = audit(save("model", resaved(LLAMA)))
    assert status == 1
    assert (
        "layers 0 to 1, the base is 10000 and should be 500 (from rope_parameters."
        in text
    )
    assert "ropegen run mlx_lm.generate --model model" in text
    (fault,) = found["faults"]
    gap = 500 ** (-1 / 8) - 10000 ** (-1 / 8)
    assert fault["angles"]["largest_error_in_turns"] == pytest.approx(
        256 * gap / 6.2832, 1e-3
    )
    assert fault["differences"][0]["key"] == "rope_parameters.rope_theta"


def test_the_share_in_the_softmax_scale_is_compared(audit):
    status, text, _ = audit(resaved(DEEPSEEK, **MLA_YARN))
    assert status == 1 and "softmax scale is 1 and should be 1.874" in text


def test_a_port_that_needs_other_keys_fails(audit):
    status, text, found = audit(
        resaved(SIZES | {"model_type": "ernie4_5", "use_bias": False})
    )
    assert (status, found["verdict"]) == (1, "cannot load") and "'rope_theta'" in text


def test_dynamic_scaling_is_compared_length_by_length(audit):
    from mlx_lm.models import rope_utils

    if not hasattr(rope_utils, "DynamicNTKScalingRoPE"):
        pytest.skip("this mlx-lm has no dynamic scaling")
    scaling = {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
    assert audit(LLAMA | scaling, "--max-len 1000")[0] == 0
    # Gemma's port ignores it, which only shows past the context of 256.
    assert [audit(GEMMA | scaling, f"--max-len {n}")[0] for n in (256, 1000)] == [0, 1]
    assert audit(LLAMA | scaling)[0] == 0
    status, text, _ = audit(GEMMA | scaling)
    assert status == 1 and "the scaling is none and should be dynamic by 2" in text


def test_a_factor_that_moves_into_the_softmax_scale_cancels(audit, monkeypatch):
    from mlx_lm.models import llama

    def moving_the_factor(self, args):
        stock(self, args)
        self.scale *= self.rope.mscale**2
        self.rope.mscale = 1.0

    stock = llama.Attention.__init__
    monkeypatch.setattr(llama.Attention, "__init__", moving_the_factor)
    assert audit(LLAMA | {"rope_scaling": YARN})[0] == 0


def test_a_default_of_the_ports_own_is_a_difference_that_is_left(audit):
    status, text, _ = audit(SIZES | {"model_type": "qwen2"}, "--fix fixed")
    assert (
        status == 1 and "does not state the base" in text and "setting no keys" in text
    )


def test_longropes_fixed_factors_are_a_note_until_a_length_is_given(audit):
    status, text, _ = audit(PHI3)
    assert status == 0 and "long factors at every length" in text
    assert [audit(PHI3, f"--max-len {n}")[0] for n in (1024, 1025)] == [1, 0]


@pytest.mark.parametrize(
    "keys, reason",
    [
        (
            SIZES | {"model_type": "esm", "position_embedding_type": "rotary"},
            "not know",
        ),
        (SIZES | {"model_type": "gpt2"}, "no RoPE"),
        (SIZES | {"model_type": "nonesuch"}, "not know"),
        (LLAMA | {"model_file": "model.py"}, "remote code"),
        (LLAMA | {"num_hidden_layers": 4000}, "too many"),
        (LLAMA | {"rope_theta": "high"}, "rope_theta"),
        ({"model_type": "llama", "rope_theta": 500.0}, "hidden_size"),
        (SIZES | {"model_type": "nanochat"}, "calls no RoPE module"),
        (SIZES | {"model_type": "mimo"}, "states no base"),
    ],
)
def test_what_was_not_compared_is_never_called_right(audit, ropegen_cli, keys, reason):
    status, text, _ = audit(keys)
    assert status == 2 and reason in text
    own = ropegen_cli("audit --help").output
    assert all(flag in own for flag in re.findall(r"--[a-z-]+", text))


def test_a_library_that_is_not_installed_is_named(audit, monkeypatch):
    find_spec = libraries.importlib.util.find_spec
    monkeypatch.setattr(
        "importlib.util.find_spec",
        lambda n, *_: None if n == "mlx_lm" else find_spec(n),
    )
    status, text, _ = audit(LLAMA)
    assert status == 2 and "mlx-lm is not installed" in text


@pytest.mark.parametrize(
    "keys, note",
    [
        (
            RIGHT | {"rope_traditional": True},
            "follows rope_traditional, as mlx-lm does",
        ),
        (resaved(LLAMA) | {"rope_theta": 77.0}, "follows rope_theta, as mlx-lm does"),
        (
            resaved(RIGHT, **YARN) | {"rope_scaling": {"rope_type": "default"}},
            "replaces",
        ),
        (
            resaved(RIGHT, **YARN, attention_factor=1.0) | {"rope_scaling": YARN},
            "replaces",
        ),
        (GEMMA | {"rope_interleave": True}, "neither transformers nor mlx-lm reads"),
    ],
)
def test_a_file_that_was_written_for_its_port_passes_with_a_note(audit, keys, note):
    status, text, _ = audit(keys)
    assert status == 0 and note in text


def test_exaones_letters_say_which_layers_rotate(audit):
    keys = RIGHT | {"model_type": "exaone4", "rope_scaling": None, "sliding_window": 8}
    assert audit(keys | {"sliding_window_pattern": "LG"})[0] == 0
