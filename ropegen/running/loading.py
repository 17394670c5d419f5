"""Makes the loaders of mlx-lm and mlx-vlm build a model that rotates as its file says."""

import contextvars
import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from ropegen.running.models import Loaded
from ropegen.running.session import Wrappers, by_name, model_in, say, setting

# While `load_model` runs on this thread, its folder and what config.json is to say.
_keys_to_load: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("keys")


def correcting_wrappers(utils: Any) -> Wrappers:
    """Replacements for three functions of `mlx_lm.utils` or `mlx_vlm.utils`."""
    stock_load_config, stock_load_model = utils.load_config, utils.load_model
    stock_save_config = utils.save_config
    by_folder: dict[str, Loaded] = {}

    @functools.wraps(stock_load_model)
    def load_model(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(stock_load_model).bind(*arguments, **options)
        path, chosen = call.args[0], call.arguments.get("model_config") or {}
        by_folder.pop(folder := os.path.realpath(path), None)
        loaded = Loaded(utils.__package__, path, stock_load_config(path), chosen)
        loaded.has_own_classes = "get_model_classes" in call.arguments
        keys = {}
        if correction := loaded.plan():
            call.arguments.pop("model_config", None)  # The remedy's keys include it.
            keys[folder] = correction.remedy.keys_to_load
        with setting(_keys_to_load, keys):
            result = stock_load_model(*call.args, **call.kwargs)
        # mlx-lm saves the configuration that it returns.
        loaded.config = result[1] if isinstance(result, tuple) else {}
        loaded.finish(model_in(result), correction)
        by_folder[folder] = loaded
        return result

    @functools.wraps(stock_load_config)
    def load_config(model_path: Any, *arguments: Any, **options: Any) -> Any:
        folder = os.path.realpath(model_path)
        if keys := _keys_to_load.get({}).get(folder):
            return copy.deepcopy(keys)
        config = stock_load_config(model_path, *arguments, **options)
        if (loaded := by_folder.get(folder)) and loaded.correction:
            # mlx-vlm reads the file again to save it.
            loaded.correction.remedy.make_fit_to_save(config)
        return config

    @functools.wraps(stock_save_config)
    def save_config(config: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        for loaded in by_folder.values():
            is_saved = loaded.keys.get("model_type") == config.get("model_type")
            remedy = loaded.correction and loaded.correction.remedy
            if is_saved and remedy and (lost := "; ".join(remedy.unsaved())):
                advice = "so load the saved model under `ropegen run` too"
                say([f"no saved key can mend {lost}, {advice}"])
        return stock_save_config(config, *arguments, **options)

    return by_name(load_model, load_config, save_config)


def encoder_wrappers(loader: Any) -> Wrappers:
    """mlx-vlm's embedding, reranker and token classification loaders all end in one."""
    stock: Callable[..., Any] = loader.load_encoder_model
    stock_load_config = inspect.unwrap(loader.load_config)

    @functools.wraps(stock)
    def load_encoder_model(*arguments: Any, **options: Any) -> Any:
        from ropegen.ports.libraries import encoder_port

        call = inspect.signature(stock).bind(*arguments, **options)
        call.apply_defaults()
        given, path = call.arguments, call.args[0]
        keys = given.get("config") or stock_load_config(path)
        port = encoder_port(keys, given["model_remapping"], given["model_class_name"])
        loaded = Loaded(port, path, keys, given["config_overrides"] or {})
        if correction := loaded.plan():
            keys = correction.remedy.keys_to_load
        given["config"] = copy.deepcopy(keys)
        loaded.finish(model := stock(*call.args, **call.kwargs), correction)
        return model

    return by_name(load_encoder_model)
