"""Reads a call of `mx.fast.rope`: a direct one, or all that a RoPE module does."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.config.spec import Spec
from ropegen.patching.reading.graphs import is_constant
from ropegen.patching.reading.sealing import Guard, Seal
from ropegen.patching.reading.specs import make_spec
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.source import stock_function

_NOT_FIXED = "it does more than call mx.fast.rope with fixed settings"


@dataclass(frozen=True)
class Settings:
    """The arguments of `mx.fast.rope`, and the gain that its input was given."""

    # None for the whole head, however wide.
    dims: int | None
    traditional: bool
    base: float | None
    scale: float
    freqs: tuple[float, ...] | None
    gain: float = 1.0
    # Whether the gain is for every column, and not only the rotated ones.
    gains_all: bool = False

    @functools.cache  # noqa: B019 - there are few, and their specs are compared by identity.
    def spec(self, width: int) -> Spec:
        dims = self.dims or width
        if self.gains_all and width != dims:
            raise LeftAlone("it also scales the columns that it does not rotate")
        shape = width, dims, "interleaved" if self.traditional else "half"
        if (self.base is None) == (self.freqs is None) or 0 in (self.freqs or ()):
            raise LeftAlone("it needs either a base or frequencies other than 0")
        if self.base and self.base > 1 and self.scale > 0 and self.gain == 1:
            linear = {"rope_type": "linear", "factor": 1 / self.scale}
            scaling = None if self.scale == 1 else linear
            return make_spec(*shape, base=self.base, scaling=scaling)
        columns = range(0, dims, 2)
        freqs = self.freqs or [(self.base or 1) ** (c / dims) for c in columns]
        gain = None if self.gain == 1 else self.gain
        inv_freq = [self.scale / freq for freq in freqs]
        return make_spec(*shape, inv_freq=inv_freq, attention_factor=gain)


def read_arguments(
    a: Any,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: Any,
    freqs: Any = None,
) -> tuple[Any, Any, tuple[Any, ...]]:
    """The input, the offset and the settings' fields. It is called as `mx.fast.rope` is."""
    if freqs is not None and not is_constant(freqs):
        raise ValueError("its frequencies are being differentiated")
    freqs = None if freqs is None else tuple(freqs.tolist())
    return a, offset, (dims, traditional, base, scale, freqs)


@dataclass(frozen=True, eq=False)
class FastRope:
    """A module that is `module(x, offset=0)`, a known rotation, while `holds(module)`."""

    holds: Guard
    spec: Callable[[int], Spec]
    # The width that it rotates, if that shows before a call.
    dims: int | None
    # Calls the module's own code as `stock(module, x, offset)`.
    stock: Callable[..., mx.array]
    # Only for a variant's own module, which needs no other.
    variant: Any = None


def read_module(module: Module) -> FastRope:
    """Run it on symbols, which allow only what can be folded into a variant."""
    call = stock_function(type(module).__call__)
    offset = inspect.signature(call).parameters.get("offset")
    if not (offset and offset.default == 0):
        raise LeftAlone("it is not called as (x, offset=0)")
    if list(inspect.signature(call).parameters)[2] != "offset":
        raise LeftAlone("its offset is not its second argument")

    def stock(module: Module, x: mx.array, offset: Any) -> Any:
        return call(module, x, offset=offset)

    if hasattr(variant := inspect.getmodule(type(module)), "SPEC"):
        return _variants_own(module, variant, stock)

    def fast_rope(*arguments: Any, **options: Any) -> _Symbol:
        x, offset, (dims, traditional, base, scale, freqs) = read_arguments(
            *arguments, **options
        )
        dims = None if isinstance(dims, _Width) else dims
        if not (isinstance(x, _Heads) and offset is start and x.is_whole(dims)):
            seal.refuse(_NOT_FIXED)
        gains_all = x.gain != 1 and x.gained is None
        settings = Settings(dims, traditional, base, scale, freqs, x.gain, gains_all)
        return _Rotated(seal, settings)

    seal = Seal(fast_rope=fast_rope, hides_types=True)
    heads, start = _Heads(seal, is_input=True), _Symbol(seal)
    result = seal.run(module, heads, offset=start)
    if result is heads:
        raise LeftAlone("it does not rotate")
    if not isinstance(result, _Rotated):
        raise LeftAlone(_NOT_FIXED)
    settings = result.settings
    dims = settings.dims or 2 * len(settings.freqs or ()) or None
    return FastRope(seal.guard(), settings.spec, dims, stock)


def _variants_own(module: Module, variant: Any, stock: Any) -> FastRope:
    cls, call, own = type(module), type(module).__call__, Spec(**variant.SPEC)

    def holds(module: Module) -> bool:
        return type(module) is cls and cls.__call__ is call

    return FastRope(holds, lambda _: own, own.rotary_dim, stock, variant)


@dataclass(eq=False)
class _Symbol:
    """A value that can be passed on, but not looked at."""

    seal: Seal

    def refuse(self, *_: Any) -> NoReturn:
        self.seal.refuse(_NOT_FIXED)

    __getattr__ = __bool__ = __eq__ = __add__ = __radd__ = refuse


class _Width(_Symbol):
    """`x.shape`, or `x.shape[-1]`."""

    def __getitem__(self, axis: Any) -> "_Width":
        return self if axis == -1 else self.refuse()


@dataclass(eq=False)
class _Rotated(_Symbol):
    settings: Settings


@dataclass(eq=False)
class _Heads(_Symbol):
    """The input's first `columns` (None for all), the first `gained` of them times `gain`."""

    columns: int | None = None
    gain: float = 1.0
    gained: int | None = None
    is_input: bool = field(default=False, kw_only=True)

    def is_whole(self, dims: int | None) -> bool:
        return self.columns is None and self.gained in (None, dims)

    def _first_columns(self, index: Any) -> int | None:
        if self.columns is None and self.gain == 1:
            match index:
                case (start, slice(start=None | 0, step=None) as last) if start is ...:
                    return last.stop  # type: ignore[no-any-return]
                case _ if index is ...:
                    return None
        self.refuse()

    def __getitem__(self, index: Any) -> "_Heads":
        return _Heads(self.seal, self._first_columns(index))

    def __mul__(self, gain: Any) -> "_Heads":
        if self.gain != 1 or not isinstance(gain, int | float):
            self.refuse()
        return _Heads(self.seal, self.columns, gain, self.columns)

    __rmul__ = __mul__

    def __imul__(self, _: Any) -> NoReturn:
        self.seal.refuse("it writes into its input")

    def __setitem__(self, index: Any, part: Any) -> None:
        if self.is_input:
            self.seal.refuse("it writes into its input")
        if not (
            isinstance(part, _Heads) and part.columns == self._first_columns(index)
        ):
            self.refuse()
        self.gain, self.gained = part.gain, part.gained

    @property
    def shape(self) -> _Width:
        return _Width(self.seal) if self.columns is None else self.refuse()

    @property
    def at(self) -> "_At":
        return _At(self)


@dataclass
class _At:
    """`x.at[index].multiply(gain)`."""

    heads: _Heads
    index: Any = ...

    def __getitem__(self, index: Any) -> "_At":
        return _At(self.heads, index)

    def multiply(self, gain: Any) -> _Heads:
        result = self.heads[...]
        result[self.index] = self.heads[self.index] * gain
        return result
