"""The copy of a project's code that a run keeps and runs."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

from dasktrain import disk
from dasktrain.errors import InputError
from dasktrain.project.code import MAX_FILE_BYTES, OBJECTS
from dasktrain.project.markers import FOREIGN_FOLDER_MARKERS
from dasktrain.spec.checks.credentials import is_credential_file
from dasktrain.spec.globs import match_of
from dasktrain.spec.plain import digest
from dasktrain.spec.work import Work

MAX_FILES = 10_000
MAX_BYTES = 100 * 1024 * 1024
_MAX_UPPER_FOLDERS = 500
SUFFIXES = (
    *(".sh", ".bash", ".r", ".jl", ".lua"),
    *(".yaml", ".yml", ".json", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin"),
)
"""The suffixes of a command's scripts and configuration files."""
MAX_JSON_FILES = 100
"""If a folder has more JSON files than this, they count as data, and not as configuration."""

_LOG_FOLDERS = {"wandb", "mlruns", "lightning_logs", "multirun", "node_modules"}
_OUTPUT_MARKERS = (".hydra", "trainer_state.json")
_DASKTRAINS_OWN = re.compile(r"join\.json|.*\.stats\.json")
_STEP_TYPES = ("search", "train", "evaluate")


@dataclass(frozen=True)
class Snapshot:
    sources: Mapping[str, bytes]
    objects: Mapping[str, bytes]
    project: Path

    @classmethod
    def take(
        cls,
        project: Path,
        objects: Mapping[str, bytes],
        skip: Path | None,
        others: ExtraFiles | None = None,
        writable: Sequence[str] = (),
    ) -> Snapshot:
        """Read the project's Python files, and the further files that `others` selects."""
        sources: dict[str, bytes] = {}
        size = 0
        found = _code_files(project, [], (), others)
        for path in dict.fromkeys([*found, *(others.named() if others else ())]):
            if path == skip or any(path.is_relative_to(project / name) for name in writable):
                continue
            try:
                content = path.read_bytes()
            except OSError as error:
                raise InputError(f"{path}: cannot be read: {error.strerror}") from None
            if is_credential_file(name := path.relative_to(project).as_posix(), content):
                continue
            sources[name] = content
            size += len(content)
            if len(sources) > MAX_FILES or size > MAX_BYTES:
                raise InputError(
                    f"{project} holds over {MAX_FILES:,} files of code or {MAX_BYTES >> 20} MB of "
                    "them; give the pipeline a folder of its own, or list the rest in .gitignore"
                )
        return cls(sources, objects, project)

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {name: hashlib.sha256(text).hexdigest() for name, text in self.sources.items()}

    @property
    def name(self) -> str:
        return digest(self.hashes, sorted(self.objects))

    def write(self, target: Path, *, sync: bool) -> None:
        pickles = {f"{OBJECTS}/{name}": content for name, content in self.objects.items()}
        with disk.replacing(target, durable=sync) as partial:
            partial.mkdir()
            usual = partial.stat().st_mode
            disk.restrict(partial, 0o700)
            for name, content in {**self.sources, **pickles}.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(content)
            self.restrict(partial)
            with contextlib.suppress(PermissionError):  # a file system that stores no modes
                partial.chmod(usual)

    def restrict(self, stored: Path) -> None:
        """Make each stored file unreadable to whoever cannot read its original."""
        for name in self.sources:
            source, copy = self.project / name, stored / name
            with contextlib.suppress(FileNotFoundError):  # the master names a copy that is gone
                disk.restrict_like(copy, source, disk.folders_only_above(source, copy))


def source_reader(snapshot: Path) -> Callable[[str], bytes | None]:
    return lambda name: (snapshot / name).read_bytes() if (snapshot / name).is_file() else None


def upper_folders(project: Path) -> tuple[str, ...]:
    """The project's folders, down to the second level."""
    found = (path for pattern in ("[!.]*/", "[!.]*/[!.]*/") for path in project.glob(pattern))
    folders = itertools.islice(filter(Path.is_dir, found), _MAX_UPPER_FOLDERS)
    return tuple(str(path.relative_to(project)) for path in folders)


def _code_files(
    folder: Path,
    rules: list[tuple[Path, GitIgnoreSpec]],
    ancestors: tuple[Path, ...],
    others: ExtraFiles | None,
) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors or not os.access(folder, os.R_OK | os.X_OK):
        return  # a symlink loop, or an unreadable folder, which Python cannot import from either
    entries = {entry.name: entry for entry in os.scandir(folder)}
    if ancestors and not entries.keys().isdisjoint(FOREIGN_FOLDER_MARKERS):
        return
    if ".gitignore" in entries and os.path.isfile(entries[".gitignore"]):
        lines = (folder / ".gitignore").read_text("utf-8-sig", "replace").splitlines()
        rules = [*rules, (folder, GitIgnoreSpec.from_lines(lines))]
    wanted = others.among(folder, entries) if others else set()
    for name, entry in sorted(entries.items()):
        if name.startswith(".") or name == "__pycache__":
            continue
        if os.path.isdir(entry):  # unlike `entry.is_dir`, false for a link to itself
            if not _ignored(folder / name, "/", rules):
                yield from _code_files(folder / name, rules, (*ancestors, real), others)
        elif (
            (name.endswith(".py") or name in wanted)
            and os.path.isfile(entry)
            and not _ignored(folder / name, "", rules)
        ):
            yield folder / name


def _ignored(path: Path, ending: str, rules: list[tuple[Path, GitIgnoreSpec]]) -> bool:
    """Whether a path is ignored. As in git, the nearest `.gitignore` that matches it decides."""
    decisions = (
        spec.check_file(f"{path.relative_to(base)}{ending}").include for base, spec in rules[::-1]
    )
    return next((decision for decision in decisions if decision is not None), False)


class ExtraFiles:
    """The files besides the Python ones that a snapshot holds for commands."""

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
