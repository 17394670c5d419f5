"""Bad input gets exit 2, one message that names the cause, and nothing written."""

import importlib.util
from pathlib import Path

import pytest
from support import snapshot

TABLE = "[tool.ropegen.variants.v]\n"
GOOD = f"{TABLE}head_dim = 8\nmax_len = 1000000\nbase = 1000000\n"
SIZES = f"{TABLE}head_dim = 8\nmax_len = 9\n"


def refusal(ropegen_cli, command, *more):
    before, result = snapshot(Path()), ropegen_cli(command, *more)
    assert result.exit_code == 2, result.output
    assert result.output.count("Error:") == 1
    assert snapshot(Path()) == before
    return result.output


def named(*names):
    return "".join(
        f'[tool.ropegen.variants."{n}"]\nhead_dim = 2\nmax_len = 1\n' for n in names
    )


BAD_CONFIGURATIONS = [
    *(
        (f"{TABLE}head_dim = {v}\nmax_len = 9", "v.head_dim: must")
        for v in ("7", "0", "-2", "1026", "'8'", "8.5", "true", "nan", "[8]")
    ),
    *(
        (f"{TABLE}head_dim = 8\nmax_len = {v}", "v.max_len: must")
        for v in ("0", "16777217", "1e300", "inf", "2020-01-01")
    ),
    *(
        (f"{SIZES}base = {v}", "v.base: must")
        for v in ("nan", "inf", "0", "-5", "'1e4'", "true", "9" * 400)
    ),
    (f"{TABLE}head_dim = 8", "v.max_len: is missing"),
    (f"{SIZES}rotary_dim = 10", "rotary_dim 10 must be at most head_dim 8"),
    (f"{SIZES}layout = 'traditional'", "'half' or 'interleaved'"),
    (f"{SIZES}layuot = 'half'", "did you mean 'layout'"),
    (f"{SIZES}inv_freq = [1, 2]", "inv_freq has 2 entries; give 4"),
    (f"{SIZES}inv_freq = [1, 2, 3, nan]", "inv_freq.3: must be a finite"),
    (f"{SIZES}inv_freq = [1, 2, 3, 1e30]", "lower inv_freq"),
    (f"{SIZES}inv_freq = [1, 2, 3, 4]\nbase = 5", "replaces base"),
    (f"{SIZES}sections = [1, 2]", "sections add up to 3; make that 4"),
    (f"{SIZES}sections_interleaved = true", "needs sections"),
    (f"{SIZES}scaling = 'yarn'", "scaling: must be a table"),
    (f"{SIZES}scaling = {{ rope_type = 'yran' }}", "did you mean 'yarn'"),
    (f"{SIZES}scaling = {{ factor = 2 }}", "rope_type is missing"),
    (
        f"{SIZES}scaling = {{ rope_type = 'linear', factor = 0 }}",
        "scaling.factor: must",
    ),
    (
        f"{SIZES}scaling = {{ rope_type = 'linear', facter = 2 }}",
        "did you mean 'factor'",
    ),
    (
        f"{SIZES}scaling = {{ rope_type = 'dynamic', factor = 2 }}",
        "original_max_position_embeddings: is missing",
    ),
    (
        f"[tool.ropegen]\nbackends = ['vulkan']\n{SIZES}",
        "backends.0: must be 'mlx', 'metal', 'cuda' or 'cpu'",
    ),
    (f"[tool.ropegen]\noutput = 3\n{SIZES}", "output: must"),
    (f"[tool.ropegen]\noutptu = 'x'\n{SIZES}", "did you mean 'output'"),
    ("[tool.ropegen.variants]\nv = 3", "v: must be a table"),
    ("[tool]\nropegen = 3", "must be a table"),
    ("[project]\nname = 'x'", "no variants"),
    (f"{TABLE}head_dim = ", "broken TOML"),
    ("a = " + "[" * 5000, "broken TOML"),
    (named("llama-3"), "not an identifier"),
    (named("../up"), "not an identifier"),
    (named("x\\nimport os"), "not an identifier"),
    (named("class"), "keyword"),
    (named("_table"), "support module"),
    (named("__init__"), "support module"),
    (named("Llama", "llama"), "differ only in case"),
    (named(*(f"v{i}" for i in range(257))), "256 or fewer"),
]


@pytest.mark.parametrize("command", ["build", "list"])
@pytest.mark.parametrize(
    ("text", "message"), BAD_CONFIGURATIONS, ids=lambda text: text[-30:]
)
def test_a_bad_configuration(ropegen_cli, command, text, message):
    Path("pyproject.toml").write_text(text)
    output = refusal(ropegen_cli, command)
    assert "pyproject.toml: " in output and message in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("build --head-dim 7 --max-len 9", "head_dim: must be a multiple of 2"),
        ("build --head-dim x --max-len 9", "--head-dim"),
        ("build --head-dim 8 --max-len nan", "max_len: must"),
        ("build --head-dim 8 --max-len 9 --base inf", "base: must"),
        ("build --head-dim 8", "both --head-dim and --max-len"),
        ("build --head-dim 8 --head-dim 4 --max-len 9 --name a", "--name fits one"),
        ("build --head-dim 8 --max-len 9 --name def", "keyword"),
        (
            "build --head-dim 8 --max-len 9 --config pyproject.toml",
            "drop it or --config",
        ),
        ("build --head-dim 8 --max-len 9 --out pyproject.toml", "Not a directory"),
        ("build --no-verify --out pyproject.toml/below", "Not a directory"),
        ("build --check --prune", "drop one"),
        ("build w", "no variant 'w'"),
        ("build --config nowhere.toml", "nowhere.toml: No such file"),
        ("build --config .", "Is a directory"),
        ("verify nowhere", "no generated variants"),
        ("bench w", "no variant 'w'"),
        ("bench --json nowhere/out.json", "folder that exists"),
        ("bench --plot out.txt", ".png"),
    ],
)
def test_a_bad_command_line(ropegen_cli, command, message):
    Path("pyproject.toml").write_text(SIZES)
    assert message in refusal(ropegen_cli, command)


def test_no_configuration(ropegen_cli):
    assert "no pyproject.toml" in refusal(ropegen_cli, "build")


def test_a_missing_extra(ropegen_cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "`plot` extra" in refusal(ropegen_cli, "bench --plot out.png")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"#" * 16_000_001, "16 MB"),
        (GOOD.encode("utf-16"), "save it as UTF-8"),
        (GOOD.encode(), "[variants.NAME]"),
    ],
    ids=["huge", "utf-16", "prefixed"],
)
def test_an_unreadable_file(ropegen_cli, data, message):
    Path("rope.toml").write_bytes(data)
    assert message in refusal(ropegen_cli, "build --config rope.toml")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + GOOD,
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("1000000", "1e6"),
        GOOD.replace("1000000", "1_000_000.0"),
    ],
    ids=["bom", "crlf", "exponent", "float"],
)
def test_files_as_people_save_them(ropegen_cli, text):
    Path("pyproject.toml").write_text(GOOD)
    ropegen_cli("build --no-verify")
    Path("pyproject.toml").write_bytes(text.encode())
    assert ropegen_cli("build --check").exit_code == 0


def test_odd_paths_and_a_run_from_a_subfolder(ropegen_cli, monkeypatch):
    project = Path("mon modèle").resolve()
    (project / "src").mkdir(parents=True)
    (project / "pyproject.toml").write_text(
        f"[tool.ropegen]\noutput = 'sortie \"é\"'\n{SIZES}", "utf-8"
    )
    monkeypatch.chdir(project / "src")
    assert ropegen_cli("build").exit_code == ropegen_cli("verify").exit_code == 0
    assert all(
        path.read_bytes().isascii() for path in (project / 'sortie "é"').iterdir()
    )
    assert (project / 'sortie "é"' / "v.py").exists()
