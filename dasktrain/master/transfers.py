"""The master's end of file transfers.

A node downloads a file by its hash, never by a path. Uploaded files reach a trial's folder once
an event names them.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from dasktrain.core.state.run_state import Inputs
from dasktrain.disk import sha256_of, stamp_of, walk
from dasktrain.errors import RunFailed
from dasktrain.master.recorder import Recorder
from dasktrain.project.code import OBJECTS
from dasktrain.project.snapshot import upper_folders
from dasktrain.protocol.attempt_types import TrialKey
from dasktrain.protocol.file_messages import CHUNK_BYTES, Bundle, FileRef, GetChunk
from dasktrain.protocol.link import python_version
from dasktrain.protocol.slot_messages import Update
from dasktrain.protocol.trial_files import inside
from dasktrain.store.layout import RunFolder
from dasktrain.store.uploads import Upload
from dasktrain.worker.uploads import file_ref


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
        return Bundle(
            str(project),
            project.stat().st_ino,
            code,
            tuple(data),
            python,
            folders,
            upper_folders(project),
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
            offered.append(file_ref(name, status, status.st_size, self._known[path][1]))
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


class Inbox:
    """The uploads in progress, by lease token and trial."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._uploads: dict[tuple[str, TrialKey | None], Upload] = {}
        self._being_written: set[str] = set()

    async def take(self, update: Update, target: Path, *, is_last: bool) -> None:
        """Store an update's chunks. With `is_last`, also check them against the manifest and sync.

        Raises `ValueError` if the files are not as they were announced.
        """
        sender = update.token, update.trial
        if sender not in self._uploads:
            self._uploads[sender] = Upload(self._recorder.folder, secrets.token_hex(8))
        upload = self._uploads[sender]

        def store() -> None:
            upload.add(update.chunks)
            if is_last:
                sizes = {name: file.size for name, file in (update.manifest or {}).items()}
                upload.set_times_and_modes(update.manifest or {})
                upload.seal(sizes, target)

        self._being_written.add(upload.name)
        try:
            await asyncio.to_thread(store)
        finally:
            self._being_written.discard(upload.name)
            if sender not in self._uploads:  # `discard` was called during the write
                self._recorder.after_sync(upload.discard)

    async def place_weights(self, update: Update, weights: str, target: Path) -> None:
        """Move the weights in place before the trial's end is recorded, so no record lacks them."""
        inside(target, weights)  # raises `ValueError` for a path that leaves the folder
        work = self._uploads[update.token, update.trial].place_early
        await asyncio.wrap_future(self._recorder.after_sync(work, weights, target))

    def hand_over(self, update: Update) -> str:
        """Release a complete upload, and return its name for the event that will record it."""
        return self._uploads.pop((update.token, update.trial)).name

    def discard(self, token: str) -> None:
        """Delete what an ended lease has uploaded since its last checkpoints."""
        for sender in [sender for sender in self._uploads if sender[0] == token]:
            upload = self._uploads.pop(sender)
            if upload.name not in self._being_written:
                self._recorder.after_sync(upload.discard)
