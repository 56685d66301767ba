"""The copy of a project's code that a run keeps and runs."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

from dasktrain import disk
from dasktrain.errors import InputError
from dasktrain.project.code import OBJECTS
from dasktrain.project.command_files import ExtraFiles
from dasktrain.project.markers import FOREIGN_FOLDER_MARKERS
from dasktrain.spec.checks.credentials import is_credential_file
from dasktrain.spec.plain import digest

MAX_FILES = 10_000
MAX_BYTES = 100 * 1024 * 1024
_MAX_UPPER_FOLDERS = 500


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
