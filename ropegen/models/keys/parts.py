"""Finds, in a model's file, the configuration of the part that is to be read."""

import reprlib
from dataclasses import dataclass, replace
from typing import Any

from ropegen.errors import InputError
from ropegen.models.keys.spellings import SCALING_TABLES, describes_attention
from ropegen.models.keys.transformers_config import (
    config_class,
    declared_keys,
    normalise,
)
from ropegen.models.model_types.record import ModelType
from ropegen.models.model_types.table import record_of
from ropegen.models.request import Request

# Where wrappers keep their text model.
TEXT_KEYS = ("text_config", "llm_config", "language_config")
META_SIZES = {"dim", "n_heads"}


@dataclass(frozen=True)
class Part:
    """A whole file, or a configuration nested in it, with its keys as they are written."""

    keys: dict[str, Any]
    model_type: Any
    wrapper: "Part | None" = None
    # Its key in the wrapper.
    key: str = ""
    # Its attribute in the wrapper's transformers configuration, if that builds it.
    attribute: str | None = None
    # Whether it is the wrapper's text model, which the wrapper's RoPE keys describe too.
    is_text_model: bool = False
    # Whether `model_type` only stands in for a type whose code we do not know.
    is_stand_in: bool = False

    @property
    def path(self) -> tuple[str, ...]:
        return (*self.wrapper.path, self.key) if self.wrapper else ()

    @property
    def record(self) -> ModelType:
        return record_of(self.model_type)

    @property
    def is_vision_tower(self) -> bool:
        """By its name, or by what transformers says of its type."""
        rope_type = getattr(config_class(self.model_type), "default_rope_type", None)
        has_text = self.keys.keys() & {"vocab_size", *TEXT_KEYS}
        is_named = str(self.model_type).endswith("_vision") and not has_text
        return (
            rope_type == "axial"
            or is_named
            or self.key.startswith(("vision", "visual"))
        )

    @property
    def has_metas_keys(self) -> bool:
        """Such a file is for Meta's or Mistral's code, whatever type it names."""
        declared = declared_keys(self.model_type)
        sizes = self.keys.keys() & {*META_SIZES, "hidden_size"}
        return bool(declared) and sizes == META_SIZES and sizes.isdisjoint(declared)

    def as_type(self, model_type: str) -> "Part":
        return replace(self, model_type=model_type, attribute=None)

    def config(self, request: Request) -> Any:
        """Its transformers configuration, with any defaults that its wrapper gives."""
        if self.wrapper is None or self.attribute is None:
            keys = self.keys | {"model_type": self.model_type}
            if is_wrapper(self.model_type):
                # These are its text model's, and the wrapper's class fails on them.
                own = declared_keys(self.model_type)
                keys = {k: keys[k] for k in keys if k in own or k not in SCALING_TABLES}
            return normalise(keys, request)
        nested = {self.key: self.keys} if self.keys else {}
        wrapper = replace(self.wrapper, keys=self.wrapper.keys | nested)
        return getattr(wrapper.config(request), self.attribute)


def find_part(keys: dict[str, Any], request: Request) -> Part:
    """The part that `--part` names, or else the text model."""
    flags = request.flags
    is_diffusers = "_class_name" in keys and not config_class(keys.get("model_type"))
    part = Part(keys, keys.get("_class_name" if is_diffusers else "model_type"))
    if is_diffusers and flags.part is not None:
        raise request.refusal("--part: diffusers gives each part a folder; pass that")
    for key in flags.part.split(".") if flags.part is not None else []:
        part = _named_part(part, key, request)
    if flags.model_type is None:
        return _respelt(_text_model(part, request))
    if not (config_class(flags.model_type) or record_of(flags.model_type).layout):
        raise InputError(
            f"--model-type: ropegen does not know {flags.model_type!r}; "
            "use a type such as llama or deepseek_v3"
        )
    if not is_wrapper(flags.model_type):
        # The file's own type may be what fails, so it is the last resort.
        part = _written_text_model(part) or _text_model(part, request)
    is_known = part.record.layout and config_class(part.model_type)
    part = _text_model(part.as_type(flags.model_type), request)
    return _respelt(replace(part, is_stand_in=not is_known))


def _respelt(part: Part) -> Part:
    keys = part.record.file_keys(part.keys)
    if keys.get("model_type") != part.keys.get("model_type"):
        part = part.as_type(keys["model_type"])
    part = replace(part, keys=keys)
    return replace(part, is_stand_in=part.is_stand_in or part.has_metas_keys)


def built_parts(model_type: Any) -> list[str]:
    """The keys at which transformers builds a nested configuration."""
    return list(getattr(config_class(model_type), "sub_configs", ()))


def is_wrapper(model_type: Any) -> bool:
    return bool(built_parts(model_type)) and not record_of(model_type).layout


def _named_part(wrapper: Part, key: str, request: Request) -> Part:
    is_text_model = key in TEXT_KEYS
    keys = wrapper.keys.get(key)
    if key in built_parts(wrapper.model_type):
        config = getattr(wrapper.config(request), key)
        if config is not None:
            part = Part(keys or {}, config.model_type, wrapper, key, key, is_text_model)
            return _or_flat(part) if is_text_model else part
    if not isinstance(keys, dict):
        parts = [key for key, value in wrapper.keys.items() if isinstance(value, dict)]
        raise request.refusal(
            f"--part {key!r} is not a nested configuration; "
            f"drop the flag, or use one of {reprlib.repr(parts)}"
        )
    part = Part(keys, keys.get("model_type"), wrapper, key, None, is_text_model)
    if part.is_vision_tower and "vision_config" in built_parts(part.model_type):
        # Towers are often saved under the type of the whole model that they came from.
        whole = normalise({"model_type": part.model_type}, request)
        return part.as_type(whole.vision_config.model_type)
    return part


def _text_model(part: Part, request: Request) -> Part:
    while inner := _built_text_model(part, request) or _written_text_model(part):
        part = inner
    return part


def _built_text_model(wrapper: Part, request: Request) -> Part | None:
    """The part in which transformers finds the text model."""
    if not is_wrapper(wrapper.model_type):
        return None
    config = wrapper.config(request)
    text = config.get_text_config(decoder=True)
    for attribute in config.sub_configs:
        inner: Any = getattr(config, attribute, None)
        if _holds(inner, text):
            # Some wrappers still load the key that their first checkpoints used.
            written = (
                key
                for key in (attribute, *TEXT_KEYS)
                if isinstance(wrapper.keys.get(key), dict)
            )
            key = next(written, attribute)
            keys = wrapper.keys.get(key) or {}
            return _or_flat(Part(keys, inner.model_type, wrapper, key, attribute, True))
    return None


def _holds(config: Any, text: Any) -> bool:
    return config is text or any(
        _holds(getattr(config, key, None), text)
        for key in getattr(config, "sub_configs", ())
    )


def _or_flat(text: Part) -> Part:
    """A wrapper with no nested text model may have that model's keys as its own."""
    wrapper = text.wrapper
    if wrapper and not text.keys and any(map(describes_attention, wrapper.keys)):
        return wrapper.as_type(text.model_type)
    return text


def _written_text_model(wrapper: Part) -> Part | None:
    for key in TEXT_KEYS:
        keys = wrapper.keys.get(key)
        if keys and isinstance(keys, dict):
            # A tower's type, such as pixtral, says nothing of the text model beside it.
            inherited = None if wrapper.is_vision_tower else wrapper.model_type
            model_type = keys.get("model_type") or inherited
            return Part(keys, model_type, wrapper, key, is_text_model=True)
    return None
