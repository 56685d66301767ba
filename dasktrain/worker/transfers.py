"""Files to and from the master, a chunk at a time."""

from __future__ import annotations

import asyncio
import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from dasktrain.disk import walk
from dasktrain.project.code import ProjectCode
from dasktrain.protocol import wire
from dasktrain.protocol.link import Link, MasterError, python_version
from dasktrain.protocol.trial_files import LOG, TRIALS_OWN_LOG, inside
from dasktrain.worker.scratch import Scratch

_PARALLEL_DOWNLOADS = 4


class Unfit(Exception):
    """This node cannot do the step's work. The text says why."""


class Downloads:
    def __init__(self, link: Link, scratch: Scratch) -> None:
        self._link = link
        self._scratch = scratch
        self._cached_fetches = asyncio.Lock()  # or two slots would fetch the same file twice

    async def trial_folder(self, files: Sequence[wire.FileRef], folder: Path) -> None:
        """Download a checkpoint's files. The trial will change them, so they are not cached."""
        names = [LOG if file.name == TRIALS_OWN_LOG else file.name for file in files]
        await self._fetch(
            [(f, inside(folder, n)) for f, n in zip(files, names, strict=True)], False
        )

    async def cached(self, files: Sequence[tuple[wire.FileRef, Path]]) -> None:
        """Put each file at its path, from the cache or else by downloading and caching it."""
        async with self._cached_fetches:
            incoming = sum(file.size for file, _ in files)
            await asyncio.to_thread(
                self._scratch.trim_cache, incoming, {f.sha256 for f, _ in files}
            )
            await self._fetch(files, True)
            await asyncio.to_thread(self._scratch.trim_cache)

    async def project(self) -> tuple[ProjectCode, Path | None]:
        """Fetch the run's code and data. Returns the code, and the mirror folder if one is needed.

        A node that does not see the head node's project and data at their paths gets them in a
        mirror.
        """
        bundle = await self._link.call(wire.GetBundle())
        if bundle.python not in (None, python_version()):
            raise Unfit(
                f"it has Python {python_version()}, and the pipeline's functions and classes "
                f"were pickled by {bundle.python}"
            )
        root = self._scratch.new_path("project")
        snapshot, project = root / "code", Path(bundle.project)
        snapshot.mkdir(parents=True)
        await self.cached([(file, inside(snapshot, file.name)) for file in bundle.code])
        unseen = await asyncio.to_thread(
            lambda: {f for f in bundle.data if not _is_visible(f, project)}
        )
        if not unseen and project.is_dir() and project.stat().st_ino == bundle.project_inode:
            return ProjectCode(snapshot, project), None

        mirror = root / "mirror"
        mirrored_project = mirror / project.relative_to("/")
        await self.cached(await asyncio.to_thread(_build_mirror, bundle, unseen, mirror))
        return ProjectCode(snapshot, mirrored_project), mirror

    async def _fetch(self, files: Sequence[tuple[wire.FileRef, Path]], cache: bool) -> None:
        queue = iter(files)

        async def work() -> None:
            for file, target in queue:
                target.parent.mkdir(parents=True, exist_ok=True)
                if cache and self._scratch.take_cached(file.sha256, target):
                    await asyncio.sleep(0)  # many cache hits must not hold up the heartbeat
                    continue
                await self._download(file, target)
                if cache:
                    self._scratch.add_to_cache(file.sha256, target)

        workers = [asyncio.create_task(work()) for _ in range(min(_PARALLEL_DOWNLOADS, len(files)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _download(self, file: wire.FileRef, target: Path) -> None:
        digest = hashlib.sha256()
        with target.open("wb") as stream:

            def keep(chunk: bytes) -> None:
                digest.update(chunk)
                stream.write(chunk)

            for offset in range(0, file.size, wire.CHUNK_BYTES):
                await asyncio.to_thread(
                    keep, await self._link.call(wire.GetChunk(file.sha256, offset))
                )
        if digest.hexdigest() != file.sha256:
            raise MasterError(f"{file.name} has changed on the head node since the run began")


def _is_visible(file: wire.FileRef, project: Path) -> bool:
    try:
        status = (project / file.name).stat()
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (file.size, file.mtime_ns)


def _build_mirror(
    bundle: wire.Bundle, unseen: set[wire.FileRef], mirror: Path
) -> list[tuple[wire.FileRef, Path]]:
    """Link the data that this node can see into the mirror. Returns what has to be fetched."""
    project = Path(bundle.project)
    (mirror / project.relative_to("/")).mkdir(parents=True)
    files = (*bundle.code, *bundle.data)
    places = {mirror / os.path.normpath(project / file.name).lstrip("/"): file for file in files}
    seen = set(bundle.data) - unseen
    for place, file in places.items():
        if file in seen:
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(project / file.name)
    return [(file, place) for place, file in places.items() if file not in seen]


class Uploads:
    """Sends the files of a trial's folder that the master does not have yet."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps: dict[str, tuple[int, ...]] = {}
        self.listing: dict[str, wire.FileSum] = {}
        """Every file of the folder, once `batches` has been read to its end."""

    def assume_sent(self, files: Sequence[wire.FileRef]) -> None:
        """Note that the folder holds exactly `files`, which the master already has."""
        self.listing = {file.name: wire.FileSum(file.size, file.sha256) for file in files}
        self._stamps = {_stored_name(name): _stamp(status) for name, status in walk(self._folder)}

    def batches(self) -> Iterator[tuple[tuple[wire.Piece, ...], bool]]:
        """What has changed, in batches of at most a chunk's size, and whether each is the last."""
        batch: list[wire.Piece] = []
        room = wire.CHUNK_BYTES
        sent, self.listing = self.listing, {}
        stamps, self._stamps = self._stamps, {}
        for name, status in walk(self._folder):
            stored, size = _stored_name(name), status.st_size
            if stamps.get(stored) != _stamp(status):
                try:
                    file = (self._folder / name).open("rb")
                except FileNotFoundError:  # a thread of the trial has just moved it
                    continue
                with file:
                    digest = hashlib.sha256()
                    while True:
                        offset, data = file.tell(), file.read(min(room, size - file.tell()))
                        digest.update(data)
                        batch.append(wire.Piece(stored, offset, data, zlib.crc32(data)))
                        # An extra 1 KiB per piece limits the files in a batch, and so the
                        # master's work.
                        room -= len(data) + 1024
                        if room <= 0:
                            yield tuple(batch), False
                            batch, room = [], wire.CHUNK_BYTES
                        if not data or file.tell() == size:
                            break
                    sent[stored] = wire.FileSum(file.tell(), digest.hexdigest())
            self._stamps[stored], self.listing[stored] = _stamp(status), sent[stored]
        yield tuple(batch), True


def _stored_name(name: str) -> str:
    """The file's name on the master, which reserves `log.txt` for what the trial prints."""
    return TRIALS_OWN_LOG if name == LOG else name


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
