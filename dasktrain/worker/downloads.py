"""Fetching files from the master, a chunk at a time: checkpoints, parents and the project."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dasktrain.disk import restrict, set_time_and_mode, sha256_of
from dasktrain.project.code import ProjectCode
from dasktrain.protocol import folder_layout
from dasktrain.protocol.file_messages import (
    CHUNK_BYTES,
    Bundle,
    FileRef,
    GetBundle,
    GetChunk,
    GetSecrets,
)
from dasktrain.protocol.link import Caller, MasterError, python_version
from dasktrain.protocol.trial_files import LOG, TRIALS_OWN_LOG, inside
from dasktrain.protocol.variables import KeyPair, Variables
from dasktrain.worker.file_watch import Edited, FileWatch
from dasktrain.worker.read_files import ReadFiles
from dasktrain.worker.scratch import Scratch

_PARALLEL_DOWNLOADS = 4


class Unfit(Exception):
    """This node cannot run the step's trials. The message says why."""


class _WrongHash(MasterError):
    def __init__(self, file: FileRef) -> None:
        super().__init__(f"{file.name} has changed on the head node since the run began")
        self.file = file


@dataclass(frozen=True)
class NodeProject:
    """This node's copy of the run's code and of the data files that the pipeline names."""

    code: ProjectCode
    mirror: Path | None
    """The folder that stands in for `/`, if this node cannot see the head node's files."""
    watch: FileWatch
    reads: ReadFiles
    variables: Variables = field(default_factory=Variables)

    def on_head_node(self, path: str) -> str:
        return path.removeprefix(str(self.mirror)) if self.mirror else path

    def name_of(self, path: str) -> str:
        """A file's path relative to the project folder, as the head node would write it."""
        return os.path.relpath(self.on_head_node(path), self.on_head_node(str(self.code.project)))


class Downloads:
    def __init__(self, link: Caller, scratch: Scratch) -> None:
        self._link = link
        self._scratch = scratch
        self._cached_fetches = asyncio.Lock()  # keeps two slots from fetching the same file

    async def trial_folder(self, files: Sequence[FileRef], folder: Path) -> None:
        """Download a checkpoint's files, bypassing the cache because the trial will change them."""
        names = [LOG if file.name == TRIALS_OWN_LOG else file.name for file in files]
        places = [(file, inside(folder, name)) for file, name in zip(files, names, strict=True)]
        await self._fetch(places, cache=False)

        def finish() -> None:
            for file, path in places:
                set_time_and_mode(path, file.mtime_ns, executable=file.executable)
                restrict(path, file.audience)
            folder_layout.restore(folder, for_a_trial=True)

        await asyncio.to_thread(finish)

    async def cached(self, files: Sequence[tuple[FileRef, Path]]) -> None:
        """Put each file at its path, from the cache or else by downloading and caching it."""
        async with self._cached_fetches:
            incoming = sum(file.size for file, _ in files)
            await asyncio.to_thread(
                self._scratch.trim_cache, incoming, {f.sha256 for f, _ in files}
            )
            await self._fetch(files, cache=True)
            await asyncio.to_thread(self._scratch.trim_cache)

    async def project(self) -> NodeProject:
        """Fetch the run's code, and a local mirror of the project if no file system is shared."""
        bundle = await self._link.call(GetBundle())
        if bundle.python not in (None, python_version()):
            raise Unfit(
                f"it has Python {python_version()}, and the pipeline's functions and classes "
                f"were pickled by {bundle.python}"
            )
        root = self._scratch.new_path("project")
        snapshot, project = root / "code", Path(bundle.project)
        snapshot.mkdir(parents=True)
        await self.cached([(file, inside(snapshot, file.name)) for file in bundle.code])
        is_shared = project.is_dir() and project.stat().st_ino == bundle.project_inode
        unseen = await asyncio.to_thread(
            lambda: {f for f in bundle.data if not _is_visible(f, project, is_shared=is_shared)}
        )
        mirror = None
        if unseen or not is_shared:
            mirror = root / "mirror"
            try:
                await self.cached(await asyncio.to_thread(_build_mirror, bundle, unseen, mirror))
            except _WrongHash as error:
                raise Edited(error.file.name) from None

        def watch() -> FileWatch:
            places = {_local_path(project, file, mirror): file for file in bundle.data}
            return FileWatch(places, unseen)

        here = mirror / project.relative_to("/") if mirror else project
        code = ProjectCode(snapshot, here, bundle.import_folders, bundle.writable)
        variables = Variables(bundle.env, await self._secrets() if bundle.has_secrets else {})
        reads = await asyncio.to_thread(ReadFiles, self._link, here, bundle)
        return NodeProject(code, mirror, await asyncio.to_thread(watch), reads, variables)

    async def _secrets(self) -> dict[str, str]:
        keys = KeyPair()
        return keys.decrypt(await self._link.call(GetSecrets(keys.public)))

    async def _fetch(self, files: Sequence[tuple[FileRef, Path]], *, cache: bool) -> None:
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

    async def _download(self, file: FileRef, target: Path) -> None:
        digest = hashlib.sha256()
        with target.open("wb") as stream:

            def keep(chunk: bytes) -> None:
                digest.update(chunk)
                stream.write(chunk)

            for offset in range(0, file.size, CHUNK_BYTES):
                await asyncio.to_thread(keep, await self._link.call(GetChunk(file.sha256, offset)))
        if digest.hexdigest() != file.sha256:
            raise _WrongHash(file)


def _is_visible(file: FileRef, project: Path, *, is_shared: bool) -> bool:
    path = os.path.join(project, file.name)
    try:
        status = os.stat(path)
        if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
            return False
        # Archives and container images give different files the same mtime, in whole seconds.
        return is_shared or file.mtime_ns % 10**9 > 0 or sha256_of(Path(path)) == file.sha256
    except OSError:
        return False


def _local_path(project: Path, file: FileRef, mirror: Path | None) -> str:
    """The local path of a file whose name is relative to the head node's project."""
    return f"{mirror or ''}{os.path.normpath(os.path.join(project, file.name))}"


def _build_mirror(bundle: Bundle, unseen: set[FileRef], mirror: Path) -> list[tuple[FileRef, Path]]:
    """Symlink the locally visible data into `mirror`. Returns the files that need downloading."""
    project = Path(bundle.project)
    (mirror / project.relative_to("/")).mkdir(parents=True)
    for name in bundle.folders:
        (mirror / project.relative_to("/") / name).mkdir(parents=True, exist_ok=True)
    files = (*bundle.code, *bundle.data)
    places = {Path(_local_path(project, file, mirror)): file for file in files}
    seen = set(bundle.data) - unseen
    for place, file in places.items():
        if file in seen:
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(project / file.name)
    return [(file, place) for place, file in places.items() if file not in seen]
