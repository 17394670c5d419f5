"""ropegen and its output, installed as users install them."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import tomli
from packaging.requirements import Requirement
from packaging.version import Version
from support import ROOT, SHAPES, SPECS, render

USER_PROJECT = """\
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "mine"
version = "1"
requires-python = ">=3.10"

[tool.setuptools.packages.find]
include = ["mine*"]

[tool.setuptools.package-data]
"*" = ["*.metal", "*.cu"]
"""
USE = """
import importlib.util, mlx.core as mx
from {package}.rope_d64_l2048 import rope
assert not importlib.util.find_spec("numpy") and not importlib.util.find_spec("ropegen")
assert rope(mx.ones((2, 64)), 1)[0, 0].item() < 0
# Tracing a launch reads the kernel's file.
mx.export_function(lambda record: None, lambda x: (rope(mx.ones((2, 64)), backend="metal"), x)[1], mx.ones(1))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder, requirement):
    """A new environment with one thing installed. Gives its `bin` folder."""
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    run(folder / "bin" / "pip", "install", requirement, cwd=folder.parent)
    return folder / "bin"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, cwd=ROOT)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.packaging
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installing_ropegen(sources, kind, tmp_path):
    tools = environment(tmp_path / "tools", sources[kind])
    flags = ["--head-dim", "64", "--max-len", "2048", "--out", "gen"]
    assert "worst error" in run(tools / "ropegen", "build", *flags, cwd=tmp_path)
    assert list(tools.parent.glob("lib/*/site-packages/ropegen/py.typed"))
    run(
        environment(tmp_path / "bare", "mlx[cpu]") / "python",
        "-c",
        USE.format(package="gen"),
        cwd=tmp_path,
    )


@pytest.mark.packaging
def test_a_generated_folder_inside_a_users_wheel(ropegen_cli, tmp_path):
    (tmp_path / "pyproject.toml").write_text(USER_PROJECT)
    ropegen_cli("build --head-dim 64 --max-len 2048 --out mine/rope --no-verify")
    (tmp_path / "mine" / "__init__.py").touch()
    run(sys.executable, "-m", "build", "--wheel", cwd=tmp_path)
    shutil.rmtree(tmp_path / "mine")
    bare = environment(tmp_path / "bare", "mlx[cpu]")
    run(bare / "pip", "install", *tmp_path.glob("dist/*.whl"), cwd=tmp_path)
    run(bare / "python", "-c", USE.format(package="mine.rope"), cwd=tmp_path)


@pytest.mark.packaging
@pytest.mark.parametrize("settings", ["", USER_PROJECT], ids=["defaults", "project"])
def test_the_output_passes_a_users_checks(tmp_path, settings):
    (tmp_path / "pyproject.toml").write_text(settings)
    (tmp_path / "gen").mkdir()
    specs = {
        **SPECS,
        **SHAPES,
        "A" * 100: {"head_dim": 4, "max_len": 2, "inv_freq": [1, 0]},
    }
    for name, text in {**render(specs), **render({"bare": SPECS["plain"]}, [])}.items():
        (tmp_path / "gen" / name).write_text(text)
    for tool in (
        "black --check",
        "ruff check",
        "mypy --warn-unused-ignores",
        "mypy --strict",
    ):
        run(sys.executable, "-m", *tool.split(), "gen", cwd=tmp_path)


def test_the_oldest_releases_that_ci_tries_are_the_declared_ones():
    project = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["test"]]
    declared += project["optional-dependencies"]["hf"]
    pins = re.findall(r"(?m)^(\S+)==(\S+)", (ROOT / ".ci/lowest.txt").read_text())
    floors = {
        (requirement.name, Version(clause.version))
        for requirement in map(Requirement, declared)
        for clause in requirement.specifier
        if clause.operator == ">=" and requirement.name in dict(pins)
    }
    assert floors == {
        (name, Version(version)) for name, version in pins if name != "mlx-vlm"
    }


def test_shell_completion():
    words = {
        "_ROPEGEN_COMPLETE": "bash_complete",
        "COMP_WORDS": "ropegen build --ch",
        "COMP_CWORD": "2",
    }
    command = [sys.executable, "-m", "ropegen"]
    assert (
        subprocess.check_output(command, env=os.environ | words, text=True)
        == "plain,--check\n"
    )
