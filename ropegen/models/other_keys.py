"""Accounts for the position keys that state no part of a rotation that we know."""

from ropegen.models import position_keys as names
from ropegen.models.request import WRITE_IT_YOURSELF, Request
from ropegen.models.rotation import Model
from ropegen.models.stated import Entry


def account_for(entry: Entry, model: Model, request: Request) -> None:
    """Pass a key that the model's code reads or that changes nothing; refuse the rest."""
    key, value = entry.key, entry.value
    if key in names.EMBEDDING_KIND:
        has_rope = bool(names.ROPE_WORD.search(str(value)))
    elif key in names.TURNS_ROPE_ON + names.TURNS_ROPE_OFF and value in (True, False):
        has_rope = value == (key in names.TURNS_ROPE_ON)
    else:
        has_rope = None
    has_axes = request.flags.text_only or model.family.axes
    if has_rope is False:
        raise request.refusal(
            f"{entry}, so this model has no RoPE and there is no variant to add; "
            f"if its code does not read that key, pass --ignore {key}"
        )
    if has_rope or entry.path in model.keys_read or _is_neutral(entry):
        return
    if key in names.BESIDE_THE_ROTATION:
        if remark := names.BESIDE_THE_ROTATION[key]:
            request.note(f"{entry.path} {remark}")
    elif key == "rope_ratio" and request.flags.base:
        # ChatGLM's: it has scaled the base in some releases, and positions in others.
        request.note(f"--base replaces {entry.path}")
    elif not (key in names.HAS_AXES and has_axes):
        raise request.refusal(
            f"{entry}, and ropegen does not know what that does to positions; if the "
            f"model's code shows that it leaves the rotation alone, pass --ignore {key}; "
            f"else {WRITE_IT_YOURSELF}"
        )


def _is_neutral(entry: Entry) -> bool:
    key, value = entry.key, entry.value
    if value is False:
        return bool(names.ADDITION_WORD.search(key) or not names.ROPE_WORD.search(key))
    if value == 1 and value is not True:
        return key.endswith(("factor", "ratio", "scale"))
    return value in ([], {}, "default")
