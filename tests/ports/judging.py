"""Judges a port by its logits, against transformers' with the same random weights."""

import copy
import importlib
import json

import mlx.core as mx
import numpy as np

from ropegen.audit.verdicts import Audit
from ropegen.errors import InputError
from ropegen.models.flags import Flags

TOKENS = np.random.default_rng(0).integers(3, 100, (1, 384))
# As a share of the largest logit.
TOLERANCE = 1e-3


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
    is_wrapper = "vision_config" in config.sub_configs
    auto = "AutoModelForImageTextToText" if is_wrapper else "AutoModelForCausalLM"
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
    # Qwen3.5 is published with its experts stacked, as they are in memory.
    model.save_pretrained(
        folder, save_original_format=not keys["model_type"].startswith("qwen3_5")
    )
    (folder / "config.json").write_text(text)
    return logits.numpy()


def port_logits(library, folder):
    """None if the library cannot load the folder."""
    try:
        loaded = importlib.import_module(f"{library}.utils").load_model(folder)
    except Exception:  # noqa: BLE001 (each port fails in its own way)
        return None
    if library == "mlx_lm":
        return np.array(loaded[0](mx.array(TOKENS)))
    return np.array(loaded.language_model(mx.array(TOKENS)).logits)


def error(logits, reference):
    if logits is None:
        return np.inf
    return abs(logits - reference).max() / abs(reference).max()


def audit_status(keys, library):
    try:
        return Audit.of(keys, Flags(library=library)).status
    except InputError:
        return 2
