"""The sizes that a file states: of the heads, the context and the stack of layers."""

from ropegen.models.keys.entries import Entry
from ropegen.models.keys.parts import Part
from ropegen.models.keys.paths import dotted, walk
from ropegen.models.keys.spellings import CONTEXT, SIZES
from ropegen.models.keys.transformers_config import declared_keys
from ropegen.models.layers import Count, LayerCount, Origin
from ropegen.models.request import Request


def size_entries(part: Part) -> dict[str, Entry]:
    """By standard name. Another spelling counts where the file lacks that name."""
    declared = declared_keys(part.model_type)
    sizes = {}
    for size, aliases in SIZES.items():
        if size == "head_dim" and declared and not part.is_stand_in:
            # Without this key a model has a width of its own, so an alias would change it.
            aliases = tuple(key for key in aliases if key in part.record.reads)
        # A type that declares an alias gives it its own meaning.
        for key in [size, *(alias for alias in aliases if alias not in declared)]:
            if part.keys.get(key) is not None and size not in sizes:
                sizes[size] = Entry((*part.path, key), part.keys[key])
    if not (part.is_text_model and part.wrapper):
        return sizes
    outer = size_entries(part.wrapper)
    # Without heads beside it, a wrapper's hidden_size is that of its projector.
    shared = list(outer) if "num_attention_heads" in outer else [CONTEXT]
    return {size: outer[size] for size in shared if size in outer} | sizes


def stated_size(part: Part, size: str, request: Request) -> int | None:
    if entry := size_entries(part).get(size):
        limits = LayerCount if size == "num_hidden_layers" else Count
        return int(request.checked(dotted(entry.path), entry.value, limits))
    return None


def stated_head_dim(part: Part, request: Request) -> int | None:
    head_dim, width, heads = (
        stated_size(part, size, request)
        for size in ("head_dim", "hidden_size", "num_attention_heads")
    )
    return head_dim or (width and heads and width // heads)


def head_origin(part: Part, head_dim: int) -> Origin | None:
    """The keys that give heads of this width, if the file has any."""
    names = ("head_dim", *SIZES["head_dim"])
    for path, value in walk(part.keys):
        is_own = len(path) == 1 or path[0] == "per_layer_config"
        if is_own and value == head_dim and path[-1].endswith(names):
            return Origin(dotted(part.path + path), value)
    width, heads = (
        next((key for key in (size, *SIZES[size]) if part.keys.get(key)), None)
        for size in ("hidden_size", "num_attention_heads")
    )
    if width and heads and part.keys[width] == part.keys[heads] * head_dim:
        return Origin(f"{dotted((*part.path, width))} / {heads}", head_dim)
    return None
