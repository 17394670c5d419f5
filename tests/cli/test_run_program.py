"""Under `ropegen run`, a program's arguments, output, signals and status are its own."""

import signal
import subprocess
import sys

import pytest

RUN = [sys.executable, "-m", "ropegen", "run"]
ARGUMENTS = ["--help", "-h", "--", "two words", "*", "", "--", "é"]
NOTHING = "ropegen: patched nothing: this process loaded no MLX model with RoPE\n"
SHOW = """\
import atexit, os, pickle, sys
import neighbour

class Mine: ...

atexit.register(lambda: print(len(pickle.dumps(Mine()))))
print(__name__, __file__, sys.argv, input(), sys.modules.keys() & {"mlx", "numpy"})
print("a warning", file=sys.stderr)
"""


def outcome(command, folder):
    done = subprocess.run(
        command,
        cwd=folder,
        input="typed",
        capture_output=True,
        text=True,
        check=False,
        timeout=60,
        # A background job starts with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    errors = done.stderr.removesuffix(NOTHING).splitlines()
    return done.returncode, done.stdout, errors[-1:]


@pytest.mark.parametrize(
    "ending, status",
    [
        ("", 0),
        ("sys.exit(7)", 7),
        ("input()", 1),
        ("os.kill(os.getpid(), 2)", -signal.SIGINT),
        ("os.kill(os.getpid(), 15)", -signal.SIGTERM),
    ],
)
def test_a_script_behaves_as_under_python(tmp_path, ending, status):
    folder = tmp_path / "my scripts"
    folder.mkdir()
    (folder / "neighbour.py").touch()
    (folder / "show.py").write_text(SHOW + ending, "utf-8-sig", newline="\r\n")
    command = ["my scripts/show.py", *ARGUMENTS]
    expected = outcome([sys.executable, *command], tmp_path)
    assert expected[0] == status
    assert outcome([*RUN, *command], tmp_path) == expected


def test_a_module_behaves_as_under_python(tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__main__.py").write_text("import sys; sys.exit(str(sys.argv))")
    expected = outcome([sys.executable, "-m", "tool", *ARGUMENTS], tmp_path)
    assert "two words" in expected[2][0]
    assert outcome([*RUN, "tool", *ARGUMENTS], tmp_path) == expected


def test_an_installed_command_gets_its_own_options(tmp_path):
    status, output, _ = outcome([*RUN, "ropegen", "list", "--help"], tmp_path)
    assert status == 0 and "ropegen list [OPTIONS]" in output


@pytest.mark.parametrize(
    "program", ["missing.py", "json.missing", "missing.a", "./", ""]
)
def test_a_program_that_is_not_there_is_named(tmp_path, program):
    status, _, (error,) = outcome([*RUN, program], tmp_path)
    assert status == 2 and f"{program}: no such script" in error


def test_a_run_that_patches_nothing_ends_by_saying_so(tmp_path):
    (tmp_path / "idle.py").write_text(
        "import atexit, sys; atexit.register(print, 'bye', file=sys.stderr)"
    )
    done = subprocess.run(
        [*RUN, "idle.py"], cwd=tmp_path, capture_output=True, check=True
    )
    assert done.stderr.decode() == "bye\n" + NOTHING


@pytest.mark.parametrize(
    "options, complaint",
    [
        (["--max-len", "0"], "max_len"),
        (["--max-len", "1.5"], "max_len"),
        (["--yarn", "4", "--no-correct"], "correction, which is off"),
    ],
)
def test_a_bad_option_starts_no_program(tmp_path, options, complaint):
    (tmp_path / "idle.py").write_text("print('ran')")
    status, output, (error,) = outcome([*RUN, *options, "idle.py"], tmp_path)
    assert (status, output) == (2, "") and complaint in error
