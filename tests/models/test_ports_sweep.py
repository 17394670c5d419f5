"""Every type of mlx-lm and mlx-vlm that transformers does not know, through `add`.

A tiny model of each is run, and every call that it makes to `mx.fast.rope` must be one
variant's rotation. `pytest -m sweep -s` prints the counts.
"""

import dataclasses
import importlib
import pkgutil
import re
from collections import defaultdict
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from adding import add_keys, variants_in
from mlx.utils import tree_flatten

from ropegen.emit.frequencies import frequencies
from ropegen.models.keys.transformers_config import config_class
from ropegen.ports.libraries import build

pytestmark = pytest.mark.sweep

YARN = {
    "type": "yarn",
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
# transformers knows the text models that these hold.
WRAPPERS = ("lfm2-vl", "prism_hadamard_qwen35")
KIMI_ATTENTION = {
    "kda_layers": [1],
    "num_heads": 2,
    "head_dim": 32,
    "short_conv_kernel_size": 4,
}
# What these types need besides the keys of the tiny models.
MORE_KEYS = {
    "hunyuan": {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0}},
    "kimi_k3": {
        "text_config": {
            "linear_attn_config": KIMI_ATTENTION,
            "num_experts_per_token": 2,
        }
    },
    "longcat_flash_ngram": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
    },
}


def mlx_lm_modules():
    import mlx_lm.models
    from mlx_lm.utils import MODEL_REMAPPING

    names = {
        module.name: module.name
        for module in pkgutil.iter_modules(mlx_lm.models.__path__)
        if re.search(
            r"^class Model\(",
            Path(module.module_finder.path, module.name + ".py").read_text(),
            re.MULTILINE,
        )
    }
    return {
        model_type: importlib.import_module(f"mlx_lm.models.{name}")
        for model_type, name in (names | MODEL_REMAPPING).items()
        if config_class(model_type) is None and model_type not in WRAPPERS
    }


def rotations_made(model):
    """Each call's head width, rotated width and layout; and its frequencies."""
    calls, rope = [], mx.fast.rope

    def record(x, dims, **keys):
        freqs = keys.get("freqs")
        if freqs is None:
            freqs = keys["base"] ** (np.arange(0, dims, 2) / dims)
        layout = "interleaved" if keys["traditional"] else "half"
        # DeepSeek V4.1 also turns its output back, as negative positions would.
        inv_freq = keys["scale"] / abs(np.array(freqs))
        calls.append(((x.shape[-1], dims, layout), inv_freq))
        return rope(x, dims, **keys)

    with mock.patch.object(mx.fast, "rope", record):
        model(mx.arange(5)[None])
    return calls


def agrees(spec, shape, inv_freq):
    return (spec.head_dim, spec.rotary_dim, spec.layout) == shape and np.allclose(
        np.array(frequencies(spec).inv_freq, float), inv_freq, rtol=1e-5, atol=0
    )


def mlx_lm_files():
    from tiny_lm import OWN_KEYS, SHARED, filled

    for model_type, module in mlx_lm_modules().items():
        keys = {"model_type": model_type} | OWN_KEYS.get(
            module.__name__.split(".")[-1], {}
        )
        keys = filled(module.ModelArgs, keys | MORE_KEYS.get(model_type, {}))
        if "text_config" in keys:
            # Less the position keys that are there for other types.
            foreign = re.compile("swa_|rotary|local_base")
            shared = {key: SHARED[key] for key in SHARED if not foreign.search(key)}
            keys["text_config"] = shared | (keys["text_config"] or {})
        yield keys


def mlx_vlm_files():
    """The types that neither of the other libraries knows, nor their text models."""
    from tiny_lm import filled
    from tiny_vlm import VISION, model_types

    def table(cls, keys):
        fields = {field.name: field.default for field in dataclasses.fields(cls)}
        if isinstance(fields.get("model_type"), str):
            keys = {"model_type": fields["model_type"]} | keys
        return filled(cls, {key: keys[key] for key in keys if key in fields})

    for model_type in sorted(set(model_types()) - mlx_lm_modules().keys()):
        try:
            module = importlib.import_module(f"mlx_vlm.models.{model_type}")
            keys = table(module.ModelConfig, {}) | {"model_type": model_type}
            if (
                getattr(module, "TextConfig", module.ModelConfig)
                is not module.ModelConfig
            ):
                keys["text_config"] = table(module.TextConfig, {})
            if hasattr(module, "VisionConfig"):
                keys["vision_config"] = table(module.VisionConfig, VISION)
        except (ImportError, AttributeError, TypeError):  # It is no model of its own.
            continue
        names = model_type, (keys.get("text_config") or keys).get("model_type")
        if not any(map(config_class, names)):
            yield keys


def judge(library, keys, scaling, folder):
    text = keys.get("text_config") or keys
    text.setdefault("max_position_embeddings", 64)
    if scaling and "rope_parameters" not in text:
        text["rope_scaling"] = scaling
    try:
        model, _ = build(library, keys)
        model = getattr(model, "language_model", model)
        if sum(w.size for _, w in tree_flatten(model.parameters())) > 1e9:
            return "cannot run", "its sizes have other names, so it is not tiny"
        calls = rotations_made(model)
    except Exception as error:  # noqa: BLE001
        return "cannot run", repr(error)[:150]
    (folder / "pyproject.toml").unlink(missing_ok=True)
    result = add_keys(folder, keys, "--library", library)
    if not calls:
        return "no call to compare", "refused" if result.exit_code else "read"
    if result.exit_code:
        return "refused", result.output.split(": ", 2)[-1][:300]
    specs = variants_in(folder).values()
    matches = np.array([[agrees(spec, *call) for spec in specs] for call in calls])
    is_right = matches.any(axis=0).all() and matches.any(axis=1).all()
    return ("right", "") if is_right else ("wrong", result.output)


@pytest.mark.parametrize("scaling", [None, YARN], ids=["plain", "yarn"])
@pytest.mark.parametrize(
    ("library", "files", "least"),
    [("mlx_lm", mlx_lm_files, 30), ("mlx_vlm", mlx_vlm_files, 5)],
)
def test_every_type_is_right_or_refused(
    library, files, least, scaling, tmp_path, monkeypatch
):
    pytest.importorskip(library)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "patching")
    outcomes = defaultdict(dict)
    for keys in files():
        outcome, detail = judge(library, keys, scaling, tmp_path)
        outcomes[outcome][keys["model_type"]] = detail
    print("\n", library, {outcome: len(types) for outcome, types in outcomes.items()})
    for outcome in outcomes.keys() - {"right"}:
        for model_type, detail in outcomes[outcome].items():
            print(f"  {outcome}: {model_type} {detail}")
    assert not outcomes["wrong"]
    assert len(outcomes["right"]) >= least
