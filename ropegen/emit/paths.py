"""Where ropegen's own source is."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent
# A wheel has the templates inside the package; a checkout has them beside it.
TEMPLATES = next(
    path
    for path in (PACKAGE / "templates", PACKAGE.parent / "templates")
    if path.is_dir()
)
