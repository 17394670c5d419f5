"""What `patch` did, kept up to date as first calls settle what was still open."""

from dataclasses import dataclass, field

from ropegen.patching.notes import Notes, Outcome
from ropegen.patching.refusal import LeftAlone

_PENDING = " (to be confirmed at the first call)"


@dataclass
class PatchReport:
    # The paths of the RoPE modules that call a variant.
    swapped: list[str] = field(default_factory=list)
    # RoPE module's path -> why it does not.
    skipped: dict[str, str] = field(default_factory=dict)
    # Attention module's path -> what became one call.
    fused: dict[str, str] = field(default_factory=dict)
    # Attention module's path -> why nothing did.
    unfused: dict[str, str] = field(default_factory=dict)
    # The paths in `swapped` and `fused` that only a call can confirm.
    pending: set[str] = field(default_factory=set)
    # A path in `swapped` or `fused` -> what of it still runs the stock code, and why.
    notes: dict[str, str] = field(default_factory=dict)
    # Each rewritten method, as a unified diff.
    diff: str = field(default="", repr=False)
    # The backend that the calls run on.
    backend: str = field(default="", compare=False)

    @property
    def first_reason(self) -> str | None:
        """Why the first module that was left alone was."""
        reasons = {p: why for p, why in self.skipped.items() if why != NO_ROTATION}
        reasons = reasons | self.unfused or ({} if self.fused else self.skipped)
        named = (f"{path}: {why}" if path else why for path, why in reasons.items())
        return next(named, None)

    def summary(self) -> str:
        """The report on one line."""
        fused, blocks = len(self.fused), len(self.fused) + len(self.unfused)
        reason = self.first_reason
        if not (fused or self.swapped):
            return f"running the stock model: {reason or 'nothing in it rotates'}"
        done = f"fused {fused} of {blocks} attention blocks"
        if not fused:
            done = f"replaced {len(self.swapped)} RoPE modules, and {done}"
        done += f" ({self.backend})"
        if waiting := len(self.pending.intersection(self.fused or self.swapped)):
            done += f", {waiting} of them to be confirmed at their first call"
        return f"{done}; {reason}" if reason else done


NO_ROTATION = (
    "no rotation was found in it; any tables that it makes are used as they are"
)


@dataclass
class Callee:
    """What is expected of the calls that a module makes of one function or module."""

    outcome: Outcome
    is_pending: bool = False
    norms: list[str] = field(default_factory=list)
    # The RoPE module that is called, if it is one.
    module: "Entry | None" = None
    # Whether its own calls are in the report too, and count if it is refused as a whole.
    is_followed: bool = False
    remark: str | None = None


@dataclass(eq=False)
class Entry:
    """One module that seems to rotate."""

    is_rope: bool
    paths: list[str] = field(default_factory=list)
    notes: Notes | None = None
    callees: dict[str, Callee] = field(default_factory=dict)
    # Why it is left alone if none of its callees says. None keeps it out of the report.
    reason: str | None = None
    # The norms of q and k that it holds.
    norms: list[str] = field(default_factory=list)
    callers: list[tuple["Entry", str]] = field(default_factory=list)

    @property
    def is_served(self) -> bool:
        """Whether a variant is expected to take any call of it, or by it."""
        outer = (caller.callees[name] for caller, name in self.callers)
        return any(isinstance(c.outcome, str) for c in (*self.callees.values(), *outer))

    def seen(self, name: str) -> list[Outcome]:
        return list(self.notes.seen.get(name, {}).values()) if self.notes else []


@dataclass
class _State:
    """Callee -> the variant's function, for confirmed and for pending ones."""

    served: dict[str, str] = field(default_factory=dict)
    pending: dict[str, str] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    def add(self, name: str, outcomes: list[Outcome], is_pending: bool = False) -> None:
        if functions := [o for o in outcomes if isinstance(o, str)]:
            (self.pending if is_pending else self.served)[name] = max(
                functions, key=len
            )
        refusals = (o for o in outcomes if isinstance(o, LeftAlone) and o.args)
        self.reasons += [f"{name}: {why}" if name else str(why) for why in refusals]


def _own_state(entry: Entry) -> _State:
    state = _State()
    for name, callee in entry.callees.items():
        seen = entry.seen(name)
        is_refused = not any(isinstance(outcome, str) for outcome in seen)
        if callee.module and "" not in callee.module.callees and is_refused and seen:
            inner = _own_state(callee.module)  # The module's own code has run instead.
            reasons = [*map(LeftAlone, inner.reasons)]
            state.add(name, [*inner.served.values()] or [*reasons] or seen)
        elif not (callee.is_followed and seen and is_refused):
            state.add(name, seen or [callee.outcome], callee.is_pending and not seen)
    # Once it has run and been refused, a branch that it did not take promises nothing.
    if state.reasons and any(map(entry.seen, entry.callees)):
        state.pending.clear()
    return state


def _state(entry: Entry) -> _State:
    """A RoPE module is also what its callers have made of it, in place of calling it."""
    state, outside = _own_state(entry), _State()
    for caller, name in entry.callers:
        outside.add("", caller.seen(name))
    if outside.served:
        return _State(outside.served)
    if "" in entry.callees and outside.reasons and not entry.seen(""):
        return outside
    return state


def fill(report: PatchReport, entries: list[Entry]) -> None:
    new = PatchReport(diff=report.diff, backend=report.backend)
    for entry in entries:
        state = _state(entry)
        found = state.served or state.pending
        # One array through a variant with no norm is no more than the swapped module.
        fusions = {
            name: function
            for name, function in found.items()
            if entry.is_rope
            or function != "rope"
            or not _is_swapped(entry.callees[name])
        }
        remarks = [
            *state.reasons,
            *filter(None, (c.remark for c in entry.callees.values())),
        ]
        for path in entry.paths:
            if not fusions:
                why = next(iter(state.reasons), _APART if found else entry.reason)
                if why:
                    (new.skipped if entry.is_rope else new.unfused)[path] = why
                continue
            if entry.is_rope:
                new.swapped.append(path)
            else:
                new.fused[path], apart = _describe(entry, fusions)
                new.fused[path] += "" if state.served else _PENDING
                remarks += apart
            new.pending |= set() if state.served else {path}
            if remarks:
                new.notes[path] = "; ".join(dict.fromkeys(remarks))
    vars(report).update(vars(new))


_APART = "it does not rotate q and k in two calls at the same offset that can be joined"


def _is_swapped(callee: Callee) -> bool:
    return bool(callee.module and "" in callee.module.callees)


def _describe(entry: Entry, fusions: dict[str, str]) -> tuple[str, list[str]]:
    """As in `norm_rope_qk: q_norm, k_norm, rope`, and a remark on any norms that stay."""
    with_norms = [name for name, function in fusions.items() if "norm" in function]
    norms = [norm for name in with_norms for norm in entry.callees[name].norms]
    parts = ", ".join(dict.fromkeys([*norms, *fusions]))
    apart = ", ".join(norm for norm in entry.norms if norm not in norms)
    remark = (
        f"{apart}: only an RMSNorm of each head that goes straight to the rotation, in "
        "the same method and dtype, is taken along"
    )
    return f"{max(fusions.values(), key=len)}: {parts}", [remark] if apart else []
