"""Measuring a port's modules, and comparing them with specs."""

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models import llama
from mlx_lm.models.rope_utils import initialize_rope
from tiny_models import LLAMA, YARN

from ropegen.config.spec import Spec
from ropegen.ports.comparing import differences
from ropegen.ports.fitting import fit_spec
from ropegen.ports.measuring import Unreadable, measure
from ropegen.ports.reader import read_port

CONTEXT = 2**17
SPEC = Spec(head_dim=64, max_len=CONTEXT, base=5e5)


@pytest.mark.parametrize(
    "module, expected",
    [
        (nn.RoPE(64, base=5e5), []),
        (nn.RoPE(64, base=1e4), ["base"]),
        (nn.RoPE(64, base=5e5, scale=0.5), ["scaling"]),
        (nn.RoPE(64, base=5e5, traditional=True), ["layout"]),
        (nn.RoPE(32, base=5e5), ["rotated width"]),
        (nn.RoPE(32, base=5e5, traditional=True), ["layout", "rotated width"]),
        (nn.RoPE(64, base=500100), ["frequency"]),
        (initialize_rope(64, 5e5, False, YARN), ["frequency", "attention factor"]),
    ],
)
def test_each_kind_of_difference_is_named(module, expected):
    found = differences(measure(module, 64, CONTEXT), SPEC)
    assert [d.what.partition(" of pair")[0] for d in found] == expected


def test_a_gpus_coarse_sine_raises_no_alarm_and_hides_no_fault():
    def coarse(base):
        return (
            lambda x, offset: mx.round(nn.RoPE(64, base=base)(x, offset) * 2**12)
            / 2**12
        )

    assert not differences(measure(coarse(5e5), 64, CONTEXT), SPEC)
    (found,) = differences(measure(coarse(4e5), 64, CONTEXT), SPEC)
    assert (found.what, found.port) == ("base", "400000")


def test_what_is_no_rotation_is_refused():
    rope = nn.RoPE(64)
    with pytest.raises(Unreadable, match="not a rotation"):
        measure(lambda x, offset: rope(x, offset) * mx.arange(1, 65), 64, CONTEXT)


def test_a_layer_is_written_as_the_files_own_spec():
    keys = LLAMA | {"rope_theta": 11158840, "rope_scaling": YARN}
    layers = read_port("mlx_lm", keys).layers
    assert [layer.index for layer in layers] == [0, 1]
    assert fit_spec(layers[0], keys, 1024) == Spec(
        head_dim=16, max_len=1024, base=11158840, scaling=YARN
    )


def test_a_model_that_evaluates_its_weights_fills_no_memory(monkeypatch):
    monkeypatch.setattr(
        llama.MLP, "__call__", lambda self, x: mx.eval(self.up_proj.weight)
    )
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    port = read_port("mlx_lm", LLAMA | {"intermediate_size": 2**20})
    assert "cannot be traced" in port.unread["the model"]
    assert mx.get_peak_memory() - before < 2**20
