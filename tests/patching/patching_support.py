"""What the tests of `patch` share."""

import collections

import mlx.core as mx
from mlx import nn

import ropegen
from ropegen.patching.runtime.classes import stock_copy
from ropegen.verify.host.dispatch import launches


def patched(model, *variants, **options):
    """A newly patched copy, and its report."""
    twin = stock_copy(model)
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
