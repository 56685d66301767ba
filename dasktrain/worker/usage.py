"""What a runner's trials import and read, from the notes of `project/observer.py`."""

from __future__ import annotations

import asyncio
import contextlib
import dis
import functools
import json
import os
import pickletools
import platform
import re
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import BinaryIO

import dasktrain
from dasktrain.isolation.patches import observer
from dasktrain.isolation.patches.notes import UNSTORED, read_notes
from dasktrain.project.code import OBJECTS
from dasktrain.project.libraries import Library, libraries_of
from dasktrain.protocol import wire
from dasktrain.protocol.link import Link
from dasktrain.spec.work import work_of
from dasktrain.worker.downloads import NodeProject, Unfit
from dasktrain.worker.read_files import KernelReads, Read

_MAX_NOTES_BYTES = 1024 * 1024


@dataclass
class _Process:
    """What one process has imported itself."""

    python: str
    parents: tuple[int, ...] = ()
    """The processes that it was forked from, beginning with the one that Python started as."""
    is_inherited: bool = False
    """It was there before the current trial."""
    libraries: dict[str, list[Library]] = field(default_factory=dict)
    """By import name."""
    asked_for: set[str] = field(default_factory=set)
    """The import names in the user's code. It need not have imported them all."""


class Usage:
    """Follows one runner. A trial uses what its processes do, and those that it was forked from."""

    _project: NodeProject
    _link: Link

    def __init__(self, guard_notes: str) -> None:
        self._guard_notes = guard_notes
        self._notes = _Notes(Path(observer.usage_beside(guard_notes)))
        self._processes: dict[int, _Process] = {}
        self._runner = 0
        self.kernel = KernelReads()
        self._declared: set[Library] = set()
        self._slot, self._since = "", time.time_ns()
        self._in_descs: set[str] = set()
        self._runs_commands = self._has_run_git = False
        self._lock = asyncio.Lock()
        self.environment: wire.Environment | None = None
        """The current trial's, as of the last `check`."""

    async def probed(self, order: wire.SlotRequest, project: NodeProject, link: Link) -> None:
        """The runner has imported a step's code. Raises `Unfit` or `Edited`, as `check` does."""
        self._project, self._link = project, link
        works = list(map(work_of, order.descs))
        self._slot, self._declared = order.slot, set()
        self._runs_commands = all(work.is_subprocess for work in works)
        references = re.findall(r"'([\w.]+):[\w.]+'", str(order.descs))
        references += ["torch" for work in works if work.uses_torch]
        stored = await asyncio.to_thread(_named_in_objects, self._project.code.snapshot)
        self._in_descs = _with_parents(references) | stored
        await self.check(before_saving=False)

    def begin_trial(self) -> None:
        self._since, self._has_run_git = time.time_ns(), False
        self.kernel.begin_trial()
        self._processes = {pid: p for pid, p in self._processes.items() if self._is_runners(pid)}
        for process in self._processes.values():
            process.is_inherited = True

    async def check(self, *, before_saving: bool) -> None:
        """Declare what is new to the master, before anything that rests on it is sent.

        Raises `Unfit` for a library of another version, and `Edited` for a file that has changed.
        """
        async with self._lock:
            unstored = read_notes(self._guard_notes, UNSTORED)
            reads = [Read(self._project.name_of(path), None) for path in unstored]
            listed: list[str] = []
            events, notes = self.kernel.take(), self._notes.read()  # a watch is noted before use
            if all(note[0] in (observer.FORKED, observer.WATCHED) for note in notes):
                self._take(notes, reads, listed)  # an empty trial is spared the thread
            else:
                await asyncio.to_thread(self._take, notes, reads, listed)
            by_others = list(self.kernel.reads_among(events))
            if self._has_run_git:  # then a note that is being edited would pass for an input
                by_others = await asyncio.to_thread(self._without_text_files, by_others)
            reads += by_others
            direct = self._direct()
            self.environment = self._environment(direct)
            if new := direct - self._declared:
                if cause := await self._link.call(wire.Imported(self._slot, tuple(new))):
                    raise Unfit(cause)
                self._declared |= new
            await self._project.reads.check(reads, listed, self._since, before_saving=before_saving)

    def close(self) -> None:
        self._notes.close()
        self.kernel.close()

    def _without_text_files(self, reads: list[Read]) -> list[Read]:
        binary = []
        for read in reads:
            with (
                contextlib.suppress(OSError),
                (self._project.code.project / read.name).open("rb") as file,
            ):
                if b"\0" in file.read(8000):  # git's own test
                    binary.append(read)
        return binary

    def _environment(self, direct: set[Library]) -> wire.Environment:
        processes = self._of_the_trial()
        packages = {} if self._runs_commands else {"dasktrain": dasktrain.__version__}
        for each in processes:
            packages |= {n: v for found in each.libraries.values() for n, v, _ in found}
        python = processes[-1].python if processes else platform.python_version()
        return wire.Environment(python, packages, sorted({library.name for library in direct}))

    def _of_the_trial(self) -> list[_Process]:
        """A command starts from nothing that its runner has imported."""
        processes = self._processes.items()
        return [p for pid, p in processes if not (self._runs_commands and self._is_runners(pid))]

    def _is_runners(self, pid: int) -> bool:
        return self._runner in (pid, *self._processes[pid].parents)

    def _forked(self, pid: int, parent: int) -> None:
        """The new process takes the place of those that its parent forked for earlier trials."""
        known = self._processes.get(parent) or _Process(platform.python_version())
        for earlier, process in list(self._processes.items()):
            if process.is_inherited and parent in process.parents:
                del self._processes[earlier]
        self._processes[pid] = _Process(known.python, (*known.parents, parent))

    def _direct(self) -> set[Library]:
        processes = self._of_the_trial()
        asked_for = self._in_descs.union(*(each.asked_for for each in processes))
        found = (p.libraries[name] for p in processes for name in p.libraries.keys() & asked_for)
        return {library for libraries in found for library in libraries}

    def _take(self, notes: list[str], reads: list[Read], listed: list[str]) -> None:
        for note in notes:
            kind, pid, detail, path = note.split("\t", 3)
            if kind == observer.READ:
                reads.append(Read(path, tuple(map(int, detail.split()))))
            elif kind == observer.LISTED:
                listed.append(path)
            elif kind == observer.PYTHON:
                self._processes[int(pid)] = _Process(detail)
                self._runner = self._runner or int(pid)
            elif kind == observer.GIT:
                self._has_run_git = True
            elif kind == observer.WATCHED:
                self.kernel.add_watches(json.loads(path))
            elif kind == observer.FORKED:
                self._forked(int(pid), int(detail))
            elif (process := self._processes.get(int(pid))) is None:
                continue  # an earlier trial's
            elif kind == observer.CODE:
                code = self._project.code
                files = (code.snapshot / path, code.project / path)
                process.asked_for |= _imports_in(next(filter(Path.is_file, files), None))
            else:
                for module, library in libraries_of(path):
                    process.libraries.setdefault(module, []).append(library)
                    if detail == observer.DIRECT:
                        process.asked_for.add(module)


class _Notes:
    """Reads the notes as they come. A large file is removed, and the observers begin a new one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: dict[BinaryIO, bytes] = {}
        """Each with its unfinished note. The removed one stays open for a writer that was late."""
        self._current: BinaryIO | None = None

    def read(self) -> list[str]:
        if self._current and self._current.tell() > _MAX_NOTES_BYTES:
            self._path.unlink()
            self._current = None
        if self._current is None and self._path.exists():
            self._current = self._path.open("rb", buffering=0)
            self._files[self._current] = b""
        notes: list[str] = []
        for file, rest in self._files.items():
            *whole, self._files[file] = (rest + file.read()).split(b"\0")
            notes += map(os.fsdecode, whole)
        for file in list(self._files)[:-2]:
            file.close()
            del self._files[file]
        return notes

    def close(self) -> None:
        for file in self._files:
            file.close()
        self._path.unlink(missing_ok=True)


def _with_parents(modules: Iterable[str]) -> set[str]:
    return {name.rsplit(".", cut)[0] for name in modules for cut in range(name.count(".") + 1)}


@functools.cache
def _imports_in(file: Path | None) -> set[str]:
    """An import of a module that is loaded already raises no audit event, so the source is read.

    It is compiled, since Python 3.11's `ast.parse` can fail when two threads call it at once.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(
                file.read_bytes() if file else "", "<imports>", "exec", dont_inherit=True
            )
    except (OSError, SyntaxError, ValueError, RecursionError):  # compiled, or for another Python
        return set()
    return _with_parents(_imported_by(code))


def _imported_by(code: CodeType) -> Iterator[str]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and not level.argval:
            yield step.argval
            yield from (f"{step.argval}.{name}" for name in names.argval or ())
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _imported_by(inner)


@functools.cache
def _named_in_objects(snapshot: Path) -> set[str]:
    """The words in a snapshot's pickled functions and classes, which have no source to read."""
    words: set[str] = set()
    for path in (snapshot / OBJECTS).glob("*"):
        with path.open("rb") as file:
            file.readline()
            texts = (text for _, text, _ in pickletools.genops(file) if isinstance(text, str))
            words.update(text for text in texts if re.fullmatch(r"[\w.]{1,200}", text))
    return _with_parents(words) - {"cloudpickle"}
