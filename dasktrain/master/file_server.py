"""The files that nodes may fetch. A node names one by its hash, never by a path."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from dasktrain.core.state.run_state import Inputs
from dasktrain.disk import audience, sha256_of, stamp_of, walk
from dasktrain.errors import RunFailed
from dasktrain.project.code import OBJECTS
from dasktrain.project.snapshot import upper_folders
from dasktrain.protocol.file_messages import CHUNK_BYTES, Bundle, FileRef, GetChunk
from dasktrain.protocol.link import python_version
from dasktrain.store.layout import RunFolder


class FileServer:
    """Serves code, data and checkpoints. Call its methods in a thread: they read the disk."""

    def __init__(self, folder: RunFolder, inputs: Inputs) -> None:
        self._snapshot = folder.snapshot(inputs.stored.snapshot)
        self._stored, self._pipeline = inputs.stored, inputs.pipeline
        self._known: dict[Path, tuple[tuple[int, ...], str]] = {}
        self._paths: dict[str, set[Path]] = {}

    @cached_property
    def bundle(self) -> Bundle:
        project = Path(self._stored.project)
        data = []
        for name, stamp in self._stored.files.items():
            size, mtime_ns, sha256 = stamp[:3]
            self._add(project / name, (size, mtime_ns), sha256)
            data.append(FileRef(name, size, sha256, mtime_ns))
        code = self.offer(self._snapshot, [name for name, _ in walk(self._snapshot)])
        hashes = {file.name: file.sha256 for file in code}
        for name, sha256 in self._stored.sources.items():
            if hashes.get(name) != sha256:
                raise RunFailed(
                    f"{self._snapshot / name} is not as it was stored; restore it from a backup, "
                    f"or delete {self._snapshot} and run the pipeline file again"
                )
        python = python_version() if (self._snapshot / OBJECTS).exists() else None
        # Project folders are on sys.path after `pip install -e .`, or with PYTHONPATH=src.
        entries = (Path(entry).resolve() for entry in sys.path if entry)
        inside = (e.relative_to(project) for e in entries if e.is_relative_to(project))
        folders = tuple(str(folder) for folder in inside if (self._snapshot / folder).is_dir())
        inode = project.stat().st_ino
        upper = upper_folders(project)
        return Bundle(
            str(project),
            inode,
            code,
            tuple(data),
            python,
            folders,
            upper,
            tuple(self._pipeline.writable),
            env=self._pipeline.env,
            has_secrets=bool(self._pipeline.secrets),
        )

    def offer(self, folder: Path, names: Iterable[str]) -> tuple[FileRef, ...]:
        """Allow nodes to fetch these files, and return the references by which they can."""
        offered = []
        for name in names:
            path = folder / name
            stamp = stamp_of(status := path.stat())
            if path not in self._known or self._known[path][0] != stamp:
                self._add(path, stamp, sha256_of(path))
            sha256, executable = self._known[path][1], bool(status.st_mode & stat.S_IXUSR)
            mtime_ns, mode = status.st_mtime_ns, audience(status.st_mode)
            offered.append(FileRef(name, status.st_size, sha256, mtime_ns, executable, mode))
        return tuple(offered)

    def _add(self, path: Path, stamp: tuple[int, ...], sha256: str) -> None:
        self._known[path] = (stamp, sha256)
        self._paths.setdefault(sha256, set()).add(path)

    def chunk(self, call: GetChunk) -> bytes:
        """One chunk of a file with the requested hash.

        If all such files were modified since, one is sent anyway: it may only have been touched,
        and the node checks the hash.
        """
        outdated = b""
        for path in list(self._paths.get(call.sha256, ())):
            try:
                with path.open("rb") as file:
                    data = os.pread(file.fileno(), CHUNK_BYTES, call.offset)
                    stamp, sha256 = self._known[path]
                    now = stamp_of(os.fstat(file.fileno()))[: len(stamp)]
                    if (stamp, sha256) == (now, call.sha256):
                        return data
                    outdated = data
            except FileNotFoundError:
                continue  # another trial's file, which had the same content
        return outdated
