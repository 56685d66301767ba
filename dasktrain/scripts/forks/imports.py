"""Which commands can be forked, and which imports may run ahead of their scripts."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dasktrain.project.code import ProjectCode
from dasktrain.project.first_imports import Import, first_imports
from dasktrain.spec.schema.command_line import placeholders_in

LIBRARIES = frozenset(
    {
        *("accelerate", "click", "cv2", "einops", "hydra", "lightning", "matplotlib", "numpy"),
        *("omegaconf", "pandas", "PIL", "pytorch_lightning", "scipy", "sklearn", "timm", "torch"),
        *("torchmetrics", "torchvision", "tqdm", "transformers", "wandb", "yaml"),
    }
)
"""Libraries whose import is known to read no arguments, and to make no random generator that
`hooks/template.py` does not seed again. No check can show that of any other library."""
_STANDARD = sys.stdlib_module_names - {"__main__", "antigravity", "readline"}
_HARMLESS_OPTIONS = ("-u", "-B", "-O", "-OO")
_OF_OPTIMIZERS = Import("torch._dynamo")
"""torch imports this for its first optimizer, which takes as long as importing torch itself."""
_ITS_VARIABLES = re.compile(rb"\b(TORCH[A-Z_]|TRITON_|TMPDIR)")


@dataclass(frozen=True)
class Preloading:
    words: list[str]
    """The command's words up to its script or module."""
    script_folder: str
    """The project's folder that Python puts first on `sys.path`."""
    imports: list[Import]

    @property
    def is_useful(self) -> bool:
        return any(each.package in LIBRARIES for each in self.imports)


def preloading(words: Sequence[str], code: ProjectCode, *, trains: bool) -> Preloading | None:
    """What to import ahead of a command, or `None` if it does not run a script of the project."""
    options = list(itertools.takewhile(_HARMLESS_OPTIONS.__contains__, words[1:]))
    match words[:1], words[1 + len(options) :]:
        case ["python" | "python3"], ["-m", module, *_]:
            own, folder = [*words[: len(options) + 1], "-m", module], ""
            files = _files_of(module, _folders(code, folder))
            files += [f.with_name("__main__.py") for f in files[-1:] if f.name == "__init__.py"]
        case ["python" | "python3"], [script, *_] if script.endswith(".py"):
            own, folder = [*words[: len(options) + 1], script], os.path.dirname(script)
            is_inside = not (os.path.isabs(script) or ".." in Path(script).parts)
            files = [code.snapshot / script] if is_inside else []
        case _:
            return None
    if placeholders_in(own[-1]) or not files or not all(map(Path.is_file, files)):
        return None
    found = _ahead_of(files, _folders(code, folder), set())
    imports = list(dict.fromkeys(filter(None, itertools.takewhile(bool, found))))
    if trains and any(each.package == "torch" for each in imports) and _may_import_dynamo(code):
        imports.append(_OF_OPTIMIZERS)
    return Preloading(own, folder, imports)


def _folders(code: ProjectCode, script_folder: str) -> list[Path]:
    return [code.snapshot / name for name in (script_folder, *code.import_folders)]


def _ahead_of(files: list[Path], folders: list[Path], seen: set[Path]) -> Iterator[Import | None]:
    """The libraries that the files import, also through the project's modules, up to a `None`."""
    for file in (file for file in files if file not in seen):
        seen.add(file)
        for each in first_imports(file.read_bytes()):
            if each and (inner := _files_of(each.module, folders)):
                submodules = (_files_of(f"{each.module}.{name}", folders) for name in each.names)
                yield from _ahead_of([*inner, *itertools.chain(*submodules)], folders, seen)
            else:
                yield each if each and each.package in LIBRARIES | _STANDARD else None


def _files_of(module: str, folders: list[Path]) -> list[Path]:
    """The project's files that importing `module` runs, its packages' first."""
    parts = module.split(".")
    for folder in folders:
        places = [folder.joinpath(*parts[: end + 1]) for end in range(len(parts))]
        choices = ([place / "__init__.py", place.with_name(f"{place.name}.py")] for place in places)
        files = [next(filter(Path.is_file, each), None) for each in choices]
        if files[-1] or (files[0] and len(parts) > 1):
            return list(filter(None, files))
    return []


def _may_import_dynamo(code: ProjectCode) -> bool:
    """Whether the project names no variable that it might set between torch and its optimizer."""
    files = (file for file in code.snapshot.rglob("*") if file.is_file())
    return not any(_ITS_VARIABLES.search(file.read_bytes()) for file in files)
