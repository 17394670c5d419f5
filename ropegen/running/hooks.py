"""Wraps the functions that finish a model, so that each model is patched once."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ropegen.running import adapters, prompt_caches
from ropegen.running.loading import correcting_wrappers, encoder_wrappers
from ropegen.running.session import Wrappers, model_in, remarks, say, session, setting
from ropegen.running.shadowing import standard_library_first

if TYPE_CHECKING:
    from ropegen.patching.report import PatchReport

# A program fills a model through the first two, or else goes on to one of the others.
MODULE_METHODS = ("load_weights", "update", "parameters", "eval")
LOADERS = ("load_model", "load", "sharded_load", "load_encoder_model")
STOCK = "running the stock model"
NOT_COMPARED = "the model was not compared with its config.json"

# Every module of the models that have had their line.
_finished: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# The reports that a first call may yet change, each with the summary that was printed.
_unsettled: list[tuple["PatchReport", str]] = []


def enable(
    correct: bool = True,
    fuse: bool = True,
    yarn: float | None = None,
    max_len: int | None = None,
) -> None:
    """Correct and patch each model that this process loads from now on.

    With `correct`, a model of mlx-lm or mlx-vlm gets the rotation that its config.json
    states. With `fuse`, every model goes through `patch`. `yarn` extends a model that has
    no scaling by that factor. `max_len` is the context that will be used, and picks
    LongRoPE's factors. A later call replaces these settings.
    """
    if yarn is not None or max_len is not None:
        _check_flags(correct, yarn=yarn, max_len=max_len)
    vars(session).update(correct=correct, fuse=fuse, yarn=yarn, max_len=max_len)
    if _Finder not in sys.meta_path:
        with standard_library_first():
            from ropegen.installation import warn_of_hidden_cuda

            warn_of_hidden_cuda()
        sys.meta_path.insert(0, _Finder)
        atexit.register(_say_last_words)
        for name in sys.modules.keys() & WRAPPERS:
            _wrap(sys.modules[name])


def _check_flags(correct: bool, **flags: Any) -> None:
    if not correct:
        raise ValueError("yarn and max_len act through the correction, which is off")
    with standard_library_first():
        from ropegen.errors import InputError
        from ropegen.models.flags import Flags

        try:
            Flags.checked(**flags)
        except InputError as error:
            raise ValueError(error.message) from None


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in WRAPPERS:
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
    _wrap(module)


def _wrap(module: Any) -> None:
    wrappers = WRAPPERS[module.__name__](module)
    for name in vars(module).keys() & LOADERS:
        wrappers[name] = _patching_loader(wrappers.get(name, vars(module)[name]))
    for name, wrapper in wrappers.items():
        # The program may have imported the function by name before it called `enable`.
        stock = vars(module)[name]
        for holder in list(sys.modules.values()):
            if type(holder) is ModuleType and vars(holder).get(name) is stock:
                setattr(holder, name, wrapper)


def _wrap_modules(base: Any) -> Wrappers:
    for name in MODULE_METHODS:
        setattr(base.Module, name, _patching_method(getattr(base.Module, name)))
    base.Module.load_weights = _adapting(base.Module.load_weights, "")
    base.mx.save_safetensors = adapters.recording(base.mx.save_safetensors)
    return {}


def _adapter_wrappers(tuner: Any) -> Wrappers:
    return {"load_adapters": _adapting(tuner.load_adapters, "adapters.safetensors")}


# What is done to each of these modules, once it has been imported.
WRAPPERS: dict[str, Callable[[Any], Wrappers]] = {
    "mlx.nn.layers.base": _wrap_modules,
    "mlx_lm.utils": correcting_wrappers,
    "mlx_vlm.utils": correcting_wrappers,
    "mlx_vlm.encoder_loader": encoder_wrappers,
    "mlx_lm.tuner.utils": _adapter_wrappers,
    "mlx_lm.models.cache": prompt_caches.file_wrappers,
    "mlx_lm.generate": prompt_caches.watch_batches,
}


def _adapting(load: Callable[..., Any], file_name: str) -> Callable[..., Any]:
    """`load` takes a model, and then the path of its adapter's file, less `file_name`."""

    @functools.wraps(load)
    def load_and_follow(model: Any, *arguments: Any, **options: Any) -> Any:
        result = load(model, *arguments, **options)
        named = options.get("adapter_path", options.get("file_or_weights"))
        if isinstance(path := arguments[0] if arguments else named, str | os.PathLike):
            _follow_adapter(model, Path(path, file_name))
        return result

    return load_and_follow


def _follow_adapter(model: Any, weights: Path) -> None:
    if remarks.get(None) is not None:  # The loader will patch it, and speak.
        adapters.follow(model, weights)
        return
    with setting(remarks, []) as said:
        try:
            if adapters.follow(model, weights) and (summary := _patch(model)):
                said.append(summary.replace(STOCK, "fused nothing"))
        finally:
            say(said)


def _patching_loader(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_and_patch(*arguments: Any, **options: Any) -> Any:
        # Only the outermost loader has the finished model, with adapters and shards.
        if remarks.get(None) is not None:
            return load(*arguments, **options)
        with setting(remarks, []) as said:
            try:
                loaded = load(*arguments, **options)
                summary = _patch(model_in(loaded))
                if summary and said:
                    said.append(summary.replace(STOCK, "fused nothing"))
                elif not said:
                    said.append(summary or f"{STOCK}: {_why_untouched()}")
                if summary and not session.correct:
                    said.append(NOT_COMPARED)
            finally:
                say(said)
        return loaded

    return load_and_patch


def _why_untouched() -> str:
    if session.fuse:
        return "it holds no RoPE module"
    return "nothing was corrected, and fusing is off"


def _patching_method(method: Callable[..., Any]) -> Callable[..., Any]:
    # A model with no RoPE may be half built, so each method gives it one more try.
    tried: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @functools.wraps(method)
    def call_and_patch(model: Any, *arguments: Any, **options: Any) -> Any:
        # A training loop comes this way at each step.
        if (
            id(model) in _finished
            or id(model) in tried
            or remarks.get(None) is not None
        ):
            return method(model, *arguments, **options)
        with setting(remarks, []):
            result = method(model, *arguments, **options)
            tried[id(model)] = model
            if summary := _patch(model):
                say([summary, NOT_COMPARED])
        return result

    return call_and_patch


def _patch(model: Any) -> str | None:
    """What was done. None if fusing is off, or the model rotates nothing."""
    if not session.fuse:
        return None
    try:
        with standard_library_first():
            from ropegen.patching.patch import is_pinned, patch_unpinned

            report = None if is_pinned(model) else patch_unpinned(model)
        if report is None:
            summary = "left fusing to the program's own call of ropegen.patch"
        elif report.swapped or report.skipped or report.fused or report.unfused:
            summary = report.summary()
            _unsettled.append((report, summary))
        else:
            return None
    except Exception as error:  # noqa: BLE001 - the program goes on, whatever it was.
        summary = f"{STOCK}: {str(error) or repr(error)}"
    _finished.update({id(module): module for module in model.modules()})
    return summary


def _say_last_words() -> None:
    for report, printed in _unsettled:
        if (summary := report.summary()) != printed:
            say([f"in the end, {summary}"])
    if not session.has_spoken:
        wanted = "MLX model with RoPE" if session.fuse else "model of mlx-lm or mlx-vlm"
        say([f"patched nothing: this process loaded no {wanted}"])
