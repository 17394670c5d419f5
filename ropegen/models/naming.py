"""Names and describes the variants that `ropegen add` writes."""

import keyword
import re
import unicodedata

from ropegen.config.spec import Spec, check_names
from ropegen.errors import InputError


def name_variants(
    name: str | None, model_name: str, specs: dict[str, Spec]
) -> dict[str, Spec]:
    """`NAME` if all layers rotate alike, else `NAME_<layer type>` for each type."""
    name = _identifier(model_name.rpartition("/")[2]) if name is None else name
    tables = [spec.to_table() for spec in specs.values()]
    named = {f"{name}_{layer_type}": spec for layer_type, spec in specs.items()}
    if all(table == tables[0] for table in tables):
        named = {name: next(iter(specs.values()))}
    try:
        check_names([name, *named])
    except ValueError as error:
        raise InputError(f"--name: {error}") from None
    return named


def _identifier(text: str) -> str:
    unaccented = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = "_".join(re.findall("[a-z0-9]+", unaccented.lower()))[:60]
    is_usable = name[:1].isalpha() and not keyword.iskeyword(name)
    return name if is_usable else f"model_{name}".rstrip("_")
