"""Whatever one model type does in a way of its own. No other module tests for a type."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ropegen.config.scalings import LongRope
from ropegen.config.spec import POSITION_LIMIT, Spec
from ropegen.emit.frequencies import frequencies
from ropegen.errors import InputError
from ropegen.models.families import QWEN_VISION_TOWERS
from ropegen.models.request import WRITE_IT_YOURSELF, Request
from ropegen.models.rotation import Rotation

Keys = dict[str, Any]
Rotations = dict[str, Rotation]


class Quirks:
    """The three steps at which a model type can depart from the rest."""

    def file_keys(self, keys: Keys) -> Keys:
        """The file's keys, as other models would have written them."""
        return keys

    def rotations(self, rotations: Rotations, config: Any) -> Rotations:
        """The rotations, given the transformers configuration."""
        return rotations

    def spec_changes(self, spec: Spec, config: Any, request: Request) -> Keys:
        """Keys to set in a variant's table; None removes one."""
        return {}


def _listed(inv_freq: list[float]) -> Keys:
    return {"inv_freq": inv_freq, "base": None, "scaling": None}


class DeepseekV2(Quirks):
    def file_keys(self, keys: Keys) -> Keys:
        """Without MLA, as in DeepSeek-VL2-tiny, its attention is Llama's."""
        if keys.get("use_mla") is not False:
            return keys
        return keys | {"model_type": "llama"}


class DeepseekV4(Quirks):
    def rotations(self, rotations: Rotations, config: Any) -> Rotations:
        """Its two rotations are not named for layer types, and each sizes its slice."""

        def sliced(rotation: Rotation) -> Rotation:
            fraction = rotation.parameters.get("partial_rotary_factor") or 1
            width = int(config.head_dim * fraction)
            return replace(rotation, head_dim=width, rotary_dim=width, is_used=True)

        return {name: sliced(rotation) for name, rotation in rotations.items()}


class Esm(Quirks):
    """Checkpoints store their frequencies, and ESM-2's are rounded to float16."""

    # Other models share the type, but not ESM-2's protein alphabet.
    ESM2_VOCAB_SIZE = 33

    def rotations(self, rotations: Rotations, config: Any) -> Rotations:
        unscaled = {"rope_theta": config.rope_theta}
        return {"": replace(rotations[""], parameters=unscaled)}

    def spec_changes(self, spec: Spec, config: Any, request: Request) -> Keys:
        if request.flags.base or spec.scaling:
            return {}
        formula = np.array([float(f) for f in frequencies(spec).inv_freq], np.float32)
        stored = self._stored(request.folder, spec.pairs) if request.folder else None
        check = "to read a checkpoint's own values, pass its folder of safetensors"
        if stored and np.allclose(stored, formula, rtol=1e-6, atol=0):
            request.note("the checkpoint's inv_freq follows the formula")
            return {}
        if stored:
            request.note("inv_freq is the checkpoint's own")
            return _listed(stored)
        if config.vocab_size == self.ESM2_VOCAB_SIZE:
            request.note(f"inv_freq is rounded to float16, as ESM-2 stores it; {check}")
            return _listed([float(f) for f in formula.astype(np.float16)])
        request.note(
            f"not ESM-2's vocabulary, so the frequencies are unrounded; {check}"
        )
        return {}

    @staticmethod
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


class MinimaxM3(Quirks):
    """transformers saves `rotary_dim` as 64 whatever the width, and never reads it."""

    def file_keys(self, keys: Keys) -> Keys:
        return {k: v for k, v in keys.items() if (k, v) != ("rotary_dim", 64)}

    def spec_changes(self, spec: Spec, config: Any, request: Request) -> Keys:
        if spec.rotary_dim == spec.head_dim != 64 and not request.flags.rotary_dim:
            request.note(
                "a rotary_dim of 64 is only this type's default, which its code does "
                "not read; to follow it, pass --rotary-dim 64"
            )
        return {}


class ModernBert(Quirks):
    def file_keys(self, keys: Keys) -> Keys:
        """Its files say "absolute", a leftover from BERT that its code never reads."""
        return keys | {"position_embedding_type": None}


class Molmo2(Quirks):
    def rotations(self, rotations: Rotations, config: Any) -> Rotations:
        """It scales the layers that it lists, and no others."""
        scaled = rotations[""]
        kept = ("rope_theta", "partial_rotary_factor")
        unscaled = {key: scaled.parameters.get(key) for key in kept}
        layers = set(range(config.num_hidden_layers))
        listed = set(config.rope_scaling_layers)
        return {
            "scaled": replace(scaled, is_used=bool(layers & listed)),
            "unscaled": replace(
                scaled, parameters=unscaled, is_used=bool(layers - listed)
            ),
        }


class TurnsBackwards(Quirks):
    def spec_changes(self, spec: Spec, config: Any, request: Request) -> Keys:
        forwards = frequencies(spec)
        if spec.position_limit < POSITION_LIMIT:
            raise request.refusal(
                "rope_type: this model turns its pairs backwards, and no variant does "
                f"that with a scaling that depends on the length; {WRITE_IT_YOURSELF}"
            )
        request.note("this model turns its pairs backwards: inv_freq is negative")
        factor = float(forwards.attention_factor)
        return _listed([-float(f) for f in forwards.inv_freq]) | {
            "attention_factor": None if factor == 1 else factor
        }


class NomicBert(Quirks):
    def file_keys(self, keys: Keys) -> Keys:
        """Its own code takes `rotary_scaling_factor` as dynamic scaling."""
        factor = keys.get("rotary_scaling_factor")
        if not factor or keys.get("rope_scaling"):
            return keys
        scaling = {
            "rope_type": "dynamic",
            "factor": factor,
            "original_max_position_embeddings": keys.get("max_trained_positions", 2048),
        }
        return keys | {"rotary_scaling_factor": None, "rope_scaling": scaling}


class Olmo3(Quirks):
    def file_keys(self, keys: Keys) -> Keys:
        """`rope_theta` is for all layers; transformers keeps it from the sliding ones."""
        if keys.get("rope_parameters") or not keys.get("rope_theta"):
            return keys
        tables = {
            layer_type: {"rope_theta": keys["rope_theta"]}
            for layer_type in ("full_attention", "sliding_attention")
        }
        return keys | {"rope_parameters": tables}


class PhiMoe(Quirks):
    def spec_changes(self, spec: Spec, config: Any, request: Request) -> Keys:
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


class Step3p5(Quirks):
    def file_keys(self, keys: Keys) -> Keys:
        """transformers scales the full-attention layers alone, without reading this key."""
        if keys.get("yarn_only_types") == ["full_attention"]:
            return keys | {"yarn_only_types": None}
        return keys


class VisionTower(Quirks):
    """transformers calls its RoPE "axial". Half of the pairs turn by row, half by column."""

    # Patches along one side. Larger images work too.
    MAX_LEN = 1024

    def file_keys(self, keys: Keys) -> Keys:
        table = keys.get("rope_parameters")
        if isinstance(table, dict) and table.get("rope_type") == "axial":
            return keys | {"rope_parameters": table | {"rope_type": "default"}}
        return keys

    def rotations(self, rotations: Rotations, config: Any) -> Rotations:
        rotation = replace(rotations[""], context=self.MAX_LEN)
        if rotation.parameters["rope_type"] == "axial":
            rotation = rotation.with_parameters(rope_type="default")
        return {"": rotation}


class PixtralVision(VisionTower):
    def file_keys(self, keys: Keys) -> Keys:
        """Whole models use this type too, and it does not say how their text rotates."""
        if "vision_config" in keys or (
            "vocab_size" in keys and "patch_size" not in keys
        ):
            return keys | {"model_type": None}
        return super().file_keys(keys)

    def spec_changes(self, spec: Spec, config: Any, request: Request) -> Keys:
        """One ladder is dealt out: rows take its even rungs, and columns its odd ones."""
        if spec.scaling:
            raise request.refusal(
                f"rope_type: Pixtral's tower takes no scaling; {WRITE_IT_YOURSELF}"
            )
        ladder = [float(f) for f in frequencies(spec).inv_freq]
        rows, columns = ladder[::2], ladder[1::2]
        return _listed(rows + columns) | {"sections": [len(rows), len(columns)]}


class QwenVision(VisionTower):
    def spec_changes(self, spec: Spec, config: Any, request: Request) -> Keys:
        return {"axes_dims": [spec.rotary_dim // 2] * 2}


class Qwen2Vision(QwenVision):
    def file_keys(self, keys: Keys) -> Keys:
        """Its `hidden_size` is that of its output, and `embed_dim` its own."""
        return super().file_keys(keys) | {"hidden_size": keys.get("embed_dim", 1280)}


_QUIRKS: dict[str, Quirks] = {
    **dict.fromkeys(QWEN_VISION_TOWERS.split(), QwenVision()),
    "deepseek_v2": DeepseekV2(),
    "deepseek_v4": DeepseekV4(),
    "esm": Esm(),
    "minimax_m3_vl_text": MinimaxM3(),
    "modernbert": ModernBert(),
    "modernbert-decoder": ModernBert(),
    "molmo2_text": Molmo2(),
    "nanochat": TurnsBackwards(),
    "nomic_bert": NomicBert(),
    "olmo3": Olmo3(),
    "phimoe": PhiMoe(),
    "pixtral": PixtralVision(),
    "qwen2_vl_vision": Qwen2Vision(),
    "step3p5": Step3p5(),
    "talkie": TurnsBackwards(),
}


def quirks_of(model_type: object) -> Quirks:
    return _QUIRKS.get(str(model_type), Quirks())
