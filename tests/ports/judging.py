"""Judges a port by its logits, against transformers' with the same random weights."""

import copy
import importlib
import json
import sys

import mlx.core as mx
import numpy as np

from ropegen.audit.verdicts import Audit
from ropegen.errors import InputError
from ropegen.models.flags import Flags

TOKENS = np.random.default_rng(0).integers(3, 100, (1, 384))
# As a share of the largest logit.
TOLERANCE = 1e-3
PUBLISHED_AS_IN_MEMORY = ("qwen3_5", "kimi_k25", "olmo_hybrid")


def save_reference(keys, folder):
    """Saves random weights beside `keys`, and returns transformers' logits."""
    import torch
    import transformers

    keys = copy.deepcopy(keys)
    folder.mkdir(exist_ok=True)
    text = json.dumps(keys)
    # transformers has no code of its own for this Llama.
    keys["model_type"] = keys["model_type"].replace("internlm3", "llama")
    config = transformers.AutoConfig.for_model(**keys)
    is_text = "vision_config" not in config.sub_configs and (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto = "AutoModelForCausalLM" if is_text else "AutoModelForImageTextToText"
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(
        config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    with torch.no_grad():
        # At the usual deviation of 0.02, attention is blind to positions.
        width = config.get_text_config().hidden_size
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and "conv" not in name:
                weight.normal_(0, width**-0.5)
        logits = model.eval()(input_ids=torch.tensor(TOKENS), use_cache=False).logits
    is_original = not keys["model_type"].startswith(PUBLISHED_AS_IN_MEMORY)
    model.save_pretrained(folder, save_original_format=is_original)
    (folder / "config.json").write_text(text)
    if keys["model_type"] == "gpt_oss":
        _lay_out_as_converted(str(folder / "model.safetensors"))
    return logits.numpy()


def _lay_out_as_converted(file):
    """The ports take gpt-oss's experts only in the layout of its quantised files."""
    weights = {
        f"{name}.weight" if name.endswith("_proj") else name: (
            weight.swapaxes(1, 2) if name.endswith("_proj") else weight
        )
        for name, weight in mx.load(file).items()
    }
    mx.eval(weights)
    mx.save_safetensors(file, weights)


def port_logits(library, folder, vocabulary=100):
    """None if the library cannot load the folder. A vision tower's weights need not fit."""
    utils = importlib.import_module(f"{library}.utils")
    try:
        loaded = utils.load_model(folder, strict=False)
    except Exception as failure:  # noqa: BLE001 (each port fails in its own way)
        print(f"{library} raised {failure!r:.300}", file=sys.stderr)
        return None
    tokens = mx.array(TOKENS % vocabulary)
    if library == "mlx_lm":
        return np.array(loaded[0](tokens))
    return np.array(loaded.language_model(tokens).logits)


def error(logits, reference):
    if logits is None:
        return np.inf
    return abs(logits - reference).max() / abs(reference).max()


def audit_status(keys, library):
    try:
        return Audit.of(keys, Flags(library=library)).status
    except InputError:
        return 2
