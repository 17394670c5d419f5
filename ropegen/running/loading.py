"""Makes the loader of mlx-lm or mlx-vlm build a model that rotates as its file says."""

import contextvars
import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ropegen.running.session import model_in, remarks, say, session, setting
from ropegen.running.shadowing import standard_library_first

if TYPE_CHECKING:
    from ropegen.audit.correcting import Correction
    from ropegen.audit.keys import Remedy

# While `load_model` runs on this thread, its folder and what config.json is to say.
_keys_to_load: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("keys")


def correcting_wrappers(utils: Any) -> dict[str, Callable[..., Any]]:
    """Replacements for three functions of `mlx_lm.utils` or `mlx_vlm.utils`."""
    stock_load_config, stock_load_model = utils.load_config, utils.load_model
    stock_save_config = utils.save_config
    by_folder: dict[str, Remedy] = {}

    @functools.wraps(stock_load_model)
    def load_model(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(stock_load_model).bind(*arguments, **options)
        folder = os.path.realpath(call.args[0])
        by_folder.pop(folder, None)
        correction = None
        if session.correct:
            keys = stock_load_config(call.args[0])
            try:
                with standard_library_first():
                    correction = _plan(utils.__package__, keys, call.arguments)
            except Exception as error:  # noqa: BLE001 - the stock model goes on.
                remarks.get().append(f"did not correct the rotation: {error}")
        if correction is None:
            return stock_load_model(*arguments, **options)

        call.arguments.pop("model_config", None)  # The remedy's keys include it.
        with setting(_keys_to_load, {folder: correction.remedy.keys_to_load}):
            loaded = stock_load_model(*call.args, **call.kwargs)
        correction.apply(model_in(loaded))
        remarks.get().extend(correction.changes() + correction.caveats())
        by_folder[folder] = correction.remedy
        if isinstance(loaded, tuple):  # mlx-lm saves the configuration that it returns.
            correction.remedy.make_fit_to_save(loaded[1])
        return loaded

    @functools.wraps(stock_load_config)
    def load_config(model_path: Any, *arguments: Any, **options: Any) -> Any:
        folder = os.path.realpath(model_path)
        if keys := _keys_to_load.get({}).get(folder):
            return copy.deepcopy(keys)
        config = stock_load_config(model_path, *arguments, **options)
        if remedy := by_folder.get(folder):
            remedy.make_fit_to_save(config)  # mlx-vlm reads the file again to save it.
        return config

    @functools.wraps(stock_save_config)
    def save_config(config: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        for remedy in by_folder.values():
            is_saved = remedy.file.get("model_type") == config.get("model_type")
            if is_saved and (lost := "; ".join(remedy.unsaved())):
                advice = "so load the saved model under `ropegen run` too"
                say([f"no saved key can mend {lost}, {advice}"])
        return stock_save_config(config, *arguments, **options)

    return {
        wrapper.__name__: wrapper for wrapper in (load_model, load_config, save_config)
    }


def _plan(
    library: str, keys: dict[str, Any], given: dict[str, Any]
) -> "Correction | None":
    """`given` holds the loader's arguments. None for a model with no RoPE."""
    from ropegen.audit.correcting import Correction
    from ropegen.audit.keys import find_remedy
    from ropegen.audit.report import offering_only
    from ropegen.errors import InputError
    from ropegen.models.checkpoint import NoRope, read_checkpoint
    from ropegen.models.flags import Flags

    if "get_model_classes" in given:
        raise ValueError("the program builds the model from classes of its own")
    overrides = given.get("model_config") or {}
    asked = Flags.checked(yarn=session.yarn, max_len=session.max_len)
    refusals = []
    # A model that cannot be extended still gets its own rotation.
    for flags in dict.fromkeys([asked, asked.model_copy(update={"yarn": None})]):
        try:
            checkpoint = read_checkpoint(keys | overrides, flags)
            break
        except NoRope:
            return None
        except InputError as error:
            refusals.append(offering_only(("--yarn", "--max-len"), error.message))
    else:
        raise ValueError(refusals[-1])
    remarks.get().extend(f"did not extend it: {refusal}" for refusal in refusals)
    remedy = find_remedy(checkpoint, library, flags)
    if not remedy.after.port:
        raise ValueError(f"whatever its position keys, {remedy.after.failure}")
    for key, value in overrides.items():
        if not isinstance(value, dict) and remedy.keys_to_load[key] != value:
            raise ValueError(f"the program sets {key} itself")
    correction = Correction(remedy)
    # Without its scaling, a model that stock refuses would load and be wrong.
    if not remedy.before.port and remedy.unsaved() and correction.caveats():
        raise ValueError("; ".join(correction.caveats()))
    return correction
