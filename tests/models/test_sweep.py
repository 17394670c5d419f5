"""Every model type in transformers, as ropegen reads it, against its real attention layers.

Run it with `pytest -m sweep -s tests/models/test_sweep.py`, which prints the counts.
"""

import copy
import functools
import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from ropegen.emit.frequencies import frequencies, pair_axes
from ropegen.errors import InputError
from ropegen.models.checkpoint import NoRope, read_checkpoint
from ropegen.models.flags import Flags
from ropegen.models.model_types.table import record_of

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
HALF = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
GLM = {"head_dim": 128, "rope_parameters": HALF}

# What real files state, where transformers cannot run a type's defaults or they
# turn RoPE off.
COMPLETIONS = {
    "bamba": {"attn_layer_indices": [0]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_v4": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["moe", "moe"],
    },
    "diffusion_gemma_text": EXPERTS | {"num_experts": 4, "top_k_experts": 2},
    "esm": {"position_embedding_type": "rotary", "vocab_size": 40, "pad_token_id": 1},
    "glm4_moe": GLM,
    "glm4v_moe_text": GLM,
    "glm4v_text": {"rope_parameters": HALF},
    "glm_image_text": {"rope_parameters": HALF},
    "granitemoehybrid": {
        "position_embedding_type": "rope",
        "layer_types": ["full_attention"] * 32,
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "step3p5": {"sliding_window": 512},
    "zamba2": {"use_mem_rope": True},
}


def as_saved(keys):
    """The `rope_parameters` spelling, as transformers 5 saves it."""


def old_spelling(keys):
    """`rope_theta` and `rope_scaling`. Per-layer tables had no common spelling."""
    block = keys.pop("rope_parameters", None) or {}
    if "rope_theta" not in block:
        keys |= {"rope_parameters": block} if block else {}
        return
    for key in block.keys() & {"rope_theta", "partial_rotary_factor"}:
        keys[key] = block.pop(key)
    block["type"] = block.pop("rope_type", "default")
    keys["rope_scaling"] = None if block == {"type": "default"} else block


def scaled(keys):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    for block in blocks(keys):
        block.pop("type", None)
        block |= yarn | {"rope_theta": 3e5, "truncate": False}
        block |= {"mscale": 0.5, "mscale_all_dim": 2.0}
    keys["rope_interleave"] = False


def partial(keys):
    for block in blocks(keys):
        block["partial_rotary_factor"] = 0.25


def blocks(keys):
    block = keys.get("rope_parameters") or {}
    nested = [value for value in block.values() if isinstance(value, dict)]
    return nested or ([block] if block else [])


@functools.cache
def default_configs():
    """The default configuration of each model type."""
    from transformers import CONFIG_MAPPING

    found = {}
    for model_type in CONFIG_MAPPING.keys():  # noqa: SIM118 (it loads lazily)
        try:
            config = CONFIG_MAPPING[model_type]()
        except Exception:  # noqa: BLE001, S112 (a few types have no defaults)
            continue
        found[model_type] = config
    return found


def path_to(text, config):
    if type(config) is type(text):
        return []
    for key in config.sub_configs:
        part = getattr(config, key, None)
        if part is not None and (path := path_to(text, part)) is not None:
            return [key, *path]
    return None


def has_rotary_code(config):
    from measured_rotation import modelling_module

    try:
        source = Path(modelling_module(config).__file__).read_text()
    except (KeyError, ImportError):
        return False
    return bool(re.search(r"def apply_\w*rot", source))


@functools.cache
def measured(text_json, max_len):
    from measured_rotation import measure
    from transformers import CONFIG_MAPPING

    keys = json.loads(text_json)
    return measure(load(CONFIG_MAPPING[keys["model_type"]], keys), max_len)


def load(cls, keys):
    return cls.from_dict(cls._decode_special_floats(copy.deepcopy(keys)))


def matrices(spec, positions):
    """The rotation at each token, as the interface defines it."""
    found = frequencies(spec)
    inv_freq = np.array([float(f) for f in found.inv_freq])
    angles = positions[pair_axes(spec)].T * inv_freq
    pairs = np.arange(spec.pairs)
    a, b = pairs, pairs + spec.pairs
    if spec.layout == "interleaved":
        a, b = 2 * pairs, 2 * pairs + 1
    result = np.tile(np.eye(spec.head_dim), (len(angles), 1, 1))
    m = float(found.attention_factor)
    result[:, a, a] = result[:, b, b] = m * np.cos(angles)
    result[:, a, b] = m * np.sin(angles)
    result[:, b, a] = -m * np.sin(angles)
    return result


def agrees(spec, layer, model_type):
    from measured_rotation import probe_positions

    # The last token only sets the length: its float32 angles are too coarse to compare.
    actual = layer.matrices[:-1]
    if model_type == "deepseek_v4":  # Its variant is the trailing slice.
        actual = actual[:, -spec.head_dim :, -spec.head_dim :]
    expected = matrices(spec, probe_positions(spec.max_len)[:, :-1])
    # MLA code reorders the columns of q and k alike, which no score can see.
    actual = actual @ (actual[0] != 0).T
    return actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=1e-5, atol=0
    )


def judge(model_type, change, *ignored):
    from measured_rotation import CannotRun

    config = default_configs()[model_type]
    is_text = record_of(model_type).layout
    text = config if is_text else config.get_text_config(decoder=True)
    path = path_to(text, config)
    keys = json.loads(config.to_json_string(use_diff=False))
    text_keys = functools.reduce(dict.get, path, keys)
    text_keys |= copy.deepcopy(COMPLETIONS.get(text.model_type, {}))
    change(text_keys)
    try:
        file = type(config)._decode_special_floats(copy.deepcopy(keys))
        checkpoint = read_checkpoint(file, Flags(ignore=ignored))
    except NoRope:
        checkpoint = None
    except InputError as error:
        return "refused", error.message.split(": ", 1)[-1][:120]
    # A note says which keys only other code reads. Without them, the reading must match
    # what transformers makes of the whole file.
    notes = "\n".join(checkpoint.notes if checkpoint else [])
    if followed := re.findall(r"to match that, pass --ignore (\S+)", notes):
        outcome, detail = judge(model_type, change, *ignored, *followed)
        if outcome == "right":
            return "follows other code", " ".join(followed)
        return outcome, detail
    groups = checkpoint.groups.values() if checkpoint else []
    max_len = max((group.spec.max_len for group in groups), default=16)
    text = functools.reduce(getattr, path, load(type(config), keys))
    try:
        layers = measured(text.to_json_string(use_diff=False), max_len)
    except CannotRun as error:
        return "cannot run", str(error)[:400]
    if not groups:
        return ("wrong" if layers else "no RoPE"), ""
    fault = first_fault(checkpoint, layers, text.model_type)
    return ("wrong", fault) if fault else ("right", "")


def first_fault(checkpoint, layers, model_type):
    from measured_rotation import MAX_LAYERS

    groups = checkpoint.groups
    seen = {layer.index for layer in layers}
    ours = {index for group in groups.values() for index in group.layers}
    if None not in seen and ours:
        if len(layers) == MAX_LAYERS:
            ours = {index for index in ours if index <= max(seen)}
        if ours != seen:
            return f"layers {sorted(ours ^ seen)} differ in having RoPE"
    for layer in layers:
        own = groups.get(layer.layer_type)
        if layer.index is not None:
            own = checkpoint.group_of(layer.index)
        if not any(
            agrees(group.spec, layer, model_type)
            and np.isclose(group.softmax_factor, layer.softmax_factor)
            for group in ([own] if own else groups.values())
        ):
            return f"layer {layer.index} ({layer.layer_type})"
    return "" if layers else "no layer has RoPE"


def swept_types(with_wrappers):
    """The text models whose code has RoPE, and whatever else the table lists."""
    for model_type, config in default_configs().items():
        text = config.get_text_config(decoder=True)
        is_text = (
            hasattr(text, "vocab_size")
            and not text.model_type.endswith(("_audio", "_vision", "_head"))
            and has_rotary_code(text)
        )
        record = record_of(model_type)
        if (record.layout and not record.is_vision_tower) or (
            is_text and (with_wrappers or type(text) is type(config))
        ):
            yield model_type


@pytest.mark.parametrize("change", [as_saved, old_spelling, scaled, partial])
def test_every_type_is_right_or_refused(change):
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    is_default = change in (as_saved, old_spelling)
    outcomes = defaultdict(dict)
    for model_type in swept_types(with_wrappers=is_default):
        outcome, detail = judge(model_type, change)
        outcomes[outcome][model_type] = detail
    print(f"\n{change.__name__}:", {key: len(types) for key, types in outcomes.items()})
    for outcome in outcomes.keys() - {"right"}:
        for model_type, detail in outcomes[outcome].items():
            print(f"  {outcome}: {model_type} {detail}", flush=True)
    assert not outcomes["wrong"]
    if is_default:
        assert len(outcomes["right"]) >= 0.9 * sum(map(len, outcomes.values()))
        assert not any(record_of(name).layout for name in outcomes["cannot run"])


LONGROPE = {
    "type": "longrope",
    "short_factor": [1.5] * 64,
    "long_factor": [3.0] * 64,
    "original_max_position_embeddings": 512,
}
PHIMOE = {"short_mscale": 1.1, "long_mscale": 1.3, "long_factor": [1.5] * 64}
NTK_ALPHA = {"type": "dynamic", "factor": 1.0, "alpha": 1000.0}
LINEAR = {"type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        (
            "phi3",
            {
                "hidden_size": 4096,
                "rope_scaling": LONGROPE,
                "original_max_position_embeddings": 512,
            },
        ),
        # transformers never takes PhiMoE's long factors, so here they are the short ones.
        ("phimoe", {"rope_scaling": LONGROPE | PHIMOE}),
        ("hunyuan_v1_dense", {"rope_scaling": NTK_ALPHA}),
        ("molmo2_text", {"rope_scaling": LINEAR, "rope_scaling_layers": [1]}),
        ("nanochat", {"rope_scaling": LINEAR}),
        ("granite_swa", {"layer_rope_theta": [1e3, 0, 1e5] * 8}),
        ("minimax_m2", {"rotary_dim": 64}),
        ("recurrent_gemma", {"max_position_embeddings": 512}),
    ],
)
def test_keys_that_one_type_reads_in_its_own_way(model_type, keys):
    def change(defaults):
        old_spelling(defaults)
        defaults.update(keys)

    assert judge(model_type, change) == ("right", "")
