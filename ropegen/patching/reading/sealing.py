"""Runs a model's function so that it can reach nothing unseen.

A sealed function gets stand-ins for its globals, its closure and its `self`. They refuse
every write, and note every read. If the run ends well, the function is pure: it will do
the same again for as long as the `guard` finds the same values in those places.
"""

import builtins
import copy
import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import mlx.core as mx
from mlx.nn.layers.base import Module

from ropegen.patching.reading import offsets
from ropegen.patching.reading.builtin import NATIVE, is_fast_rope, is_pure_builtin
from ropegen.patching.reading.graphs import is_constant, is_same_node
from ropegen.patching.refusal import LeftAlone
from ropegen.patching.source import stock_function, with_inner

Guard = Callable[[Any], bool]

SCALARS = (type(None), int, float, complex, str, slice, enum.Enum, mx.Dtype)

_PURE_BUILTINS = """abs all any bool dict divmod enumerate float getattr hasattr int
    isinstance len list map max min range reversed round slice sorted sum tuple zip
    Ellipsis""".split()  # noqa: SIM905
# These choose mlx-vlm's own Metal kernel, which cannot be read, over its portable code.
_KERNEL_SWITCHES = {"_HAS_METAL", "fused_apply"}
# A guard compares the values of each array that was read, at every call.
_MAX_ARRAY_SIZE = 1024

_GUARD = """
def holds(callee):
    try:
        own = callee.__dict__
        return {}
    # Something is gone, or is an array that has no value yet, as under mx.compile.
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return False
"""


class Seal:
    def __init__(
        self,
        *,
        fast_rope: Callable[..., Any] | None = None,
        parameters: Mapping[str, mx.array] = {},
        hides_types: bool = False,
    ) -> None:
        """`fast_rope` and the callee's `parameters` replace the real ones. With
        `hides_types`, some arguments are not of their real type, so none may be asked.
        """
        self._fast_rope, self._parameters = fast_rope, parameters
        self._hides_types = hides_types
        # Each is a Python expression about `callee`, in terms of the constants.
        self._conditions: dict[str, None] = {}
        self._constants: dict[str, Any] = {}
        self._stand_ins: dict[int, tuple[Any, str, Any]] = {}
        self._are_unchanged: list[Callable[[], bool]] = []
        self._breach: str | None = None
        self.codes: set[CodeType] = set()
        self._numbers: list[Any] = []
        self.avoided_kernel = False

    def run(self, callee: Any, /, *arguments: Any, **options: Any) -> Any:
        """Raises LeftAlone, even if the function catches what its stand-ins raise."""
        self._breach = None
        try:
            result = self.admit(callee, "callee")(*arguments, **options)
        except Exception as error:
            why = f"calling it raised {type(error).__name__}: {error}"
            raise LeftAlone(self._breach or why) from error
        if not all(check() for check in self._are_unchanged):
            self._breach = "it keeps state from call to call"
        if self._breach:
            raise LeftAlone(self._breach)
        return result

    def mentioned_numbers(self) -> list[Any]:
        """Those in the code that has run, and those that it has read."""
        constants = (c for code in self.codes for c in code.co_consts)
        parts = (p for c in constants for p in (c if type(c) is tuple else [c]))
        return self._numbers + [part for part in parts if type(part) in (int, float)]

    def refuse(self, reason: str) -> NoReturn:
        self._breach = self._breach or reason
        raise LeftAlone(reason)

    def guard(self) -> Guard:
        """Whether a callee would read just what this one has. It is compiled, for speed."""
        names: dict[str, Any] = self._constants | {"same": is_same}
        exec(_GUARD.format(" and ".join(self._conditions)), names)  # noqa: S102
        return names["holds"]  # type: ignore[no-any-return]

    def summary(self) -> tuple[Any, ...]:
        """Equal for two runs that read the same."""
        # An array is there by its bytes too.
        values = (v for v in self._constants.values() if not isinstance(v, mx.array))
        keys = (
            repr(v) if isinstance(v, bytes) or is_plain(v) else id(v) for v in values
        )
        return *self._conditions, *keys

    def require(self, condition: str, *constants: Any) -> None:
        self._conditions[condition.format(*map(self._named, constants))] = None

    def _named(self, value: Any) -> str:
        known = (name for name, other in self._constants.items() if other is value)
        name = next(known, f"c{len(self._constants)}")
        self._constants[name] = value
        return name

    def admit(self, value: Any, path: str, name: str = "") -> Any:
        """The stand-in for `value`, which the guard will find at `path`."""
        if name in _KERNEL_SWITCHES and value is True:
            self.require(f"{path} is True")
            self.avoided_kernel = True
            return False
        if isinstance(value, SCALARS):
            self.require(f"({path} is {{0}} or same({path}, {{0}}))", value)
            self._numbers += [value] if type(value) in (int, float) else []
            return value
        if isinstance(value, MethodType):
            function = self.admit(value.__func__, f"{path}.__func__", name)
            owner = self.admit(value.__self__, f"{path}.__self__")
            return functools.partial(function, owner)
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value, path, self._stand_in(value, path, name)
        _, first_path, stand_in = self._stand_ins[id(value)]
        if path != first_path:
            self.require(f"{path} is {first_path}")
        return stand_in

    def _stand_in(self, value: Any, path: str, name: str) -> Any:
        if is_fast_rope(value):
            self.require(f"({path} is {{}} or {{}}({path}))", value, is_fast_rope)
            return self._fast_rope or self.refuse(
                "it wraps mx.fast.rope, which is one launch already"
            )
        if isinstance(value, mx.array):
            return self._array(value, path, name)
        if is_plain(value):
            original, lent = copy.deepcopy(value), copy.deepcopy(value)
            self.require(f"same({path}, {{}})", original)
            self._are_unchanged.append(lambda: lent == original)
            return lent
        if not (inspect.isroutine(value) or isinstance(value, _NAMESPACES)):
            self.require(f"type({path}) is {{}}", type(value))
            return _Proxy(self, value, path)
        self.require(f"{path} is {{}}", value)
        if isinstance(value, FunctionType):  # A compiled one passes, and is read alike.
            return self._function(stock_function(value))
        if type(value) is _MEMOISED:
            return self.admit(value.__wrapped__, f"{path}.__wrapped__", name)
        if is_pure_builtin(value) or value is functools.partial:
            return value
        if isinstance(value, type | ModuleType):
            return _Proxy(self, value, self._named(value))
        self.refuse(f"it calls {name or value}, which may do more than compute values")

    def _array(self, array: Any, path: str, name: str) -> mx.array:
        if path.startswith(("callee", "own")) and not name.startswith("_"):
            self.refuse(f"it reads its parameter {name}, which may be trained")
        if array.size > _MAX_ARRAY_SIZE:
            self.refuse(f"it reads a table of its own, {name}")
        if not is_constant(array):
            self.refuse(f"a gradient is being taken of {name}")
        self.require(f"({path} is {{}} or {{}}({path}))", array, is_constant)
        self.require(f"memoryview({path}).tobytes() == {{}}", bytes(memoryview(array)))
        lent: mx.array = copy.copy(array)
        self._are_unchanged.append(lambda: is_same_node(lent, array))
        return lent

    def _function(self, function: FunctionType) -> Callable[..., Any]:
        @functools.cache  # Not before it is called, since it may refer to itself.
        def sealed() -> FunctionType:
            self.codes.update(with_inner(function.__code__))
            names = _Globals(self, function.__globals__)
            values = [
                self.admit(cell.cell_contents, f"{self._named(cell)}.cell_contents")
                for cell in function.__closure__ or ()
            ]
            cells = tuple(map(CellType, values))
            twin = FunctionType(function.__code__, names, None, None, cells)
            twin.__defaults__ = tuple(map(self._default, function.__defaults__ or ()))
            keywords = (function.__kwdefaults__ or {}).items()
            twin.__kwdefaults__ = {key: self._default(value) for key, value in keywords}
            self._are_unchanged.append(
                lambda: [*names] == ["__builtins__"]
                and all(
                    c.cell_contents is v for c, v in zip(cells, values, strict=True)
                )
            )
            return twin

        return lambda *arguments, **options: sealed()(*arguments, **options)

    def _default(self, value: Any) -> Any:
        self._numbers += [value] if type(value) in (int, float) else []
        return (
            value
            if isinstance(value, SCALARS)
            else self.admit(value, self._named(value))
        )

    def global_value(self, names: dict[str, Any], name: str) -> Any:
        if name in names:
            return self.admit(names[name], f"{self._named(names)}[{name!r}]", name)
        if name not in _PURE_BUILTINS or (self._hides_types and name == "isinstance"):
            self.refuse(f"it uses {name}, so what it does cannot be read")
        return offsets.BUILTINS.get(name) or getattr(builtins, name)

    def attribute(self, owner: Any, path: str, name: str) -> Any:
        if not name.isidentifier():
            self.refuse(f"it reads the attribute {name!r}")
        if path == "callee" and name in self._parameters:
            return self._parameters[name]
        if isinstance(found := getattr(type(owner), name, None), property):
            getter = self.admit(found.fget, f"type({path}).{name}.fget", name)
            return getter(self.admit(owner, path))
        if not hasattr(owner, name):
            self.require(f"not hasattr({path}, {name!r})")
            raise AttributeError(name)
        value = getattr(owner, name)
        if owner is mx and name in _IN_PLACE_OF:
            return _IN_PLACE_OF[name]
        if owner is mx and (is_pure_builtin(value) or isinstance(value, SCALARS)):
            return value  # Guarding each of MLX's own names would cost every call.
        if value is mx.fast:
            return _Proxy(self, value, self._named(value))
        # A module finds an attribute slowly, so the guard looks where it lies.
        if isinstance(owner, dict) and dict.get(owner, name, self) is value:
            return self.admit(value, f"{path}[{name!r}]", name)
        if path == "callee" and getattr(owner, "__dict__", {}).get(name, self) is value:
            return self.admit(value, f"own[{name!r}]", name)
        return self.admit(value, f"{path}.{name}", name)


# The last two change no value. MLX cannot export one, and the other would hide the code.
_IN_PLACE_OF = {
    "arange": offsets.arange,
    "contiguous": lambda array, *_, **__: array,
    "compile": lambda function, shapeless=False: function,
}
_MEMOISED = type(functools.cache(abs))
_NAMESPACES = (type, ModuleType, NATIVE, _MEMOISED)


def is_plain(value: Any) -> bool:
    if type(value) is dict:
        return is_plain([*value.items()])
    if type(value) in (tuple, list, set, frozenset):
        return all(map(is_plain, value))
    return isinstance(value, SCALARS)


def is_same(value: Any, original: Any) -> bool:
    # An array may equal a number, and yet be there to be differentiated.
    return type(value) is type(original) and value == original


class _Globals(dict[str, Any]):
    def __init__(self, seal: Seal, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._seal, self._real = seal, real

    def __missing__(self, name: str) -> Any:
        return self._seal.global_value(self._real, name)


class _Proxy:
    """Stands in for an object, a class or a Python module."""

    def __init__(self, seal: Seal, value: Any, path: str) -> None:
        object.__setattr__(self, "parts", (seal, value, path))

    def __getattribute__(self, name: str) -> Any:
        seal, value, path = _parts(self)
        return seal.attribute(value, path, name)

    def __getitem__(self, key: Any) -> Any:
        seal, value, path = _parts(self)
        if not (isinstance(value, Module) and key in value):
            _Proxy._inspected(self)
        return seal.attribute(value, path, key)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        seal, value, path = _parts(self)
        name = getattr(value, "__name__", "")
        call = seal.admit(type(value).__call__, f"type({path}).__call__", name)
        return call(self, *arguments, **options)

    def _inspected(self, *_: Any) -> NoReturn:
        seal, value, _path = _parts(self)
        seal.refuse(f"it depends on a {type(value).__name__}, which may change")

    def _changed(self, *_: Any) -> NoReturn:
        _parts(self)[0].refuse("it keeps state from call to call")

    __bool__ = __contains__ = __eq__ = __iter__ = __len__ = _inspected
    __delattr__ = __delitem__ = __setattr__ = __setitem__ = _changed


def _parts(proxy: _Proxy) -> tuple[Seal, Any, str]:
    parts: tuple[Seal, Any, str] = object.__getattribute__(proxy, "parts")
    return parts
