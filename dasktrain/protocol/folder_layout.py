"""The symlinks and empty folders in a trial's folder, which are uploaded as a list in one file.

No link is followed out of the trial's folder, and the run folder holds none that leaves it.
"""

from __future__ import annotations

import errno
import json
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from dasktrain import disk
from dasktrain.protocol.trial_files import OWN_FOLDER, inside

_LAYOUT_FILE = f"{OWN_FOLDER}/shape.json"
MAX_DEPTH = 200
"""The deepest nesting that is stored, since `shutil`, `pathlib` and users' tools recurse."""


@dataclass
class Contents:
    files: dict[str, os.stat_result] = field(default_factory=dict)
    """The files by relative path. A symlink to a file in the folder counts as a regular file."""
    links: dict[str, str] = field(default_factory=dict)
    """The target of each link: absolute if the link leaves the folder, otherwise relative."""
    empty_folders: list[str] = field(default_factory=list)

    @property
    def external_links(self) -> dict[str, str]:
        return {name: target for name, target in self.links.items() if os.path.isabs(target)}


def contents_of(folder: Path, leave_out: Callable[[str], bool] = lambda name: False) -> Contents:
    """Walk a folder. Raises `OSError` for what cannot be listed, such as a symlink loop."""
    found, root, waiting = Contents(), os.path.realpath(folder), [""]
    while waiting:
        below = waiting.pop()
        if below.count("/") >= MAX_DEPTH:
            problem = f"its folders are nested over {MAX_DEPTH} deep"
            raise OSError(errno.ENAMETOOLONG, problem, os.path.join(root, below.split("/")[0]))
        try:
            entries = sorted(os.listdir(os.path.join(root, below)))
        except FileNotFoundError:  # a thread of the trial has just moved the folder
            continue
        if not entries and below not in ("", OWN_FOLDER):
            found.empty_folders.append(below)
        prefix = os.path.join(below, "")
        for name in (prefix + entry for entry in entries):
            if leave_out(name):
                continue
            try:
                status = _status_of(root, name, found)
            except FileNotFoundError:  # the entry has just been moved, or is a dangling link
                continue
            if stat.S_ISREG(status.st_mode):
                found.files[name] = status
            elif stat.S_ISDIR(status.st_mode) and name not in found.links:
                waiting.append(name)
    return found


def _status_of(root: str, name: str, found: Contents) -> os.stat_result:
    path = f"{root}/{name}"
    status = os.lstat(path)
    if not stat.S_ISLNK(status.st_mode):
        return status
    try:
        os.stat(path)
    except OSError as error:
        if error.errno == errno.ELOOP:  # also a chain that is too long for `realpath` to follow
            raise OSError(errno.ELOOP, "it is a link that leads to itself", path) from None
    target = os.path.realpath(path)
    if os.path.commonpath([root, target]) != root:
        found.links[name] = target
        return status
    found.links[name] = os.path.relpath(target, os.path.dirname(path))
    return os.stat(path)


def describe(folder: Path) -> Contents:
    """Walk a folder, and bring its layout file, of links and empty folders, up to date."""
    found, path = contents_of(folder), folder / _LAYOUT_FILE
    if path.is_dir():
        raise OSError(errno.EEXIST, "dasktrain needs that name", str(path))
    if not found.links and not found.empty_folders:
        if found.files.pop(_LAYOUT_FILE, None):
            path.unlink()
        return found
    text = json.dumps({"links": found.links, "folders": found.empty_folders})
    if _LAYOUT_FILE not in found.files or path.read_text() != text:
        disk.write(path, text)
        found.files[_LAYOUT_FILE] = path.stat()
    return found


def restore(folder: Path, *, for_a_trial: bool) -> None:
    """Make the links and empty folders that the folder's layout file lists.

    Unless a trial is to resume in the folder, only the links to its own subfolders are made.
    """
    if not (folder / _LAYOUT_FILE).is_file():
        return
    layout, root = json.loads((folder / _LAYOUT_FILE).read_bytes()), os.path.realpath(folder)
    for name in (*layout["folders"], *map(os.path.dirname, layout["links"])):
        if name:
            inside(folder, name).mkdir(parents=True, exist_ok=True)
    for name, target in layout["links"].items():
        link = inside(folder, name)
        reached = os.path.realpath(link.parent / target)
        stays_inside = not os.path.isabs(target) and os.path.commonpath([root, reached]) == root
        if for_a_trial or (stays_inside and os.path.isdir(reached)):
            link.unlink(missing_ok=True)
            link.symlink_to(target)


def flatten(folder: Path) -> None:
    """Remove the links and empty folders in `folder`, which leaves only its files."""
    folders, waiting = [], [os.fspath(folder)] if folder.is_dir() else []
    while waiting:
        with os.scandir(waiting.pop()) as scan:
            entries = list(scan)  # unlike paths, entries know their type without a `stat`
        for entry in entries:
            if entry.is_symlink():
                os.unlink(entry.path)
            elif entry.is_dir():
                folders.append(entry.path)
                waiting.append(entry.path)
    for path in reversed(folders):
        if not os.listdir(path):
            os.rmdir(path)
