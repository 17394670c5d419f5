"""`ropegen add` on bad input, and on files as people save them."""

import json
import os
import subprocess
import sys

import pytest
from adding import LLAMA, added, refusal, run_add, variants_in
from support import cached_on_the_hub


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"head_dim": 4096}, "head_dim"),
        ({"rope_theta": "big"}, "rope_theta"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"max_position_embeddings": 2**30}, "--max-len"),
        ({"num_hidden_layers": 1e12}, "num_hidden_layers"),
        ({f"rope_{number}": 2 for number in range(501)}, "over 500"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "factor"),
        ({"rope_scaling": {"type": "homemade"}}, "inv_freq"),
        ({"rope_scaling": {"full_attention": {"rope_theta": 5}}}, "layer_types"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"model_type": {}, "text_config": {"x": 1}}, "model_type"),
    ],
)
def test_a_bad_value_is_named(keys, named, tmp_path):
    message = refusal(tmp_path, LLAMA | keys)
    assert "config.json" in message
    assert named in message


@pytest.mark.parametrize(
    "flag",
    ["--max-len=0", "--max-len=nan", "--head-dim=7", "--name=class", "--part=absent"],
)
def test_a_bad_flag_is_named(flag, tmp_path):
    assert flag.split("=")[0] in refusal(tmp_path, LLAMA, flag)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (None, "No such file"),
        (b"{", "broken JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b'{"a":' * 400 + b"1" + b"}" * 400, "too deeply"),
        (b" " * 16_000_001, "16 MB"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(data, problem, tmp_path):
    if data is not None:
        (tmp_path / "config.json").write_bytes(data)
    result = run_add(tmp_path, "--config", tmp_path / "pyproject.toml")
    assert result.exit_code == 2
    assert "config.json" in result.output
    assert problem in result.output
    assert not (tmp_path / "pyproject.toml").exists()


def test_bom_crlf_and_number_spellings(tmp_path):
    clean = added(tmp_path, LLAMA)
    text = json.dumps(LLAMA | {"rms_norm_eps": 1}, indent=1).replace("512", "5.12e2")
    file = tmp_path / "Mon modèle 2.json"
    file.write_text(text.replace("50000.0", "50000"), "utf-8-sig", newline="\r\n")
    run_add(file, "--config", tmp_path / "pyproject.toml")
    assert variants_in(tmp_path)["mon_modele_2"] == clean["m"]


@pytest.mark.parametrize(
    ("absent", "model", "status", "said"),
    [
        ("torch", "config.json", 0, "added"),
        ("transformers", "config.json", 2, "ropegen[hf]"),
        ("torch", "someone/model", 2, "unreachable"),
    ],
)
def test_in_a_bare_offline_environment(absent, model, status, said, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    script = (
        f"import sys; sys.modules[{absent!r}] = None\n"
        "from ropegen.cli.add import add; add()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, model, "--config", "ropegen.toml"],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == status, result.stderr
    assert said in result.stdout + result.stderr
    assert len(result.stderr.splitlines()) == bool(status)


@pytest.mark.parametrize("file", ["params.json", "adapter_config.json"])
def test_offline_a_cached_repository_needs_no_config_json(file, tmp_path, monkeypatch):
    keys = {"model": "me/base"} if "adapter" in file else LLAMA
    base = {"config.json": json.dumps(LLAMA).encode()}
    cached_on_the_hub("me/base", base, tmp_path, monkeypatch)
    cached_on_the_hub("me/m", {file: json.dumps(keys).encode()}, tmp_path, monkeypatch)
    result = run_add("me/m", "--config", tmp_path / "pyproject.toml")
    assert result.exit_code == 0, result.output
    assert variants_in(tmp_path)["m"].base == 50000
