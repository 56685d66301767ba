"""Finding a command's checkpoint, model and metrics file in its sandbox."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Collection
from pathlib import Path

from dasktrain import disk
from dasktrain.isolation.own_files import OwnFiles
from dasktrain.isolation.sandbox import Sandbox, Stamp, stamp_of
from dasktrain.runner import linux


class Workspace:
    def __init__(self, sandbox: Sandbox, own_paths: Collection[str], kept: Path) -> None:
        """Restore the files in `kept`, and hide the project's own files that match `own_paths`."""
        self.sandbox, self.folder, self.files = sandbox, sandbox.folder, OwnFiles(sandbox, kept)
        sandbox.hide(own_paths)
        self.files.restore()

    def matches(self, pattern: str) -> list[Path]:
        """The files and folders that match a path or a glob, except those shared between trials."""
        try:
            exact = self.folder / pattern
            found = [exact] if exact.exists() else list(self.folder.glob(pattern))
        except FileNotFoundError:  # the script is removing an old checkpoint
            return []
        return list(filter(self.sandbox.is_own, found))

    def name_of(self, path: Path) -> str:
        """`path`, with symlinked folders resolved, relative to the trial's working directory."""
        return os.path.relpath(self.sandbox.real_place(path.parent) / path.name, self.folder)

    def regex_for(self, patterns: Collection[str]) -> str | None:
        """A regex for the absolute paths at or within these globs, which may match a few more."""
        roots = "|".join(re.escape(str(root)) for root in (self.folder, self.sandbox.project))
        globs = (each.replace("**/", "*") + within for each in patterns for within in ("", "/*"))
        return f"(?:{roots})/(?:{'|'.join(map(_portable, globs))})\\Z" if patterns else None

    def newest(self, pattern: str) -> Path | None:
        """The most recently written file or folder that matches `pattern`, if any."""
        times = {}
        for path in self.matches(pattern):
            if files := files_at(path):
                numbered = [len(path.name), path.name]  # for two within one tick of the clock
                times[path] = (max(mtime for _, mtime, _ in files.values()), numbered)
        return max(times, key=times.__getitem__, default=None)

    def open_files(self, pid: int, among: Collection[Path]) -> list[str]:
        """The files in `among` that a process has open for writing, through any path."""
        places = {self.sandbox.real_place(path): path for path in among}
        opened = (
            self.sandbox.real_place(Path("/", name)) for name in linux.open_files_in(Path("/"), pid)
        )
        return [str(places[each].relative_to(self.folder)) for each in opened if each in places]


def _portable(glob: str) -> str:
    """A glob as a regex, since `fnmatch.translate` uses syntax that older Pythons refuse."""
    parts = re.split(r"(\*+|\?|\[[^]]*\])", glob)
    return "".join(".*" if index % 2 else re.escape(part) for index, part in enumerate(parts))


def files_at(path: Path) -> dict[Path, Stamp]:
    """The size, mtime and inode of the file at `path`, or of each file in that folder."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return {}
    if stat.S_ISDIR(status.st_mode):
        return {path / name: stamp_of(inner) for name, inner in disk.walk(path)}
    return {path: stamp_of(status)}
