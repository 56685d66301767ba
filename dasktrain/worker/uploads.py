"""A node's local folders for a trial and its parent, and the upload of changed files."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import errno
import hashlib
import os
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from dasktrain import disk
from dasktrain.disk import audience, sha256_of, stamp_of
from dasktrain.protocol import folder_layout
from dasktrain.protocol.attempt_types import Assignment
from dasktrain.protocol.file_messages import CHUNK_BYTES, Chunk, FileRef
from dasktrain.protocol.masking import Mask
from dasktrain.protocol.slot_messages import Update
from dasktrain.protocol.trial_files import LOG, TRIALS_OWN_LOG, inside, is_part_of
from dasktrain.worker.downloads import Downloads
from dasktrain.worker.scratch import Scratch

_FAULTS_OF_THE_TRIAL = (errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST)
_MAX_NAME_BYTES = 2048
"""The longest path in a trial's folder. The run folder's path must fit too, in Linux's 4,096."""


class UnsavableFolder(Exception):
    """The trial has put something in its folder that cannot be saved. The message says what."""


class TrialFolders:
    def __init__(self, assignment: Assignment, scratch: Scratch, mask: Mask) -> None:
        self._assignment, self._mask = assignment, mask
        self.own, self.parent = scratch.new_path("trial"), scratch.new_path("parent")
        self.remarks: dict[str, None] = {}
        """The worker's messages for the end of the trial's log, as an ordered set."""
        self._uploads = Uploads(self.own, mask)

    @property
    def closing_lines(self) -> bytes:
        lines = "".join(f"dasktrain: {line}\n" for line in self.remarks)
        return self._mask.log(lines.encode(errors="backslashreplace"))

    async def fetch(self, downloads: Downloads) -> None:
        assignment = self._assignment
        if assignment.files:
            await downloads.trial_folder(assignment.files, self.own)
            self._uploads.manifest = {file.name: file for file in assignment.files}
        if assignment.parent is not None or assignment.candidates:
            self.parent.mkdir()
        if files := assignment.parent_files:
            await downloads.cached([(file, inside(self.parent, file.name)) for file in files])
            folder_layout.restore(self.parent, for_a_trial=False)

    async def upload(
        self,
        update: Update,
        send: Callable[[Update], Awaitable[object]],
        open_files: Collection[str] = (),
    ) -> Update:
        """Send the changed files. Returns `update`, with their last batch and the manifest."""
        if not self.own.exists():
            return replace(update, manifest={})
        batches = self._uploads.batches(open_files)
        while True:
            chunks, is_last = await asyncio.to_thread(next, batches)
            if is_last:
                break
            await send(Update(update.token, chunks=chunks, trial=update.trial))
        for name, target in self._uploads.external_links.items():
            line = f"the link {name} leaves trial.folder, so {target} is not saved with it"
            self.remarks[line] = None
        for name in sorted(self._uploads.masked):
            self.remarks[f"{name} held a secret, and is stored with stars in its place"] = None
        return replace(update, chunks=chunks, manifest=self._uploads.manifest)

    async def remove(self) -> None:
        """Delete both folders. `Scratch.close` removes whatever cannot be deleted now."""
        for folder in (self.own, self.parent):
            if folder.exists():
                await asyncio.to_thread(disk.remove, folder, ignore_errors=True)


class Uploads:
    """Finds the files of a trial's folder that the master does not have yet."""

    def __init__(self, folder: Path, mask: Mask) -> None:
        self._folder, self._mask = folder, mask
        self.masked: set[str] = set()
        """The names of the files in which a secret was masked."""
        self._stamps: dict[str, tuple[int, ...]] = {}
        """The size and times of each uploaded file. A file without a stamp is compared by hash."""
        self.manifest: dict[str, FileRef] = {}
        """The files that the master has: the whole folder, once `batches` is exhausted."""
        self.external_links: dict[str, str] = {}

    def batches(self, open_files: Collection[str]) -> Iterator[tuple[tuple[Chunk, ...], bool]]:
        """Yield the changed files in batches of about `CHUNK_BYTES`, each with an is-last flag."""
        batch: list[Chunk] = []
        bytes_left = CHUNK_BYTES
        try:
            for chunk in self._changed_chunks(open_files):
                # Counting 1 KiB extra per chunk caps the files in a batch, and the master's work.
                if batch and len(chunk.data) + 1024 > bytes_left:
                    yield tuple(batch), False
                    batch, bytes_left = [], CHUNK_BYTES
                batch.append(chunk)
                bytes_left -= len(chunk.data) + 1024
        except OSError as error:
            if error.errno not in _FAULTS_OF_THE_TRIAL:
                raise
            name = os.path.relpath(error.filename, self._folder)
            raise UnsavableFolder(f"{name:.200} cannot be read: {error.strerror}") from None
        yield tuple(batch), True

    def _changed_chunks(self, open_files: Collection[str]) -> Iterator[Chunk]:
        now = _file_system_time(self._folder.parent)
        contents = folder_layout.describe(self._folder)
        _check_names(contents)
        self.external_links = contents.external_links
        sent, self.manifest = self.manifest, {}
        stamps, self._stamps = self._stamps, {}
        for name, status in contents.files.items():
            stored = (
                TRIALS_OWN_LOG if name == LOG else os.fsdecode(self._mask.data(os.fsencode(name)))
            )
            known, stamp = sent.get(stored), stamp_of(status)
            try:
                if (known and stamps.get(stored) == stamp) or (
                    known and stored not in stamps and _still_is(known, self._folder / name, status)
                ):
                    self.manifest[stored] = known
                else:
                    yield from self._chunks_of(self._folder / name, stored, status)
            except FileNotFoundError:  # a thread of the trial has just moved the file
                continue
            # Another write in the same tick of the clock would leave the stamp as it is.
            if status.st_ctime_ns < now and name not in open_files:
                self._stamps[stored] = stamp

    def _chunks_of(self, path: Path, stored: str, status: os.stat_result) -> Iterator[Chunk]:
        digest, offset = hashlib.sha256(), 0
        file = _MaskedFile(path, self._mask, self._folder.parent)
        for data in file.chunks(status.st_size):
            digest.update(data)
            yield Chunk(stored, offset, data, zlib.crc32(data))
            offset += len(data)
        self.manifest[stored] = file_ref(stored, status, offset, digest.hexdigest())
        if file.held_a_secret:
            self.masked.add(stored)


class _MaskedFile:
    """Reads a trial's file with its secrets masked. The file on disk stays unchanged."""

    def __init__(self, path: Path, mask: Mask, scratch: Path) -> None:
        self._path, self._mask, self._scratch = path, mask, scratch
        self.held_a_secret = False

    def chunks(self, size: int) -> Iterator[bytes]:
        """Yield the first `size` bytes, or a whole repacked zip file, as at least one chunk."""
        with contextlib.ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self._path.open("rb"))
            if self._mask.overlap and file.read(4) == b"PK\x03\x04":
                repacked = stack.enter_context(tempfile.TemporaryFile(dir=self._scratch))
                # An archive that is half written or encrypted is masked like any other file.
                with contextlib.suppress(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
                    if self._repack(file, repacked):
                        file, size = repacked, repacked.seek(0, os.SEEK_END)
            file.seek(0)
            yield from self._masked(file, size)

    def _repack(self, file: IO[bytes], target: IO[bytes]) -> bool:
        """Write a masked copy of a zip file, if it holds a secret. Returns whether it does.

        Masking in place would break the archive's checksums, and `torch.save` writes zip files.
        """
        with zipfile.ZipFile(file) as archive:

            def masked(member: zipfile.ZipInfo) -> Iterator[bytes]:
                with archive.open(member) as content:
                    yield from self._masked(content, member.file_size)

            if not any(self.held_a_secret for each in archive.infolist() for _ in masked(each)):
                return False
            with zipfile.ZipFile(target, "w") as repacked:
                for member in archive.infolist():
                    with repacked.open(copy.copy(member), "w") as content:
                        content.writelines(masked(member))
        return True

    def _masked(self, file: IO[bytes], size: int) -> Iterator[bytes]:
        overlap, before, ahead = self._mask.overlap, b"", b""
        while True:
            wanted = min(CHUNK_BYTES + overlap, size) - len(ahead)
            ahead += file.read(wanted)
            chunk = ahead[:CHUNK_BYTES]
            masked = self._mask.data(before + ahead)[len(before) : len(before) + len(chunk)]
            self.held_a_secret |= masked != chunk
            yield masked
            before, ahead = chunk[max(0, len(chunk) - overlap) :], ahead[CHUNK_BYTES:]
            size -= len(chunk)
            if not chunk or not size:
                return


def file_ref(name: str, status: os.stat_result, size: int, sha256: str) -> FileRef:
    executable = bool(status.st_mode & stat.S_IXUSR)
    return FileRef(name, size, sha256, status.st_mtime_ns, executable, audience(status.st_mode))


def _still_is(known: FileRef, path: Path, status: os.stat_result) -> bool:
    now = file_ref(known.name, status, status.st_size, known.sha256)
    return known == now and sha256_of(path) == known.sha256


def _file_system_time(folder: Path) -> int:
    """The change time that a file would get now. It can lag the clock by up to two seconds."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_ctime_ns


def _check_names(contents: folder_layout.Contents) -> None:
    names = [*contents.files, *contents.links, *contents.empty_folders]
    for name in names:
        if len(os.fsencode(name)) > _MAX_NAME_BYTES:
            raise UnsavableFolder(f"{name:.60}... has over {_MAX_NAME_BYTES} bytes in its path")
        if not name.startswith((LOG, TRIALS_OWN_LOG)):
            continue
        if is_part_of(name, LOG) and (name != LOG or name not in contents.files):
            raise UnsavableFolder(f"{LOG} may only be a file, since the trial's log has that name")
        if is_part_of(name, TRIALS_OWN_LOG) and LOG in contents.files:
            raise UnsavableFolder(f"{LOG} is stored as {TRIALS_OWN_LOG}, which is there too")
