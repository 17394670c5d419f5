"""Reads the configuration of one of diffusers' transformers, without diffusers.

Each pairs neighbouring columns, and gives each position axis a ladder of its own.
`pytest -m sweep` checks every entry against diffusers' attention layers.
"""

import reprlib
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from ropegen.config.spec import Width
from ropegen.models.families import Family
from ropegen.models.normalising import config_class
from ropegen.models.parts import Part
from ropegen.models.request import Request
from ropegen.models.rotation import Count, Model, Rotation

LIBRARY = "diffusers"
AxesDims = Annotated[tuple[Width, ...], Field(min_length=1, max_length=8)]
Lengths = Annotated[tuple[Count, ...], Field(min_length=1)]


@dataclass(frozen=True)
class Transformer:
    """A class's defaults, and the keys that replace them."""

    # Without a key, height and width take about a third each, and time the rest.
    axes_key: str | None
    axes_dims: tuple[int, ...] = ()
    base: float = 10000.0
    reads_rope_theta: bool = False
    # The model's own tables' length, if it has any.
    max_len: int = 512
    max_len_key: str | None = None
    # Position keys that leave the frequencies as they are.
    harmless_keys: tuple[str, ...] = ()


TRANSFORMERS = {
    "FluxTransformer2DModel": Transformer("axes_dims_rope", (16, 56, 56)),
    "Flux2Transformer2DModel": Transformer(
        "axes_dims_rope", (32, 32, 32, 32), base=2000.0, reads_rope_theta=True
    ),
    "HunyuanVideoTransformer3DModel": Transformer(
        "rope_axes_dim", (16, 56, 56), base=256.0, reads_rope_theta=True
    ),
    "QwenImageTransformer2DModel": Transformer(
        "axes_dims_rope",
        (16, 56, 56),
        max_len=4096,
        harmless_keys=("use_layer3d_rope",),
    ),
    "WanTransformer3DModel": Transformer(
        None,
        max_len=1024,
        max_len_key="rope_max_seq_len",
        harmless_keys=("pos_embed_seq_len",),
    ),
    "ZImageTransformer2DModel": Transformer(
        "axes_dims",
        (32, 48, 48),
        base=256.0,
        reads_rope_theta=True,
        max_len=1024,
        max_len_key="axes_lens",
    ),
}


def is_diffusers(keys: dict[str, Any], request: Request) -> bool:
    return request.flags.model_type in TRANSFORMERS or (
        "_class_name" in keys and config_class(keys.get("model_type")) is None
    )


def read_model(part: Part, request: Request) -> Model:
    if request.flags.part is not None:
        raise request.refusal("--part: diffusers gives each part a folder; pass that")
    name = request.flags.model_type or part.keys["_class_name"]
    transformer = TRANSFORMERS.get(str(name))
    if transformer is None:
        raise request.refusal(
            f"_class_name: ropegen does not know how {reprlib.repr(name)} rotates; pass "
            f"the folder of a pipeline's transformer, or --model-type with a class that "
            f"rotates the same way ({', '.join(TRANSFORMERS)}); else write the "
            "variant's table yourself, with axes_dims"
        )

    def value(key: str | None, default: Any, annotation: Any) -> Any:
        if key is None or part.keys.get(key) is None:
            return default
        return request.checked(key, part.keys[key], annotation)

    head_dim = request.flags.head_dim or value("attention_head_dim", None, Width)
    if transformer.axes_key:
        axes_dims = value(transformer.axes_key, transformer.axes_dims, AxesDims)
    else:
        head_dim = head_dim or 128
        spatial = 2 * (head_dim // 6)
        axes_dims = (head_dim - 2 * spatial, spatial, spatial)
    lengths = value(transformer.max_len_key, transformer.max_len, Count | Lengths)
    # Like any other key for the base, rope_theta is checked, and followed, afterwards.
    stated_base = part.keys.get("rope_theta") if transformer.reads_rope_theta else None
    rotation = Rotation(
        head_dim or sum(axes_dims),
        "interleaved",
        {"rope_theta": stated_base or transformer.base},
        context=lengths if isinstance(lengths, int) else max(lengths),
        axes_dims=axes_dims,
    )
    read = (transformer.axes_key, transformer.max_len_key, *transformer.harmless_keys)
    return Model({"": rotation}, Family(), LIBRARY, frozenset(filter(None, read)))
