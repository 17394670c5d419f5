"""The README's and the manual's snippets."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from support import ROOT

from ropegen.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def python_snippets():
    for page in PAGES:
        for index, code in enumerate(blocks(page, "python")):
            marks = [pytest.mark.network] if "mlx_lm.load" in code else []
            yield pytest.param(code, marks=marks, id=f"{page.stem}-{index}")


@pytest.mark.parametrize("code", list(python_snippets()))
@pytest.mark.usefixtures("enable")
def test_python_runs(code, tmp_path):
    """From a file, since `patch` reads a method's source."""
    (script := tmp_path / "snippet.py").write_text(code)
    runpy.run_path(script)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if re.search(r"(?m)^ropegen ", "".join(blocks(p, "sh")))],
    ids=lambda p: p.stem,
)
def test_commands_run(page, ropegen_cli):
    """With the page's own configuration. Those that download or time are only parsed."""
    tables = [text for text in blocks(page, "toml") if "[tool.ropegen" in text]
    Path("pyproject.toml").write_text(
        "".join(tables) or "[tool.ropegen.variants.v]\nhead_dim = 2\nmax_len = 2"
    )
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("ropegen "):
            _, command, *arguments = shlex.split(line, comments=True)
            main.commands[command].make_context(command, list(arguments))
            if command not in ("add", "audit", "bench", "run"):
                result = ropegen_cli(command, *arguments)
                assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
