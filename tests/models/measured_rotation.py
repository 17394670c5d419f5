"""Measures the rotations that a transformers model really applies. Needs torch.

The model is built at full size with no weights and run on a few tokens. Each call that
its attention layers make to a rotary function is repeated on basis vectors, which gives
that rotation's matrices. Nothing here knows about ropegen.
"""

import importlib.util
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import MODEL_MAPPING, PreTrainedModel

MAX_AXES = 4
# Position 0, position 1, position 1 on each axis alone, then the last position.
TOKENS = MAX_AXES + 3
MAX_LAYERS = 13
SLOW_BLOCK = "(Experts|MoE|Mixer|DeltaNet|DeltaAttention|LinearAttention)$"


class _Enough(Exception):
    """Stops a model whose layers have begun to repeat."""


class CannotRun(Exception):
    """transformers' code did not run on this configuration."""


@dataclass
class Measured:
    layer_type: str | None
    # (token, column in, column out) over the whole head, or the slice for MLA.
    matrices: np.ndarray
    # The layer's number, if it has one and ran as part of its model.
    index: int | None = None
    # The softmax scale of an MLA layer, over the usual one.
    softmax_factor: float = 1.0


def probe_positions(max_len: int) -> np.ndarray:
    """The position of each token on each axis."""
    steps = np.eye(MAX_AXES, dtype=int)
    return np.array([[0, 1, *step, max_len - 1] for step in steps])


def modelling_module(config: Any) -> Any:
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    if importlib.util.find_spec(name) is None:  # It borrows another type's code.
        name = MODEL_MAPPING[type(config)].__module__
    return importlib.import_module(name)


def measure(config: Any, max_len: int) -> list[Measured]:
    """A rotation for each attention layer that has one."""
    config._attn_implementation = "eager"
    module = modelling_module(config)
    attempts = [
        partial(_run_model, model_class, given)
        for model_class in _model_classes(config)
        for given in ("input_ids", "inputs_embeds")
    ]
    # Some models need audio, images or an encoder's output; their layers do not.
    attempts += [
        partial(_run_layer, attention, rotary)
        for attention in _classes_for(config, "Attention")
        for rotary in _classes_for(config, "RotaryEmbedding")
    ]
    failures = []
    for attempt in attempts:
        measured: list[Measured] = []
        try:
            with (
                torch.no_grad(),
                mock.patch("torch.nn.functional.linear", _cheap_linear),
                _recording(module, config, measured),
                suppress(_Enough),
            ):
                attempt(config, max_len)
            return measured
        except Exception as error:  # noqa: BLE001
            failures.append(f"{type(error).__name__}: {error}"[:150])
    raise CannotRun("; ".join(failures))


def _classes_for(config: Any, suffix: str) -> list[type]:
    """The text tower's classes of one kind, those made for this configuration first."""
    classes = [
        value
        for name, value in vars(modelling_module(config)).items()
        if name.endswith(suffix) and not re.search("Vision|Cross", name)
    ]
    return sorted(classes, key=lambda cls: _declared_config(cls) is not type(config))


def _declared_config(cls: type) -> Any:
    parameter = inspect.signature(cls.__init__).parameters.get("config")
    return parameter and parameter.annotation


def _model_classes(config: Any) -> list[type]:
    """The models built from this configuration, those without a task head first."""

    def takes_config(model_class: type) -> bool:
        declared = [model_class.config_class, _declared_config(model_class)]
        declared.append(borrowed is model_class and type(config))
        return type(config) in declared and "forward" in vars(model_class)

    module = modelling_module(config)
    is_borrowed = not module.__name__.startswith(
        type(config).__module__.rpartition(".")[0] + "."
    )
    borrowed = MODEL_MAPPING[type(config)] if is_borrowed else None
    classes = [
        value
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, PreTrainedModel)
    ]
    return sorted(filter(takes_config, classes), key=lambda c: "For" in c.__name__)[:2]


def _weightless(build: Callable[[], Any]) -> Any:
    with torch.device("meta"):
        model = build()
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
        if buffers and isinstance(model, PreTrainedModel):
            # As from_pretrained does: this computes inv_freq.
            model._init_weights(module)
        for name, weight in list(module.named_parameters(recurse=False)):
            filler = torch.full((), 0.5, dtype=weight.dtype).expand(weight.shape)
            module._parameters[name] = torch.nn.Parameter(filler, requires_grad=False)
        if re.search(SLOW_BLOCK, type(module).__name__):
            _skip(module)
    return model.eval()


def _skip(module: Any) -> None:
    """Pass over a slow block that holds no attention."""
    module.forward = lambda *args, **kwargs: [*args, *kwargs.values()][0]


def _cheap_linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return torch.full((*x.shape[:-1], weight.shape[0]), 0.1, dtype=x.dtype)


def _run_model(model_class: type, given: str, config: Any, max_len: int) -> None:
    model = _weightless(lambda: model_class(config))
    for path, module in model.named_modules():
        if index := re.search(r"(?:layers?|h|blocks)\.(\d+)\.", path):
            module.index_in_model = int(index[1])
        if type(module).__name__.endswith("RotaryEmbedding"):
            _move_tokens(module, max_len)
    if config.model_type == "roformer":
        table = model.encoder.embed_positions
        rows = table.create_weight()[probe_positions(max_len)[0]]
        table.forward = lambda *args, **kwargs: rows
    tokens = torch.full((1, TOKENS), 5)
    embedded = torch.ones(1, TOKENS, config.hidden_size)
    model(**{given: tokens if given == "input_ids" else embedded}, use_cache=False)


def _run_layer(attention: type, rotary_class: type, config: Any, max_len: int) -> None:
    rotary = rotary_class(config)
    _move_tokens(rotary, max_len)
    x = torch.ones(1, TOKENS, config.hidden_size)
    layer_types = getattr(config, "layer_types", None) or [None]
    for layer_type in set(layer_types) - {"conv"}:
        known = {
            "config": config,
            "layer_idx": layer_types.index(layer_type),
            "layer_type": layer_type,
            "is_causal": True,
            "hidden_size": config.hidden_size,
            "num_heads": config.num_attention_heads,
            "num_attention_heads": config.num_attention_heads,
            "num_key_value_heads": config.num_attention_heads,
            "x": x,
            "hidden_states": x,
            "context_hidden_states": x[:, :0],
            "position_ids": torch.arange(TOKENS)[None],
            "attention_mask": None,
        }
        known["position_embeddings"] = _call(rotary, rotary_class.forward, known)
        layer = _weightless(partial(_call, attention, attention.__init__, known))
        layer.rotary_emb = rotary  # A few layers hold their own.
        _call(layer, layer.forward, known)


def _call(target: Any, function: Any, known: dict[str, Any]) -> Any:
    wanted = list(inspect.signature(function).parameters)
    if "args" in wanted:  # A decorator has hidden a layer's usual arguments.
        wanted = ["config", "layer_idx"]
    return target(**{key: known[key] for key in wanted if key in known})


def _move_tokens(rotary: Any, max_len: int) -> None:
    """Make a rotary module see the probe's positions."""
    forward = rotary.forward

    def moved(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(forward).bind(*args, **kwargs)
        given = call.arguments["position_ids"]
        sections = getattr(rotary, "mrope_section", None)
        positions = torch.tensor(probe_positions(max_len))[:, None]
        if given.shape[-1] == TOKENS:
            axes = len(sections) if isinstance(sections, list) else len(given)
            has_axes = given.ndim == 3 or isinstance(sections, list)
            call.arguments["position_ids"] = (
                positions[:axes] if has_axes else positions[0]
            )
        return forward(*call.args, **call.kwargs)

    rotary.forward = moved


@contextmanager
def _recording(module: Any, config: Any, measured: list[Measured]) -> Iterator[None]:
    seen = set()

    def recorder(apply: Callable[..., Any]) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            layer = inspect.currentframe().f_back.f_locals.get("self")
            # A sparse-attention indexer has a rotation of its own, which is left out.
            name = type(layer).__name__
            if ("Attention" in name or "MLA" in name) and layer not in seen:
                seen.add(layer)
                matrices = _matrices(apply, args, kwargs)
                measured.append(
                    Measured(
                        _layer_type(layer, config),
                        _over_whole_head(matrices, layer, args[0]),
                        getattr(layer, "index_in_model", None),
                        _softmax_factor(layer),
                    )
                )
            if len(measured) == MAX_LAYERS:
                raise _Enough
            return apply(*args, **kwargs)

        return record

    with ExitStack() as stack:
        for name, apply in list(vars(module).items()):
            if name.startswith("apply_") and "rotary" in name:
                stack.enter_context(mock.patch.object(module, name, recorder(apply)))
        if config.model_type == "roformer":  # Its function is a method, tables first.
            layer, name = (
                module.RoFormerSelfAttention,
                "apply_rotary_position_embeddings",
            )
            method = getattr(layer, name)
            record = recorder(lambda q, k, table: method(table, q, k))
            moved = lambda self, table, q, k: record(q, k, table)
            stack.enter_context(mock.patch.object(layer, name, moved))
        yield


def _matrices(apply: Callable[..., Any], args: Any, kwargs: Any) -> np.ndarray:
    query = args[0]
    width = query.shape[-1]
    tokens_first = query.shape[1] == TOKENS and query.shape[2] != TOKENS
    # One head for each basis vector.
    basis = torch.eye(width)[None, None].expand(1, TOKENS, -1, -1).contiguous()
    basis = basis if tokens_first else basis.transpose(1, 2)
    second = list(inspect.signature(apply).parameters)[1]
    probes = [basis, basis] if second in ("k", "xk") and len(args) > 1 else [basis]
    result = apply(*probes, *args[len(probes) :], **kwargs)
    rotated = (result[0] if isinstance(result, tuple) else result)[0]
    return (rotated if tokens_first else rotated.transpose(0, 1)).numpy().copy()


def _over_whole_head(matrices: np.ndarray, layer: Any, query: Any) -> np.ndarray:
    """Add the columns that the layer sliced off before it rotated the rest."""
    width = matrices.shape[-1]
    head = getattr(layer, "head_dim", getattr(layer, "head_size", width))
    if hasattr(layer, "qk_rope_head_dim") or head == width:
        return matrices
    start = query.storage_offset() % head
    whole = np.tile(np.eye(head, dtype=np.float32), (TOKENS, 1, 1))
    whole[:, start : start + width, start : start + width] = matrices
    return whole


def _layer_type(layer: Any, config: Any) -> str | None:
    layer_types = getattr(config, "layer_types", None) or []
    index = getattr(layer, "layer_idx", None)
    return dict(enumerate(layer_types)).get(index)


def _softmax_factor(layer: Any) -> float:
    if not hasattr(layer, "qk_head_dim"):
        return 1.0
    return layer.scaling * layer.qk_head_dim**0.5
