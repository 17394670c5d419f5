"""Keeps a saved prompt cache from a model that rotates otherwise than the one that filled it.

A cache holds keys that are rotated already. A corrected model stamps the caches that it
fills, the stamp is saved with them, and a model that is handed a loaded cache compares.
A program may load the two in either order, so that is the one place that knows both.
"""

import functools
import inspect
import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ropegen.running.session import Wrappers, by_name, session

if TYPE_CHECKING:
    from ropegen.audit.correcting import Correction

# The attribute of a model, that of a layer's cache, and the key in a file's metadata.
ROTATION, STAMP, SAVED = "_ropegen_rotation", "_ropegen_stamp", "ropegen_rotation"

# The classes of the models that have been loaded, and those whose calls are watched.
_classes: set[type] = set()
_watched: set[Any] = set()


def stamp(model: Any, correction: "Correction | None", folder: str) -> None:
    """Plain values, so that they go with a copy of the model."""
    is_corrected = bool(correction and correction.is_needed)
    options = {"--yarn": session.yarn, "--max-len": session.max_len}
    flags = [str(word) for option in options.items() if option[1] for word in option]
    command = ["ropegen", "run", *flags, *["--no-correct"] * (not session.correct)]
    rotation = vars(model).setdefault(ROTATION, {"adapter": []})
    rotation["command"] = [*command, "mlx_lm.cache_prompt", "--model", folder]
    rotation["digest"] = correction.digest() if correction else None
    rotation["stamp"] = rotation["digest"] if is_corrected else ""
    _classes.add(type(model))
    if is_corrected or session.has_stamped_caches:
        _watch(type(model))
    if is_corrected:
        # mlx-vlm's server keeps caches on disk, under keys that take this in.
        for part in (model, getattr(model, "language_model", model)):
            vars(part)["apc_key_dependencies"] = functools.partial(
                list, [rotation["stamp"]]
            )


def note_adapter(model: Any, folder: str) -> None:
    vars(model)[ROTATION]["adapter"] = ["--adapter-path", folder]


def _watch(cls: Any) -> None:
    if (stock := cls.__call__) in _watched or not cls.__module__.startswith("mlx_lm"):
        return

    @functools.wraps(stock)
    def call(model: Any, *arguments: Any, **options: Any) -> Any:
        _meet(model, options.get("cache", arguments[1] if arguments[1:] else None))
        return stock(model, *arguments, **options)

    _watched.add(call)
    cls.__call__ = call


def _meet(model: Any, cache: Any) -> None:
    """Stamps a new cache, and refuses a loaded one that has another rotation."""
    rotation, layers = getattr(model, "__dict__", {}).get(ROTATION), _layers(cache)
    if not (rotation and layers):
        return
    if STAMP not in layers[0]:
        for layer in layers:
            layer[STAMP] = rotation["stamp"], None, None
    theirs, file, name = layers[0][STAMP]
    if file and theirs not in (rotation["stamp"], rotation["digest"]):
        *command, folder = rotation["command"]
        command += [name or folder, *rotation["adapter"], "--prompt-cache-file", file]
        raise ValueError(
            f"{file} was made under another rotation (RoPE) than this model has now, so "
            "its keys would give wrong results. Make it again, with the prompt on "
            f"standard input:\n\n    {shlex.join([*command, '--prompt', '-'])}"
        )


def _layers(cache: Any) -> list[dict[str, Any]]:
    """The attributes of each layer's cache."""
    layers: Any = cache if isinstance(cache, list | tuple) else ()
    return [vars(layer) for layer in layers if hasattr(layer, "__dict__")]


def file_wrappers(caches: Any) -> Wrappers:
    """Replacements for two functions of `mlx_lm.models.cache`."""
    stock_save, stock_load = caches.save_prompt_cache, caches.load_prompt_cache

    @functools.wraps(stock_save)
    def save_prompt_cache(file_name: str, cache: Any, metadata: Any = None) -> None:
        stamps = [layer.get(STAMP, [""])[0] for layer in _layers(cache)]
        own = {SAVED: ",".join(stamps)} if any(stamps) else {}
        stock_save(file_name, cache, (metadata or {}) | own)

    @functools.wraps(stock_load)
    def load_prompt_cache(file_name: str, return_metadata: bool = False) -> Any:
        cache, metadata = stock_load(file_name, return_metadata=True)
        layers, saved = _layers(cache), metadata or {}
        stamps = saved.pop(SAVED).split(",") if SAVED in saved else [""] * len(layers)
        for layer, own in zip(layers, stamps, strict=True):
            layer[STAMP] = own, os.fspath(file_name), saved.get("model")
        session.has_stamped_caches |= any(stamps)
        for cls in [*_classes] if any(stamps) else ():
            _watch(cls)
        return (cache, metadata) if return_metadata else cache

    def quantizing(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def to_quantized(layer: Any, *arguments: Any, **options: Any) -> Any:
            new = stock(layer, *arguments, **options)
            vars(new).update({k: v for k, v in vars(layer).items() if k == STAMP})
            return new

        return to_quantized

    _wrap_methods(caches, "to_quantized", quantizing)
    return by_name(save_prompt_cache, load_prompt_cache)


def watch_batches(generate: Any) -> Wrappers:
    """A batch merges its requests' caches into new ones, and takes them apart again."""

    def inserting(stock: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(stock)

        @functools.wraps(stock)
        def insert(batch: Any, *arguments: Any, **options: Any) -> Any:
            given = signature.bind(batch, *arguments, **options).arguments
            for cache in given.get("caches") or ():
                _meet(batch.model, cache)
            return stock(batch, *arguments, **options)

        return insert

    def extracting(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def extract_cache(batch: Any, *arguments: Any, **options: Any) -> Any:
            _meet(batch.model, cache := stock(batch, *arguments, **options))
            return cache

        return extract_cache

    _wrap_methods(generate, "insert_segments", inserting)
    _wrap_methods(generate, "extract_cache", extracting)
    return {}


def _wrap_methods(module: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """In each of the module's own classes that has a method of that name."""
    for cls in filter(inspect.isclass, [*vars(module).values()]):
        if name in vars(cls) and cls.__module__ == module.__name__:
            setattr(cls, name, wrap(vars(cls)[name]))
