import math

import numpy as np
import pytest
from support import YARN

from ropegen.config.spec import Spec
from ropegen.emit.frequencies import frequencies, pair_axes
from ropegen.verify.oracle import Oracle

TRAINED = {"original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, **TRAINED}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 10 for i in range(16)],
    "long_factor": [2 + i for i in range(16)],
    **TRAINED,
}
SCALINGS = [
    None,
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "dynamic", "factor": 2, **TRAINED},
    {**LLAMA3, "high_freq_factor": 4},
    {**LLAMA3, "high_freq_factor": 1},
    YARN,
    {**YARN, "truncate": False},
    {**YARN, "attention_factor": 1.5, "beta_fast": 8, "beta_slow": 2},
    {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
    {**YARN, "mscale": 0.7},
    {"rope_type": "yarn", **TRAINED},
    LONGROPE,
    {**LONGROPE, "factor": 32},
    {**LONGROPE, "attention_factor": 1.25},
    {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2},
]


def exact(scaling, max_len=1024):
    spec = Spec(head_dim=32, max_len=max_len, scaling=scaling)
    found = frequencies(spec)
    return spec, np.array(found.inv_freq, float), float(found.attention_factor)


@pytest.mark.parametrize("max_len", [256, 1024])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_builder_and_the_oracle_agree(scaling, max_len):
    spec, inv_freq, factor = exact(scaling, max_len)
    np.testing.assert_allclose(inv_freq, Oracle(spec).inv_freq, rtol=1e-13)
    assert factor == pytest.approx(Oracle(spec).attention_factor, rel=1e-14)


@pytest.mark.sweep
@pytest.mark.parametrize("max_len", [256, 1024])
@pytest.mark.parametrize("scaling", SCALINGS[1:])
def test_every_option_agrees_with_transformers(scaling, max_len):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(
        head_dim=32,
        max_position_embeddings=256 if scaling["rope_type"] == "dynamic" else max_len,
        rope_parameters={"rope_theta": 10000.0, "factor": None, **scaling},
    )
    theirs, their_factor = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](
        config, seq_len=max_len
    )
    _, inv_freq, factor = exact(scaling, max_len)
    np.testing.assert_allclose(inv_freq, theirs.numpy(), rtol=2e-6)
    assert factor == pytest.approx(their_factor)


def test_yarn_options():
    plain = exact(None)[1]
    # 256 positions hold 32 turns of pair 0.42 and one turn of pair 6.44.
    _, whole, factor = exact(YARN)
    assert whole[3] == pytest.approx(plain[3] * (1 - 0.75 * 3 / 7))
    assert factor == pytest.approx(1 + math.log(4) / 10)
    fractional = exact({**YARN, "truncate": False})[1]
    assert fractional[3] == pytest.approx(
        plain[3] * (1 - 0.75 * 2.58036 / 6.0206), rel=1e-4
    )
    assert exact({**YARN, "attention_factor": 1.5})[2] == 1.5


def test_max_len_chooses_the_longrope_factors():
    assert exact(LONGROPE, 256)[1][0] == 1
    assert exact(LONGROPE, 257)[1][0] == 0.5


@pytest.mark.parametrize(
    ("woven", "expected"),
    [(False, [0, 0, 0, 0, 1, 1, 2]), (True, [0, 1, 2, 0, 1, 0, 0])],
)
def test_sections(woven, expected):
    spec = Spec(head_dim=14, max_len=8, sections=[4, 2, 1], sections_interleaved=woven)
    assert pair_axes(spec) == expected == Oracle(spec).pair_axes.tolist()
