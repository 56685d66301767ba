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

MARK = ".backup.json"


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
    """It sends only what has changed, and never touches a folder that holds anything else."""

    def __init__(self, folder: RunFolder, url: str, project: Path, run_id: str) -> None:
        self._folder = folder
        self._url = url
        self._project = project
        self._run_id = run_id

    def copy(self, steps: Iterable[str]) -> None:
        """Copy the run's own files and those of `steps`, which must be at rest."""
        filesystem, root = open_target(self._url, self._project)
        if "file" in filesystem.protocol and Path(root).resolve() == self._folder.root:
            raise InputError("this run folder is that backup itself; copy it, and resume the copy")
        sent = self._earlier(filesystem, root)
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
        # A record must not get there before the files that it names.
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
        self._mark(filesystem, root, sent)

    def _earlier(self, filesystem: Any, root: str) -> dict[str, list[int]]:
        mark = posixpath.join(root, MARK)
        if filesystem.exists(mark):
            earlier = json.loads(filesystem.cat_file(mark))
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
        self._mark(filesystem, root, {})
        return {}

    def _mark(self, filesystem: Any, root: str, sent: dict[str, list[int]]) -> None:
        content = json.dumps({"run": self._run_id, "home": str(self._folder.root), "files": sent})
        mark = posixpath.join(root, MARK)
        filesystem.pipe_file(f"{mark}.partial", content.encode())
        filesystem.mv(f"{mark}.partial", mark)


def _put(filesystem: Any, path: Path, target: str) -> None:
    """A copy that breaks off must leave the one before it whole."""
    filesystem.makedirs(posixpath.dirname(target), exist_ok=True)
    filesystem.put_file(str(path), f"{target}.partial")
    filesystem.mv(f"{target}.partial", target)
