"""The preferred sandbox: an overlay file system, so the kernel redirects every write of a trial.

Under the trial's writable layer lies a layer with the snapshot's code, and under that the real
folders. The sandbox is also mounted over the project, for programs that use absolute paths.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from os.path import realpath
from pathlib import Path

import psutil

from dasktrain import disk
from dasktrain.isolation import kernel, roots
from dasktrain.isolation.sandbox import (
    SNAPSHOT_MTIME_NS,
    Sandbox,
    Written,
    is_foreign,
    is_unchanged,
    names_in,
)
from dasktrain.project.code import ProjectCode

_SEARCHED_ENTRIES, _SEARCHED_IN_A_FOLDER = 5000, 500
"""Limits of the top-down search for symlinks that lead out of the project."""


class OverlaySandbox(Sandbox):
    def __init__(self, code: ProjectCode, top: Path, workspace: Path) -> None:
        """Mount the sandbox. Raises `OSError` if the kernel or a file system allows no overlay."""
        scratch = workspace.parent.parent
        # All runners use one path, each in its own namespace, so a resumed trial finds it again.
        root = roots.homes(scratch)[0] / "view"
        with contextlib.ExitStack() as unless_mounted:
            try:
                unless_mounted.callback(roots.Claim(root, is_mount_point=True).release)
            except OSError:
                root = scratch / "view"
            super().__init__(code, top, root, scratch)
            self._set_up(workspace)
            unless_mounted.pop_all()

    def _set_up(self, workspace: Path) -> None:
        self._code, self._layers = workspace / "code", workspace / "layers"
        self._upper = str(self._layers / "upper")
        self._mounts = {Path(each.mountpoint) for each in psutil.disk_partitions(all=True)}
        if (source := self._source_of(self.project)) is None:
            raise OSError("an overlay would hide the mounts within the project")
        self._sources = {source}
        self._link_names: dict[Path, Path] = {}
        kernel.unshare_mounts()
        self._code.mkdir(parents=True)
        kernel.mount_tmpfs(self._code)  # on the scratch disk, this layer might overlap a lower one
        self._fill_code_layer()
        self._real_project = os.open(self.project, os.O_PATH)
        try:
            self.reset()
        except OSError:
            with contextlib.suppress(OSError):
                kernel.unmount(self.root)
            raise
        real = "/" / self.project.relative_to(self.top)
        holds_ours = any(each.is_relative_to(real) for each in (self._scratch, self.root))
        if real != self.project and real.is_dir() and not holds_ours:
            kernel.bind(real, real, read_only=True)  # a node's mirror links to these files
        self._announce()

    def _move(self, root: Path) -> None:
        self._claim = roots.Claim(root, is_mount_point=True)
        kernel.bind(self._first_root, root)

    def leave(self) -> None:
        if self.root != self._first_root:
            kernel.unmount(self.root)
            self._stand_at(self._first_root)
            self._claim.release()

    def _source_of(self, folder: Path) -> Path | None:
        """The highest ancestor of `folder` with no mount below it, as an overlay hides mounts."""
        candidates = (each for each in (folder, *folder.parents) if each.is_relative_to(self.top))
        crossed = {above for mount in self._mounts for above in mount.parents}
        return min((each for each in candidates if each not in crossed), default=None)

    def _fill_code_layer(self) -> None:
        stored = self._snapshot_files()
        on_the_way = {self.project / above for name in stored for above in Path(name).parents}
        for path in (*self._upper_entries(), *sorted(on_the_way)):
            if (place := self._in_code_layer(path)) is None or os.path.lexists(place):
                continue
            if path.is_symlink():
                self._bring_inside(path, place)
            elif path.is_dir():
                # In a user namespace, the kernel cannot copy up a folder of another group.
                place.mkdir(parents=True)
        for name in stored:
            if (place := self._in_code_layer(self.project / name)) is None:
                raise OSError(f"an overlay cannot show the stored {name}")
            disk.remove(place)
            self._copy_from_snapshot(name, place)
        self._link_beside(self._sources, self._code)

    def _in_code_layer(self, path: Path) -> Path | None:
        real = Path(realpath(path.parent), path.name)
        is_shown = any(map(real.is_relative_to, self._sources))
        return self._code / real.relative_to(self.top) if is_shown else None

    def _upper_entries(self) -> Iterator[Path]:
        waiting, left = deque([self.project]), _SEARCHED_ENTRIES
        while waiting and left > 0:
            folder = waiting.popleft()
            for path in (folder / name for name in names_in(folder, _SEARCHED_IN_A_FOLDER)):
                left -= 1
                if path not in self._writable:
                    yield path
                    if os.path.isdir(path) and not path.is_symlink() and not is_foreign(path):
                        waiting.append(path)

    def _bring_inside(self, link: Path, place: Path) -> None:
        """Redirect a symlink of the project into the sandbox, so that writes stay there."""
        target = Path(realpath(link))
        if os.path.isdir(target) or os.path.isfile(target):
            source = self._source_of(target if target.is_dir() else target.parent)
            if source is not None:
                self._sources.add(source)
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(self.place_of(target))
                if not self._is_inside(target) and not self.project.is_relative_to(target):
                    self._link_names[target] = link

    def reset(self) -> None:
        """Mount anew even if nothing was written, as an overlay misses changes below it."""
        os.chdir("/")
        root = self._first_root
        if os.path.ismount(root):
            for target in dict.fromkeys((self.project, self.root, root)):
                kernel.unmount(target)
        disk.remove(self._layers)
        root.mkdir(exist_ok=True)
        os.utime(root)  # systemd removes an untouched folder from /tmp after ten days
        if self.top not in self._sources:
            self._mount(root, [self._code], "above")
        for source in self._sources:
            name = source.relative_to(self.top)
            self._mount(root / name, [self._code / name, source], f"upper/{name}")
        for folder in self._writable:
            if (place := Path(realpath(root / folder.relative_to(self.top)))).is_relative_to(root):
                kernel.bind(folder, place)
        if self.root != root:
            kernel.bind(root, self.root)
        kernel.bind(self.folder, self.project)
        os.chdir(self.folder)

    def _mount(self, target: Path, lower: list[Path], name: str) -> None:
        upper, work = self._layers / name, self._layers / "work" / name.replace("/", "-")
        for folder in (upper, work):
            folder.mkdir(parents=True)
        kernel.mount_overlay(target, lower, upper, work)

    def written(self) -> Written:
        return {
            os.path.relpath(self._as_named(original), self.project): (path, status)
            for layer in ("above", "upper")
            for original, path, status in self._entries(self._layers / layer)
            if not self._is_unchanged(original, status)
        }

    def _as_named(self, original: Path) -> Path:
        """Map the real path `original` back to its path through a project symlink, if any."""
        for each in (original, *original.parents) if self._link_names else ():
            if each in self._link_names:
                return self._link_names[each] / original.relative_to(each)
        return original

    def _is_unchanged(self, original: Path, status: os.stat_result) -> bool:
        name = original.relative_to(self.project) if self._is_inside(original) else original
        is_stored = not name.is_absolute() and (self.snapshot / name).is_file()
        if is_stored and status.st_mtime_ns == SNAPSHOT_MTIME_NS:
            return True
        return is_unchanged(status, name, self._real_project)
