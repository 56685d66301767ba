"""Copying a run to a folder or an fsspec URL, in a form that can be resumed."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dasktrain.disk import walk
from dasktrain.errors import InputError
from dasktrain.project.markers import REPORTS
from dasktrain.store.layout import RunFolder

MANIFEST = ".backup.json"
"""In a backup: the run that it belongs to, and the size and time of each file that was sent."""


def open_target(url: str, project: Path) -> tuple[Any, str]:
    """The file system of a backup, and the path on it."""
    import fsspec

    try:
        local = str(project / Path(url).expanduser())
        filesystem, path = fsspec.core.url_to_fs(url if "://" in url else local)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot be used: {error}") from None
    return filesystem, path


class Backup:
    """A run's backup. Only changed files are sent, and a target with other content is refused."""

    def __init__(self, folder: RunFolder, url: str, project: Path, run_id: str) -> None:
        self._folder = folder
        self._url = url
        self._project = project
        self._run_id = run_id

    def copy(self, steps: Iterable[str]) -> None:
        """Copy the run's own files and those of `steps`, whose files must not change meanwhile."""
        filesystem, root = open_target(self._url, self._project)
        if "file" in filesystem.protocol and Path(root).resolve() == self._folder.root:
            raise InputError("this run folder is that backup itself; copy it, and resume the copy")
        sent = self._claim_target(filesystem, root)
        folder, steps = self._folder, list(steps)
        trees = [folder.code, folder.logs]
        for step in steps:
            trees += [folder.workers(step), folder.archive(step), folder.step_output(step)]
        paths = [tree / name for tree in trees for name, _ in walk(tree)]
        paths += [
            folder.pipeline,
            folder.html_report,
            folder.output / "reports.json",
            folder.reports,
        ]
        current = set()
        # The journals go last, so that no event in the backup names a file that is not there yet.
        for path in sorted(paths, key=lambda path: path.name == REPORTS):
            if path.name.endswith(".partial") or not path.exists():
                continue
            name, status = folder.relative(path), path.stat()
            current.add(name)
            if sent.get(name) != [status.st_size, status.st_mtime_ns]:
                _put(filesystem, path, posixpath.join(root, name))
                sent[name] = [status.st_size, status.st_mtime_ns]
        covered = tuple(f"{folder.relative(tree)}/" for tree in trees)
        for name in [name for name in sent if name.startswith(covered) and name not in current]:
            if filesystem.exists(posixpath.join(root, name)):
                filesystem.rm_file(posixpath.join(root, name))
            del sent[name]
        self._write_manifest(filesystem, root, sent)

    def _claim_target(self, filesystem: Any, root: str) -> dict[str, list[int]]:
        """Check that the target is this run's or empty, and return the files already sent."""
        manifest = posixpath.join(root, MANIFEST)
        if filesystem.exists(manifest):
            earlier = json.loads(filesystem.cat_file(manifest))
            if earlier["run"] != self._run_id:
                raise InputError("it holds the backup of another run; give each run its own")
            if earlier["home"] == str(self._folder.root):
                return dict(earlier["files"])
            if Path(earlier["home"], REPORTS).exists():
                raise InputError(f"it belongs to {earlier['home']}, of which this run is a copy")
            return {name: [] for name in earlier["files"]}
        if filesystem.exists(root) and any(
            not name.endswith(".partial") for name in filesystem.ls(root, detail=False)
        ):
            raise InputError("it holds other files; name an empty or a new folder")
        filesystem.makedirs(root, exist_ok=True)
        self._write_manifest(filesystem, root, {})
        return {}

    def _write_manifest(self, filesystem: Any, root: str, sent: dict[str, list[int]]) -> None:
        content = json.dumps({"run": self._run_id, "home": str(self._folder.root), "files": sent})
        manifest = posixpath.join(root, MANIFEST)
        filesystem.pipe_file(f"{manifest}.partial", content.encode())
        filesystem.mv(f"{manifest}.partial", manifest)


def _put(filesystem: Any, path: Path, target: str) -> None:
    """Upload under a temporary name, so that an interruption leaves the previous file intact."""
    filesystem.makedirs(posixpath.dirname(target), exist_ok=True)
    filesystem.put_file(str(path), f"{target}.partial")
    filesystem.mv(f"{target}.partial", target)
