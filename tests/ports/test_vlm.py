"""What is particular to mlx-vlm: M-RoPE, its other loaders, and keys of its own."""

import importlib
import json

import mlx.core as mx
import numpy as np
import pytest
from judging import port_logits
from tiny_models import DYNAMIC, LLAMA, RIGHT, SIZES, YARN, resaved, save

from ropegen.audit.report import report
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


BASES = {"sliding_attention": 500.0, "full_attention": 700.0}
TABLES = {kind: {"rope_type": "default", "rope_theta": b} for kind, b in BASES.items()}
LAYERS = SIZES | {"layer_types": [*BASES], "rope_parameters": TABLES}
GEMMA3 = SIZES | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
RERANKER = LAYERS | {
    "model_type": "modernbert",
    "architectures": ["ModernBertForSequenceClassification"],
    "global_attn_every_n_layers": 2,
    "layer_types": [*BASES][::-1],
}


def bases(model):
    return {
        module.base for module in model.modules() if "RoPE" in type(module).__name__
    }


@pytest.mark.parametrize(
    "loader, keys",
    [
        ("embedding", GEMMA3 | LAYERS | {"architectures": ["Gemma3TextModel"]}),
        ("reranker", RERANKER),
    ],
)
def test_the_encoders_loaders_are_audited_and_corrected(enable, said, loader, keys):
    def load():
        name = {"embedding": "embedding", "reranker": "sequence_classification"}[loader]
        return getattr(module, f"load_{name}_model")(folder, strict=False)

    module = pytest.importorskip(f"mlx_vlm.{loader}_loader")
    folder = save("model", keys, weights_of=GEMMA3)
    audit = Audit.of("model", Flags(library="mlx_vlm"))
    assert audit.status == 1 and f"--{loader}-model model" in report(audit, "model")
    assert bases(load()) != {500, 700}
    enable(fuse=False)
    assert bases(load()) == {500, 700} and "corrected the base" in said()[0]


@pytest.mark.parametrize(
    "key", [{"rope_traditional": True}, {"rope_global_base_freq": 5e5}]
)
@pytest.mark.parametrize("library", ["mlx_lm", "mlx_vlm"])
def test_a_key_that_one_port_reads_stands_for_it_alone(enable, said, library, key):
    folder = save("model", GEMMA3 | key)
    stock = port_logits(library, folder, vocabulary=20)
    assert Audit.of("model", Flags()).status == 0
    enable(fuse=False)
    np.testing.assert_array_equal(port_logits(library, folder, vocabulary=20), stock)
    assert (f"kept {next(iter(key))}" in said()[0]) == (library == "mlx_vlm")


def test_the_servers_caches_on_disk_are_kept_apart_by_rotation(enable):
    apc = pytest.importorskip("mlx_vlm.apc")
    folders, salts = [save("right", RIGHT), save("resaved", resaved(LLAMA))], []
    for options in ({"correct": False}, {}, {"yarn": 4}):
        enable(fuse=False, **options)
        models = (utils.load_model(folder).language_model for folder in folders)
        salts.append([apc.semantic_extra_hash(model=model) for model in models])
    (stock, _), (right, corrected), (_, extended) = salts
    assert right == stock and len({stock, corrected, extended}) == 3


@pytest.mark.parametrize("scaling", [YARN, DYNAMIC], ids=["taken", "refused"])
def test_a_pasted_scaling_leaves_a_port_its_other_parameters(enable, said, scaling):
    pytest.importorskip("mlx_vlm.models.ministral3")
    others = {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 256}
    plain = resaved(SIZES | {"model_type": "ministral3"}, **others)
    folder = save("model", plain | {"rope_scaling": scaling}, weights_of=plain)
    enable(fuse=False)
    assert port_logits("mlx_vlm", folder, vocabulary=20) is not None
    assert f"to {scaling['rope_type']} by 4" in said()[0]
