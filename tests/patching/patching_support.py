"""What the tests of `patch` share."""

import collections
import copy
import types
from pathlib import Path

import mlx.core as mx
import tomli
from mlx import nn

import ropegen
from ropegen.patching.notes import NOTES
from ropegen.verify.host.dispatch import launches


def patched(model, *variants, **options):
    """A newly patched copy, and its report."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        vars(module).pop(NOTES, None)
    return twin, ropegen.patch(twin, *variants, **options)


def operations(function, *inputs):
    """How often each primitive is in a call's graph; ours are "CustomKernel"."""
    counts = collections.Counter(launches(function, *inputs))
    # On the CPU, `mx.fast` records plain operations.
    counts["RoPE"] += counts["Sin"]
    counts["RMSNorm"] += counts["Rsqrt"]
    return counts


def holder(**modules):
    model = nn.Module()
    for name, module in modules.items():
        setattr(model, name, module)
    return model


def change(got, expected):
    """The largest difference, as a share of the largest value."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return (mx.abs(got - expected).max() / mx.abs(expected).max()).item()


def counting(cached_variant, calls):
    """A stand-in for the cache, whose variants note each call that they serve."""

    def noted(function):
        return lambda *a, **k: (function(*a, **k), calls.append(function))[0]

    def variant(*request, **form):
        members = vars(cached_variant(*request, **form))
        own = {name: noted(members[name]) for name in members if "rope" in name}
        return types.SimpleNamespace(**members | own)

    return variant


def pinned(name):
    """The model types that a sweep must find fused."""
    text = Path(__file__).with_name("fused_types.toml").read_text()
    return set(tomli.loads(text)[name].split())
