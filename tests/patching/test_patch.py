"""`ropegen.patch`: its arguments, its report, and the variants that it takes."""

import copy
import subprocess
import sys
import types

import mlx.core as mx
import mlx_lm
import pytest
from mlx import nn
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import make_prompt_cache
from patching_support import (
    change,
    holder,
    operations,
    patched,
)
from support import FUSING_WINS, ROOT, draw, render
from tiny_lm import LONGROPE, logits, tiny_model

import ropegen
from generated import pythia_70m
from ropegen.emit.loader import scratch_package

pytestmark = pytest.mark.usefixtures("quick_variants")

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SIZES = {"head_dim": 16, "max_len": 16}
VARIANTS = {
    "plain": SIZES,
    "slow": {**SIZES, "base": 1e6},
    # Differs from "slow" only in its lowest frequencies.
    "llama3": {**SIZES, "base": 1e6, "scaling": LLAMA3},
    "woven_partial": {**SIZES, "rotary_dim": 8, "layout": "interleaved"},
    # Equal to "plain", but only as far as max_len.
    "short": {**SIZES, "scaling": LONGROPE},
}


@pytest.fixture(scope="module")
def built():
    with scratch_package(render(VARIANTS, ["metal"])) as load:
        yield types.SimpleNamespace(**{name: load(name) for name in VARIANTS})


def test_the_report():
    _, report = patched(tiny_model("qwen3"))
    blocks = [f"model.layers.{n}.self_attn" for n in range(3)]
    assert report.swapped == [f"{block}.rope" for block in blocks]
    assert report.fused == dict.fromkeys(blocks, "norm_rope_qk: q_norm, k_norm, rope")
    assert not report.skipped and not report.unfused
    assert report.diff.count("+++ mlx_lm.models.qwen3.Attention.__call__") == 1
    assert "-        keys = self.rope(keys)\n" in report.diff


def test_a_layer_without_rope_is_reported():
    _, report = patched(tiny_model("smollm3", no_rope_layer_interval=2))
    assert (len(report.swapped), len(report.fused)) == (2, 2)
    assert "does not rotate" in report.skipped["model.layers.1.self_attn.rope"]
    assert "does not rotate" in report.unfused["model.layers.1.self_attn"]


def test_without_fuse_modules_are_only_swapped():
    stock = tiny_model("qwen3")
    report = ropegen.patch(model := patched(stock)[0], fuse=False, backend="metal")
    assert (len(report.swapped), report.fused, report.diff) == (3, {}, "")
    assert operations(model, mx.array([[1]]))["CustomKernel"] == 6
    assert 0 < change(logits(patched(stock, fuse=False)[0]), logits(stock)) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [("llama", {}), ("qwen3", {}), ("gemma3_text", {"sliding_window": 6})],
)
@pytest.mark.parametrize("max_kv_size", [None, 12])
def test_batches_that_pass_max_len(built, model_type, keys, max_kv_size):
    """The first row is padded far past max_len, and NaN there would reach its tokens."""

    def generated(model):
        generator = BatchGenerator(model, max_tokens=6, max_kv_size=max_kv_size)
        cache = make_prompt_cache(model, max_kv_size)
        if max_kv_size is None:
            model(mx.arange(12)[None], cache=cache)
        caches = [None if max_kv_size else cache, None]
        generator.insert([[3, 1], list(range(14))], caches=caches)
        steps = []
        while responses := generator.next_generated():
            steps += [response.logprobs for response in responses]
        generator.close()
        return mx.stack(steps)

    stock = tiny_model(model_type, **keys)
    model, report = patched(stock, built.plain)
    assert len(report.fused) == 3
    assert 0 < change(generated(model), generated(stock)) < 1e-4


class Frequencies(nn.Module):
    def __init__(self, inv_freq):
        super().__init__()
        self._freqs, self.label = 1 / mx.array(inv_freq), "mine"

    def __call__(self, x, offset=0, stretch=1.0):
        options = {"traditional": False, "base": None, "scale": stretch}
        return mx.fast.rope(x, 16, offset=offset, freqs=self._freqs, **options)


LADDER = [1e4 ** (-i / 8) for i in range(8)]


def test_the_lowest_frequency_alone_tells_modules_apart(built):
    exact = [1e6 ** (-i / 8) for i in range(8)]
    assert ropegen.patch(
        holder(rope=Frequencies(exact)), built.llama3, built.slow
    ).swapped
    other = holder(rope=Frequencies([*exact[:-1], exact[-1] * 1.001]))
    with pytest.raises(ValueError, match="replaced: rope: it rotates differently"):
        ropegen.patch(other, built.slow)


def test_an_unmatched_module_is_left_alone_and_reported(built):
    model = holder(rope=nn.RoPE(16), more=[{"index_rope": nn.RoPE(16, base=10010)}])
    report = ropegen.patch(model, built.plain)
    assert report.swapped == ["rope"]
    assert "rotates differently" in report.skipped["more.0.index_rope"]
    assert type(model.more[0]["index_rope"]) is nn.RoPE


def test_a_swapped_module_keeps_its_class_attributes_and_other_calls(built):
    stock, x = holder(rope=nn.RoPE(16), other=Frequencies(LADDER)), draw(1, 2, 3, 16)
    model, report = patched(stock, built.plain, backend="metal")
    assert report.swapped == ["rope", "other"]
    assert isinstance(model.rope, nn.RoPE) and repr(model) == repr(stock)
    assert (model.rope.base, model.other.label) == (10000, "mine")
    assert operations(model.other, x)["CustomKernel"] == 1
    assert change(model.other(x, 5, stretch=2.0), stock.other(x, 5, stretch=2.0)) == 0
    assert change(model.rope(x, 2**24), stock.rope(x, 2**24)) == 0


def test_a_given_variant_leaves_other_widths_to_stock(built):
    stock = tiny_model("gptj")
    model, report = patched(stock, built.woven_partial)
    assert change(logits(model), logits(stock)) == 0
    assert (len(report.unfused), len(report.skipped)) == (3, 3)
    assert "its heads have 8 columns, unlike" in report.first_reason


class Stretching(nn.Module):
    def __call__(self, x):
        x = self.rope(x, stretch=2.0)
        return x


def test_a_call_with_other_arguments_is_reported(built):
    stock, x = Stretching(), draw(1, 2, 3, 16)
    stock.rope = Frequencies(LADDER)
    model, report = patched(stock, built.plain)
    assert change(model(x), stock(x)) == 0
    assert "arguments that no variant takes" in report.skipped["rope"]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize(
    "options", [{}, {"offset": 7}, {"positions": mx.arange(9) * 2}]
)
@pytest.mark.parametrize("layout", [{}, {"rotary_dim": 8, "layout": "interleaved"}])
def test_the_generic_module(built, dtype, options, layout):
    x = draw(1, 2, 9, 16, dtype=dtype)
    stock = holder(rot=ropegen.RotaryEmbedding(16, **layout))
    model, report = patched(stock, *vars(built).values())
    assert change(model.rot(x, x, **options)[1], stock.rot(x, x, **options)[1]) < 1e-5
    assert (report.swapped, report.pending) == (["rot"], set())
    model = patched(stock, *vars(built).values(), backend="metal")[0]
    assert operations(lambda x: model.rot(x, x, **options), x)["CustomKernel"] == 1


def test_a_variants_own_module_is_fused(built):
    stock = tiny_model("qwen3")
    for layer in stock.layers:
        layer.self_attn.rope = built.slow.RoPE()
    model, report = patched(stock)
    assert set(report.fused.values()) == {"norm_rope_qk: q_norm, k_norm, rope"}
    assert change(logits(model), logits(stock)) < 1e-4
    model = patched(stock, backend="metal")[0]
    assert operations(model, mx.array([[1]]))["CustomKernel"] == 3


def test_patching_again_is_harmless(built):
    stock = tiny_model("gemma3_text", rope_theta=1e6)
    model, first = patched(stock, built.plain)
    assert (len(first.swapped), len(first.skipped)) == (2, 1)
    assert ropegen.patch(model, built.llama3).swapped == first.swapped
    whole = ropegen.patch(model, built.slow)
    assert (len(whole.fused), whole.skipped) == (3, {})
    assert ropegen.patch(model) == whole
    assert change(logits(model), logits(stock)) < 1e-4


def test_a_variant_that_ends_at_max_len_is_never_installed(built):
    with pytest.raises(ValueError, match=r"short depend on the length"):
        ropegen.patch(holder(rope=nn.RoPE(16)), built.short)


def test_bad_arguments(built):
    model = holder(rope=nn.RoPE(16))
    earlier = types.ModuleType("generated.old")
    earlier.SPEC = SIZES
    with pytest.raises(ValueError, match=r"earlier release.*`ropegen build`"):
        ropegen.patch(model, earlier)
    with pytest.raises(TypeError, match=r"generated.NAME"):
        ropegen.patch(model, "plain")
    with pytest.raises(TypeError, match="not tuple"):
        ropegen.patch((model, "a tokenizer"))
    with pytest.raises(ValueError, match="no backend 'gpu'"):
        ropegen.patch(model, backend="gpu")
    with pytest.raises(ValueError, match="has no cuda backend"):
        ropegen.patch(model, built.plain, backend="cuda")
    assert type(model.rope) is nn.RoPE


def test_nothing_to_patch(built):
    model = holder(linear=nn.Linear(2, 2))
    assert ropegen.patch(model) == ropegen.PatchReport()
    with pytest.raises(ValueError, match="holds no RoPE module"):
        ropegen.patch(model, built.plain)


def test_the_random_state_is_not_drawn_on():
    model = tiny_model("qwen3").train()
    for layer in model.layers:
        layer.self_attn.q_proj = nn.Sequential(nn.Dropout(0.5), layer.self_attn.q_proj)
        layer.self_attn.k_norm = nn.Dropout(0.5)
    mx.random.seed(1)
    expected = mx.random.uniform().item()
    mx.random.seed(1)
    assert len(ropegen.patch(model).fused) == 3
    assert mx.random.uniform().item() == expected


WARM_PATCH = """
import mlx.core as mx
from mlx_lm.models import qwen3
from tiny_lm import filled
import ropegen
from generated import pythia_70m

sizes = {"hidden_size": 4096, "num_attention_heads": 256, "num_hidden_layers": 30}
model = qwen3.Model(qwen3.ModelArgs.from_dict(filled(qwen3.ModelArgs, sizes)))
assert len(ropegen.patch(model).fused) == 30
print(mx.get_peak_memory())
"""


@pytest.mark.slow
def test_a_warm_patch_needs_no_compiler_and_no_weight(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEGEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests' / 'patching'}")
    command = [sys.executable, "-c", FUSING_WINS + WARM_PATCH]
    subprocess.run(command, check=True, capture_output=True)
    # With no programs, and no loops that MLX compiled earlier.
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    peak = int(subprocess.run(command, check=True, capture_output=True).stdout)
    assert peak < 4096 * 4096


@pytest.mark.network
def test_pythia_answers_a_long_cached_request_beside_a_fresh_one():
    """Padded to 2,100 positions, the first request passes the variant's max_len."""
    model, tokenizer = mlx_lm.load("EleutherAI/pythia-70m")
    del model.layers[3:]  # Enough for a NaN in the padding to reach real tokens.
    model.set_dtype(mx.float32)
    story = tokenizer.encode(
        "The ship left the harbour at dawn, and sailed west. " * 99
    )
    cache = make_prompt_cache(model)
    model(mx.array([story[:1100]]), cache=cache)

    def replies():
        prompts, caches = [story[1100:1105], story[:1000]], [copy.deepcopy(cache), None]
        return mlx_lm.batch_generate(model, tokenizer, prompts, caches, 8).texts

    expected = replies()
    assert len(ropegen.patch(model, pythia_70m).fused) == 3
    assert pythia_70m.MAX_LEN < 2100
    assert replies() == expected and all(expected)
