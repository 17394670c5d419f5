"""`patch` on mlx-vlm: the language model's M-RoPE, and the vision tower."""

import contextlib
import pickle
import types

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from patching_support import change, operations, patched
from support import draw

import ropegen

pytest.importorskip("mlx_vlm")
pytestmark = pytest.mark.usefixtures("quick_variants")

import tiny_vlm as tiny
from mlx_vlm.models import rope_utils

POSITIONS = mx.array([[[0, 1, 2, 2]], [[0, 1, 2, 7]], [[0, 1, 5, 3]]])


def text_attention(model):
    return model.language_model.model.layers[0].self_attn


def as_on_a_mac(model, monkeypatch, kernel=rope_utils._mrope_apply):
    """There, each layer calls `apply_rotary`, which has a kernel of its own."""

    def compiled(dim, rank, pairing):
        return mx.compile(lambda *arrays: kernel(*arrays, pairing))

    monkeypatch.setattr(rope_utils, "_compiled_mrope_apply", compiled)
    for layer in model.language_model.model.layers:
        layer.self_attn.rotary_emb.fused_apply = True
        layer.self_attn.rotary_emb._compiled_apply = {}
    tiny.text_logits(model)


@pytest.mark.parametrize("has_kernel", [False, True])
@pytest.mark.parametrize(("model_type", "norms"), [("qwen2_5_vl", 0), ("qwen3_vl", 6)])
def test_both_towers_take_one_launch_a_layer(
    model_type, norms, has_kernel, monkeypatch
):
    stock = tiny.tiny_vlm(model_type)
    if has_kernel:
        as_on_a_mac(stock, monkeypatch)
    model, report = patched(stock)
    assert (len(report.fused), report.unfused) == (6, {})
    for outputs in (tiny.text_logits, tiny.image_logits):
        assert 0 < change(outputs(model), outputs(stock)) < 1e-4

    def graphs(m):
        pixels, grid = tiny.picture()
        text = m.language_model.model
        return (
            operations(lambda x: text(x, position_ids=POSITIONS), mx.arange(4)[None]),
            operations(lambda x: m.vision_tower(x, grid), pixels),
        )

    text, vision = graphs(patched(stock, backend="metal")[0])
    assert (text["CustomKernel"], text["Sin"]) == (3, 0)
    assert graphs(stock)[0]["RMSNorm"] - text["RMSNorm"] == norms
    # The tower's layers share one table.
    assert (vision["CustomKernel"], vision["Sin"]) == (3, 1)


def test_a_kernel_that_differs_from_the_portable_code_is_kept(monkeypatch):
    stock = tiny.tiny_vlm("qwen2_5_vl")
    as_on_a_mac(stock, monkeypatch, lambda q, k, *_: (q, k))
    model, report = patched(stock)
    assert change(tiny.text_logits(model), tiny.text_logits(stock)) == 0
    assert len(report.fused) >= 3


def doubled_in_place(cos, sin):
    cos *= 2
    return cos, sin


TABLES = {
    "swapped": lambda cos, sin: (sin, cos),
    "no rotation": lambda cos, sin: (draw(*cos.shape), sin),
    "changed in place": doubled_in_place,
}


@pytest.mark.parametrize("name", TABLES)
def test_other_tables_go_to_the_stock_code(name):
    stock, x = tiny.tiny_vlm("qwen3_vl"), draw(1, 4, 64)
    got, expected = (
        block(x, position_embeddings=TABLES[name](*block.rotary_emb(x, POSITIONS)))
        for block in map(text_attention, (patched(stock)[0], stock))
    )
    assert change(got, expected) < 1e-6


def test_angles_may_change_in_place_and_be_learned():
    stock, x = tiny.tiny_vlm("qwen3_vl"), draw(5, 64)

    def outputs(model):
        def attend(angles):
            return model.vision_tower.blocks[0].attn(x, mx.array([0, 5]), angles)

        before = attend(angles := draw(5, 8))
        angles[0] = 3.0
        gradient = mx.grad(lambda a: attend(a).square().sum())(angles)
        return before, attend(angles), gradient

    pairs = zip(outputs(patched(stock)[0]), outputs(stock), strict=True)
    assert all(change(got, expected) < 1e-5 for got, expected in pairs)


def test_a_pickled_model_trains_as_stock_does():
    stock = tiny.tiny_vlm("qwen3_vl").train()

    def gradients(model):
        loss = nn.value_and_grad(
            model, lambda: tiny.image_logits(model).square().mean()
        )
        return dict(tree_flatten(loss()[1]))

    model = patched(stock)[0]
    model.language_model = pickle.loads(pickle.dumps(model.language_model))
    got, expected = gradients(model), gradients(stock)
    names = [name for name in expected if "q_norm" in name or "qkv.weight" in name]
    assert len(names) == 6
    assert all(0 < change(got[name], expected[name]) < 1e-4 for name in names)


def built_small(model_type):
    for settings in tiny.SETTINGS:
        with contextlib.suppress(Exception):
            model = tiny.tiny_vlm(model_type, *settings)
            if tiny.text_logits(model).std() > 0:
                return model
    return None


def counting(variant, calls):
    """The variant, with each call for q and k that it serves noted."""

    def noted(function):
        return lambda *a, **k: (function(*a, **k), calls.append(function))[0]

    own = {name: noted(getattr(variant, name)) for name in ("rope_qk", "norm_rope_qk")}
    return types.SimpleNamespace(**vars(variant) | own)


@pytest.mark.sweep
def test_every_type(unverified_variant, monkeypatch):
    calls, counts = [], dict.fromkeys(
        ["built", "text", "norms", "towers", "towers run"], 0
    )
    monkeypatch.setattr(
        "ropegen.patching.choosing.cached_variant",
        lambda *request: counting(unverified_variant(*request), calls),
    )
    worst = 0
    # Stock phi3small writes past the end of its logits.
    for model_type in sorted(set(tiny.model_types()) - {"phi3small"}):
        if (model := built_small(model_type)) is None:
            continue
        expected = {}
        for outputs in (tiny.text_logits, tiny.image_logits, tiny.tower_outputs):
            with contextlib.suppress(Exception):
                expected[outputs] = outputs(model)
                mx.eval(expected)
        report = ropegen.patch(model)
        tower = [path for path in report.fused if path.startswith("vis")]
        # An indexer runs only on a longer text.
        others = {*tower, *(path for path in report.fused if path.endswith("indexer"))}
        text = [what for path, what in report.fused.items() if path not in others]
        served = {}
        for outputs, stock in expected.items():
            calls.clear()
            worst = max(worst, moved := change(outputs(model), stock))
            assert moved < 1e-4, model_type
            served[outputs.__name__] = len(calls)
        print(
            model_type,
            len(text),
            len(tower),
            served,
            set(report.unfused.values()) or "",
        )
        # No call to a fused block goes to the stock code. The text takes four calls.
        assert served["text_logits"] >= 4 * len(text), model_type
        assert served.get("tower_outputs", len(tower)) == len(tower), model_type
        counts["built"] += 1
        counts["text"] += bool(text)
        counts["norms"] += any(what.startswith("norm") for what in text)
        counts["towers"] += bool(tower)
        counts["towers run"] += bool(served.get("tower_outputs"))
    print(len(tiny.model_types()), "types:", counts, f"{worst:.0e}")
    assert counts["text"] >= 125 and counts["towers run"] >= 10
