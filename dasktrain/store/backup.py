"""Copying a run to a folder or an fsspec URL, in a form that can be resumed."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import posixpath
import secrets
import tempfile
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.errors import InputError
from dasktrain.project.markers import REPORTS
from dasktrain.store.journal import HEADER_BYTES
from dasktrain.store.layout import RunFolder

MANIFEST = ".backup.json"
"""A backup's index: which run it holds, and each file's metadata when it was last copied."""
_LONGEST_KEY = 1024
"""The most bytes in a key of S3 or another object store."""


def open_target(url: str, project: Path) -> tuple[Any, str]:
    """The file system of a backup, and the path on it."""
    import fsspec

    try:
        local = str(project / Path(url).expanduser())
        filesystem, path = fsspec.core.url_to_fs(url if "://" in url else local)
    except Exception as error:  # each of fsspec's file systems has exceptions of its own
        raise InputError(f"cannot be used: {error}") from None
    return filesystem, path


def check_target(url: str, project: Path, folder: RunFolder) -> None:
    """Raises `InputError` if `url` cannot be this run's backup."""
    filesystem, path = open_target(url, project)
    if "file" in filesystem.protocol and Path(path).resolve().is_relative_to(folder.root):
        raise InputError("lies in the run folder itself; name a place outside it")


def _trees(folder: RunFolder, step: str) -> list[Path]:
    return [folder.workers(step), folder.archive(step), folder.step_output(step)]


class Frozen:
    """A consistent copy of the unfinished steps, made of hard links and the journals so far.

    Create it between two events. Call `fill` after the file operations of the earlier events, and
    before those of the later ones.
    """

    def __init__(self, folder: RunFolder, steps: Collection[str]) -> None:
        self.steps, self._live = steps, folder
        self.folder = RunFolder(folder.incoming / f"backup-{secrets.token_hex(8)}")
        journals = (folder.reports, *map(folder.step_reports, steps))
        self._sizes = {path: path.stat().st_size for path in journals if path.exists()}

    def fill(self) -> OSError | None:
        """Link the files and copy the journals. An error is returned, so as not to end the run."""
        try:
            for tree in (tree for step in self.steps for tree in _trees(self._live, step)):
                for path in (tree / name for name, _ in disk.walk(tree) if name != REPORTS):
                    with contextlib.suppress(FileNotFoundError):  # a view that is being replaced
                        disk.link_file(path, self._place_for(path))
            for journal, size in self._sizes.items():
                disk.copy_file(journal, copy := self._place_for(journal))
                os.truncate(copy, size)
        except OSError as error:
            return error
        return None

    def _place_for(self, path: Path) -> Path:
        place = self.folder.root / self._live.relative(path)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place


def back_up(backup: Backup, steps: Iterable[str], frozen: Frozen | None = None) -> list[str]:
    """Copy the run's own files and those of `steps`, which must be unchanging or `frozen`.

    A file is sent if either copy has changed since it was last sent. Returns the files whose
    names the target cannot hold.
    """
    there = backup.list_files()
    sent = backup.claim(there)
    sources, trees = _sources(backup.run, steps, frozen)
    gone = [name for name in sent if name.startswith(trees) and name not in sources]
    folders = {str(above) for name in sources for above in Path(name).parents} if gone else ()
    for name in gone:  # a file that has become a folder, or the reverse, is in the way
        if name in folders or not sources.keys().isdisjoint(map(str, Path(name).parents)):
            backup.remove(name)
    current, replaced, unfit = {}, [], []
    for name, path in sources.items():
        if not path.exists():
            continue
        status = path.stat()  # ctime is left out, since a new hard link changes it
        current[name] = [status.st_size, status.st_mtime_ns, status.st_mode, status.st_ino]
        if name in there and sent.get(name) == [current[name], there[name]]:
            continue
        if not backup.prepare(name, path):
            unfit.append(name)
        elif name in there or path.name == REPORTS:
            replaced.append(name)
        else:
            backup.commit(name, path)
    # Up to here the earlier backup is intact. The journals go last, so that no event names a
    # file that is not there yet.
    for name in sorted(replaced, key=lambda name: (name.endswith(REPORTS), name == REPORTS)):
        backup.commit(name, sources[name])
    there = backup.list_files()
    for name in gone:
        if name in there:
            backup.remove(name)
        del sent[name]
    sent |= {name: [stamp, there.get(name)] for name, stamp in current.items()}
    backup.write_manifest(sent)
    return unfit


def _sources(
    live: RunFolder, steps: Iterable[str], frozen: Frozen | None
) -> tuple[dict[str, Path], tuple[str, ...]]:
    """The local files to back up, by name in the backup, and their top folders' prefixes."""
    trees = {live.relative(tree): tree for tree in (live.code, live.logs)}
    for step in steps:
        origin = frozen.folder if frozen and step in frozen.steps else live
        trees |= {origin.relative(tree): tree for tree in _trees(origin, step)}
    sources = {
        f"{top}/{name}": tree / name
        for top, tree in trees.items()
        for name, _ in disk.walk(tree)
        if not fnmatchcase(posixpath.basename(name), ".*.partial")
    }
    loose = (live.gitignore, live.pipeline, live.html_report, live.output / "reports.json")
    sources |= {live.relative(path): path for path in loose if path.exists()}
    sources[REPORTS] = (frozen.folder if frozen else live).reports
    return sources, tuple(f"{top}/" for top in trees)


class Backup:
    """A backup's folder, accessed without the fsspec calls that treat `*`, `?` and `[` as globs."""

    def __init__(self, run: RunFolder, url: str, project: Path, run_id: str) -> None:
        from fsspec import AbstractFileSystem

        self.run, self._run_id = run, run_id
        filesystem, root = open_target(url, project)
        self._filesystem, self.root = filesystem, root.rstrip("/")
        self.is_local = "file" in filesystem.protocol
        self._is_object_store = (
            filesystem.async_impl or type(filesystem).mv is AbstractFileSystem.mv
        )
        """Whether the target is an object store, where an upload is atomic and a rename is not."""
        self._guards = disk.folders_only_above(run.reports, Path(root, REPORTS))
        if self.is_local and Path(self.root).resolve() == run.root:
            raise InputError("this run folder is that backup itself; copy it, and resume the copy")

    def claim(self, there: Mapping[str, object]) -> dict[str, list[Any]]:
        """Check that the target is this run's or empty, and return the files already sent."""
        if MANIFEST in there and (text := self._read(MANIFEST).strip(b"\0")):
            earlier = json.loads(text)
            if earlier["run"] != self._run_id:
                raise InputError("it holds the backup of another run; give each run its own")
            if earlier["home"] == str(self.run.root):
                return dict(earlier["files"])
            if Path(earlier["home"], REPORTS).exists():
                raise InputError(f"it belongs to {earlier['home']}, of which this run is a copy")
            return {name: [] for name in earlier["files"]}
        if MANIFEST in there:  # a power cut has emptied the manifest, so compare the journals
            journal = self._read(REPORTS).rstrip(b"\0") if REPORTS in there else b""
            if not self.run.reports.read_bytes()[HEADER_BYTES:].startswith(journal[HEADER_BYTES:]):
                raise InputError("it holds the backup of another run; give each run its own")
        elif not all(name.endswith(".partial") for name in there):
            raise InputError("it holds other files; name an empty or a new folder")
        self.write_manifest({})
        return {}

    def write_manifest(self, sent: dict[str, list[Any]]) -> None:
        content = json.dumps({"run": self._run_id, "home": str(self.run.root), "files": sent})
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, MANIFEST)).write_text(content)
            self.prepare(MANIFEST, file)
            self.commit(MANIFEST, file)

    def list_files(self) -> dict[str, list[Any]]:
        """Each file that is there, with its size and whatever else shows that it has changed."""
        self._filesystem.invalidate_cache()
        try:
            listed = self._filesystem.find(self.root, detail=True)
        except PermissionError:
            if "s3" not in self._filesystem.protocol:
                raise
            # s3fs asks whether an empty prefix is an object, which a policy for `prefix/*` denies.
            listed = self._filesystem.find(self.root, detail=True, prefix=MANIFEST)
        found = {}
        for path, about in listed.items():
            if not path.endswith("/"):  # an object store's marker for a folder
                version = about.get("ETag") or about.get("etag") or about.get("mtime")
                found[path.removeprefix(f"{self.root}/")] = [about["size"], str(version)]
        return found

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            self._filesystem.rm_file(f"{self.root}/{name}")

    def prepare(self, name: str, source: Path) -> bool:
        """Stage a file without replacing the old one. Returns `False` if its name is unusable."""
        path, partial = self._paths(name)
        try:
            if self.is_local:
                disk.make_folder(Path(path).parent, durable=True)
                disk.remove(Path(partial))
                disk.copy_file(source, partial, self._guards)
                disk.sync(Path(partial))
            elif self._filesystem.async_impl:  # here `makedirs` would try to create the bucket
                return len(path.partition("/")[2].encode()) <= _LONGEST_KEY
            else:
                self._filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
                if not self._is_object_store:
                    self._filesystem.put_file(str(source), partial)
        except UnicodeEncodeError:
            return False
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            return False
        return True

    def commit(self, name: str, source: Path) -> None:
        """Put a prepared file in place atomically."""
        path, partial = self._paths(name)
        if self.is_local:
            if os.path.isdir(path):
                disk.remove(Path(path))
            os.replace(partial, path)
            disk.sync(Path(path).parent)
        elif self._is_object_store:
            self._filesystem.put_file(str(source), path)
        else:
            self._filesystem.mv(partial, path)

    def _read(self, name: str) -> bytes:
        return bytes(self._filesystem.cat_file(f"{self.root}/{name}"))

    def _paths(self, name: str) -> tuple[str, str]:
        path, short = f"{self.root}/{name}", hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        return path, f"{posixpath.dirname(path)}/.{short}.partial"
