"""Recording which packages a trial's processes import, and which project files they read.

Each note (see `notes.py`) has a kind, a process id, a detail and a path, separated by tabs.
`worker/usage.py` reads them.
"""

from __future__ import annotations

import os
import sys

from .notes import add_note
from .own_folder import without_sandbox

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

PYTHON = "v"
"""A Python process has started. The note's detail is its version."""
FORKED = "f"
"""A process was forked. The note's detail is its parent's id."""
PACKAGE = "p"
"""A top-level package was imported. The note's detail is `DIRECT` if the user's code did it."""
CODE = "c"
"""A file of the user's code has run."""
READ = "r"
"""A file was read. The note's detail is its size, mtime and ctime, as the trial saw them."""
LISTED = "l"
"""A folder was listed."""
WATCHED = "w"
"""inotify watches were added. The note's path is JSON that maps each watch to its file name."""
GIT = "g"
"""git was started, as by a logger, so reads of tracked files may be git's and not the trial's."""
DIRECT = "direct"

DASKTRAIN = os.path.abspath(os.path.join(__file__, "../../..")) + "/"
_TRAINER = (f"{DASKTRAIN}training/", f"{DASKTRAIN}data/")
_WRAPPERS = ("<frozen ", f"{DASKTRAIN}isolation/patches/patching.py", f"{DASKTRAIN}scripts/hooks/")
"""Files whose reads are attributed to their caller, such as the hooks on `open` and `argparse`."""
STDLIB = os.path.dirname(os.__file__) + "/"
_IMPORTERS = tuple(
    place + name for place in ("<frozen ", STDLIB) for name in ("importlib", "runpy", "pkgutil")
)
_SHOWS_SOURCE = f"{STDLIB}linecache.py"
SITES = {"site-packages", "dist-packages"}
NO_INPUTS = {*SITES, ".cache", ".git", "__pycache__"}


def usage_beside(notes: str) -> str:
    """The file to which the observers of one runner append."""
    return f"{notes}-usage"


def add_usage_note(file: str, kind: str, detail: str, path: str) -> None:
    add_note(file, kind, f"\t{os.getpid()}\t{detail}\t{path}")


class Observer:
    """An audit hook that notes imports and reads, naming project files by their relative paths."""

    def __init__(self, project: str, notes: str) -> None:
        self._project, self._file = project, usage_beside(notes)
        self._scratch = os.path.dirname(notes) + "/"
        self._roots = {project.rstrip("/") + "/": ""}
        self._passed: tuple[str, ...] = ("<", DASKTRAIN)
        """Path prefixes that need no further note, such as that of a noted library."""
        self._users_code: set[str] = set()
        self._written: set[str] = set()
        self._noted: set[int] = set()
        """Hashes of the notes written, since a DataLoader worker may read a million files."""

    def install(self) -> None:
        with os.scandir(self._project) as entries:
            for link in (entry for entry in entries if entry.is_symlink()):
                target = without_sandbox(os.path.realpath(link.path) + "/")
                if not f"{self._project}/".startswith(target):
                    self._roots[target] = f"{link.name}/"
        self._note(PYTHON, sys.version.split()[0], "")
        os.register_at_fork(after_in_child=self._forked)
        for module in list(sys.modules.values()):
            # Not `getattr`, which would load a lazy module.
            if type(module) is type(os) and isinstance(file := vars(module).get("__file__"), str):
                self._imported(file, None, is_new=False)
        handlers: dict[str, Any] = {
            "open": lambda path, _, flags: self._opened(path, flags),
            "exec": lambda code: self._imported(code.co_filename, sys._getframe(1).f_back),
            "import": lambda _, file, *rest: self._loaded(file, sys._getframe(2)),
            "ctypes.dlopen": self._opened,
            "sqlite3.connect": self._connected,
            "os.listdir": self._listed,
            "os.scandir": self._listed,
            "os.system": self._started,
            "subprocess.Popen": lambda _, words, cwd, env: self._started(words),
        }

        def audit(event: str, arguments: tuple[object, ...]) -> None:
            if event in handlers:
                try:  # noqa: SIM105  (importing contextlib would slow every Python's start)
                    handlers[event](*arguments)
                except (OSError, TypeError, ValueError, AttributeError):
                    pass  # the call has no file to read, and Python is about to say so itself

        sys.addaudithook(audit)

    def _forked(self) -> None:
        if os.path.isdir(self._scratch):  # the folder goes when the worker exits
            self._note(FORKED, str(os.getppid()), "")

    # Imports

    def _loaded(self, extension: str | None, frame: FrameType) -> None:
        if extension:
            self._imported(extension, frame)
            self._opened(extension)

    def _imported(self, file: str, frame: FrameType | None, is_new: bool = True) -> None:
        """Note the import of a file. `frame` is the importer, or `None` for Python itself."""
        if file.startswith(self._passed):
            return
        if _is_standard(file) or file in self._users_code:
            return
        name, package = self._name_of(file), os.path.abspath(file)
        while name is None and os.path.isfile(f"{os.path.dirname(package)}/__init__.py"):
            package = os.path.dirname(package)
        if name is None:
            is_direct = is_new and self._is_asked_for_by_the_user(frame)
            self._note(PACKAGE, DIRECT if is_direct else "", without_sandbox(package))
        if name is None and _is_installed(package):
            self._passed += (package if package.endswith(".py") else f"{package}/",)
        elif is_new:
            self._users_code.add(file)
            self._note(CODE, "", name or without_sandbox(os.path.abspath(file)))

    def _is_asked_for_by_the_user(self, frame: FrameType | None) -> bool:
        while frame and frame.f_code.co_filename.startswith(_IMPORTERS):
            frame = frame.f_back
        if frame is None:  # python -m
            return True
        file = frame.f_code.co_filename
        return file in self._users_code or (file == "<string>" and frame.f_back is None)

    # Files

    def _opened(self, path: Any, flags: int = os.O_RDONLY) -> None:
        if isinstance(path, int) or not (name := self._name_of(path)) or name in self._written:
            return
        if _caller((_SHOWS_SOURCE,)).startswith((DASKTRAIN, _SHOWS_SOURCE)):
            return
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._written.add(name)
        elif not flags & os.O_WRONLY:
            status = os.stat(path)
            self._note(READ, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}", name)

    def _connected(self, database: Any) -> None:
        path = os.fsdecode(database)
        self._opened(path[len("file:") :].partition("?")[0] if path.startswith("file:") else path)

    def _listed(self, path: Any) -> None:
        if (name := self._name_of(path or ".")) is None:
            return
        caller = _caller(_IMPORTERS)
        # Libraries list the project itself for reasons of their own, as it is on `sys.path`.
        is_of_interest = name or SITES.isdisjoint(caller.split("/"))
        if is_of_interest and not caller.startswith((DASKTRAIN, *_IMPORTERS)):
            self._note(LISTED, "", name)

    def _started(self, command: Any) -> None:
        if any(os.path.basename(word) == "git" for word in words_of(command)):
            add_usage_note(self._file, GIT, "", "")

    def _name_of(self, path: Any) -> str | None:
        """The path relative to the project (empty for its root), or `None` if it is no input."""
        full = without_sandbox(os.path.abspath(os.fsdecode(path)) + "/")
        if full.startswith(self._scratch) and not self._project.startswith(self._scratch):
            return None
        found = next((root for root in self._roots if full.startswith(root)), "")
        name = self._roots.get(found, "") + full[len(found) :]
        return name[:-1] if found and NO_INPUTS.isdisjoint(name.split("/")) else None

    def _note(self, kind: str, detail: str, path: str) -> None:
        if (key := hash((kind, detail, path))) not in self._noted:
            add_usage_note(self._file, kind, detail, path)
            self._noted.add(key)


def is_library(file: str) -> bool:
    """Whether a module's file is Python's, dasktrain's or that of an installed package."""
    is_known = not os.path.isabs(file) or file.startswith((STDLIB, DASKTRAIN))
    return is_known or not SITES.isdisjoint(file.split("/"))


def _is_standard(file: str) -> bool:
    return file.startswith(STDLIB) and SITES.isdisjoint(file.split("/"))


def _is_installed(package: str) -> bool:
    return not SITES.isdisjoint(package.split("/")) or holds_packages(os.path.dirname(package))


def holds_packages(folder: str) -> bool:
    return any(name.endswith(".dist-info") for name in os.listdir(folder))


def words_of(command: Any) -> list[str]:
    """The words of a subprocess's arguments, which may be one string or a list."""
    parts = command if isinstance(command, (list, tuple)) else [command]
    return [word for part in parts for word in os.fsdecode(part).split()]


def _caller(also: tuple[str, ...]) -> str:
    """The source file that caused the audit event, skipping the standard library but for `also`.

    The result is empty for the trainer, which reads files on the user's behalf.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    while frame:
        file = frame.f_code.co_filename
        is_passed = file.startswith(_WRAPPERS) or _is_standard(file)
        if not is_passed or file.startswith(also):
            return "" if file.startswith(_TRAINER) else file
        frame = frame.f_back
    return ""
