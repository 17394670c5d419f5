"""Builds a model in mlx-lm, without weights, and reads its RoPE modules."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ropegen.config.spec import Spec
from ropegen.emit.frequencies import frequencies
from ropegen.models.families import Family
from ropegen.models.from_flags import stated_context
from ropegen.models.normalising import key_past_limit, respell_numbers
from ropegen.models.parts import Part
from ropegen.models.request import Request
from ropegen.models.rotation import Model, Rotation
from ropegen.models.stated import Stated
from ropegen.patching.reading import model_specs

LIBRARY = "mlx-lm"
# A model builds a module for each of these, so a larger count would take minutes.
MAX_MODULES = 2048
COUNT_KEY = r"(layers?|experts|blocks|loops)$"
# mlx-lm computes its frequencies in float32.
TOLERANCE = 2e-5


class NotBuilt(Exception):
    """Why mlx-lm gave no rotation."""


def read_model(part: Part, stated: Stated, request: Request) -> Model:
    """The layout, widths and bases are the modules'; a scaling is the file's.

    A module cannot show how its scaling depends on the length, so the model is read
    without it, and then with it, only to see which layers it changes.
    """
    keys = dict(part.keys)
    if stated.base and keys.get("rope_theta") is None:
        keys["rope_theta"] = stated.base.value
    args, plain = _first_built(
        file for unscaled in _without_scaling(keys) for file in _files(part, unscaled)
    )
    scaled = _specs_if_built(_files(part, keys)) if keys.get("rope_scaling") else plain
    context = stated_context(stated, request)
    rotations = {}
    for path, spec in plain.items():
        if spec.inv_freq is not None:
            raise NotBuilt(f"{path} has no base in {LIBRARY}")
        parameters = spec.scaling.model_dump() if spec.scaling else {}
        if scaled.get(path) != spec:
            parameters = _scaling(stated.scaling, scaled.get(path))
        rotations[path] = Rotation(
            spec.head_dim,
            spec.layout,
            parameters | {"rope_theta": spec.base},
            context or spec.max_len,
            None if spec.rotary_dim == spec.head_dim else spec.rotary_dim,
        )
    read = frozenset(part.prefix + field.name for field in dataclasses.fields(args))
    layer_types = getattr(args, "layer_types", None) or []
    return Model(_by_layer_type(rotations, layer_types), Family(), LIBRARY, read)


def _scaling(stated: dict[str, Any], built: Spec | None) -> dict[str, Any]:
    """The file's table, with what the model's code adds: its kind and attention factor."""
    if built is None or built.scaling is None:
        return stated
    factor = getattr(built.scaling, "attention_factor", None)
    return (
        {"attention_factor": factor} | stated | {"rope_type": built.scaling.rope_type}
    )


def note_differences(
    keys: dict[str, Any], ours: dict[str, Spec], request: Request
) -> None:
    """Say how each rotation that mlx-lm makes of this file differs from the nearest of ours."""
    seen = []
    for path, theirs in _specs_if_built([keys]).items():
        if theirs not in seen:
            seen.append(theirs)
            found = min((_differences(theirs, spec) for spec in ours.values()), key=len)
            if found:
                request.note(
                    f"{LIBRARY} rotates differently at {path}: {'; '.join(found)}"
                )


def _differences(theirs: Spec, ours: Spec) -> list[str]:
    there, here = frequencies(theirs), frequencies(ours)
    compared: dict[str, tuple[Any, Any]] = {
        "layout": (theirs.layout, ours.layout),
        "rotary_dim": (theirs.rotary_dim, ours.rotary_dim),
    }
    factors = float(there.attention_factor), float(here.attention_factor)
    if not np.isclose(*factors, rtol=TOLERANCE):
        compared["the attention factor"] = f"{factors[0]:.6g}", f"{factors[1]:.6g}"
    if theirs.pairs == ours.pairs:
        a, b = (np.array(each.inv_freq, float) for each in (there, here))
        gaps = abs(a - b) / np.maximum(abs(b), 1e-30)
        has_bases = theirs.inv_freq is None and ours.inv_freq is None
        if gaps.max() > TOLERANCE and has_bases and theirs.base != ours.base:
            compared["base"] = f"{theirs.base:g}", f"{ours.base:g}"
        elif gaps.max() > TOLERANCE:
            pair = gaps.argmax()
            compared[f"inv_freq[{pair}]"] = f"{a[pair]:.6g}", f"{b[pair]:.6g}"
    return [
        f"{what} is {values[0]} there and {values[1]} here"
        for what, values in compared.items()
        if values[0] != values[1]
    ]


def _files(part: Part, keys: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The part as a model of its own; then, if it is a text model, in its wrapper."""
    yield keys | {"model_type": part.model_type}
    if part.is_text_model and part.wrapper:
        yield from _files(part.wrapper, part.wrapper.keys | {part.key: keys})


def _without_scaling(keys: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield keys | {"rope_scaling": None}
    if isinstance(table := keys.get("rope_scaling"), dict):
        # A few types insist on the table.
        yield keys | {"rope_scaling": table | {"factor": 1.0, "alpha": 1.0}}


def _first_built(files: Iterable[dict[str, Any]]) -> tuple[Any, dict[str, Spec]]:
    failures = []
    for keys in files:
        try:
            return _build(keys)
        except NotBuilt as failure:
            failures.append(failure)
    raise failures[0]


def _specs_if_built(files: Iterable[dict[str, Any]]) -> dict[str, Spec]:
    try:
        return _first_built(files)[1]
    except NotBuilt:
        return {}


def _build(keys: dict[str, Any]) -> tuple[Any, dict[str, Spec]]:
    """The model's arguments, and a spec for each of its attention layers' modules."""
    if keys.get("model_file"):
        raise NotBuilt("its model_file is remote code, which ropegen does not run")
    if key := key_past_limit(keys, COUNT_KEY, MAX_MODULES):
        raise NotBuilt(f"{key} is past {MAX_MODULES}, too many to build in {LIBRARY}")
    try:
        from mlx_lm.utils import _get_classes
    except ImportError:
        raise NotBuilt(f"{LIBRARY}, which may know it, is not installed") from None
    try:
        with contextlib.redirect_stdout(None):
            model_class, args_class = _get_classes(keys)
    except SystemExit:  # OLMo's module prints and exits if a package is missing.
        raise NotBuilt(f"{LIBRARY} needs another package for it") from None
    except Exception:  # noqa: BLE001 (a type may not even be a name)
        raise NotBuilt(f"{LIBRARY} does not know it either") from None
    try:
        args = args_class.from_dict(respell_numbers(keys, float_keys={"factor"}))
        model = model_class(args)  # Lazy: its random weights are never computed.
    except Exception as error:  # noqa: BLE001 (each class fails in its own way)
        reason = " ".join(str(error).split())[:200]
        raise NotBuilt(f"{LIBRARY} cannot build it: {reason}") from None
    specs = {p: s for p, s in model_specs(model).items() if "indexer" not in p}
    if not specs:
        raise NotBuilt(f"in {LIBRARY} it has no RoPE module that can be read")
    return args, specs


def _by_layer_type(
    by_path: dict[str, Rotation], layer_types: list[str]
) -> dict[str, Rotation]:
    """Name the rotations for their layer types, or failing that, bases, or numbers."""

    def layer_type(path: str) -> str:
        index = re.search(r"\.(\d+)\.", path)
        return dict(enumerate(layer_types)).get(int(index[1]), "") if index else ""

    rotations = list(by_path.values())
    namings = (
        list(map(layer_type, by_path)),
        [f"theta_{rotation.parameters['rope_theta']:.0f}" for rotation in rotations],
        [f"layer_{rotations.index(rotation)}" for rotation in rotations],
    )
    candidates = (dict(zip(names, rotations, strict=True)) for names in namings)
    return next(
        named
        for names, named in zip(namings, candidates, strict=True)
        if [named[name] for name in names] == rotations
    )
