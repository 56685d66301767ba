"""Writing checkpoints to the trial's folder, without making training wait for an upload.

The files of a checkpoint are written to `writing/`, and then moved to `ready/` together. The
runner moves whatever is ready into the trial's folder when its last upload has ended. A slow
upload thus holds no memory, and the next one sends the newest checkpoint.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from dasktrain import disk
from dasktrain.protocol.attempt_types import Position
from dasktrain.training.checkpoint.files import BEST, CHECKPOINT, HISTORY, SavedState
from dasktrain.training.trial import Sink

Files = Mapping[str, SavedState | bytes]

LARGE_BYTES = 8 << 20
"""A state of this size is written by a thread, and does not stay in memory."""


@dataclass(frozen=True)
class _Ready:
    """The checkpoint that waits for its upload. A rank sends this object to its runner."""

    home: Path

    def put(self, written: Path, position: Position) -> None:
        with disk.locked(self.home):
            _move_files(written, self.home / "ready")
            (self.home / "position").write_text(json.dumps(position))

    def __call__(self, folder: Path) -> Position | None:
        """Move the checkpoint into `folder`, and return its position. `None` if none waits."""
        with disk.locked(self.home):
            if not (note := self.home / "position").exists():
                return None
            position = Position(*json.loads(note.read_text()))
            _move_files(self.home / "ready", folder)
            note.unlink()
            return position


class Saver:
    """Saves checkpoints, and keeps the best weights. Ranks without a `sink` only do the latter."""

    def __init__(self, sink: Sink | None, home: Path, folder: Path) -> None:
        self._sink, self._home, self._folder = sink, home, folder
        self._written = home / "writing"
        self._best: SavedState | None = None
        """The best weights, until they are on the disk."""
        self._thread: ThreadPoolExecutor | None = None
        self._writing: Future[None] | None = None

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def keep_best(self, copy: Callable[[], SavedState]) -> None:
        """Keep `copy()` as the best weights. The previous copy is freed first, to save memory."""
        self.wait()
        self._best = None
        self._best = copy()
        if self._sink and self._best.size >= LARGE_BYTES:
            self._in_thread(self._write_best)

    def forget_best(self) -> None:
        self.wait()
        self._best = None

    def best(self) -> SavedState | None:
        self.wait()
        if self._best or not (self._sink and self._home.exists()):
            return self._best or SavedState.read(self._folder / BEST)
        with disk.locked(self._home):
            places = (each / BEST for each in (self._written, self._home / "ready", self._folder))
            return next((SavedState.read(path) for path in places if path.exists()), None)

    def commit(self, position: Position, copy: Callable[[], Files]) -> None:
        """Make these files, and the best weights, the trial's checkpoint."""
        self.wait()
        self._write_best()
        files = dict(copy())

        def write() -> None:
            _write(files, self._written)
            files.clear()
            self._send(self._written, position)

        if any(isinstance(x, SavedState) and x.size >= LARGE_BYTES for x in files.values()):
            self._in_thread(write)
        else:
            write()

    def commit_history(self, position: Position, history: bytes) -> None:
        """Add a longer history to the checkpoint of `position`, which otherwise stays as it is."""
        self.wait()
        _write({HISTORY: history}, self._home / "history")
        self._send(self._home / "history", position)

    def write_last(self, files: Files) -> None:
        """Write files of the finished trial, which `finish` moves to its folder."""
        self.wait()
        _write(files, self._written)

    def finish(self, *, keep_checkpoints: bool) -> None:
        """Move the final files into the trial's folder. The last upload must have ended."""
        if keep_checkpoints:
            self._write_best()
        _move_files(self._written, self._folder)
        for name in () if keep_checkpoints else (CHECKPOINT, BEST):
            (self._folder / name).unlink(missing_ok=True)

    def wait(self) -> None:
        """Wait for the local disk, and raise any error of the writing thread."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self.wait()

    def _in_thread(self, write: Callable[[], None]) -> None:
        self._thread = self._thread or ThreadPoolExecutor(1)
        self._writing = self._thread.submit(write)

    def _write_best(self) -> None:
        if self._best:
            _write({BEST: self._best}, self._written)
            self._best = None

    def _send(self, written: Path, position: Position) -> None:
        assert self._sink is not None
        ready = _Ready(self._home)
        ready.put(written, position)
        self._sink.commit(ready)


def _write(files: Files, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, SavedState):
            content.write(folder / name)
        else:
            (folder / name).write_bytes(content)


def _move_files(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in os.listdir(source):
        (source / name).replace(target / name)
