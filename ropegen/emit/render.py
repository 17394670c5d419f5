"""Turns specs into the text of a generated folder. It writes no file."""

import functools
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import black
import jinja2

from ropegen.config.project import Project
from ropegen.config.schema import spell
from ropegen.emit.frequencies import frequencies, pair_axes
from ropegen.emit.header import MARK
from ropegen.emit.plan import KERNEL_SUFFIXES, plan_kernel, plan_table, table_module
from ropegen.emit.tables import encode_table
from ropegen.errors import InputError

PACKAGE = Path(__file__).parent.parent
# A wheel has the templates inside the package; a checkout has them beside it.
TEMPLATES = next(
    path
    for path in (PACKAGE / "templates", PACKAGE.parent / "templates")
    if path.is_dir()
)

# Past this many radians, float64 can no longer vouch for the accuracy bound.
MAX_ANGLE = 2**28

ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
ENVIRONMENT.globals["mark"] = MARK


@functools.cache
def render_support() -> Mapping[str, str]:
    """The modules that all variants share. No configuration changes them."""
    sources = {path.name: path for path in sorted((TEMPLATES / "support").glob("*.py"))}
    sources["_frozen.py"] = PACKAGE / "frozen.py"
    template = ENVIRONMENT.get_template("support.py.jinja")
    return {
        name: template.render(source=path.read_text(encoding="utf-8"))
        for name, path in sources.items()
    }


def render_folder(project: Project, names: Iterable[str]) -> dict[str, str]:
    """The named variants and the support modules, by file name."""
    files = dict(render_support())
    for name in names:
        files |= render_variant(project, name)
    return files


def render_variant(project: Project, name: str) -> dict[str, str]:
    """One variant's own files, by file name."""
    spec = project.variants[name]
    exact, table = frequencies(spec), plan_table(spec)
    if (highest := max(map(abs, exact.inv_freq))) * spec.max_len > MAX_ANGLE:
        raise InputError(
            f"{project.source}: {name}: a frequency of {float(highest):g} turns more than "
            f"{MAX_ANGLE} radians within max_len; lower inv_freq or max_len, or raise "
            "the scaling's factor"
        )
    kernel_files = {b: name + KERNEL_SUFFIXES[b] for b in project.backends}
    context: dict[str, Any] = {
        "name": name,
        "spec": spec,
        "table": table,
        "kernel": plan_kernel(spec),
        "kernel_files": kernel_files,
        "table_module": table_module(name),
        "attention_factor": float(exact.attention_factor),
        "inv_freq": [float(f) for f in exact.inv_freq],
        "pair_axes": pair_axes(spec),
        "header": _header(project, name, exact.choice),
    }
    data = _python("table.py.jinja", context, encoded=encode_table(exact, table))
    files = {
        f"{name}.py": _python("variant.py.jinja", context),
        f"{table_module(name)}.py": data,
    }
    for backend, file in kernel_files.items():
        files[file] = ENVIRONMENT.get_template(f"{backend}.jinja").render(context)
    return files


def _python(template: str, context: dict[str, Any], **more: Any) -> str:
    text = ENVIRONMENT.get_template(template).render(context, **more)
    return black.format_str(text, mode=black.Mode())


def _header(project: Project, name: str, choice: str) -> list[str]:
    """The lines of a variant's opening comment. They hold no path or other free text."""
    spec = project.variants[name]
    command = f"ropegen build {name}"
    if project.from_flags:
        flags = (f"{spell(key)} {value}" for key, value in spec.to_table().items())
        kernels = (f"--backend {backend}" for backend in project.backends or ["none"])
        command = " ".join(
            ["ropegen build", *flags, *kernels, f"--name {name} --out DIR"]
        )
    paragraphs = [
        MARK,
        f"{name}: {spec.describe(in_full=True)}",
        choice,
        f"Rebuild: {command}",
    ]
    wrapper = textwrap.TextWrapper(
        85, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    return [line for text in paragraphs for line in wrapper.wrap(text)]
