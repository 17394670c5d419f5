"""The audit of one checkpoint in each port: its verdicts, exit status and JSON."""

import importlib.metadata
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ropegen.audit.findings import Fault, longrope_note
from ropegen.audit.keys import Remedy, find_remedy
from ropegen.errors import InputError
from ropegen.models.checkpoint import read_checkpoint
from ropegen.models.flags import Flags
from ropegen.models.keys.paths import Keys
from ropegen.models.source import Source, as_source
from ropegen.ports.comparing import inv_freq
from ropegen.ports.libraries import LIBRARIES, UnknownType, port_for, title

AGREES = "agrees"
DIFFERS = "differs"
CANNOT_LOAD = "cannot load"
NOT_COMPARED = "not compared"
QUARTER_TURN = math.pi / 2


@dataclass
class Audit:
    source: Source
    flags: Flags
    remedies: dict[str, Remedy] = field(default_factory=dict)
    # Library -> why no program could use it for this model, whatever the position keys.
    passed_over: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: str | Keys, flags: Flags) -> "Audit":
        """In `flags.library`, or else in both. Raises InputError."""
        audit = cls(as_source(model), flags)
        refusals = []
        for library in [flags.library] if flags.library else LIBRARIES:
            try:
                audit._add(library)
            except UnknownType as reason:
                audit.passed_over[library] = str(reason)
            except InputError as refusal:
                audit.passed_over[library] = refusal.message
                refusals.append(refusal)
        if refusals and not audit.remedies:
            raise refusals[0]
        if not audit.remedies:  # A fault of the file says more than a lack of ports.
            read_checkpoint(audit.source, flags)
        return audit

    def _add(self, library: str) -> None:
        """Each port has a reading of its own, which no other port bears on."""
        flags = self.flags_for(port_for(library, self.source.keys))
        remedy = find_remedy(read_checkpoint(self.source, flags), flags)
        if remedy.is_about_positions:
            self.remedies[library] = remedy
        else:
            self.passed_over[library] = remedy.before.failure

    def flags_for(self, port: str) -> Flags:
        return self.flags.model_copy(update={"library": port})

    @property
    def notes(self) -> list[str]:
        readings = (remedy.checkpoint for remedy in self.remedies.values())
        return list(dict.fromkeys(note for each in readings for note in each.notes))

    @property
    def status(self) -> int:
        verdicts = set(map(verdict, self.remedies.values()))
        if verdicts & {DIFFERS, CANNOT_LOAD}:
            return 1
        return 0 if verdicts == {AGREES} else 2

    def to_json(self) -> dict[str, Any]:
        ports = {
            library: {"version": version(library)} | port_json(remedy)
            for library, remedy in self.remedies.items()
        }
        for library, why in self.passed_over.items():
            ports[library] = {"verdict": NOT_COMPARED, "not_compared": [why]}
        model, notes = self.source.label, self.notes
        return {"model": model, "status": self.status, "ports": ports, "notes": notes}


def version(library: str) -> str:
    return importlib.metadata.version(title(library))


def verdict(remedy: Remedy) -> str:
    before = remedy.before
    if before.port is None:
        return CANNOT_LOAD
    return DIFFERS if before.faults else NOT_COMPARED if before.gaps else AGREES


def port_json(remedy: Remedy) -> dict[str, Any]:
    faults = [
        {
            "layers": [layer.index for layer in fault.layers],
            "differences": [
                vars(d) | {"key": fault.origin(d).key if fault.group else None}
                for d in fault.differences
            ],
            "angles": angle_errors(fault),
        }
        for fault in remedy.before.faults
    ]
    return {
        "verdict": verdict(remedy),
        "load_error": remedy.before.failure or None,
        "faults": faults,
        "not_compared": remedy.before.gaps,
        "keys_cannot_mend": remedy.unsaved(),
        "notes": port_notes(remedy),
    }


def port_notes(remedy: Remedy) -> list[str]:
    factors = remedy.after.longrope
    return [longrope_note(remedy.checkpoint, factors)] if factors else []


def angle_errors(fault: Fault) -> dict[str, Any] | None:
    """How far the port's angles drift from the checkpoint's, if they do."""
    if not (fault.group and any(d.is_of_frequencies() for d in fault.differences)):
        return None
    both = fault.layers[0].rotation.inv_freq, inv_freq(fault.group.spec)
    pairs, context = max(map(len, both)), fault.group.spec.max_len
    gaps = abs(np.subtract(*(np.pad(each, (0, pairs - len(each))) for each in both)))
    return {
        "context": context,
        "pairs": pairs,
        "pairs_off_by_a_quarter_turn": int((gaps * context > QUARTER_TURN).sum()),
        "first_quarter_turn_at": math.ceil(QUARTER_TURN / max(gaps.max(), 1e-12)),
        "largest_error_in_turns": float(gaps.max() * context / math.tau),
    }
