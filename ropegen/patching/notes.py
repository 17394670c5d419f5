"""What `patch` leaves on a module. A module without notes runs its stock code."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ropegen.config.spec import Spec
from ropegen.errors import InputError, VerificationError
from ropegen.patching.reading.fast_rope import FastRope
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.variants import Choice, Chooser
from ropegen.verify.forms import Place

# The instance attribute that holds them.
NOTES = "_ropegen"
# Set on every module of a model that the program itself has given to `patch`.
PINNED = "_ropegen_pinned"

# The name of the variant's function that serves some calls, or why none does.
Outcome = str | LeftAlone
_PHASES = {"decode": "for one token", "prefill": "for many tokens"}


class Form(NamedTuple):
    """A kind of call of a variant."""

    source: Place
    is_pair: bool
    has_norm: bool
    # Whether the stock code is a kernel of mlx-vlm's.
    has_kernel: bool = False

    @property
    def name(self) -> str:
        return "norm_" * self.has_norm + "rope" + "_qk" * self.is_pair


class Notes:
    def __init__(self, chooser: Chooser, prepare_class: Callable[[], Any]) -> None:
        """`prepare_class` puts the rewritten methods on the module's class."""
        self.chooser, self.prepare_class = chooser, prepare_class
        # For a module that is one call of mx.fast.rope. It is read again after unpickling.
        self.rope: FastRope | None = None
        self.is_unread = False
        # Whether its calls may carry a norm. All then share the variant that has one.
        self.has_norms = False
        # What serves each kind of call that has been made; None for the stock code.
        self.choices: dict[Any, Choice | None] = {}
        # By a RoPE module's name: what takes its two calls, for q and for k.
        self.pairs: dict[str, Any] = {}
        # By a helper's name and way of being called: what repeats its last call.
        self.shortcuts: dict[Any, Any] = {}
        # What has become of the calls of each callee, and whom to tell of news.
        self.seen: dict[str, dict[str, Outcome]] = {}
        self.on_news: Callable[[], None] | None = None

    def __deepcopy__(self, _: Any) -> "Notes":
        return self  # Nothing here refers to the module.

    def __reduce__(self) -> tuple[Any, ...]:
        is_unread = self.is_unread or self.rope is not None
        state = {"is_unread": is_unread, "has_norms": self.has_norms}
        return _unpickled, (self.chooser, self.prepare_class), state

    def record(self, callee: str, outcome: Outcome) -> None:
        seen = self.seen.setdefault(callee, {})
        if str(outcome) not in seen:
            seen[str(outcome)] = outcome
            if self.on_news:
                self.on_news()

    def choose(self, spec: Spec, form: Form, own: Any = None) -> Choice:
        """`own` is the variant of a module that is itself generated code."""
        if own is None:
            return self.chooser.choose(
                spec, form.source, form.has_norm or self.has_norms, form.has_kernel
            )
        backend = self.chooser.backend
        return Choice(own, backend if backend in own.BACKENDS else None, {})

    def settle(
        self,
        callee: str,
        spec: Callable[[], Spec],
        form: Form,
        tokens: int,
        own: Any = None,
    ) -> Choice | None:
        """Choose for a call that is under way, and so must not fail."""
        phase = "decode" if tokens == 1 else "prefill"
        try:
            choice = self.choose(spec(), form, own)
            if phase in choice.slower:
                raise slower_than_stock({phase: choice.slower[phase]})
        except (LeftAlone, InputError, VerificationError) as reason:
            self.record(callee, LeftAlone(str(reason)))
            return None
        self.record(callee, form.name)
        return choice


def slower_than_stock(slower: dict[str, float]) -> LeftAlone:
    times = [f"{ratio:.2f} times {_PHASES[phase]}" for phase, ratio in slower.items()]
    return LeftAlone(
        f"on this machine, fusing takes stock's time {' and '.join(times)}"
    )


def _unpickled(chooser: Chooser, prepare_class: Callable[[], Any]) -> Notes:
    prepare_class()
    return Notes(chooser, prepare_class)
