"""Which files besides the Python ones a snapshot holds for commands: scripts and configuration."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from dasktrain.errors import InputError
from dasktrain.spec.globs import match_of
from dasktrain.spec.work import Work

SUFFIXES = (
    *(".sh", ".bash", ".r", ".jl", ".lua"),
    *(".yaml", ".yml", ".json", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin"),
)
MAX_FILE_BYTES = 1024 * 1024
MAX_JSON_FILES = 100
"""A larger file counts as data and not as configuration, as does a folder with more JSON files."""

_LOG_FOLDERS = {"wandb", "mlruns", "lightning_logs", "multirun", "node_modules"}
_OUTPUT_MARKERS = (".hydra", "trainer_state.json")
_DASKTRAINS_OWN = re.compile(r"join\.json|.*\.stats\.json")
_STEP_TYPES = ("search", "train", "evaluate")


class ExtraFiles:
    def __init__(self, project: Path, commands: Sequence[Work]) -> None:
        self._project = project
        self._words = {word for work in commands for word in work.example_line}
        self._configs = {work.config for work in commands if work.config}
        self._own_paths = {path for work in commands for path in work.paths.values()}

    def among(self, folder: Path, names: Collection[str]) -> set[str]:
        """The scripts and configuration files among a folder's entries."""
        above = folder.relative_to(self._project).parts
        if not _LOG_FOLDERS.isdisjoint(above) or (
            above and any(m in names for m in _OUTPUT_MARKERS)
        ):
            return set()
        has_data = sum(name.endswith(".json") for name in names) > MAX_JSON_FILES
        return {
            name
            for name in names
            if (name.lower().endswith(SUFFIXES) or _is_program(folder / name))
            and not (has_data and name.endswith(".json"))
            and self._is_wanted(folder / name)
            and not _is_pipeline(folder / name)
        }

    def named(self) -> Iterator[Path]:
        """The small files named by `config`, or by an argument such as `--config=base.txt`."""
        in_words = {word.rpartition("=")[2].removeprefix("@") for word in self._words}
        for name in map(os.path.normpath, sorted(in_words | self._configs)):
            if not name.startswith(("/", "..")) and self._is_wanted(self._project / name):
                yield self._project / name

    def _is_wanted(self, path: Path) -> bool:
        if not os.path.isfile(path) or path.stat().st_size > MAX_FILE_BYTES:
            return False
        name = path.relative_to(self._project).as_posix()
        if _DASKTRAINS_OWN.fullmatch(path.name) or any(match_of(name, p) for p in self._own_paths):
            return False
        exports = [path.with_suffix(""), *path.parents[: name.count("/")]]
        is_exported = any(os.path.exists(f"{each}.stats.json") for each in exports)
        return not is_exported and os.access(path, os.R_OK)


def _is_pipeline(path: Path) -> bool:
    """Whether a file is a pipeline, which is left out so that editing it is no code change."""
    if path.suffix not in (".yaml", ".yml", ".json"):
        return False
    text = path.read_bytes().replace(b"\0", b"")  # so that UTF-16 matches too
    if not re.search(rb"""\bsteps["']?\s*:\s*(?:#.*\s*)*[-\[]""", text):  # parsing is slow
        return False
    from dasktrain.spec.load.yaml_file import read_file

    try:
        data = read_file(path).data
    except InputError:  # no pipeline, but perhaps YAML with a script's own tags
        return False
    steps = data.get("steps") if isinstance(data, dict) else None
    return isinstance(steps, list) and any(
        isinstance(step, dict) and "name" in step and step.get("type") in _STEP_TYPES
        for step in steps
    )


def _is_program(path: Path) -> bool:
    return not path.suffix and os.access(path, os.X_OK) and os.path.isfile(path)
