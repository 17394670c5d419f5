"""mlx-vlm's M-RoPE module is measured on each axis, and corrected in place."""

import importlib
import json

import mlx.core as mx
import numpy as np
import pytest
from tiny_models import SIZES, YARN

from ropegen.audit.verdicts import Audit
from ropegen.config.spec import Spec
from ropegen.models.flags import Flags
from ropegen.ports.comparing import differences
from ropegen.ports.libraries import build
from ropegen.ports.measuring import measure

utils = pytest.importorskip("mlx_vlm.utils")

SECTIONS = [2, 3, 3]
VISION = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 1}
QWEN2_VL = SIZES | {
    "model_type": "qwen2_vl",
    "rope_theta": 500.0,
    "rope_scaling": {"type": "mrope", "mrope_section": SECTIONS},
    "vision_config": VISION,
}


def test_each_pairs_axis_is_compared():
    port = importlib.import_module("mlx_vlm.models.rope_utils")
    module = port.MRoPERotaryEmbedding(
        16, base=500, mrope_section=SECTIONS, style="chunked"
    )
    rotation = measure(module, 16, 256)
    spec = Spec(head_dim=16, max_len=256, base=500, sections=SECTIONS)
    assert not differences(rotation, spec)
    other = spec.model_copy(update={"sections": (4, 2, 2)})
    assert [d.what for d in differences(rotation, other)] == ["position axes"]


def test_a_yarn_block_that_the_port_refuses_is_applied_and_saved(enable, tmp_path):
    keys = QWEN2_VL | {"rope_scaling": YARN | {"mrope_section": SECTIONS}}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    build("mlx_vlm", QWEN2_VL)[0].save_weights(str(tmp_path / "model.safetensors"))
    flags = Flags(library="mlx_vlm")
    assert [Audit.of(file, flags).status for file in (QWEN2_VL, keys)] == [0, 1]

    enable(fuse=False)
    rope = utils.load_model(tmp_path).language_model.layers[1].self_attn.rotary_emb
    x = mx.random.normal((1, 2, 9, 16), key=mx.random.key(0))
    positions = mx.broadcast_to(mx.arange(9), (3, 1, 9))
    from mlx_lm.models.rope_utils import initialize_rope

    expected = initialize_rope(16, 500.0, False, YARN, 1024)(x)
    np.testing.assert_allclose(
        rope.apply_rotary(x, x, positions)[0], expected, atol=1e-4
    )
    assert utils.load_config(tmp_path)["rope_scaling"] == keys["rope_scaling"]
