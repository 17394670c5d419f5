"""Notices an MLX for CUDA that installing ropegen has replaced with one for the CPU."""

import functools
import importlib.metadata
import shlex
import sys
from pathlib import Path

# mlx-cpu and each of these ship that file, and the last to be installed wins.
CUDA_PACKAGES = ("mlx-cuda-13", "mlx-cuda-12")
LIBRARY = "libmlx.so"


@functools.cache
def warn_of_hidden_cuda() -> None:
    """Once a process, on standard error."""
    for name in CUDA_PACKAGES:
        for package in importlib.metadata.distributions(name=name):
            if not _has_its_library(package) and any(map(_has_its_library, _cpu())):
                pip = [sys.executable, "-m", "pip", "install", "--force-reinstall"]
                repair = shlex.join([*pip, "--no-deps", f"{name}=={package.version}"])
                print(
                    f"ropegen: mlx-cpu has overwritten the library of {name}, so MLX "
                    f"cannot use your GPU. To repair that, run: {repair}",
                    file=sys.stderr,
                )
                return


def _cpu() -> list[importlib.metadata.Distribution]:
    return list(importlib.metadata.distributions(name="mlx-cpu"))


def _has_its_library(package: importlib.metadata.Distribution) -> bool:
    """Whether the file is as large as the one that this package installed."""
    files = (file for file in package.files or () if file.name == LIBRARY)
    return any(
        (path := Path(file.locate())).exists() and path.stat().st_size == file.size
        for file in files
    )
