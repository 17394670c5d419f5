"""`mlx-cpu` and MLX's CUDA package ship one library file, and the later install wins."""

import os
import shlex
import subprocess
import sys
import zipfile

import pytest

from ropegen import installation

LIBRARY = "mlx_stand_in/lib/libmlx.so"
PACKAGES = {"mlx-cuda-13": b"for the GPU, and larger", "mlx-cpu": b"for the CPU"}


def files_of(name):
    """As a wheel has them, and as they lie once it is installed."""
    info = f"{name.replace('-', '_')}-9.0.dist-info"
    return {
        LIBRARY: PACKAGES[name],
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 9.0\n".encode(),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": f"{LIBRARY},,{len(PACKAGES[name])}\n".encode(),
    }


@pytest.fixture
def warning(capsys, monkeypatch):
    """What is said of the packages in a folder."""

    def said(folder):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(folder)])
            installation.warn_of_hidden_cuda.__wrapped__()
        return capsys.readouterr().err

    return said


@pytest.mark.parametrize(
    "order",
    [
        ["mlx-cpu"],
        ["mlx-cuda-13"],
        ["mlx-cpu", "mlx-cuda-13"],
        ["mlx-cuda-13", "mlx-cpu"],
    ],
)
def test_only_an_overwritten_cuda_build_is_named(order, tmp_path, warning):
    for name, data in (file for package in order for file in files_of(package).items()):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert ("cannot use your GPU" in warning(tmp_path)) == (order[1:] == ["mlx-cpu"])


@pytest.mark.slow
def test_the_repair_brings_the_cuda_build_back(tmp_path, warning, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (site,), python = (
        tmp_path.glob("venv/lib/*/site-packages"),
        tmp_path / "venv/bin/python",
    )
    offline = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    for name in PACKAGES:
        file = tmp_path / f"{name.replace('-', '_')}-9.0-py3-none-any.whl"
        with zipfile.ZipFile(file, "w") as wheel:
            for member in files_of(name).items():
                wheel.writestr(*member)
        subprocess.run([python, "-m", "pip", "install", name], env=offline, check=True)
    monkeypatch.setattr(sys, "executable", str(python))
    repair = shlex.split(warning(site).partition("run: ")[2])
    subprocess.run(repair, env=offline, check=True)
    assert (site / LIBRARY).read_bytes() == PACKAGES["mlx-cuda-13"] and not warning(
        site
    )
