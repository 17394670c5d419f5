"""Patches each model that this process loads."""

import contextvars
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ropegen.patching.patch import PatchReport

# Each returns a model, or a tuple that starts with one.
LOADERS = {
    "mlx_lm.utils": ("load", "load_model", "sharded_load"),
    "mlx_vlm.utils": ("load", "load_model", "sharded_load"),
}

_is_loading = contextvars.ContextVar("is_loading", default=False)
_seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def patch_on_load() -> None:
    """Nothing is imported now: the program may yet set what its imports depend on."""
    sys.meta_path.insert(0, _LoaderFinder)


class _LoaderFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in (*LOADERS, "mlx.nn.layers.base"):
            return None
        spec: Any = PathFinder.find_spec(name, path, target)
        if spec:
            loader = spec.loader
            loader.exec_module = functools.partial(
                _execute_and_wrap, loader.exec_module
            )
        return spec  # type: ignore[no-any-return]


def _execute_and_wrap(execute: Callable[[ModuleType], None], module: Any) -> None:
    execute(module)
    if module.__name__ not in LOADERS:
        # How a script loads a model of its own, and also parts with no attention.
        module.Module.load_weights = _patching(module.Module.load_weights, quiet=True)
    for name in LOADERS.get(module.__name__, ()):
        setattr(module, name, _patching(getattr(module, name), quiet=False))


def _patching(load: Callable[..., Any], quiet: bool) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_and_patch(*arguments: Any, **options: Any) -> Any:
        # Only the outermost loader has the finished model, with adapters and shards.
        if _is_loading.get():
            return load(*arguments, **options)
        token = _is_loading.set(True)
        try:
            loaded = load(*arguments, **options)
            _patch_once(loaded[0] if isinstance(loaded, tuple) else loaded, quiet)
        finally:
            _is_loading.reset(token)
        return loaded

    return load_and_patch


def _patch_once(model: Any, quiet: bool) -> None:
    """With `quiet`, a model that rotates nothing gets no line."""
    if id(model) in _seen:
        return
    try:
        _seen[id(model)] = model
        from ropegen.patching.patch import patch

        report = patch(model)
        if quiet and not (
            report.swapped or report.skipped or report.fused or report.unfused
        ):
            return
        line = summarise(report)
    except Exception as error:  # noqa: BLE001 - the program goes on, whatever it was.
        line = f"running the stock model: {str(error) or repr(error)}"
    # One write, so that the lines of two threads do not mix.
    print(f"ropegen: {' '.join(line.split())}\n", end="", file=sys.stderr, flush=True)


def summarise(report: "PatchReport") -> str:
    """What a patch did, on one line."""
    from ropegen.cache import best_backend
    from ropegen.patching.patch import first_reason

    fused, blocks = len(report.fused), len(report.fused) + len(report.unfused)
    reason = first_reason(report)
    if not (fused or report.swapped):
        return f"running the stock model: {reason or 'it holds no RoPE module'}"
    done = f"fused {fused} of {blocks} attention blocks"
    if not fused:
        done = f"replaced {len(report.swapped)} RoPE modules, and {done}"
    return f"{done} ({best_backend()})" + (f"; {reason}" if reason else "")
