"""Copying a run to a folder or an fsspec URL, in a form that can be resumed."""

from __future__ import annotations

import json
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.errors import InputError
from dasktrain.project.markers import REPORTS
from dasktrain.store.journal import HEADER_BYTES
from dasktrain.store.layout import RunFolder

MANIFEST = ".backup.json"
"""In a backup: the run that it belongs to, and the stamps of both copies of each file."""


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


class Backup:
    """A run's backup. A file is sent if either copy has changed since it was last sent."""

    def __init__(self, folder: RunFolder, url: str, project: Path, run_id: str) -> None:
        self._folder = folder
        self._url = url
        self._project = project
        self._run_id = run_id

    def copy(self, steps: Iterable[str]) -> None:
        """Copy the run's own files and those of `steps`, whose files must not change meanwhile."""
        target = _Target(*open_target(self._url, self._project))
        if target.is_local and Path(target.root).resolve() == self._folder.root:
            raise InputError("this run folder is that backup itself; copy it, and resume the copy")
        there = target.listing()
        sent = self._claim(target, there)
        folder = self._folder
        trees = [folder.code, folder.logs]
        for step in steps:
            trees += [folder.workers(step), folder.archive(step), folder.step_output(step)]
        paths = [tree / name for tree in trees for name, _ in disk.walk(tree)]
        paths += [
            folder.pipeline,
            folder.html_report,
            folder.output / "reports.json",
            folder.reports,
        ]
        current = {}
        # The journals go last, so that no event in the backup names a file that is not there yet.
        for path in sorted(paths, key=lambda path: (path.name == REPORTS, path == folder.reports)):
            if _is_partial(path.name) or not path.exists():
                continue
            name = folder.relative(path)
            current[name] = list(disk.stamp_of(path.stat()))
            if name not in there or sent.get(name) != [current[name], there[name]]:
                target.put(name, path)
        covered = tuple(f"{folder.relative(tree)}/" for tree in trees)
        for name in [name for name in sent if name.startswith(covered) and name not in current]:
            if name in there:
                target.remove(name)
            del sent[name]
        there = target.listing()
        sent |= {name: [stamp, there.get(name)] for name, stamp in current.items()}
        self._write_manifest(target, sent)

    def _claim(self, target: _Target, there: Mapping[str, object]) -> dict[str, list[Any]]:
        """Check that the target is this run's or empty, and return the files already sent."""
        if MANIFEST in there and (text := target.read(MANIFEST).strip(b"\0")):
            earlier = json.loads(text)
            if earlier["run"] != self._run_id:
                raise InputError("it holds the backup of another run; give each run its own")
            if earlier["home"] == str(self._folder.root):
                return dict(earlier["files"])
            if Path(earlier["home"], REPORTS).exists():
                raise InputError(f"it belongs to {earlier['home']}, of which this run is a copy")
            return {name: [] for name in earlier["files"]}
        if MANIFEST in there:  # a power cut has emptied it, so the journal has to say whose it is
            journal = target.read(REPORTS).rstrip(b"\0") if REPORTS in there else b""
            if not self._folder.reports.read_bytes()[HEADER_BYTES:].startswith(
                journal[HEADER_BYTES:]
            ):
                raise InputError("it holds the backup of another run; give each run its own")
        elif not all(name.endswith(".partial") for name in there):
            raise InputError("it holds other files; name an empty or a new folder")
        self._write_manifest(target, {})
        return {}

    def _write_manifest(self, target: _Target, sent: dict[str, list[Any]]) -> None:
        content = json.dumps({"run": self._run_id, "home": str(self._folder.root), "files": sent})
        with tempfile.NamedTemporaryFile() as file:
            file.write(content.encode())
            file.flush()
            target.put(MANIFEST, Path(file.name))


class _Target:
    """A backup's folder. It uses none of fsspec's calls that take `*`, `?` and `[` as patterns."""

    def __init__(self, filesystem: Any, root: str) -> None:
        self._filesystem, self.root = filesystem, root.rstrip("/")
        self.is_local = "file" in filesystem.protocol

    def listing(self) -> dict[str, list[Any]]:
        """Each file that is there, with its size and whatever else shows that it has changed."""
        self._filesystem.invalidate_cache()
        found = {}
        for path, about in self._filesystem.find(self.root, detail=True).items():
            if not path.endswith("/"):  # an object store's marker for a folder
                version = about.get("ETag") or about.get("etag") or about.get("mtime")
                found[path.removeprefix(f"{self.root}/")] = [about["size"], str(version)]
        return found

    def read(self, name: str) -> bytes:
        return bytes(self._filesystem.cat_file(f"{self.root}/{name}"))

    def remove(self, name: str) -> None:
        self._filesystem.rm_file(f"{self.root}/{name}")

    def put(self, name: str, source: Path) -> None:
        """Store a file so that an interruption leaves the previous one intact."""
        from fsspec import AbstractFileSystem

        filesystem, path = self._filesystem, f"{self.root}/{name}"
        if self.is_local:
            with disk.replacing(Path(path), durable=True) as partial:
                shutil.copyfile(source, partial)
            return
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        if filesystem.async_impl or type(filesystem).mv is AbstractFileSystem.mv:
            filesystem.put_file(str(source), path)  # an object store, where an upload is atomic
        else:
            filesystem.put_file(str(source), f"{path}.partial")
            filesystem.mv(f"{path}.partial", path)


def _is_partial(name: str) -> bool:
    return name.startswith(".") and name.endswith(".partial")
