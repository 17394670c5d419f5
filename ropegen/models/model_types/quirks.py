"""What single model types do in ways of their own. Their records name these steps."""

import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import mlx.core as mx
import numpy as np
from pydantic import Field

from ropegen.config.scalings import LongRope
from ropegen.config.schema import Positive, Real
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.emit.frequencies import frequencies
from ropegen.errors import InputError
from ropegen.models.keys.paths import Keys
from ropegen.models.layers import MAX_LAYERS, SLIDING, LayerRope
from ropegen.models.request import WRITE_IT_YOURSELF, Request

# Other models share ESM's type, but not ESM-2's protein alphabet.
ESM2_VOCAB_SIZE = 33


def is_sliding_or_dense(layer_types: list[str], index: int, config: Any) -> bool:
    is_dense = config.mlp_layer_types[index] == "dense"
    is_forced = is_dense and config.prefix_dense_sliding_window_pattern == 1
    return bool(is_forced or layer_types[index] == SLIDING)


def is_sliding_or_none_is(layer_types: list[str], index: int, config: Any) -> bool:
    return config.sliding_window is None or layer_types[index] == SLIDING


def layers_from_letters(keys: Keys) -> Keys:
    """EXAONE 4's pattern is letters such as LLLG, or null. transformers takes a number."""
    pattern, depth = keys.get("sliding_window_pattern", 4), keys.get(
        "num_hidden_layers"
    )
    if keys.get("sliding_window", 1) is None:
        pattern = "G"
    elif pattern is None:
        pattern = "L"
    is_counted = isinstance(depth, int | float) and 0 < depth <= MAX_LAYERS
    if keys.get("layer_types") or not (
        is_counted and re.fullmatch("[LG]+", str(pattern))
    ):
        return keys
    letters = itertools.islice(itertools.cycle(pattern), int(depth or 0))
    types = [SLIDING if letter == "L" else "full_attention" for letter in letters]
    return keys | {"layer_types": types}


def llama_without_mla(keys: Keys) -> Keys:
    """As in DeepSeek-VL2-tiny."""
    return keys | {"model_type": "llama"} if keys.get("use_mla") is False else keys


def tower_or_unknown(keys: Keys) -> Keys:
    """Whole models use Pixtral's type too, and it does not say how their text rotates."""
    has_text = "vocab_size" in keys and "patch_size" not in keys
    return keys | {"model_type": None} if has_text or "vision_config" in keys else keys


def width_is_embed_dim(keys: Keys) -> Keys:
    """The `hidden_size` of Qwen2-VL's tower is that of its output."""
    return keys | {"hidden_size": keys.get("embed_dim", 1280)}


def sizes_its_slice(layer: LayerRope, config: Any, keys: Keys) -> LayerRope:
    share = config.rope_parameters[layer.table].get("partial_rotary_factor") or 1
    return replace(layer, head_dim=int(config.head_dim * share))


def scales_listed_layers(layer: LayerRope, config: Any, keys: Keys) -> LayerRope:
    if layer.index in config.rope_scaling_layers:
        return replace(layer, layer_type="scaled")
    return replace(layer, layer_type="unscaled", scaling={})


def one_base_for_all_layers(layer: LayerRope, config: Any, keys: Keys) -> LayerRope:
    """OLMo 3 was trained so, but transformers keeps `rope_theta` from the sliding ones."""
    if keys.get("rope_parameters") or not keys.get("rope_theta"):
        return layer
    return replace(layer, base=keys["rope_theta"])


def _ladder(spec: Spec) -> list[float]:
    return [float(frequency) for frequency in frequencies(spec).inv_freq]


def _listed(inv_freq: list[float]) -> Keys:
    return {"inv_freq": inv_freq, "base": None, "scaling": None}


def static_ntk(spec: Spec, layer: LayerRope, request: Request) -> Keys:
    """GTE's code slows each pair, the last by the whole factor, at every length."""
    if layer.kind != "ntk":
        return {}
    factor = request.checked("factor", layer.scaling.get("factor"), Positive)
    limits = Annotated[Real, Field(ge=0, le=100)] | None
    bend = request.checked("mixed_b", layer.scaling.get("mixed_b"), limits)
    shares = (np.arange(1, spec.pairs + 1) / spec.pairs) ** (
        1 if bend is None else bend
    )
    return _listed((_ladder(spec) / max(factor, 1) ** shares).tolist())


def turns_backwards(spec: Spec, layer: LayerRope, request: Request) -> Keys:
    if layer.ladder:  # A port was measured, so these are its own frequencies.
        return {}
    if spec.position_limit < POSITION_LIMIT:
        raise request.refusal(
            "rope_type: this model turns its pairs backwards, and no variant does "
            f"that with a scaling that depends on the length; {WRITE_IT_YOURSELF}"
        )
    request.note("this model turns its pairs backwards: inv_freq is negative")
    factor = float(frequencies(spec).attention_factor)
    magnitude = {"attention_factor": None if factor == 1 else factor}
    return _listed([-frequency for frequency in _ladder(spec)]) | magnitude


def longrope_alone(spec: Spec, layer: LayerRope, request: Request) -> Keys:
    if spec.scaling and not isinstance(spec.scaling, LongRope):
        raise request.refusal(
            f"rope_type: phimoe takes longrope alone; {WRITE_IT_YOURSELF}"
        )
    if spec.scaling and spec.position_limit > spec.max_len:
        request.note(
            "transformers runs PhiMoE with short_factor at every length, and this "
            "variant follows long_factor"
        )
    return {}


def halves_as_axes(spec: Spec, layer: LayerRope, request: Request) -> Keys:
    """Half of the pairs turn by row, and half by column."""
    return {"axes_dims": [spec.rotary_dim // 2] * 2}


def deals_out_one_ladder(spec: Spec, layer: LayerRope, request: Request) -> Keys:
    """In Pixtral's tower, rows take the even rungs, and columns the odd ones."""
    if spec.scaling:
        raise request.refusal(
            f"rope_type: Pixtral's tower takes no scaling; {WRITE_IT_YOURSELF}"
        )
    rows, columns = _ladder(spec)[::2], _ladder(spec)[1::2]
    return _listed(rows + columns) | {"sections": [len(rows), len(columns)]}


def stored_frequencies(spec: Spec, layer: LayerRope, request: Request) -> Keys:
    """ESM's checkpoints store their frequencies, and ESM-2's are rounded to float16."""
    if request.flags.base or spec.scaling:
        return {}
    formula, folder = np.array(_ladder(spec), np.float32), request.source.folder
    stored = _stored(folder, spec.pairs) if folder else None
    check = "to read a checkpoint's own values, pass its folder of safetensors"
    if stored and np.allclose(stored, formula, rtol=1e-6, atol=0):
        request.note("the checkpoint's inv_freq follows the formula")
        return {}
    if stored:
        request.note("inv_freq is the checkpoint's own")
        return _listed(stored)
    if request.source.keys.get("vocab_size") == ESM2_VOCAB_SIZE:
        request.note(f"inv_freq is rounded to float16, as ESM-2 stores it; {check}")
        return _listed(formula.astype(np.float16).tolist())
    request.note(f"not ESM-2's vocabulary, so the frequencies are unrounded; {check}")
    return {}


def _stored(folder: Path, pairs: int) -> list[float] | None:
    found = set()
    for path in sorted(folder.glob("*.safetensors")):
        try:
            # Lazy: only the arrays that are used are read.
            weights = mx.load(str(path))
            assert isinstance(weights, dict)
            found |= {
                tuple(map(float, np.array(array.astype(mx.float32)).ravel()))
                for key, array in weights.items()
                if key.endswith(".inv_freq")
            }
        except (RuntimeError, ValueError):
            raise InputError(
                f"{path}: not a readable safetensors file; download it again"
            ) from None
    if len(found) > 1 or any(len(values) != pairs for values in found):
        raise InputError(
            f"{folder}: inv_freq: the weights do not hold one set of {pairs} "
            "frequencies; keep only this model's safetensors in the folder"
        )
    return list(found.pop()) if found else None
