"""Copying the files that a trial writes from its sandbox to its trial folder, and back."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path

from dasktrain import disk
from dasktrain.errors import TrialError
from dasktrain.isolation.sandbox import Sandbox, Stamp, names_in, stamp_of
from dasktrain.protocol import folder_layout
from dasktrain.protocol.trial_files import OWN_FOLDER, is_part_of

PARENT = "dasktrain-parent"
"""The stored name of `..`: `../models/a.pt` is kept as `dasktrain-parent/models/a.pt`."""


class OwnFiles:
    def __init__(self, sandbox: Sandbox, kept: Path) -> None:
        self._sandbox, self._kept = sandbox, kept
        self._copied: dict[str, Stamp] = {}

    def restore(self) -> None:
        """Copy the files of the trial's checkpoint into its sandbox."""
        contents = folder_layout.contents_of(self._kept, leave_out=OWN_FOLDER.__eq__)
        names = (*contents.empty_folders, *contents.links, *contents.files)
        for name in dict.fromkeys(names):
            target = Path(os.path.normpath(self._sandbox.folder / _renamed(name, PARENT, "..")))
            self._sandbox.detach(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            if name in contents.empty_folders:
                target.mkdir(exist_ok=True)
            elif self._sandbox.is_own(target.parent):
                disk.remove(target)
                shutil.copy2(self._kept / name, target, follow_symlinks=False)
        if names:
            written, files = self._written().items(), set(contents.files) - set(contents.links)
            self._copied = {n: stamp_of(status) for n, (_, status) in written if n in files}

    def keep(self, *, move: bool = False) -> None:
        """Sync the files that the trial has written to the `kept` folder, copying only changes."""
        written = self._written()
        files = {name: each for name, each in written.items() if stat.S_ISREG(each[1].st_mode)}
        for name in self._copied.keys() - files.keys():
            del self._copied[name]
            (self._kept / name).unlink(missing_ok=True)
        folder_layout.flatten(self._kept)
        for name, (path, status) in written.items():
            target = self._kept / name
            with contextlib.suppress(FileNotFoundError):  # the trial has just removed it
                if self._copied.get(name) != stamp_of(status):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    if name in files:
                        (os.replace if move else shutil.copy2)(path, target)
                        self._copied[name] = stamp_of(status)
                    elif stat.S_ISDIR(status.st_mode):
                        target.mkdir(exist_ok=True)
                    else:
                        target.symlink_to(self._destination(name, os.readlink(path)))

    def keep_for_good(self) -> None:
        """Move the trial's files to the parent of the `kept` folder, skipping names in use."""
        self.keep(move=True)
        for name in names_in(self._kept):
            if not os.path.lexists(self._kept.parent / name):
                (self._kept / name).replace(self._kept.parent / name)
        if not names_in(self._kept):
            disk.remove(self._kept)

    def _written(self) -> dict[str, tuple[str, os.stat_result]]:
        try:
            written = self._sandbox.written()
        except OSError as error:
            raise TrialError(
                f"its folders are too deep, or cannot be listed: {error.strerror}"
            ) from None
        for name in written:
            if name.count("/") > folder_layout.MAX_DEPTH:
                raise TrialError(f"{name:.60}... is over {folder_layout.MAX_DEPTH} folders deep")
        return {
            _renamed(name, "..", PARENT): each
            for name, each in written.items()
            if not is_part_of(name, OWN_FOLDER)
        }

    def _destination(self, name: str, target: str) -> str:
        """A symlink's target as stored: relative within the project, and otherwise absolute."""
        sandbox = self._sandbox
        origin = (sandbox.project / _renamed(name, PARENT, "..")).parent
        reached = sandbox.under_root(Path(os.path.normpath(origin / target)))
        if reached.is_relative_to(sandbox.root):
            reached = sandbox.top / reached.relative_to(sandbox.root)
        stays = reached.is_relative_to(sandbox.project) and not is_part_of(name, PARENT)
        return os.path.relpath(reached, origin) if stays else str(reached)


def _renamed(name: str, old: str, new: str) -> str:
    return "/".join(new if part == old else part for part in name.split("/"))
