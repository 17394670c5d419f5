"""Works out the correction for a model that a program is loading."""

from collections.abc import Iterator
from dataclasses import replace

from ropegen.audit.correcting import Correction, is_better_unloaded
from ropegen.audit.keys import Remedy, find_remedy
from ropegen.audit.report import offering_only
from ropegen.errors import InputError
from ropegen.models.checkpoint import YARN_ORIGINS, NoRope, read_checkpoint
from ropegen.models.flags import Flags
from ropegen.models.keys.paths import Keys, dotted, walk
from ropegen.models.keys.spellings import ROPE_WORD, SCALING_KIND
from ropegen.models.source import Source
from ropegen.running.session import remarks, session

# The value that a key of the program's sets, at any depth.
SUBJECTS = {
    "rope_theta": "base",
    "partial_rotary_factor": "rotary_dim",
    "rope_scaling": "scaling",
    **dict.fromkeys(SCALING_KIND, "scaling"),
}


def plan(port: str, source: Source, chosen: Keys) -> Correction | None:
    """`chosen` has the keys that the program sets itself. None for a model with no RoPE."""
    source = replace(source, keys=source.keys | chosen)
    flags = Flags.checked(library=port, yarn=session.yarn, max_len=session.max_len)
    try:
        remedy, flags = _extended_if_possible(source, flags)
        if overruled := tuple(_overruling_keys(remedy, chosen)):
            flags = flags.model_copy(update={"ignore": overruled})
            remedy = _remedy(source, flags)
    except NoRope:
        return None
    except InputError as error:
        raise ValueError(_for_run(error)) from None
    if not remedy.after.port:
        raise ValueError(f"whatever its position keys, {remedy.after.failure}")
    for key, value in chosen.items():
        is_extended = remedy.checkpoint.yarn and SUBJECTS.get(key) == "scaling"
        may_be_respelt = isinstance(value, dict) or is_extended
        if remedy.keys_to_load[key] != value and not may_be_respelt:
            raise ValueError(f"the program sets {key} itself")
    correction = Correction(remedy, flags.max_len is not None)
    if is_better_unloaded(remedy):
        raise ValueError("; ".join(correction.caveats()))
    return correction


def _remedy(source: Source, flags: Flags) -> Remedy:
    return find_remedy(read_checkpoint(source, flags), flags)


def _extended_if_possible(source: Source, flags: Flags) -> tuple[Remedy, Flags]:
    """A model that `--yarn` cannot extend still gets its own rotation."""
    try:
        return _remedy(source, flags), flags
    except InputError as refusal:
        if not flags.yarn:
            raise
        flags = flags.model_copy(update={"yarn": None})
        remedy = _remedy(source, flags)
        remarks.get().append(f"did not extend it: {_for_run(refusal)}")
        return remedy, flags


def _for_run(error: InputError) -> str:
    return offering_only(("--yarn", "--max-len"), error.message)


def _overruling_keys(remedy: Remedy, chosen: Keys) -> Iterator[str]:
    """The file's keys that would change a value which the program has set."""
    paths = (path for path, _ in walk(chosen) if any(map(_names_rope, path)))
    subjects = {SUBJECTS.get(path[-1]) for path in paths}
    before, groups = remedy.before, remedy.checkpoint.groups.values()
    origins = [(name, origin) for g in groups for name, origin in g.origins.items()]
    if before.port:
        faults = [fault for fault in before.faults if fault.group]
        origins = [(f.subject(d), f.origin(d)) for f in faults for d in f.differences]
    keys = {
        o.key for name, o in origins if name in subjects and o.key not in YARN_ORIGINS
    }
    for path, value in walk(remedy.file):
        if dotted(path) not in keys or path[0] in chosen:
            continue
        if isinstance(value, dict) and "rope_parameters" in path:
            # It holds the base too, so only its scaling goes.
            yield from (
                f".{dotted(path)}.{key}" for key in SCALING_KIND if key in value
            )
        else:
            yield f".{dotted(path)}"


def _names_rope(key: object) -> bool:
    return bool(ROPE_WORD.search(str(key)))
