import json
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _in_empty_folders(tmp_path, tmp_path_factory, monkeypatch, real_metal):
    monkeypatch.setenv("ROPEGEN_CACHE", str(tmp_path_factory.getbasetemp() / "run"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def said(capsys):
    """The lines that `run` has printed since the last call."""

    def lines():
        errors = capsys.readouterr().err.splitlines()
        return [line for line in errors if line.startswith("ropegen: ")]

    return lines


@pytest.fixture
def audit(ropegen_cli):
    """The exit status, the text on one line, and mlx-lm's part of the JSON."""

    def run(model, options=""):
        if isinstance(model, dict):
            Path("file.json").write_text(json.dumps(model))
            model = "file.json"
        Path("out.json").write_text('{"ports": {"mlx_lm": null}}')
        result = ropegen_cli(
            f"audit {model} --library mlx_lm --json out.json {options}"
        )
        found = json.loads(Path("out.json").read_text())["ports"]["mlx_lm"]
        return result.exit_code, " ".join(result.output.split()), found

    return run
