"""Every model type that both transformers and a port can build, judged by logits.

Each type's default configuration is shrunk, and written in three forms. Run it with
`pytest -m sweep -s tests/ports/test_sweep.py`, which prints the counts.
"""

import contextlib
import copy
import io
import json
import re
import shutil
from collections import Counter, defaultdict

import pytest
from judging import TOLERANCE, audit_status, error, port_logits, save_reference

from ropegen.ports.libraries import NotBuilt, UnknownType, build

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

LAYERS = 4
MAX_PARAMETERS = 6e7
# No library's default, so that a base which is not read shows.
BASE = 250000.0
SHRUNK = {
    "num_hidden_layers n_layer num_layers n_layers": LAYERS,
    "hidden_size n_embd d_model": 256,
    "num_attention_heads n_head n_heads": 2,
    "num_key_value_heads swa_num_key_value_heads swa_num_attention_heads": 2,
    "vocab_size vocab_size_per_layer_input": 128,
    "intermediate_size moe_intermediate_size intermediate_size_mlp ffn_hidden_size": 32,
    "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 32,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk top_k_experts": 4,
    "n_group topk_group first_k_dense_replace depth": 1,
    "kv_lora_rank q_lora_rank": 32,
    "linear_num_key_heads linear_num_value_heads index_n_heads": 2,
    "linear_key_head_dim linear_value_head_dim": 32,
    "num_kv_shared_layers pad_token_id num_nextn_predict_layers": 0,
    "bos_token_id eos_token_id": 1,
}
SMALL = {key: value for keys, value in SHRUNK.items() for key in keys.split()}
VISION = {"depth": 1, "num_hidden_layers": 1, "intermediate_size": 32, "mlp_ratio": 1.0}
VISION |= {"hidden_size": 64, "embed_dim": 64, "num_heads": 2, "num_attention_heads": 2}
VISION |= {"num_key_value_heads": 2, "out_hidden_size": 256}
# What published files state, and the ports insist on, but transformers does not save.
UNSAVED = {
    "head_dim": 128,
    "mlp_bias": False,
    "post_norm": False,
    "qk_norm": True,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "shared_intermediate_size": 0,
    "rotary_dim": 128,
    "use_qk_norm": False,
    "norm_topk_prob": True,
    "first_k_dense_replace": 0,
    "intermediate_size": 32,
    "vision_feature_layer": -1,
    "block_dim": 256,
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
    "is_moe_layer": [False, True, True, True],
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_ssm": 512}
# What a type needs besides, for its shrunk configuration to be a valid one.
OWN_KEYS = {
    "llama4": {"num_experts_per_tok": 1, "moe_layers": [0, 1, 2, 3]},
    "llama4_text": {"num_experts_per_tok": 1},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "falcon_h1": MAMBA | {"head_dim": 128},
    "bailing_hybrid": {"num_experts": 16, "n_group": 1},
    "deepseek_v32": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "glm_moe_dsa": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "exaone4": {"sliding_window_pattern": "LLLG"},
    "gpt_neox": {"intermediate_size": 1024},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]},
    "phimoe": {"attention_bias": True, "lm_head_bias": True, "num_experts_per_tok": 2},
    "qwen3_vl": {"tie_word_embeddings": False},
    "qwen2_vl": {"tie_word_embeddings": False},
    "qwen2_5_vl": {"tie_word_embeddings": False},
    "glm4v": {"partial_rotary_factor": 0.5},
    "minimax_m3_vl": {"rotary_dim": 128},
    "mistral3": {"tie_word_embeddings": True},
    "gemma3_text": {"sliding_window_pattern": 4},
    "gemma3": {"sliding_window_pattern": 4},
}
# The names that the first files of a type used, where they were not the common ones.
OLD_NAMES = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
}
# The cases that `run` does not bring to transformers' logits.
STAY_WRONG = {
    "mlx_lm": set(),
    "mlx_vlm": {"flint/old keys", "flint/resaved", "flint/yarn", "qwen2_5_vl/resaved"},
}
MIN_TYPES = {"mlx_lm": 70, "mlx_vlm": 84}


def text_table(keys):
    return keys.get("text_config") or keys


def blocks(keys):
    table = text_table(keys).get("rope_parameters") or {}
    return [block for block in table.values() if isinstance(block, dict)] or [table]


def resaved(model_type, library):
    """As transformers 5 saves it, with any other keys that the port insists on."""
    from transformers import AutoConfig

    keys = AutoConfig.for_model(model_type).to_dict()
    for table, sizes in [
        (text_table(keys), SMALL),
        (keys.get("vision_config"), VISION),
    ]:
        shrink(table or {}, sizes)
    text = text_table(keys)
    text.pop("per_layer_config", None)
    if "head_dim" in text and "qk_rope_head_dim" not in text:
        text["head_dim"] = 128
    keys["vocab_size"] = SMALL["vocab_size"]
    text |= OWN_KEYS.get(model_type, {})
    for block in filter(None, blocks(keys)):
        block["rope_theta"] = BASE
    config = AutoConfig.for_model(**keys)
    keys = json.loads(json.dumps(config.to_dict()))
    text_table(keys).update(OWN_KEYS.get(model_type, {}))
    if library == "mlx_vlm" and model_type.startswith(("qwen", "paddleocr")):
        # mlx-vlm knows these towers only by the type that they were published with.
        keys.get("vision_config", {})["model_type"] = model_type
    try:
        build(library, with_old_keys(keys))
    except NotBuilt as failure:
        for key in re.findall(r"'(\w+)'", str(failure).partition("argument")[2]):
            value = getattr(config.get_text_config(), key, UNSAVED.get(key))
            text_table(keys).update({} if value is None else {key: value})
    return keys


def shrink(table, sizes):
    count = table.get("num_hidden_layers")
    for key, value in table.items():
        if key in sizes and not isinstance(value, list):
            table[key] = sizes[key]
        elif isinstance(value, list) and len(value) == count:
            # The first layers, and last one of the other kind, if there is one.
            other = next((kind for kind in value if kind != value[0]), value[0])
            table[key] = [*value[: sizes["num_hidden_layers"] - 1], other]


def with_old_keys(keys):
    """As transformers 4 saved it, and as most models are published."""
    keys = copy.deepcopy(keys)
    text = text_table(keys)
    if "rope_theta" in text.get("rope_parameters", {}):
        table = text.pop("rope_parameters")
        names = OLD_NAMES.get(keys["model_type"], {})
        for key in table.keys() & {"rope_theta", "partial_rotary_factor"}:
            text[names.get(key, key)] = table.pop(key)
        table["type"] = table["rope_type"]
        is_plain = table == {"type": "default", "rope_type": "default"}
        text["rope_scaling"] = None if is_plain else table
    if keys["model_type"] in ("qwen2_vl", "qwen2_5_vl"):
        keys = keys.pop("text_config") | keys
        keys["rope_scaling"] = {"type": "default", "mrope_section": [16, 24, 24]}
    return keys


def with_yarn(keys):
    """The block that model cards tell users to paste, for a model with no scaling."""
    keys = with_old_keys(keys)
    text = text_table(keys)
    table = text.get("rope_scaling", {"type": "per layer"}) or {}
    if table.pop("type", "default") != "default":
        return None
    trained = text.get("max_position_embeddings", 2048)
    yarn = {"factor": 4.0, "original_max_position_embeddings": trained}
    text["rope_scaling"] = table | yarn | {"rope_type": "yarn"}
    return keys


FORMS = {"old keys": with_old_keys, "resaved": copy.deepcopy, "yarn": with_yarn}


def shared_types(library):
    """Those whose default configuration has RoPE, and for which the port has code."""
    from transformers import CONFIG_MAPPING

    for model_type in sorted(CONFIG_MAPPING.keys()):
        with contextlib.suppress(Exception):  # A few types have no defaults.
            if is_known(library, model_type) and any(
                blocks(CONFIG_MAPPING[model_type]().to_dict())
            ):
                yield model_type


def is_known(library, model_type):
    try:
        build(library, {"model_type": model_type, "num_hidden_layers": "?"})
    except NotBuilt as failure:
        return not isinstance(failure, UnknownType)
    return True


def judge(keys, library, folder, enable):
    """Stock's outcome, `run`'s, what `run` said, and whether the trial was fair."""
    reference = save_reference(keys, folder)
    outcomes = []
    for correct in (False, True):
        enable(correct=correct, fuse=False)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            logits = port_logits(library, folder)
        outcome = "agrees" if error(logits, reference) < TOLERANCE else "silently wrong"
        outcomes.append("does not load" if logits is None else outcome)
    # The first token attends only to itself, so it differs only for some other cause.
    is_fair = logits is not None and error(logits[:, 0], reference[:, 0]) < TOLERANCE
    return *outcomes, said.getvalue(), is_fair


def judged_forms(model_type, library, folder, enable):
    """Nothing for a type whose shrunk model the two libraries cannot share at all."""
    judged = {}
    for form, write in FORMS.items():
        with contextlib.suppress(Exception):  # transformers refuses in many ways.
            keys = write(resaved(model_type, library))
            if keys and count_parameters(keys) <= MAX_PARAMETERS:
                *outcomes, is_fair = judge(keys, library, folder, enable)
                if is_fair or judged:
                    judged[form] = *outcomes, keys
        shutil.rmtree(folder, ignore_errors=True)
        if not judged:
            break
    return judged


def count_parameters(keys):
    import torch
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
        return transformers.AutoModel.from_config(config).num_parameters()


@pytest.mark.parametrize("library", ["mlx_lm", "mlx_vlm"])
def test_every_shared_type(library, enable, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip(library)
    counts, unshared, stay_wrong, misjudged = defaultdict(Counter), [], set(), []
    for model_type in shared_types(library):
        judged = judged_forms(model_type, library, tmp_path / "model", enable)
        unshared += [] if judged else [model_type]
        for form, (stock, corrected, said, keys) in judged.items():
            status = audit_status(keys, library)
            counts[form].update(
                ["types", f"stock {stock}", f"run {corrected}", f"audit {status}"]
            )
            if corrected != "agrees":
                stay_wrong.add(f"{model_type}/{form}")
            if corrected != "agrees" or status != (stock != "agrees"):
                print(
                    f"{model_type}/{form}: stock {stock}, run {corrected}, audit {status}"
                )
                print("   ", *said.splitlines()[:1], flush=True)
            if status != 2 and status != (stock != "agrees"):
                misjudged.append(f"{model_type}/{form}")
    for form, count in counts.items():
        print(library, form, dict(sorted(count.items())))
    print("Not judged:", *unshared)
    assert counts["old keys"]["types"] >= MIN_TYPES[library]
    assert stay_wrong == STAY_WRONG[library]
    assert not misjudged
