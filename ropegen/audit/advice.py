"""The commands that an audit offers. Each works as it is typed."""

import itertools
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from ropegen.audit.correcting import is_better_unloaded, obstacles
from ropegen.audit.keys import Remedy
from ropegen.audit.verdicts import Audit
from ropegen.config.schema import spell
from ropegen.models.flags import Flags
from ropegen.models.source import Source
from ropegen.ports.libraries import RERANKER


def advice(audit: Audit, model: str) -> Iterator[str]:
    """Paragraphs, of which the indented ones are commands. `model` is as it was typed."""
    helped = []
    for remedy in audit.remedies.values():
        left = obstacles(remedy.after)
        yield from (f"ropegen leaves {f} as it is: {why}." for f, why in left.items())
        needs_modules = len(left) < len(remedy.after.faults)
        is_changed = needs_modules or remedy.keys_to_load != remedy.file
        if is_changed and not is_better_unloaded(remedy):
            helped.append(remedy)
    if not helped:
        return
    source, given = audit.source, audit.flags
    flags = as_words(given, "yarn", "max_len", "ignore", "follow")
    if not (given.ignore or given.follow):  # `run` has neither.
        yield "To correct the model as it loads, put `ropegen run` before your command:"
        yield command("ropegen", "run", *flags, *program(helped[0], source))
    if lasting := [gap for remedy in helped for gap in remedy.unsaved()]:
        yield from (f"No key in config.json can mend {gap}." for gap in lasting)
        return
    flags += as_words(given, "library")
    yield "To use it without ropegen, write a corrected copy:"
    yield command("ropegen", "audit", _argument(model), *flags, "--fix", _fixed(source))
    if not source.adapter:
        yield "Or, for an app that finds the model by itself, correct its config.json:"
        yield command("ropegen", "audit", _argument(model), *flags, "--in-place")


def program(remedy: Remedy, source: Source) -> list[str]:
    """A command that loads the model, with any adapter, through the remedy's port."""
    library, _, encoder = remedy.before.library.partition(":")
    model = source.hub_id or _folder(source)
    if encoder:
        kind = "reranker" if encoder.endswith(RERANKER) else "embedding"
        return [f"{library}.server", f"--{kind}-model", model]
    adapter = ["--adapter-path", _folder(source.adapter)] if source.adapter else []
    return [f"{library}.generate", "--model", model, *adapter, "--prompt", "Hello"]


def as_words(flags: Flags, *names: str) -> list[str]:
    """Those of the named flags that were given, as they are typed."""
    words = []
    for name in names:
        values = getattr(flags, name)
        for value in values if isinstance(values, tuple) else filter(None, [values]):
            words += [spell(name), str(value).removesuffix(".0")]
    return words


def command(*words: str) -> str:
    return f"    {shlex.join(words)}"


def _fixed(source: Source) -> str:
    """A name that `--fix` takes: a free one, outside the model's own folders."""
    parts = filter(None, (source, source.adapter))
    own, place = [part.files.resolve() for part in parts if part.files], Path()
    while any(map(place.resolve().is_relative_to, own)) and place.resolve().name:
        place /= ".."
    stem, numbers = source.name.split("/")[-1], itertools.chain(
        [""], itertools.count(2)
    )
    names = (place / f"{stem}-fixed{number}" for number in numbers)
    return _argument(next(name for name in names if not os.path.lexists(name)))


def _folder(source: Source) -> str:
    """A placeholder for a lone JSON file."""
    folder = source.files
    return _argument(folder) if folder else "FOLDER"


def _argument(path: str | os.PathLike[str]) -> str:
    """A name that starts with a dash would be taken for an option."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text
