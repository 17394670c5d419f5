"""ESM checkpoints store their frequencies, and ESM-2's are rounded to float16."""

from pathlib import Path

import mlx.core as mx
import numpy as np

from ropegen.config.spec import Spec
from ropegen.emit.frequencies import frequencies
from ropegen.errors import InputError

# Other models share the `esm` type, but not ESM-2's protein alphabet.
ESM2_VOCAB_SIZE = 33


def stored_frequencies(
    spec: Spec, vocab_size: int | None, folder: Path | None
) -> tuple[list[float] | None, str]:
    """The checkpoint's frequencies, None if they are the formula's; and a note."""
    formula = np.array([float(f) for f in frequencies(spec).inv_freq], np.float32)
    stored = _read_checkpoint(folder, spec.pairs) if folder else None
    if stored is not None:
        if np.allclose(stored, formula, rtol=1e-6, atol=0):
            return None, "the checkpoint's inv_freq follows the formula"
        return stored, "inv_freq is the checkpoint's own"
    check = "to read a checkpoint's own values, pass its folder of safetensors"
    if vocab_size == ESM2_VOCAB_SIZE:
        rounded = [float(f) for f in formula.astype(np.float16)]
        return rounded, f"inv_freq is rounded to float16, as ESM-2 stores it; {check}"
    return None, f"not ESM-2's vocabulary, so the frequencies are unrounded; {check}"


def _read_checkpoint(folder: Path, pairs: int) -> list[float] | None:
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
