"""What a generated folder holds, found by reading its text. Nothing in it is run."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ropegen.config.project import Project, Settings
from ropegen.config.schema import parse
from ropegen.emit.header import has_header, is_ours, was_made_with_flags
from ropegen.emit.plan import kernel_files, shared_modules, table_module, variant_of
from ropegen.errors import InputError

# A folder that is a package already keeps its own.
PACKAGE_FILE = "__init__.py"

_STAMP = re.compile(r"^(?:STAMP = |// Stamp: )\W?(\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Folder:
    path: Path
    # Every source file's text, with line ends and any BOM undone.
    files: dict[str, str]
    # The scratch folders of builds that were killed.
    leftovers: list[str]

    @cached_property
    def variant_files(self) -> dict[str, str]:
        """The variant of each file that ropegen wrote for one."""
        return {
            file: name
            for file, text in self.files.items()
            if (name := variant_of(file)) and is_ours(file, text)
        }

    @cached_property
    def variants(self) -> list[str]:
        """Those whose module is here."""
        return [v for file, v in self.variant_files.items() if file == f"{v}.py"]

    @cached_property
    def copies(self) -> list[str]:
        """Generated files that the user has given another name."""
        return [
            file
            for file, text in self.files.items()
            if has_header(text) and not is_ours(file, text)
        ]

    def copies_that_use(self, file: str) -> list[str]:
        """A copy of a variant's module runs on its table, kernels and shared code."""
        name = variant_of(file)
        if file == f"{name}.py":
            return []
        module = table_module(name) if name else file.removesuffix(".py")
        mention = re.compile(rf"\b{re.escape(module)}\b")
        return [copy for copy in self.copies if mention.search(self._with_table(copy))]

    def _with_table(self, file: str) -> str:
        """A module's text, and that of its table, which lists the shared files."""
        tables = set(re.findall(r"\b_\w+_data\b", self.files[file]))
        return self.files[file] + "".join(self.files.get(f"{t}.py", "") for t in tables)

    def outdated(self, wanted: dict[str, str]) -> dict[str, str]:
        """The wanted files that need writing, each as "missing" or "stale"."""
        return {
            file: "stale" if file in self.files else "missing"
            for file, text in wanted.items()
            if self.files.get(file) != text and not self.is_users_package_file(file)
        }

    def is_users_package_file(self, file: str) -> bool:
        text = self.files.get(file)
        return file == PACKAGE_FILE and text is not None and not has_header(text)

    def is_one_build(self, name: str, backends: Sequence[str]) -> bool:
        """Whether a variant quotes the stamp of each file that it uses."""
        modules = [table_module(name), *shared_modules(backends)]
        used = [*(f"{m}.py" for m in modules), *kernel_files(name, backends).values()]
        stamps = (_STAMP.search(self.files.get(file, "")) for file in used)
        quotes = _STAMP.sub("", self._with_table(f"{name}.py"))
        return all(stamp and stamp[1] in quotes for stamp in stamps)

    def stored_project(self, name: str) -> Project:
        """The project that gives a variant again, from the constants in its module."""
        source, text = str(self.path / f"{name}.py"), self.files[f"{name}.py"]
        try:
            constants = _constants(text)
            spec = ast.literal_eval(constants["SPEC"])
            _, *backends = ast.literal_eval(constants["BACKENDS"])
        except (SyntaxError, ValueError, TypeError, KeyError, RecursionError):
            raise InputError(f"{source}: cannot read its SPEC and BACKENDS") from None
        if "POSITION_LIMIT" not in constants:
            backends.append("cpu")  # The first release always had that code.
        table = {"backends": backends, "variants": {name: spec}}
        settings = parse(Settings, table, source)
        from_flags = was_made_with_flags(text)
        return Project(
            source, self.path, settings.backends, settings.variants, from_flags
        )


def _constants(text: str) -> dict[str, Any]:
    constants = {}
    for node in ast.parse(text).body:
        match node:
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                constants[name] = node.value
    return constants
