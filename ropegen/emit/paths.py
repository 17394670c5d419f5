"""Where ropegen's own source is."""

import importlib.util
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parent.parent
# A wheel has the templates inside the package; a checkout has them beside it.
TEMPLATES = next(
    path
    for path in (PACKAGE / "templates", PACKAGE.parent / "templates")
    if path.is_dir()
)


def shared_module(name: str) -> Any:
    """One of the modules that are copied into generated folders, imported in place."""
    path = TEMPLATES / "shared" / f"{name}.py"
    spec: Any = importlib.util.spec_from_file_location(f"ropegen.{name}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
