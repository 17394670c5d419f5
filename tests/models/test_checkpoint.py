"""The reading that `add`, `audit` and `run` share: layers, origins, and --yarn."""

import math
import subprocess
import sys

import pytest
from adding import LLAMA, add_keys, added, offered, refusal

from ropegen.models.checkpoint import NoRope, read_checkpoint
from ropegen.models.flags import Flags

TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 512}
SLIDING, FULL = "sliding_attention", "full_attention"


def model(model_type, **keys):
    return LLAMA | {"model_type": model_type, "num_hidden_layers": 3} | keys


@pytest.mark.parametrize(
    ("keys", "bases"),
    [
        (model("llama"), [50000] * 3),
        (model("smollm3", no_rope_layers=[1, 0, 1]), [50000, None, 50000]),
        (model("cohere2", layer_types=[SLIDING, FULL, FULL]), [50000, None, None]),
        (model("exaone4", sliding_window_pattern="LG"), [50000, None, 50000]),
        (model("exaone4", sliding_window_pattern=None), [50000] * 3),
        (model("exaone4", sliding_window=None), [50000] * 3),
        (model("lfm2", layer_types=["conv", FULL, "conv"]), [None, 50000, None]),
        (model("gemma3_text", layer_types=[SLIDING, FULL, FULL]), [10000, 5e4, 5e4]),
    ],
)
def test_each_layer_has_its_rotation_or_none(keys, bases):
    checkpoint = read_checkpoint(keys)
    groups = map(checkpoint.group_of, range(checkpoint.layer_count))
    assert [group and group.spec.base for group in groups] == bases


def test_a_model_without_rope_has_its_own_error():
    with pytest.raises(NoRope, match="no_rope_layers"):
        read_checkpoint(model("smollm3", no_rope_layers=[0, 0, 0]))


@pytest.mark.parametrize(
    ("model_type", "factor"),
    [("deepseek_v3", (1 + math.log(4) / 5) ** 2), ("qwen3", 1)],
)
def test_the_part_of_yarn_in_the_softmax_scale(model_type, factor):
    block = YARN | {"mscale": 2.0, "mscale_all_dim": 2.0}
    group = read_checkpoint(model(model_type, rope_scaling=block)).group_of(0)
    assert group.softmax_factor == pytest.approx(factor)


@pytest.mark.parametrize(
    ("keys", "origins"),
    [
        ({"model_type": "phi"}, {}),
        (
            {"model_type": "gpt_neox", "rotary_emb_base": 10000, "rotary_pct": 0.25},
            {"base": "rotary_emb_base", "rotary_dim": "rotary_pct"},
        ),
        (
            {
                "model_type": "llava",
                "text_config": {
                    "model_type": "llama",
                    "head_dim": 8,
                    "rope_traditional": False,
                    "rope_parameters": YARN | {"rope_theta": 7},
                },
            },
            {
                "head_dim": "text_config.head_dim",
                "layout": "text_config.rope_traditional",
                "base": "text_config.rope_parameters.rope_theta",
                "scaling": "text_config.rope_parameters",
            },
        ),
    ],
)
def test_a_value_is_the_files_or_a_default(keys, origins):
    found = read_checkpoint(keys).group_of(0).origins
    assert {name: o.key for name, o in found.items() if not o.is_default} == origins


def test_add_says_where_each_value_came_from(tmp_path):
    said = add_keys(tmp_path, {"model_type": "qwen3", "rope_theta": 7}).output
    assert "stated: base (rope_theta)\n" in said
    assert "defaults of transformers: head_dim, rotary_dim, layout\n" in said


@pytest.mark.parametrize(
    "keys",
    [
        model("llama"),
        model("gemma2", layer_types=[SLIDING, FULL, FULL]),
        model("gemma3_text", layer_types=[SLIDING, FULL, FULL]),
        model("qwen2_vl_text", hidden_size=512),
    ],
)
def test_yarn_is_as_if_pasted_into_the_file(keys, tmp_path):
    extended = added(tmp_path, keys, "--yarn", 4)
    assert extended == added(tmp_path, keys | {"rope_scaling": YARN})
    assert {spec.max_len for spec in extended.values()} == {2048}
    origin = read_checkpoint(keys, Flags(yarn=4)).group_of(2).origins["scaling"]
    assert origin.key == "--yarn"


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        (LLAMA | {"rope_scaling": YARN}, 2),
        ({"_class_name": "FluxTransformer2DModel"}, 2),
        (model("gemma3_text"), 2),
        (LLAMA, 1),
        (LLAMA, "nan"),
    ],
)
def test_a_yarn_that_cannot_be_is_refused(keys, factor, tmp_path):
    assert "--yarn" in refusal(tmp_path, keys, "--yarn", factor)


def test_max_len_past_the_context_extends_nothing(tmp_path):
    def said(keys, max_len, *flags):
        (tmp_path / "pyproject.toml").unlink(missing_ok=True)
        return add_keys(tmp_path, keys, "--max-len", max_len, *flags).output

    assert "extends nothing" not in said(LLAMA, 512)
    assert "extends nothing" in said(LLAMA, 1500)
    [yarn] = offered(said(LLAMA, 1500))
    assert "extends nothing" not in said(LLAMA, 1500, *yarn)
    assert "scaling=yarn" in said(LLAMA, 1500, *yarn)
    scaled = said(LLAMA | {"rope_scaling": YARN}, 4096)
    assert "extends nothing" in scaled
    assert not offered(scaled)
    dynamic = {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}
    assert "extends nothing" not in said(LLAMA | dynamic, 4096)


def test_an_ordinary_file_is_read_without_a_port():
    keys = LLAMA | {"rope_scaling": YARN, "rope_interleaved": False, "use_mrope": False}
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from ropegen.models.checkpoint import read_checkpoint\n"
        f"read_checkpoint({keys})\n"
        "assert not sys.modules.keys() & {'mlx_lm', 'mlx_vlm'}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
