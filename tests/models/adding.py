"""Runs `ropegen add` as a user would, for the tests in this folder."""

import json
import re
from pathlib import Path
from typing import Any

import transformers  # noqa: F401 (else `add` would hide torch from later tests)
from click.testing import CliRunner, Result

from ropegen.cli.add import add
from ropegen.config.project import parse_settings
from ropegen.config.spec import Spec

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "rope_theta": 50000.0,
}


def run_add(*arguments: object) -> Result:
    return CliRunner().invoke(add, list(map(str, arguments)), catch_exceptions=False)


def add_keys(folder: Path, keys: dict[str, Any], *flags: object) -> Result:
    """Add a model with these keys to `folder`'s pyproject.toml, as `m`."""
    (folder / "config.json").write_text(json.dumps(keys))
    return run_add(folder, "--config", folder / "pyproject.toml", "--name", "m", *flags)


def variants_in(folder: Path) -> dict[str, Spec]:
    path = folder / "pyproject.toml"
    return parse_settings(path.read_bytes(), path).variants


def added(folder: Path, keys: dict[str, Any], *flags: object) -> dict[str, Spec]:
    """The variants that a model gives in a new project."""
    (folder / "pyproject.toml").unlink(missing_ok=True)
    result = add_keys(folder, keys, *flags)
    assert result.exit_code == 0, result.output
    return variants_in(folder)


def offered(message: str) -> list[list[str]]:
    """Each flag in a message that picks a reading, with its argument."""
    found = re.findall(r"(--(?:ignore|follow|library|yarn)) ([\w.]+)", message)
    return list(map(list, found))


def refusal(folder: Path, keys: dict[str, Any], *flags: object) -> str:
    """The one message with which a model is refused."""
    result = add_keys(folder, keys, *flags)
    assert result.exit_code == 2, result.output
    assert len(result.output.splitlines()) == 1
    assert not (folder / "pyproject.toml").exists()
    return result.output
