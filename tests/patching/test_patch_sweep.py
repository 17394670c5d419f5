"""`patch` on a tiny random model of each mlx-lm type that rotates."""

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from patching_support import change, operations, patched, pinned
from tiny_lm import logits, rotating_types, tiny_model

pytestmark = pytest.mark.usefixtures("quick_variants")

# What each becomes. Between them, they spell the pair and the norms in every way.
SAMPLE = {
    "afm7": "rope_qk: rope",
    "deepseek_v3": "rope_qk: rope",
    "exaone4": "norm_rope_qk: q_norm, k_norm, rope",
    "gemma3_text": "norm_rope_qk: q_norm, k_norm, rope",
    "glm4_moe": "norm_rope_qk: q_norm, k_norm, rope",
    "gptj": "rope_qk: rope",
    "llama4_text": "norm_rope_qk: mx.fast.rms_norm, rope",
    "olmo2": "rope_qk: rope",
    "plamo3": "norm_rope_qk: q_norm, k_norm, rope",
    "qwen3": "norm_rope_qk: q_norm, k_norm, rope",
    "stablelm": "rope_qk: rope",
}
# The first needs the ai2-olmo package, and the second a Metal GPU.
UNBUILT = {"olmo", "muse_spark"}
# The types that run each layer more than once.
RUNS = {"iquestloopcoder": 2}


def graph_of(model):
    """The operations of one forward pass."""
    for block in model.modules():
        if type(block).__module__.endswith("dbrx") and "ffn" in block:
            block.ffn = nn.Identity()  # It evaluates the graph.
    cache = make_prompt_cache(model)
    return operations(lambda tokens: model(tokens, cache=cache), mx.arange(6)[None])


def check_type(model_type):
    """The report, and the change in the logits."""
    stock = tiny_model(model_type)
    model, report = patched(stock)
    assert (
        dict(tree_flatten(model.parameters())).keys()
        == dict(tree_flatten(stock.parameters())).keys()
    )
    moved = change(logits(model), logits(stock))
    # With no change at all, the logits would not depend on the rotation.
    assert moved < 1e-4 and (moved > 0) == bool(report.swapped)
    if report.fused:
        before, after = map(graph_of, (stock, patched(stock, backend="metal")[0]))
        runs, whats = RUNS.get(model_type, 1), list(report.fused.values())
        pairs = runs * sum("_qk" in what.split(":")[0] for what in whats)
        # Each pair saves a launch, and every other rotation is one of ours.
        assert after["CustomKernel"] - before["CustomKernel"] == before["RoPE"] - pairs
        assert after["RoPE"] == 0
        absorbed = sum(what.startswith("norm") for what in whats)
        assert (
            absorbed + sum(what.startswith("norm_rope_qk") for what in whats)
            <= before["RMSNorm"] - after["RMSNorm"]
            <= 2 * absorbed
        )
    return report, moved


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_type_is_fused_and_unchanged(model_type):
    report, _ = check_type(model_type)
    assert set(report.fused.values()) == {SAMPLE[model_type]}


@pytest.mark.sweep
def test_every_type():
    results = {}
    for model_type in sorted(set(rotating_types()) - UNBUILT):
        report, moved = results[model_type] = check_type(model_type)
        reasons = {*report.unfused.values(), *report.skipped.values()}
        print(model_type, f"{moved:.0e}", {*report.fused.values()}, reasons or "")
    whats = {name: report.fused.values() for name, (report, _) in results.items()}
    fused = {name for name in whats if whats[name]}
    with_norms = {name for name in fused if any("norm_" in w[:5] for w in whats[name])}
    worst = max(moved for _, moved in results.values())
    print(
        f"{len(results)} types, {len(fused)} fused, {len(with_norms)} with norms; {worst:.0e}"
    )
    assert (fused, with_norms) == (pinned("mlx-lm"), pinned("mlx-lm norms"))
