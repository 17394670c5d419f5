"""Turns specs into the text of a generated folder. It writes no file."""

import functools
import hashlib
import re
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

import black
import jinja2

from ropegen.config.project import Project
from ropegen.config.scalings import Linear
from ropegen.config.schema import spell
from ropegen.config.spec import MAX_ANGLE
from ropegen.emit.frequencies import axis_sections, frequencies, pair_axes
from ropegen.emit.header import MARK, title
from ropegen.emit.paths import TEMPLATES
from ropegen.emit.plan import (
    kernel_files,
    plan_kernel,
    plan_table,
    shared_modules,
    table_module,
)
from ropegen.emit.tables import encode_table
from ropegen.errors import InputError

ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


# Where a template leaves room for its stamp.
_BLANK_STAMP = re.compile(r'^STAMP = ""$|^// Stamp:$', re.MULTILINE)


def render_folder(project: Project, names: Iterable[str]) -> dict[str, str]:
    """The named variants and the shared modules that they need, by file name."""
    modules = ["__init__", *shared_modules(project.backends)]
    files = {f"{module}.py": _shared(module).text for module in modules}
    for name in names:
        files |= render_variant(project, name)
    return files


def render_variant(project: Project, name: str) -> dict[str, str]:
    """One variant's own files, by file name."""
    spec = project.variants[name]
    exact = frequencies(spec)
    if (highest := max(map(abs, exact.inv_freq))) * spec.max_len > MAX_ANGLE:
        raise InputError(
            f"{project.source}: {name}: a frequency of {float(highest):g} turns more than "
            f"{MAX_ANGLE} radians within max_len; lower inv_freq or max_len, or raise "
            "the scaling's factor"
        )
    table, sources = plan_table(spec), kernel_files(name, project.backends)
    context: dict[str, Any] = {
        "name": name,
        "spec": spec,
        "backends": list(project.backends),
        "table": table,
        "kernel": plan_kernel(spec),
        "kernel_files": sources,
        "data": table_module(name),
        "attention_factor": float(exact.attention_factor),
        "inv_freq": [float(f) for f in exact.inv_freq],
        # As `nn.RoPE` would be given them.
        "base": spec.base if spec.inv_freq is None else None,
        "scale": 1 / spec.scaling.factor if isinstance(spec.scaling, Linear) else 1.0,
        "sections": axis_sections(spec),
        "pair_axes": pair_axes(spec),
        "header": _header(project, name, exact.choice),
    }
    stamps = {m: _shared(m).stamp for m in shared_modules(project.backends)}
    encoded = encode_table(exact, table)
    data = _stamp(_python("table.py.jinja", context, encoded=encoded, stamps=stamps))
    kernels = {
        backend: _stamp(ENVIRONMENT.get_template(f"{backend}.jinja").render(context))
        for backend in sources
    }
    module = _python(
        "variant.py.jinja",
        context,
        data_stamp=data.stamp,
        kernel_stamps={backend: kernel.stamp for backend, kernel in kernels.items()},
    )
    files = {f"{name}.py": module, f"{table_module(name)}.py": data.text}
    return files | {
        sources[backend]: kernel.text for backend, kernel in kernels.items()
    }


class _Stamped(NamedTuple):
    text: str
    stamp: str


def _stamp(text: str) -> _Stamped:
    """A variant names the stamps that it was built with, and refuses any others."""
    stamp = hashlib.sha256(text.encode()).hexdigest()[:12]

    def fill(blank: re.Match[str]) -> str:
        return f'STAMP = "{stamp}"' if "=" in blank[0] else f"// Stamp: {stamp}"

    return _Stamped(_BLANK_STAMP.sub(fill, text, count=1), stamp)


@functools.cache
def _shared(module: str) -> _Stamped:
    """No configuration changes these, and their sources are formatted already."""
    source = (TEMPLATES / "shared" / f"{module}.py").read_text(encoding="utf-8")
    note = "Shared by the variants in this folder. Rebuild: ropegen build"
    return _stamp(f"# {MARK}\n# {note}\n{source}")


def _python(template: str, context: dict[str, Any], **more: Any) -> str:
    text = ENVIRONMENT.get_template(template).render(context, **more)
    return black.format_str(text, mode=black.Mode())


def _header(project: Project, name: str, choice: str) -> list[str]:
    """The lines of a variant's opening comment. They hold no path or other free text."""
    spec = project.variants[name]
    command = f"ropegen build {name}"
    if project.from_flags:
        flags = (f"{spell(key)} {value}" for key, value in spec.to_table().items())
        kernels = (f"--backend {backend}" for backend in project.backends or ["mlx"])
        command = " ".join(
            ["ropegen build", *flags, *kernels, f"--name {name} --out DIR"]
        )
    paragraphs = [
        MARK,
        f"{title(name)}: {spec.describe(in_full=True)}",
        choice,
        f"Rebuild: {command}",
    ]
    wrapper = textwrap.TextWrapper(
        85, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    return [line for text in paragraphs for line in wrapper.wrap(text)]
