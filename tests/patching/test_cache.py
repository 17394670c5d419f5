"""The cache of variants that `patch` builds on demand."""

import copy
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import pytest
from support import ROOT, assert_close, draw, snapshot

from ropegen.config.spec import Spec
from ropegen.errors import InputError, VerificationError
from ropegen.patching import cache
from ropegen.patching.cache import cached_variant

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
def no_builds(monkeypatch):
    def miss(request):
        raise Missed

    monkeypatch.setattr(cache, "_build_elsewhere", miss)


def before_building(monkeypatch, code):
    """Plant code in the process that builds."""
    builder = cache._BUILDER.replace("m._serve()", f"exec({code!r}); m._serve()")
    monkeypatch.setattr(cache, "_BUILDER", builder)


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
        from ropegen.patching.cache import Spec, cached_variant
        sys.executable = "nothing"
        assert type(rope) is cached_variant(Spec(**{SPEC.to_table()}), "mlx").RoPE
        assert not sys.modules.keys() & {{"black", "jinja2", "mpmath"}}
    """
    command = [sys.executable, "-c", code]
    subprocess.run(command, input=pickle.dumps(rope), cwd=ROOT, check=True)


def test_whatever_went_into_an_entry_is_in_its_key(entry, no_builds, monkeypatch):
    cached_variant(SPEC, "mlx")
    for spec, backend in [(SPEC, "metal"), (Spec(head_dim=16, max_len=64), "mlx")]:
        with pytest.raises(Missed):
            cached_variant(spec, backend)
    for upgrade in [(mx, "__version__", "9.0"), (cache, "_source_digest", str)]:
        with monkeypatch.context() as patch, pytest.raises(Missed):
            patch.setattr(*upgrade)
            cached_variant(SPEC, "mlx")


def test_a_changed_template_is_an_upgrade(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "TEMPLATES", tmp_path)
    digests = set()
    for text in "ab":
        (tmp_path / "kernel.jinja").write_text(text)
        digests.add(cache._source_digest.__wrapped__())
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
        before_building(patch, "m.Path.rename = lambda *_: m.os.kill(m.os.getpid(), 9)")
        with pytest.raises(VerificationError, match=f"status -{signal.SIGKILL:d}"):
            cached_variant(SPEC, "mlx")
    assert not entry.exists() and list(entry.parent.iterdir())
    cached_variant(SPEC, "mlx")
    assert snapshot(entry.parent) == before


def test_a_variant_that_fails_verification_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEGEN_CACHE", str(tmp_path))
    wrong_base = """if True:
        from ropegen.emit import render
        right = render.frequencies
        render.frequencies = lambda spec: right(spec.model_copy(update={"base": 9.0}))
    """
    before_building(monkeypatch, wrong_base)
    with pytest.raises(VerificationError, match="failed on backend mlx"):
        cached_variant(SPEC, "mlx")
    assert not list(tmp_path.iterdir())


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROPEGEN_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match=r"file: cannot write .* ROPEGEN_CACHE"):
        cached_variant(SPEC)


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="no backend 'vulkan'"):
        cached_variant(SPEC, "vulkan")
