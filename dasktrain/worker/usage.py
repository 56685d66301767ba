"""The libraries and files that a runner's trials use, from `isolation/patches/observer.py`."""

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
from dasktrain.protocol.attempt_types import Environment
from dasktrain.protocol.link import Link
from dasktrain.protocol.slot_messages import Imported, SlotRequest
from dasktrain.spec.work import work_of
from dasktrain.worker.downloads import NodeProject, Unfit
from dasktrain.worker.read_files import KernelReads, Read

_MAX_NOTES_BYTES = 1024 * 1024


@dataclass
class _Process:
    """The libraries that one process has imported, apart from those inherited by a fork."""

    python: str
    parents: tuple[int, ...] = ()
    """The pids that this process descends from by forking, the oldest first."""
    is_inherited: bool = False
    """Whether the process existed before the current trial began."""
    libraries: dict[str, list[Library]] = field(default_factory=dict)
    """The imported distributions, by the name of the module that was imported."""
    asked_for: set[str] = field(default_factory=set)
    """The modules that the user's code names in import statements, executed or not."""


class Usage:
    """Tracks the imports and reads of one runner's processes, and declares them to the master."""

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
        self._runs_subprocess = self._has_run_git = False
        self._lock = asyncio.Lock()
        self.environment: Environment | None = None
        """The current trial's Python and package versions, as of the last `check`."""

    async def probed(self, request: SlotRequest, project: NodeProject, link: Link) -> None:
        """Start tracking a runner that has just imported a step's code, and run a first `check`."""
        self._project, self._link = project, link
        works = list(map(work_of, request.descs))
        self._slot, self._declared = request.slot, set()
        self._runs_subprocess = all(work.is_subprocess for work in works)
        references = re.findall(r"'([\w.]+):[\w.]+'", str(request.descs))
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
        """Declare new imports and reads to the master, before results that depend on them.

        Raises `Unfit` for a library of another version, and `Edited` for a file that has changed.
        """
        async with self._lock:
            unstored = read_notes(self._guard_notes, UNSTORED)
            reads = [Read(self._project.name_of(path), None) for path in unstored]
            listed: list[str] = []
            events = self.kernel.take()  # before the notes, or a watch is missed
            notes = self._notes.read()
            if all(note[0] in (observer.FORKED, observer.WATCHED) for note in notes):
                self._take(notes, reads, listed)  # cheap notes need no thread
            else:
                await asyncio.to_thread(self._take, notes, reads, listed)
            by_others = list(self.kernel.reads_among(events))
            if self._has_run_git:  # git reads edited text files, which are no inputs of the trial
                by_others = await asyncio.to_thread(self._without_text_files, by_others)
            reads += by_others
            direct = self._direct()
            self.environment = self._environment(direct)
            if new := direct - self._declared:
                if cause := await self._link.call(Imported(self._slot, tuple(new))):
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
                if b"\0" in file.read(8000):  # git's test for a binary file
                    binary.append(read)
        return binary

    def _environment(self, direct: set[Library]) -> Environment:
        processes = self._of_the_trial()
        packages = {} if self._runs_subprocess else {"dasktrain": dasktrain.__version__}
        for each in processes:
            packages |= {n: v for found in each.libraries.values() for n, v, _ in found}
        python = processes[-1].python if processes else platform.python_version()
        return Environment(python, packages, sorted({library.name for library in direct}))

    def _of_the_trial(self) -> list[_Process]:
        """The processes whose imports count for the trial: not the runner's, for a subprocess."""
        processes = self._processes.items()
        return [p for pid, p in processes if not (self._runs_subprocess and self._is_runners(pid))]

    def _is_runners(self, pid: int) -> bool:
        return self._runner in (pid, *self._processes[pid].parents)

    def _forked(self, pid: int, parent: int) -> None:
        """Record a fork, and forget the processes that `parent` forked for earlier trials."""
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
                continue  # a process of an earlier trial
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
    """Tails the file in which trial processes log imports and reads, and rotates it when large."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: dict[BinaryIO, bytes] = {}
        """Each open log with its incomplete last entry. Rotated logs stay open for late writers."""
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
            *complete, self._files[file] = (rest + file.read()).split(b"\0")
            notes += map(os.fsdecode, complete)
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
    """The modules that a source file imports. Audit events miss modules that are already loaded.

    The file is compiled, since Python 3.11's `ast.parse` can fail in two threads at once.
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
    """Possible module names in the run's pickled functions and classes, which have no source."""
    words: set[str] = set()
    for path in (snapshot / OBJECTS).glob("*"):
        with path.open("rb") as file:
            file.readline()
            texts = (text for _, text, _ in pickletools.genops(file) if isinstance(text, str))
            words.update(text for text in texts if re.fullmatch(r"[\w.]{1,200}", text))
    return _with_parents(words) - {"cloudpickle"}
