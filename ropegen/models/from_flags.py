"""Reads a model whose code we do not have. Flags must say what its file does not."""

import reprlib

from ropegen.config.schema import spell
from ropegen.models.families import Family
from ropegen.models.parts import Part
from ropegen.models.request import Request
from ropegen.models.rotation import Count, Model, Rotation
from ropegen.models.stated import Stated


def read_model(part: Part, stated: Stated, request: Request, why: str) -> Model:
    """`why` says what kept mlx-lm from showing how it rotates."""
    flags = request.flags
    head_dim = flags.head_dim or stated_head_dim(stated, request)
    context = stated_context(stated, request)
    needed = [] if stated.layout else ["layout"]
    # A file that is silent on its base leaves more to the code than that.
    if not (head_dim and stated.has_base):
        needed += ["head_dim", "rotary_dim", "base"]
    if context is None:
        needed.append("max_len")
    if missing := [key for key in needed if getattr(flags, key) is None]:
        problem = (
            "is missing"
            if part.model_type is None
            else f"ropegen does not know how {reprlib.repr(part.model_type)} rotates ({why})"
        )
        wanted = " ".join(
            f"{spell(key)} {'half|interleaved' if key == 'layout' else 'N'}"
            for key in missing
        )
        raise request.refusal(
            f"model_type: {problem}; see the model's code and pass {wanted}, "
            "or pass --model-type with a known type that rotates the same way"
        )
    assert head_dim
    # What the file states is followed afterwards, as it is for every model.
    tables = {table.key: table.value for table in stated.layer_tables} or {"": {}}
    rotations = {
        name: Rotation(head_dim, "half", table, context)
        for name, table in tables.items()
    }
    return Model(rotations, Family())


def stated_head_dim(stated: Stated, request: Request) -> int | None:
    if stated.rotated_slice:
        return int(stated.rotated_slice.value)
    head_dim, size, heads = (
        request.checked(key, stated.sizes.get(key), Count | None)
        for key in ("head_dim", "hidden_size", "num_attention_heads")
    )
    return head_dim or (size // heads if size and heads else None)


def stated_context(stated: Stated, request: Request) -> int | None:
    key = "max_position_embeddings"
    context: int | None = request.checked(key, stated.sizes.get(key), Count | None)
    return context
