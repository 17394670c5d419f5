"""`ropegen bench --model`, on a tiny random model. No time is asserted."""

import json
from pathlib import Path

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models import qwen3

from ropegen.bench import model as bench
from ropegen.bench.model import Comparison, Speed

COMMAND = "bench --model tiny --rounds 6 --json figures.json"


@pytest.fixture
def tiny(monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setenv("ROPEGEN_CACHE", str(tmp_path_factory.getbasetemp() / "run"))
    mx.random.seed(0)
    arguments = qwen3.ModelArgs(
        model_type="qwen3",
        vocab_size=20,
        hidden_size=32,
        intermediate_size=8,
        num_hidden_layers=2,
        head_dim=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        rms_norm_eps=1e-5,
        rope_theta=500.0,
        max_position_embeddings=64,
        tie_word_embeddings=True,
    )
    model = qwen3.Model(arguments)
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(vars(arguments)))
    monkeypatch.setattr(bench, "load", lambda name: (model, [3, 1, 4, 15, 9]))
    return model


def test_a_model_is_compared_with_its_patched_copy(ropegen_cli, tiny):
    result = ropegen_cli(COMMAND)
    figures = json.loads(Path("figures.json").read_text())
    assert result.exit_code == 0 and "fused 2 of 2" in result.output
    assert figures["verdict"] in result.output and not figures["stock_rotates_wrongly"]
    assert 0 < figures["logit_change"] < 1e-5
    stock, patched = figures["launches_a_layer"]
    assert 0 < patched < stock
    assert type(tiny.layers[0].self_attn.rope) is nn.RoPE


def test_a_stock_model_that_rotates_wrongly_is_named(ropegen_cli, tiny):
    keys = vars(tiny.args) | {"model_type": "llama"}
    keys["rope_parameters"] = {"rope_theta": keys.pop("rope_theta")}
    Path("tiny/config.json").write_text(json.dumps(keys))
    result = ropegen_cli(COMMAND)
    assert result.exit_code == 0 and "`ropegen audit tiny` says how" in result.output
    assert json.loads(Path("figures.json").read_text())["stock_rotates_wrongly"]


def test_a_wrong_patch_fails(ropegen_cli, tiny, monkeypatch):
    def wrong(model):
        for layer in model.layers:
            layer.self_attn.rope = nn.RoPE(16, base=400.0)
        return patch(type(tiny)(tiny.args))

    patch = bench.patch
    monkeypatch.setattr(bench, "patch", wrong)
    result = ropegen_cli(COMMAND)
    assert (
        result.exit_code == 1 and "Do not keep the patch: the logits" in result.output
    )


@pytest.mark.parametrize("rounds, rank", [(6, 1), (9, 2), (20, 6), (100, 40)])
def test_the_interval_is_the_sign_tests(rounds, rank):
    speed = Speed.of([1] * rounds, range(rounds, 0, -1))
    assert (speed.low, speed.high) == (rank, rounds + 1 - rank)


def test_a_drift_that_both_models_share_hides_nothing():
    speed = Speed.of(range(1, 11), [1.02 * rate for rate in range(1, 11)])
    assert speed.low == pytest.approx(1.02) == speed.high


FASTER, SLOWER, NOISY = [1.03] * 6, [0.9] * 6, [1.2] * 5 + [0.99]


@pytest.mark.parametrize(
    "prefill, decode, change, verdict",
    [
        (NOISY, FASTER, 0, "Keep the patch: decode is 3.0% faster."),
        (SLOWER, NOISY, 0, "Do not keep the patch: prefill is 10.0% slower."),
        (FASTER, SLOWER, 0, "It depends on your workload: prefill is 3.0% faster and"),
        (NOISY, NOISY, 0, "No change in speed stands out"),
        (FASTER, FASTER, float("nan"), "Do not keep the patch: the logits"),
    ],
)
def test_the_verdict_respects_the_noise(prefill, decode, change, verdict):
    speeds = {
        "prefill": Speed.of([1] * 6, prefill),
        "decode": Speed.of([1] * 6, decode),
    }
    result = Comparison("", "", "", 1, 1, 6, speeds, (2, 1), change, 1e-3)
    assert result.verdict.startswith(verdict)


@pytest.mark.parametrize(
    "options, message",
    [
        ("--model . --suite", "--model times no variants"),
        ("--rounds 9", "need --model"),
        ("--model . --rounds 5", "--rounds"),
        ("--model . --json no/file", "a folder that exists"),
        ("--model .", "mlx-lm cannot load it"),
    ],
)
def test_bad_options(ropegen_cli, options, message):
    result = ropegen_cli(f"bench {options}")
    assert result.exit_code == 2 and message in result.output
