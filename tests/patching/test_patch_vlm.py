"""`patch` on mlx-vlm: the language model's M-RoPE, and the vision tower."""

import contextlib
import functools
import pickle

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from patching_support import change, counting, operations, patched, pinned
from support import draw

import ropegen
from ropegen.bench import phases
from ropegen.config.spec import Spec

pytest.importorskip("mlx_vlm")
pytestmark = pytest.mark.usefixtures("quick_variants")

import tiny_vlm as tiny
from mlx_vlm.models import rope_utils

POSITIONS = mx.array([[[0, 1, 2, 2]], [[0, 1, 2, 7]], [[0, 1, 5, 3]]])


def text_attention(model):
    return model.language_model.model.layers[0].self_attn


@pytest.fixture
def as_on_a_mac(monkeypatch):
    """There, mlx-vlm has kernels of its own. Plain functions stand in for them."""

    def by_tables(dim, pairing, rank, sectioned, layout, sections):
        options = {"pairing": pairing, "cos_layout": layout, "sectioned": sectioned}
        return lambda *arrays: rope_utils._precomputed_rotary(
            *arrays[:4], **options, mrope_section=sections
        )

    def switch(has_metal=True, kernel=rope_utils._mrope_apply):
        def by_positions(dim, rank, pairing):
            return lambda *arrays: kernel(*arrays, pairing)

        monkeypatch.setattr(rope_utils, "_HAS_METAL", has_metal)
        monkeypatch.setattr(rope_utils, "_compiled_mrope_apply", by_positions)
        monkeypatch.setattr(rope_utils, "_compiled_rotary_apply", by_tables)

    return switch


@pytest.mark.parametrize("has_kernel", [False, True])
@pytest.mark.parametrize(("model_type", "norms"), [("qwen2_5_vl", 0), ("qwen3_vl", 6)])
def test_both_towers_take_one_launch_a_layer(
    model_type, norms, has_kernel, as_on_a_mac
):
    as_on_a_mac(has_kernel)
    stock = tiny.tiny_vlm(model_type)
    model, report = patched(stock)
    for outputs in (tiny.text_logits, tiny.image_logits):
        assert change(outputs(model), outputs(stock)) < 1e-4
    assert (len(report.fused.keys() - report.pending), report.unfused) == (6, {})

    def graphs(m):
        pixels, grid = tiny.picture()
        text = m.language_model.model
        return (
            operations(lambda x: text(x, position_ids=POSITIONS), mx.arange(4)[None]),
            operations(lambda x: m.vision_tower(x, grid), pixels),
        )

    text, vision = graphs(patched(stock, backend="metal")[0])
    # The layers share one table, if they need any.
    assert (text["CustomKernel"], text["Sin"]) == (3, not has_kernel)
    assert graphs(stock)[0]["RMSNorm"] - text["RMSNorm"] == norms
    assert (vision["CustomKernel"], vision["Sin"]) == (3, 1)


def test_a_kernel_that_differs_from_the_portable_code_is_kept(as_on_a_mac):
    as_on_a_mac(kernel=lambda q, k, *_: (q, k))
    model, report = patched(stock := tiny.tiny_vlm("qwen2_5_vl"))
    assert change(tiny.text_logits(model), tiny.text_logits(stock)) == 0
    assert any("its kernel and its portable" in why for why in report.unfused.values())


@pytest.mark.parametrize("model_type", ["qwen3_vl", "glm4v"])
def test_a_second_patch_changes_the_backend_of_a_helper(model_type):
    model, counts = built_small(model_type), []
    for backend in ("mlx", "metal", "mlx"):
        assert len(ropegen.patch(model, backend=backend).fused) == 6
        text = functools.partial(model.language_model.model, position_ids=POSITIONS)
        counts.append(operations(text, mx.arange(4)[None])["CustomKernel"])
    assert counts == [0, 3, 0]


def doubled_in_place(cos, sin):
    cos *= 2
    return cos, sin


TABLES = {
    "swapped": lambda cos, sin: (sin, cos),
    "no rotation": lambda cos, sin: (draw(*cos.shape), sin),
    "changed in place": doubled_in_place,
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_may_hold_anything(name):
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
    assert all(change(got[name], expected[name]) < 1e-4 for name in names)


def built_small(model_type):
    for settings in tiny.SETTINGS:
        with contextlib.suppress(Exception):
            model = tiny.tiny_vlm(model_type, *settings)
            if tiny.text_logits(model).std() > 0:
                return model
    return None


def check_type(model_type, calls):
    """What the text model and the tower each become, and the change in the outputs."""
    if (model := built_small(model_type)) is None:
        return None
    expected = {}
    for outputs in (tiny.text_logits, tiny.image_logits, tiny.tower_outputs):
        with contextlib.suppress(Exception):
            mx.eval(result := outputs(model))
            expected[outputs] = result
    report, served, moved = ropegen.patch(model), {}, 0
    for outputs, stock in expected.items():
        calls.clear()
        moved = max(moved, change(outputs(model), stock))
        served[outputs] = len(calls)
    # An indexer runs only on a longer text.
    fused = {p: what for p, what in report.fused.items() if not p.endswith("indexer")}
    tower = [path for path in fused if path.startswith("vis")]
    text = [what for p, what in fused.items() if p not in {*tower, *report.pending}]
    print(
        model_type,
        f"{moved:.0e}",
        {*text},
        len(tower),
        {*report.unfused.values()} or "",
    )
    # No call to a fused block goes to the stock code. The text takes four calls.
    assert moved < 1e-4 and served[tiny.text_logits] >= 4 * len(text), model_type
    assert served.get(tiny.tower_outputs, len(tower)) >= len(tower), model_type
    has_norms = any(what.startswith("norm") for what in text)
    return {
        "text": text,
        "norms": has_norms,
        "tower": served.get(tiny.tower_outputs),
    }, moved


@pytest.mark.sweep
@pytest.mark.parametrize("has_metal", [False, True])
def test_every_type(has_metal, as_on_a_mac, unverified_variant, monkeypatch):
    as_on_a_mac(has_metal)
    variants = counting(unverified_variant, calls := [])
    monkeypatch.setattr("ropegen.cache.cached_variant", variants)
    # Stock phi3small writes past the end of its logits.
    names = sorted(set(tiny.model_types()) - {"phi3small"})
    results = {name: found for name in names if (found := check_type(name, calls))}
    for part in ("text", "norms", "tower"):
        fused = {name for name, (parts, _) in results.items() if parts[part]}
        print(part, len(fused), "of", len(results))
        assert fused == pinned(f"mlx-vlm {part}")
    print(f"{max(moved for _, moved in results.values()):.0e}")


@pytest.mark.parametrize("has_kernel", [False, True])
def test_the_race_is_told_of_mlx_vlms_kernel(has_kernel, as_on_a_mac, monkeypatch):
    as_on_a_mac(has_kernel)
    told = set()
    monkeypatch.setattr(
        "ropegen.cache.slower_phases",
        lambda spec, **form: told.add(form["has_kernel"]) or {},
    )
    tiny.text_logits(patched(tiny.tiny_vlm("qwen2_5_vl"))[0])
    assert told == {has_kernel}
    request = ropegen.cache._request(
        Spec(head_dim=2, max_len=1), None, "tables", False, has_kernel
    )
    assert bool(request.mlx_vlm) == has_kernel


@pytest.mark.parametrize("layout", ["half", "interleaved"])
@pytest.mark.parametrize("source", ["positions", "tables"])
def test_the_race_runs_mlx_vlms_kernel(
    source, layout, as_on_a_mac, unverified_variant, monkeypatch
):
    as_on_a_mac()
    name = (
        "_compiled_mrope_apply" if source == "positions" else "_compiled_rotary_apply"
    )
    compiled, pairings = getattr(rope_utils, name), []

    def noting(*settings):
        return lambda *arrays: pairings.append(settings) or compiled(*settings)(*arrays)

    monkeypatch.setattr(rope_utils, name, noting)
    monkeypatch.setattr(phases, "SECONDS_PER_PHASE", 0)
    spec = Spec(
        head_dim=64, rotary_dim=32, max_len=9, layout=layout, sections=(8, 4, 4)
    )
    phases.time_phases(
        unverified_variant(spec, None), spec, source, False, has_kernel=True
    )
    assert len(pairings) > 4 and ("half_split" in pairings[0]) == (layout == "half")
