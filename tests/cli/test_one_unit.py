"""A generated folder is one unit, whatever builds, releases and users have done to it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import mlx.core as mx
import pytest
from support import assert_close, draw, snapshot

from ropegen.emit import writer
from ropegen.emit.loader import scratch_package
from ropegen.verify.host.emulator import uncompiled

OUT = Path("generated")
FLAGS = "build --no-verify --head-dim 4 --max-len 9 --backend mlx"
CONFIG = """\
[tool.ropegen]
backends = []
variants.small = { head_dim = 2, max_len = 8 }
variants.other = { head_dim = 2, max_len = 4 }
"""


@pytest.fixture
def built(ropegen_cli, tmp_path_factory):
    """A folder with two configured variants, and one made with flags."""
    Path("pyproject.toml").write_text(CONFIG)
    original = tmp_path_factory.getbasetemp() / "one_unit"
    if not original.exists():
        for command in ("build --no-verify", f"{FLAGS} --base 77 --name flagged"):
            assert ropegen_cli(command, "--out", original).exit_code == 0
    shutil.copytree(original, OUT)
    return ropegen_cli


def append(file, text="# A change.\n"):
    (OUT / file).write_text((OUT / file).read_text() + text)


def reported(result):
    """The variants that a command has a line for."""
    lines = result.output.splitlines()
    return {line.split()[0].rstrip(":") for line in lines if "head_dim=" in line}


def test_new_shared_code_verifies_every_variant_and_runs_none_from_disk(built):
    before = snapshot(OUT)
    assert reported(built("build small --no-verify")) == {"small"}
    append("__init__.py")
    append("flagged.py", "open('ran', 'w')\n")
    assert re.search(r"stale: .*/flagged.py", built("build small --check").output)
    assert built("list").output.count(" stale ") == 3
    result = built("build small")
    assert reported(result) == {"small", "other", "flagged"}
    assert result.output.count("worst error") == 3
    assert snapshot(OUT) == before and not Path("ran").exists()
    assert built("list").output.count(" up to date ") == 3


def test_a_build_with_flags_also_rebuilds_the_configured_variants(built):
    before = snapshot(OUT)
    append("__init__.py")
    append("small.py")
    assert "small" in reported(built(f"{FLAGS} --base 77 --name flagged"))
    assert snapshot(OUT) == before


@pytest.mark.parametrize("file", ["_flagged_data.py", "flagged.metal"])
def test_a_bad_merge_is_mended_from_the_module(built, file):
    built(f"{FLAGS} --backend metal --name flagged --out branch --base 5")
    built(f"{FLAGS} --backend metal --name flagged")
    before = snapshot(OUT)
    shutil.copy(Path("branch", file), OUT)
    assert re.search(r"flagged .* stale ", built("list").output)
    assert "flagged" in reported(built("build --no-verify"))
    assert snapshot(OUT) == before


@pytest.mark.parametrize(
    "build", ["build --no-verify", pytest.param("build", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("release", "configured", "backend"),
    # The first release had the `cpu` backend's code built in.
    [("first", ["configured"], "cpu"), ("second", ["configured", "listed"], "mlx")],
)
def test_a_released_folder_migrates_whole_with_one_build(
    ropegen_cli, build, release, configured, backend
):
    """That release wrote the archive, with `ropegen build` and then with these flags."""
    flagged = "--head-dim 8 --max-len 9 --base 500 --layout interleaved --rotary-dim 4"
    portable = "--head-dim 4 --max-len 9"  # And --backend none.
    shutil.unpack_archive(Path(__file__).with_name(f"{release}_release.zip"))
    names, configuration = [*configured, "flagged", "rope_d4_l9"], Path(
        "pyproject.toml"
    )
    settings = configuration.read_bytes()

    def results():
        with (
            # The second release asks for a newer MLX than it needs for this.
            mock.patch.object(mx, "__version__", "0.32.5"),
            scratch_package(writer.read_folder(OUT).files) as load,
        ):
            modules = map(load, names)
            return [m.rope(draw(1, 2, 3, m.HEAD_DIM), 5) for m in modules]

    with uncompiled():
        before = results()
    assert ropegen_cli("list").output.count(" stale ") == len(names)
    result = ropegen_cli(build)
    assert result.exit_code == 0 and reported(result) == set(names)
    with uncompiled():
        for new, old in zip(results(), before, strict=True):
            assert_close(new, old)
    for flags in ("", f"{flagged} --name flagged", f"{portable} --backend {backend}"):
        ropegen_cli(f"build --no-verify --out fresh {flags}")
    assert writer.read_folder(OUT).files == writer.read_folder(Path("fresh")).files
    assert configuration.read_bytes() == settings


def test_edits_outlive_the_build_of_another_variant(built):
    append("flagged.py")
    before = snapshot(OUT)
    assert reported(built("build --no-verify")) == {"small", "other"}
    assert snapshot(OUT) == before


def test_code_for_a_backend_goes_with_the_last_variant_that_names_it(built):
    before = snapshot(OUT)
    built(f"{FLAGS} --backend metal --name fast")
    with_kernel = snapshot(OUT)
    built("build --no-verify")
    assert snapshot(OUT) == with_kernel
    assert (
        "unused: generated/fast.metal" in built(f"{FLAGS} --name fast --check").output
    )
    built(f"{FLAGS} --name fast")
    assert {path.name for path in snapshot(OUT).keys() - before.keys()} == {
        "fast.py",
        "_fast_data.py",
    }


@pytest.mark.parametrize("damage", ["<<<<<<< HEAD", "SPEC = dict()", "SPEC = {'a': 1}"])
def test_a_variant_that_cannot_be_read_stops_the_build(built, damage):
    append("flagged.py", damage)
    append("other.py", damage)
    before, result = snapshot(OUT), built("build small --no-verify")
    assert result.exit_code == 2 and "flagged.py: " in result.output
    assert snapshot(OUT) == before
    assert built("build --check").exit_code == 1
    assert "flagged.py: " in built("list").output
    assert built("build small --no-verify --prune").exit_code == 0
    assert built("build --check").exit_code == 0


@pytest.mark.parametrize(
    "original, copy",
    [
        ("other.py", "mine.py"),
        ("other.py", "_mine.py"),
        ("other.py", "other copy.py"),
        ("_other_data.py", "_mine_data.py"),
        ("__init__.py", "_mine.py"),
        ("__init__.py", "mine.py"),
    ],
)
def test_a_renamed_copy_is_the_users(built, original, copy):
    shutil.copy(OUT / original, OUT / copy)
    append(copy)
    append("__init__.py")
    text = (OUT / copy).read_text()
    assert built("build --no-verify --prune").exit_code == 0
    assert built("build --check").exit_code == 0
    assert (OUT / copy).read_text() == text


def test_a_copy_made_by_search_and_replace_is_the_users_too(built):
    for file in ("flagged.py", "_flagged_data.py"):
        text = (OUT / file).read_text().replace("flagged", "mine")
        (OUT / file.replace("flagged", "mine")).write_text(text + "# Mine.\n")
    append("__init__.py")
    built("build --no-verify --prune")
    assert [path.read_text()[-8:] for path in OUT.glob("*mine*")] == ["# Mine.\n"] * 2
    assert not list(OUT.glob("*flagged*"))


def test_a_copy_keeps_its_name_and_the_files_that_it_runs_on(built):
    (OUT / "flagged.py").rename(OUT / "mine.py")
    assert "mine.py is a renamed copy" in built(f"{FLAGS} --name mine").output
    built("build --no-verify --prune")
    code = "from generated import mine; print(mine.SPEC['base'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "77.0\n"
    result = built("verify")
    assert result.exit_code == 0 and "mine.py: your own copy" in result.output
    assert "mine.py is your own copy" in built(f"{FLAGS} --name flagged").output


def test_the_next_build_finishes_a_killed_one(built):
    before = snapshot(OUT)
    for file in ("__init__.py", "small.py", "flagged.py", "_flagged_data.py"):
        append(file)
    killed = """if True:
        import os
        from ropegen.cli import main
        replace = os.replace
        os.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), 9))
        main(["build", "--no-verify"])
    """
    assert subprocess.run([sys.executable, "-c", killed], check=False).returncode == -9
    (scratch,) = OUT.glob(".*")
    assert scratch.name in built("build --check").output
    built("build other --no-verify")
    assert snapshot(OUT) == before


def test_a_folder_named_like_our_scratch_is_kept(built):
    (OUT / ".ropegen-variants/mine").mkdir(parents=True)
    built("build --no-verify")
    assert (OUT / ".ropegen-variants/mine").exists()


def test_a_build_that_is_overtaken_decides_again(built, monkeypatch):
    """Or it would delete the shared code of the variant that arrived meanwhile."""
    built(f"{FLAGS} --backend metal --name flagged")

    def overtaken(*arguments):
        monkeypatch.setattr(writer, "write", write)
        built(f"{FLAGS} --backend metal --name late")
        return write(*arguments)

    write = writer.write
    monkeypatch.setattr(writer, "write", overtaken)
    assert built(f"{FLAGS} --name flagged").exit_code == 0
    assert (OUT / "late.metal").exists() and not (OUT / "flagged.metal").exists()
    late = built(f"{FLAGS} --backend metal --name late").output
    assert " 0 written" in late and "deleted" not in late
