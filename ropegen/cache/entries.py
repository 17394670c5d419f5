"""The cache's folder, and how its entries are named, checked and imported.

An entry is a generated folder, named for everything that went into it. It appears by
one rename, once it is verified, and holds a digest of the text that passed.
"""

import functools
import hashlib
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path

import mlx.core as mx
import platformdirs

from ropegen.config.project import Backend
from ropegen.config.schema import Table
from ropegen.config.spec import Spec
from ropegen.emit.paths import PACKAGE, TEMPLATES
from ropegen.verify.forms import Place

VARIANT, DIGEST_FILE, TIMING_FILE = "cached", "verified", "slower.json"

# Entries are imported as this module's subpackages, so pickle finds them in any process.
__path__: list[str] = []


class Request(Table):
    """A variant, and the form of call that it is verified and timed for."""

    spec: Spec
    backend: Backend
    source: Place
    norm: bool
    device: str
    # The release of mlx-vlm whose own kernel it would replace, if it would.
    mlx_vlm: str = ""

    def to_json(self) -> str:
        return json.dumps(self.model_dump() | {"spec": self.spec.to_table()})

    def key(self) -> str:
        # A pass on the host's emulator says nothing of a GPU that shares the home folder.
        machine = [platform.machine(), mx.metal.is_available(), mx.cuda.is_available()]
        # MLX picks the version of the Metal language by that of macOS.
        system = platform.mac_ver()[0]
        chip = mx.device_info(getattr(mx, self.device)).get("device_name")
        versions = [mx.__version__, _source_digest()]  # type: ignore[attr-defined]
        # With this set, MLX fuses no loops, so other code is verified and timed.
        is_eager = "MLX_DISABLE_COMPILE" in os.environ
        inputs = json.dumps([self.to_json(), machine, system, chip, versions, is_eager])
        return f"v{hashlib.sha256(inputs.encode()).hexdigest()[:24]}"


def cache_folder() -> Path:
    """The folder in ROPEGEN_CACHE, or else ropegen's among the user's caches."""
    folder = os.environ.get("ROPEGEN_CACHE") or platformdirs.user_cache_dir("ropegen")
    return Path(folder).expanduser().absolute()


@functools.cache
def _source_digest() -> str:
    """Unlike the version number, this follows an install from git or a checkout."""
    return digest({*PACKAGE.rglob("*.py"), *TEMPLATES.rglob("*.*")})


def digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in sorted(paths):
        if path.suffix != ".pyc" and not path.name.startswith("."):
            total.update(b"%s\0%s\0" % (os.fsencode(path.name), path.read_bytes()))
    return total.hexdigest()


def is_verified(entry: Path) -> bool:
    """False too for an entry that was edited, or that a cache cleaner has thinned."""
    try:
        return (entry / DIGEST_FILE).read_bytes() == digest(entry.glob("*.*")).encode()
    except OSError:
        return False


class _EntryFinder:
    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, key = name.rpartition(".")
        if package != __name__ or not is_verified(entry := cache_folder() / key):
            return None
        return importlib.util.spec_from_file_location(name, entry / "__init__.py")


sys.meta_path.append(_EntryFinder)
