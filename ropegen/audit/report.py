"""An audit as text: what is wrong, and how bad it is."""

import itertools
import re
import textwrap
from collections.abc import Iterator

from ropegen.audit import verdicts
from ropegen.audit.advice import advice
from ropegen.audit.findings import Fault, name_layers
from ropegen.audit.keys import Remedy
from ropegen.audit.verdicts import Audit
from ropegen.config.scalings import Dynamic
from ropegen.ports.libraries import title

HEADLINES = {
    verdicts.AGREES: "OK in {}: every layer of the text model encodes the positions of "
    "words (RoPE) as the checkpoint says.",
    verdicts.DIFFERS: "WRONG in {}: the model loads without an error, but does not encode "
    "the positions of words (RoPE) as its checkpoint says.",
    verdicts.CANNOT_LOAD: "FAILS in {}: the model does not load, because of how "
    "config.json states its encoding of the positions of words (RoPE).",
    verdicts.NOT_COMPARED: "UNKNOWN in {}: not every layer could be compared.",
}
FLAGS = ("--library", "--yarn", "--max-len", "--ignore", "--follow")
_wrapper = textwrap.TextWrapper(88, break_long_words=False, break_on_hyphens=False)


def report(audit: Audit, model: str) -> str:
    """`model` is as it was typed, for the commands that the text offers."""
    paragraphs: list[str] = []
    # Ports that do the same thing share their paragraphs.
    for _, alike in itertools.groupby(audit.remedies.values(), verdicts.port_json):
        remedies = list(alike)
        libraries = (remedy.before.library for remedy in remedies)
        ports = " and ".join(f"{title(x)} {verdicts.version(x)}" for x in libraries)
        paragraphs += [HEADLINES[verdicts.verdict(remedies[0])].format(ports)]
        paragraphs += _details(remedies[0])
    if any(r.checkpoint.library != "transformers" for r in audit.remedies.values()):
        paragraphs.append(
            "Note: transformers does not know this model type, so only the values that "
            "config.json states could be checked."
        )
    for heading, sentences in [
        ("Not compared", audit.passed_over.values()),
        ("Note", audit.notes),
    ]:
        paragraphs += [f"{heading}: {offering_only(FLAGS, x)}." for x in sentences]
    paragraphs += dict.fromkeys(advice(audit, model))
    return "\n\n".join(p if p.startswith(" ") else _wrapper.fill(p) for p in paragraphs)


def offering_only(flags: tuple[str, ...], message: str) -> str:
    """A message of the reading, less the clauses that offer other flags of `add`."""
    first, *clauses = message.split("; ")
    usable = (c for c in clauses if set(re.findall(r"--[a-z-]+", c)).issubset(flags))
    return "; ".join([first, *usable])


def _details(remedy: Remedy) -> Iterator[str]:
    finding = remedy.before
    if not finding.port:
        yield finding.failure
    if not remedy.after.port:
        yield f"Even with those keys mended, {remedy.after.failure}"
    for fault in finding.faults:
        indices = {layer.index for layer in fault.layers if layer.index is not None}
        sentences = [
            f"In {name_layers(indices) if indices else 'every layer'}, the {d.what} is "
            f"{d.port} and should be {d.checkpoint}"
            + (f" (from {fault.origin(d)})." if fault.group else ".")
            for d in fault.differences
        ]
        yield textwrap.indent("\n".join(sentences), "    ")
        yield _harm(fault)
    yield from (f"Not compared: {gap}." for gap in finding.gaps)
    yield from (f"Note: {note}." for note in verdicts.port_notes(remedy))


def _harm(fault: Fault) -> str:
    if not (errors := verdicts.angle_errors(fault)):
        return "This changes what the model attends to, in texts of every length."
    scaling = fault.group and fault.group.spec.scaling
    subjects = {difference.what for difference in fault.differences}
    if isinstance(scaling, Dynamic) and subjects == {"scaling"}:
        trained = scaling.original_max_position_embeddings
        return f"This scaling is what lets the model read more than {trained:,} tokens."
    text = (
        "The model tells how far apart two tokens are from {pairs} angles. Across its "
        "context of {context:,} tokens, they are off by up to "
        "{largest_error_in_turns:,.2f} full turns"
    )
    if errors["pairs_off_by_a_quarter_turn"]:
        text += (
            ". {pairs_off_by_a_quarter_turn} of them are off by more than a quarter turn, "
            "the first after {first_quarter_turn_at:,} tokens. Short prompts may look "
            "fine, but expect the output to get worse as the text gets longer"
        )
    return text.format(**errors) + "."
