"""Files from different builds raise an error, and never give numbers."""

import re
from importlib import resources
from unittest import mock

import mlx.core as mx
import pytest
from support import render

from ropegen.emit.loader import scratch_package
from ropegen.verify.host.dispatch import launches

SPEC = {"head_dim": 8, "max_len": 9}
FILES = render({"v": SPEC})
OTHER = render({"v": {**SPEC, "base": 500}})
IMPORTED = [file for file in FILES if re.fullmatch(r"_[a-u].*\.py", file)]


def assert_refused(files):
    with (
        scratch_package(files) as load,
        pytest.raises(ImportError, match="ropegen build"),
    ):
        load("v")


@pytest.mark.parametrize("file", ["v.py", "_v_data.py"])
def test_a_module_and_a_table_from_different_builds(file):
    assert_refused({**FILES, file: OTHER[file]})


@pytest.mark.parametrize("file", IMPORTED)
def test_a_file_with_another_stamp_or_none_or_missing(file):
    for new in ('STAMP = "0', 'OLD = "'):
        assert_refused({**FILES, file: FILES[file].replace('STAMP = "', new)})
    assert_refused({name: text for name, text in FILES.items() if name != file})


def test_a_rebuild_under_a_running_process():
    with scratch_package(FILES) as load:
        variant = load("v")
        (resources.files(variant.__package__) / "v.metal").write_text(OTHER["v.metal"])
        with pytest.raises(ImportError, match=r"v\.metal.*ropegen build"):
            launches(lambda x: variant.rope(x, backend="metal"), mx.ones((2, 8)))


def test_a_stamp_changes_only_with_its_file():
    assert render({"v": SPEC, "w": SPEC}).items() > FILES.items()
    metal = render({"v": SPEC}, ["metal"])
    assert [file for file in metal if metal[file] != FILES[file]] == [
        "v.py",
        "_v_data.py",
    ]


def test_an_older_mlx_is_named_on_import():
    with (
        mock.patch.object(mx, "__version__", "0.32.1.dev1"),
        scratch_package(FILES) as load,
        pytest.raises(ImportError, match=r"0\.32\.2 or newer, not 0\.32\.1"),
    ):
        load("v")
