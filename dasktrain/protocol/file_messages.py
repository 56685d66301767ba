"""The messages that move files and secrets between the master and a node."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from dasktrain.protocol.node_messages import Call

if TYPE_CHECKING:
    from dasktrain.project.data_files import Stamp

CHUNK_BYTES = 4 * 1024 * 1024


class FileRef(NamedTuple):
    """A file that a node can download from the master by its hash, or has uploaded."""

    name: str
    size: int
    sha256: str
    mtime_ns: int = 0
    executable: bool = False
    audience: int = 0o777
    """A mask of permission bits, so that a copy is no more widely readable than the original."""


@dataclass(frozen=True)
class Bundle:
    """The code of a run, and the data files that its pipeline names."""

    project: str
    project_inode: int
    """The project folder's inode, which tells a shared folder from another at the same path."""
    code: tuple[FileRef, ...]
    data: tuple[FileRef, ...]
    python: str | None
    """The version of Python that pickled the snapshot's objects, if it has any."""
    import_folders: tuple[str, ...] = ()
    """The project's folders that are on the head node's `sys.path`."""
    folders: tuple[str, ...] = ()
    """The project's upper-level folders, which a trial may expect to exist even if empty."""
    env: dict[str, str] = field(default_factory=dict, kw_only=True)
    has_secrets: bool = field(default=False, kw_only=True)
    writable: tuple[str, ...] = ()


@dataclass(frozen=True)
class Chunk:
    """A byte range of a file in a trial's folder, on its way to the master."""

    name: str
    offset: int
    data: bytes
    crc32: int


@dataclass(frozen=True)
class GetBundle(Call[Bundle]):
    pass


@dataclass(frozen=True)
class GetSecrets(Call[bytes]):
    """Requests the values of the pipeline's `secrets`, encrypted to a `KeyPair`'s public key."""

    public_key: bytes


@dataclass(frozen=True)
class GetChunk(Call[bytes]):
    sha256: str
    offset: int


@dataclass(frozen=True)
class FilesRead(Call[str | None]):
    """Reports files that trials have read. Answered with the name of one that changed, if any."""

    files: dict[str, Stamp]


@dataclass(frozen=True)
class GetFilesRead(Call["dict[str, Stamp]"]):
    pass
