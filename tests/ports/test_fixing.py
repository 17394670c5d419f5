"""`audit --fix` and `--in-place` mend a model, and lose no file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mlx_lm.utils import load_adapters, load_model, save_model
from support import cached_on_the_hub, snapshot
from tiny_models import (
    DEEPSEEK,
    DYNAMIC,
    GEMMA,
    LLAMA,
    MLA_YARN,
    RIGHT,
    YARN,
    is_close,
    resaved,
    save,
    save_adapter,
)
from transformers import AutoConfig


@pytest.mark.parametrize(
    "keys, right, options",
    [
        (resaved(LLAMA), LLAMA | {"rope_theta": 500.0}, ""),
        (
            resaved(DEEPSEEK, **MLA_YARN),
            DEEPSEEK | {"rope_theta": 500.0, "rope_scaling": MLA_YARN},
            "",
        ),
        (
            resaved(LLAMA),
            LLAMA | {"rope_theta": 500.0, "rope_scaling": YARN},
            "--yarn 4",
        ),
        (
            resaved(LLAMA | {"max_position_embeddings": 16}, **DYNAMIC),
            RIGHT | {"max_position_embeddings": 16, "rope_scaling": DYNAMIC},
            "",
        ),
    ],
)
def test_a_fixed_folder_is_right_in_stock_and_the_same_in_transformers(
    audit, keys, right, options
):
    if "dynamic" in str(keys):
        pytest.importorskip("mlx_lm", minversion="0.32")
    source, reference = save("model", keys), save("right", right)
    before = {file.name: file.read_bytes() for file in source.iterdir()}
    assert audit(source, f"--fix fixed {options}")[0] == 0
    assert {file.name: file.read_bytes() for file in source.iterdir()} == before
    stock, fixed, expected = (
        load_model(Path(f))[0] for f in (source, "fixed", reference)
    )
    assert is_close(fixed, expected) and not is_close(stock, expected)
    read, wanted = (
        AutoConfig.from_pretrained(f).rope_parameters for f in ("fixed", reference)
    )
    assert wanted.items() <= read.items()


def test_a_fix_says_what_keys_cannot_mend(audit):
    status, text, _ = audit(GEMMA | {"rope_scaling": YARN}, "--fix fixed")
    assert status == 1 and "No key in config.json can mend the scaling" in text


@pytest.mark.parametrize(
    "options, complaint",
    [
        ("--fix model", "own folder"),
        ("--fix model/inner", "own folder"),
        ("--fix taken", "exists already"),
        ("--fix taken/model.safetensors/inner", "nothing was changed"),
        ("--fix new --in-place", "one of them"),
        ("--json model/config.json", "own file"),
        ("--fix new --json new/config.json", "own file"),
    ],
)
def test_nothing_is_overwritten(audit, options, complaint):
    save("model", resaved(LLAMA))
    Path("taken").mkdir()
    Path("taken/model.safetensors").write_text("mine")
    before = {file: file.read_bytes() for file in Path().glob("*/*")}
    status, text, _ = audit("model", options)
    assert status == 2 and complaint in text
    assert {file: file.read_bytes() for file in Path().glob("*/*")} == before


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """The snapshot of me/m, whose files are links to the cache's blobs."""
    files = {
        file.name: file.read_bytes() for file in save("m", resaved(LLAMA)).iterdir()
    }
    return cached_on_the_hub("me/m", files, tmp_path, monkeypatch)


def test_a_copy_shares_nothing_with_its_source(audit, on_the_hub):
    (on_the_hub / "extra").mkdir()
    (on_the_hub / "extra/notes.txt").symlink_to("../config.json")
    (on_the_hub / "extra/up").symlink_to("..")
    right, before = load_model(save("right", RIGHT))[0], snapshot(Path("hub"))
    assert audit("me/m", "--fix fixed")[0] == 0
    names = sorted(str(path.relative_to("fixed")) for path in Path("fixed").rglob("*"))
    assert names == ["config.json", "extra", "extra/notes.txt", "model.safetensors"]
    save_model("fixed", load_model(save("other", RIGHT | {"vocab_size": 9}))[0])
    Path("fixed/extra/notes.txt").write_text("mine")
    assert snapshot(Path("hub")) == before

    assert audit("me/m", "--fix second")[0] == 0
    shutil.rmtree("hub")
    assert is_close(load_model(Path("second").rename("moved"))[0], right)


@pytest.mark.parametrize("options", ["--fix fixed", "--in-place"])
def test_weights_that_are_not_all_there_are_asked_for(audit, on_the_hub, options):
    shards = {"weight_map": {"a": "model.safetensors", "b": "model-2.safetensors"}}
    (on_the_hub / "model.safetensors.index.json").write_text(json.dumps(shards))
    status, text, _ = audit("me/m", options)
    assert status == 2 and "`hf download me/m`" in text and not Path("fixed").exists()


def test_a_broken_link_gives_no_folder(audit):
    (save("model", resaved(LLAMA)) / "tokenizer.json").symlink_to("gone")
    status, text, _ = audit("model", "--fix fixed")
    assert status == 2 and "tokenizer.json" in text
    assert sorted(os.listdir()) == ["model", "out.json"]


def test_a_killed_run_leaves_no_folder_and_blocks_no_other(audit):
    save("model", resaved(LLAMA))
    killed = """if True:
        import os, ropegen.audit.fixing, ropegen.cli
        ropegen.audit.fixing._encoded = lambda keys: os.kill(os.getpid(), 9)
        ropegen.cli.main("audit model --library mlx_lm --fix fixed".split())
    """
    assert subprocess.run([sys.executable, "-c", killed], check=False).returncode == -9
    assert [path.name for path in Path().glob("*fixed*")] == [".fixed.unfinished"]
    assert audit("model", "--fix fixed")[0] == 0
    assert [path.name for path in Path().glob("*fixed*")] == ["fixed"]


@pytest.mark.parametrize("place", ["adapter", "base/adapters"])
def test_a_copy_of_an_adapter_has_the_fine_tune_and_its_base(audit, place):
    adapter = save_adapter(place, save("base", resaved(LLAMA)).resolve())
    right = load_adapters(load_model(save("right", RIGHT))[0], adapter)
    status, text, _ = audit(adapter, "--fix fixed")
    assert status == 0 and "--model fixed --adapter-path fixed/adapters" in text
    shutil.rmtree("base")
    fixed = Path("fixed").rename("moved")
    assert is_close(load_adapters(load_model(fixed)[0], fixed / "adapters"), right)
    assert audit(fixed / "adapters")[0] == 0


def test_in_place_replaces_a_link_and_keeps_every_old_file(audit, on_the_hub):
    blobs, old = (
        snapshot(Path("hub/models--me--m/blobs")),
        Path("m/config.json").read_bytes(),
    )
    assert audit("me/m", "--in-place")[0] == 0
    assert is_close(load_model(on_the_hub)[0], load_model(save("right", RIGHT))[0])
    first = (on_the_hub / "config.json").read_bytes()
    assert "as it is" in audit("me/m", "--in-place")[1]
    assert audit("me/m", "--in-place --yarn 4")[0] == 0
    kept = [file.read_bytes() for file in sorted(on_the_hub.glob("config.json.*"))]
    assert kept == [old, first] and snapshot(Path("hub/models--me--m/blobs")) == blobs


def test_in_place_gives_no_base_model_an_adapters_own_rotation(audit):
    base = save("base", LLAMA)
    before, adapter = snapshot(base), save_adapter("adapter", base, rope_theta=500.0)
    status, text, _ = audit(adapter, "--in-place")
    assert status == 2 and "--fix" in text and snapshot(base) == before
    assert audit(adapter, "--fix fixed")[0] == 0


def test_other_values_stay_as_they_are_written(audit):
    keys = resaved(LLAMA) | {"limit": {"__float__": "Infinity"}}
    assert audit(save("model", keys), "--in-place")[0] == 0
    assert json.loads(Path("model/config.json").read_text()) == keys | {
        "rope_theta": 500
    }


def test_the_folder_that_is_advised_is_one_that_fix_takes(audit, monkeypatch):
    monkeypatch.chdir(save("model", resaved(LLAMA)))
    for expected in ("../model-fixed", "../model-fixed2"):
        assert f"--fix {expected} " in audit(".")[1]
        assert audit(".", f"--fix {expected}")[0] == 0
