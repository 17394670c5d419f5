"""How `ropegen add` edits the configuration."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from adding import LLAMA, add_keys, run_add, variants_in

from ropegen.config.spec import Spec
from ropegen.models.variant_tables import add_variants

SPEC = Spec(head_dim=8, max_len=8)


@pytest.fixture
def project(tmp_path):
    return tmp_path / "pyproject.toml"


@pytest.mark.parametrize(
    "before",
    [
        b"[project]\nname = 'x'   # no final newline",
        b"\xef\xbb\xbf# caf\xc3\xa9\r\n[tool.ropegen]\r\n\r\n[tool.black]\r\n",
        b"[tool.ropegen]\nvariants.a.head_dim = 8\nvariants.a.max_len = 8\n",
        b"[tool.ropegen.variants]\na = { head_dim = 8, max_len = 8 }\n",
    ],
)
def test_existing_bytes_stay_and_adding_twice_changes_nothing(before, project):
    project.write_bytes(before)
    add_keys(project.parent, LLAMA)
    after = project.read_bytes()
    assert after.startswith(before)
    assert after.count(b"\r\n") == (after.count(b"\n") if b"\r" in before else 0)
    assert variants_in(project.parent)["m"].base == 50000
    assert "already in" in add_keys(project.parent, LLAMA).output
    assert project.read_bytes() == after


@pytest.mark.parametrize(
    ("before", "said"),
    [
        ("[tool.ropegen.variants.m]\nhead_dim = 16\nmax_len = 512", "(base)"),
        ("[tool.ropegen.variants.M]\nhead_dim = 16\nmax_len = 512", "only in case"),
        ("[tool.ropegen]\nvariants = {}", "inline"),
        ("[tool", "broken TOML"),
    ],
)
def test_a_refusal_leaves_the_file(before, said, project):
    project.write_text(before)
    result = add_keys(project.parent, LLAMA)
    assert (result.exit_code, project.read_text()) == (2, before)
    assert said in result.output


def test_a_full_disk_leaves_the_file(project):
    project.write_text("# mine")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        result = add_keys(project.parent, LLAMA)
    assert (result.exit_code, project.read_text()) == (2, "# mine")
    assert sorted(os.listdir(project.parent)) == ["config.json", "pyproject.toml"]


def test_symlink_and_mode_stay(project):
    target = project.with_name("real.toml")
    target.touch(0o600)
    project.symlink_to(target)
    add_keys(project.parent, LLAMA)
    assert project.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert "[tool.ropegen.variants.m]" in target.read_text()


def test_a_run_from_a_subfolder_edits_the_nearest_pyproject(project, monkeypatch):
    project.touch()
    folder = project.with_name("Tiny-1.5B")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA))
    monkeypatch.chdir(folder)
    run_add(".")
    assert [*variants_in(project.parent)] == ["tiny_1_5b"]


def test_the_models_name_stays_in_its_comment(project):
    origin = "x\n[tool.ropegen.variants.b]\nhead_dim = 8\nmax_len = 8\n#\x7f"
    add_variants(project, {"a": SPEC}, origin)
    assert [*variants_in(project.parent)] == ["a"]


def test_adds_at_once_lose_nothing(project):
    names = [f"v{index}" for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: add_variants(project, {name: SPEC}, "x"), names))
    assert sorted(variants_in(project.parent)) == names
