"""The cache of variants that `patch` builds on demand."""

import copy
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import pytest
from support import ROOT, assert_close, draw, snapshot

from ropegen import cache
from ropegen.cache import cached_variant, entries, slower_phases
from ropegen.config.spec import Spec
from ropegen.errors import InputError, VerificationError
from ropegen.verify.forms import Form

SPEC = Spec(head_dim=16, max_len=64, base=777)


class Missed(Exception):
    pass


@pytest.fixture(scope="module")
def first_build(tmp_path_factory):
    """A cache that two threads filled at once, and what each was given."""
    folder = tmp_path_factory.mktemp("cache") / "new folder"
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as threads:
        patch.setenv("ROPEGEN_CACHE", str(folder))
        patch.setenv("PATH", "")  # No compiler.
        return folder, list(threads.map(cached_variant, [SPEC] * 2, ["mlx"] * 2))


@pytest.fixture
def entry(first_build, tmp_path, monkeypatch):
    """The one entry of a warm cache."""
    folder = shutil.copytree(first_build[0], tmp_path / "cache")
    monkeypatch.setenv("ROPEGEN_CACHE", str(folder))
    (entry,) = folder.iterdir()
    return entry


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def no_builds(monkeypatch):
    def miss(folder, request):
        raise Missed

    monkeypatch.setattr(cache, "_build", miss)


def before_building(monkeypatch, code):
    """Plant code in the process that builds."""
    launcher = cache._LAUNCHER.replace(
        "builder.main()", f"exec({code!r}); builder.main()"
    )
    monkeypatch.setattr(cache, "_LAUNCHER", launcher)


def test_builds_at_once_give_one_module_that_rotates(first_build):
    folder, (variant, twin) = first_build
    assert variant is twin and len(list(folder.iterdir())) == 1
    x = draw(1, 2, 3, 16)
    expected = mx.fast.rope(x, 16, traditional=False, base=777, scale=1, offset=2)
    assert_close(variant.rope(x, 2), expected)


def test_a_new_process_unpickles_and_hits_with_no_build_tools(entry):
    rope = copy.deepcopy(cached_variant(SPEC, "mlx").RoPE())
    code = f"""if True:
        import pickle, sys
        rope = pickle.load(sys.stdin.buffer)
        from ropegen.cache import Spec, cached_variant
        sys.executable = "nothing"
        assert type(rope) is cached_variant(Spec(**{SPEC.to_table()}), "mlx").RoPE
        assert not sys.modules.keys() & {{"black", "jinja2", "mpmath"}}
    """
    command = [sys.executable, "-c", code]
    subprocess.run(command, input=pickle.dumps(rope), cwd=ROOT, check=True)


def test_whatever_went_into_an_entry_is_in_its_key(entry, no_builds, monkeypatch):
    cached_variant(SPEC, "mlx")
    for form in [{"norm": True}, {"source": "positions"}, {"source": "tables"}]:
        with pytest.raises(Missed):
            cached_variant(SPEC, "mlx", **form)
    for spec, backend in [(SPEC, "metal"), (Spec(head_dim=16, max_len=64), "mlx")]:
        with pytest.raises(Missed):
            cached_variant(spec, backend)
    newer_macos = entries.platform, "mac_ver", lambda: ("99.0", (), "")
    for upgrade in [
        (mx, "__version__", "9.0"),
        (entries, "_source_digest", str),
        newer_macos,
    ]:
        with monkeypatch.context() as patch, pytest.raises(Missed):
            patch.setattr(*upgrade)
            cache._load.cache_clear()
            cached_variant(SPEC, "mlx")


def test_a_run_without_compilation_speaks_for_no_other(entry, no_builds, monkeypatch):
    cached_variant(SPEC, "mlx")
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "0")  # MLX takes any value for yes.
    cache._load.cache_clear()
    with pytest.raises(Missed):
        cached_variant(SPEC, "mlx")


def test_a_changed_template_is_an_upgrade(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "TEMPLATES", tmp_path)
    digests = set()
    for text in "ab":
        (tmp_path / "kernel.jinja").write_text(text)
        digests.add(entries._source_digest.__wrapped__())
    assert len(digests) == 2


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("0")])
@pytest.mark.parametrize("name", ["cached.py", "_cached_data.py", "verified"])
def test_a_damaged_entry_is_not_served(entry, no_builds, damage, name):
    damage(entry / name)
    with pytest.raises(Missed):
        cached_variant(SPEC, "mlx")


@pytest.mark.slow
def test_a_killed_build_and_a_damaged_entry_are_mended(entry, monkeypatch):
    before = snapshot(entry.parent)
    (entry / "cached.py").write_text("0")
    with monkeypatch.context() as patch:
        before_building(
            patch, "import os; builder.Path.rename = lambda *_: os.kill(os.getpid(), 9)"
        )
        with pytest.raises(VerificationError, match=f"status -{signal.SIGKILL:d}"):
            cached_variant(SPEC, "mlx")
    assert not entry.exists()
    yesterday = time.time() - cache.RETRY_SECONDS
    os.utime(entry.with_suffix(".failed"), (yesterday, yesterday))
    cached_variant(SPEC, "mlx")
    assert snapshot(entry.parent) == before


def test_a_failed_build_is_not_served_and_not_repeated(cold, monkeypatch, request):
    wrong_base = """if True:
        from ropegen.emit import render
        right = render.frequencies
        render.frequencies = lambda spec: right(spec.model_copy(update={"base": 9.0}))
    """
    before_building(monkeypatch, wrong_base)
    with pytest.raises(VerificationError, match="failed on backend mlx"):
        cached_variant(SPEC, "mlx")
    (record,) = cold.glob("v*")
    request.getfixturevalue("no_builds")
    with pytest.raises(VerificationError, match="failed on backend mlx") as again:
        cached_variant(SPEC, "mlx")
    assert f"delete {record}" in again.value.message
    record.unlink()
    with pytest.raises(Missed):
        cached_variant(SPEC, "mlx")


def test_a_build_that_hangs_is_ended(cold, monkeypatch):
    before_building(monkeypatch, "import time; time.sleep(60)")
    monkeypatch.setattr(cache, "BUILD_SECONDS", 0.2)
    with pytest.raises(VerificationError, match=r"took over 0\.2 s"):
        cached_variant(SPEC, "mlx")


def test_a_build_runs_no_file_of_the_users_project(cold, tmp_path, monkeypatch):
    # From the standard library, a dependency, and one that is only tried.
    for name in ("secrets", "jinja2", "sitecustomize", "_winapi"):
        (tmp_path / f"{name}.py").write_text("open(__file__ + '.ran', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    cached_variant(SPEC, "mlx")
    assert not list(tmp_path.glob("*.ran"))


@pytest.mark.parametrize("transform", [mx.compile, mx.grad, mx.vmap])
def test_a_variant_can_first_be_asked_for_under_a_transform(entry, transform):
    def stock(x):
        return mx.fast.rope(x, 16, traditional=False, base=777, scale=1, offset=2)

    def loss(rope):
        return transform(lambda x: (rope(x) * draw(3, 16)).sum())(draw(2, 2, 3, 16))

    for name in [name for name in sys.modules if entry.name in name]:
        del sys.modules[name]
    ours = loss(lambda x: cached_variant(SPEC, "mlx").rope(x, 2))
    assert_close(ours, loss(stock), 1e-5)


@pytest.mark.slow
def test_one_announced_build_finds_and_remembers_a_slow_backend(
    cold, monkeypatch, capsys
):
    wasteful_decoding = """if True:
        import mlx.core as mx
        time_phases = builder.time_phases

        def slowed(variant, *arguments):
            rope_qk = variant.rope_qk

            def wasteful(q, k, *more, **options):
                for _ in range(100 if q.shape[2] == 1 else 0):
                    q, k = mx.sin(q), mx.sin(k)
                return rope_qk(q, k, *more, **options)

            variant.rope_qk = wasteful
            return time_phases(variant, *arguments)

        builder.time_phases = slowed
    """
    before_building(monkeypatch, wasteful_decoding)
    cached_variant(SPEC)
    slower = slower_phases(SPEC, source="offset", norm=False)
    assert slower["decode"] > 2
    cache._load.cache_clear()
    assert slower_phases(SPEC, source="offset", norm=False) == slower
    assert capsys.readouterr().err.count("ropegen is building") == 1


@pytest.mark.parametrize("norm", [False, True])
def test_only_the_forms_asked_for_are_verified(cold, monkeypatch, norm):
    tell = "builder.verify_variant = lambda *_, forms: builder.sys.exit(str(sorted(forms)))"
    before_building(monkeypatch, tell)
    with pytest.raises(VerificationError) as told:
        cached_variant(SPEC, "mlx", source="positions", norm=norm)
    forms = [Form("positions", False), Form("positions", True)][: 1 + norm]
    assert str(forms) in told.value.message


def test_given_tables_share_an_entry_whatever_the_frequencies(cold):
    other = Spec(head_dim=16, max_len=9, axes_dims=(8, 8))
    first, second = (cached_variant(s, "mlx", source="tables") for s in (SPEC, other))
    assert first is second


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROPEGEN_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match=r"file: cannot write .* ROPEGEN_CACHE"):
        cached_variant(SPEC)


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="no backend 'vulkan'"):
        cached_variant(SPEC, "vulkan")
