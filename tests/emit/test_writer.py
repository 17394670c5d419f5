"""Writes are all or nothing, and never touch a file that is not ours."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import snapshot

OUT = Path("generated")
FIRST = "build --no-verify --head-dim 8 --max-len 9 --name v"
SECOND = "build --no-verify --head-dim 4 --max-len 9 --name v --backend cuda --prune"


@pytest.mark.parametrize("name", ["v.py", "v.metal", "V.py", "_rotation.py"])
def test_a_file_without_our_header_is_never_overwritten(ropegen_cli, name):
    OUT.mkdir()
    (OUT / name).write_text("mine = 1\n")
    before, result = snapshot(OUT), ropegen_cli(FIRST, "--prune")
    assert result.exit_code == 2 and f"{name} has no ropegen header" in result.output
    assert snapshot(OUT) == before


def test_a_package_keeps_its_own_init(ropegen_cli):
    OUT.mkdir()
    (OUT / "__init__.py").write_text("from elsewhere import mine\n")
    build = f"{FIRST} --backend mlx"
    for command in (build, f"{build} --check", "verify"):
        assert ropegen_cli(command).exit_code == 0
    assert (OUT / "__init__.py").read_text() == "from elsewhere import mine\n"


def test_a_rename_that_changes_only_case_needs_prune(ropegen_cli):
    ropegen_cli(FIRST)
    assert "differ only in case" in ropegen_cli(FIRST, "--name", "V").output
    assert ropegen_cli(FIRST, "--name", "V", "--prune").exit_code == 0
    assert [path.name for path in OUT.glob("[vV].py")] == ["V.py"]


@pytest.mark.parametrize("nth", [1, 2, 3])
@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr
)
def test_a_failure_part_way_leaves_the_old_output(
    ropegen_cli, monkeypatch, step, nth, error
):
    ropegen_cli(FIRST)
    before, real, calls = snapshot(OUT), getattr(os, step), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == nth:
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, step, failing)
    assert ropegen_cli(SECOND).exit_code == (2 if isinstance(error, OSError) else 1)
    assert snapshot(OUT) == before


def test_ctrl_c_waits_for_the_last_rename(ropegen_cli, monkeypatch, request):
    # A background job starts with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    ropegen_cli(FIRST)
    replace = os.replace
    monkeypatch.setattr(
        os,
        "replace",
        lambda *paths: (signal.raise_signal(signal.SIGINT), replace(*paths)),
    )
    assert "Aborted" in ropegen_cli(SECOND).output
    assert ropegen_cli(SECOND.replace("--prune", "--check")).exit_code == 0


@pytest.mark.slow
def test_builds_at_once_leave_one_whole_result(ropegen_cli):
    commands = [FIRST.replace("dim 8", f"dim {dim}") for dim in (2, 4, 8, 16)]
    builds = [
        subprocess.Popen([sys.executable, "-m", "ropegen", *c.split()])
        for c in commands
    ]
    assert [build.wait() for build in builds] == [0] * 4
    assert sorted(ropegen_cli(c, "--check").exit_code for c in commands) == [0, 1, 1, 1]
    assert not list(OUT.glob(".*"))
