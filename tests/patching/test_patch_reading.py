"""Reading a spec off a module, and refusing one that no spec fits."""

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models.rope_utils import initialize_rope
from patching_support import holder
from tiny_lm import LONGROPE, YARN, tiny_model

import ropegen
from ropegen.patching.reading.modules import model_specs, read_modules

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}


@pytest.mark.parametrize(
    ("model_type", "keys", "expected"),
    [
        ("llama", {"rope_theta": 123456.7}, "base=123456.7 layout=half rotary_dim=16"),
        ("llama", {"rope_scaling": LLAMA3}, "rotary_dim=16 scaling=llama3"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 3}}, "scaling=linear"),
        ("qwen2", {"rope_scaling": YARN}, "scaling=yarn"),
        ("gpt_oss", {"rope_scaling": YARN | {"truncate": False}}, "scaling=yarn"),
        ("phi3", {"rope_scaling": LONGROPE}, "scaling=longrope"),
        (
            "glm4",
            {},
            "head_dim=16 max_len=64 base=10000.0 layout=interleaved rotary_dim=8",
        ),
        ("deepseek_v2", {"qk_rope_head_dim": 8}, "head_dim=8"),
        ("gptj", {}, "head_dim=8"),
    ],
)
def test_specs_are_exact_and_have_the_real_width(model_type, keys, expected):
    specs = model_specs(tiny_model(model_type, **keys))
    assert len(specs) == 3
    assert all(expected in spec.describe() for spec in specs.values())


def test_a_scaling_with_no_configuration_is_listed():
    rope = initialize_rope(16, 10000.0, False, YARN, 64)
    spec = model_specs(holder(rope=rope))["rope"]
    assert spec.inv_freq == tuple(1 / f for f in rope._freqs.tolist())
    assert spec.attention_factor == pytest.approx(rope.mscale, 1e-7)


def test_the_width_shows_through_quantised_layers():
    model = tiny_model("phi")
    nn.quantize(model, group_size=32)
    for layer in model.layers:
        del layer.self_attn.head_dim
    assert {s.head_dim for s in model_specs(model).values()} == {16}


def rotate(x, offset=0, base=10000.0):
    options = {"traditional": False, "base": base, "scale": 1.0, "offset": offset}
    return mx.fast.rope(x, 16, **options)


def module_of(call):
    return type("RoPE", (nn.Module,), {"__call__": call, "dims": 16})()


def changing_at(length):
    def call(self, q, k):
        base = 10000.0 if q.shape[-2] < length else 20000.0
        return rotate(q, base=base), rotate(k, base=base)

    return module_of(call)


class TableRoPE(nn.Module):
    """It has no rows past its table, and MLX would read on."""

    def __init__(self):
        super().__init__()
        self._angles = mx.arange(100)[:, None] * 1e4 ** -(mx.arange(8) / 8)

    def __call__(self, x, offset=0):
        angles = mx.tile(self._angles[offset + mx.arange(x.shape[-2])], 2)
        return x * angles.cos() + ropegen.rotate_half(x) * angles.sin()


def dynamic(_, x, offset=0):
    return rotate(x, offset, 1e4 * max(1, (offset + x.shape[-2]) / 2**20))


UNREADABLE = {
    "dynamic": (module_of(dynamic), "length"),
    "changes at 3000": (changing_at(3000), "and length"),
    "changes at a million": (changing_at(10**6), "the length"),
    "held back": (
        module_of(lambda _, x, offset=0: rotate(x, mx.minimum(offset, 5000))),
        "every position",
    ),
    "another default": (
        module_of(lambda _, x, offset=1: rotate(x, offset)),
        "position",
    ),
    "clips": (
        module_of(lambda _, x, offset=0: rotate(mx.minimum(x, 1e3), offset)),
        "applies Minimum",
    ),
    "stops gradients": (
        module_of(lambda _, x, offset=0: rotate(mx.stop_gradient(x), offset)),
        "stops gradients",
    ),
    "tokens first": (
        module_of(
            lambda _, x, offset=0: rotate(x.swapaxes(1, 2), offset).swapaxes(1, 2)
        ),
        "does not rotate",
    ),
    "swaps q and k": (module_of(lambda _, q, k: (rotate(k), rotate(q))), "position"),
    "other in training": (
        module_of(lambda m, x, offset=0: rotate(x, offset, 1e4 if m.training else 1e5)),
        "in training",
    ),
    "narrows": (
        module_of(lambda _, x, offset=0: rotate(x, offset).astype(mx.float16)),
        "dtype",
    ),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_no_spec_fits(name):
    module, reason = UNREADABLE[name]
    (reading,) = read_modules(holder(rope=module, head_dim=16)).values()
    assert reason in str(reading) and isinstance(reading, Exception)


def test_a_table_is_not_read_past_its_end():
    assert model_specs(holder(rope=TableRoPE(), head_dim=16))["rope"].base == 10000
