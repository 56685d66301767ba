"""Writing checkpoints to the trial's folder, without making training wait for an upload.

The files of a checkpoint are written to `writing/`, and then moved to `ready/` together. The
runner moves whatever is ready into the trial's folder when its last upload has ended. A slow
upload thus holds no memory, and the next one sends the newest checkpoint.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from dasktrain import disk
from dasktrain.protocol.attempt_types import Position
from dasktrain.training.checkpoint.files import BEST, CHECKPOINT, HISTORY, SavedState
from dasktrain.training.job import Sink

Files = Mapping[str, SavedState | bytes]

LARGE_BYTES = 8 << 20
"""A state of this size is written by a thread, and does not stay in memory."""


class Saver:
    """Saves checkpoints and keeps the best weights. Without a `sink`, it only keeps the weights."""

    def __init__(self, sink: Sink | None, home: Path, folder: Path) -> None:
        self._sink, self._home, self._folder = sink, home, folder
        self._written = home / "writing"
        self._best: SavedState | None = None
        """The best weights, until they are on the disk."""
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def keep_best(self, copy: Callable[[], SavedState]) -> None:
        """Keep `copy()` as the best weights. The previous copy is freed first, to save memory."""
        self.forget_best()
        self._best = copy()
        if self._sink and self._best.size >= LARGE_BYTES:
            self._writing = self._thread.submit(self._write_best)

    def forget_best(self) -> None:
        self.wait()
        self._best = None

    def best(self) -> SavedState:
        self.wait()
        if self._best or not (self._sink and self._home.exists()):
            best = self._best or SavedState.read(self._folder / BEST)
        else:
            with disk.locked(self._home):
                places = (self._written, self._home / "ready", self._folder)
                best = next(filter(None, (SavedState.read(each / BEST) for each in places)), None)
        assert best is not None
        return best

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
            self._writing = self._thread.submit(write)
        else:
            write()

    def commit_history(self, position: Position, history: bytes) -> None:
        """Update only the history file of the checkpoint that was taken at `position`."""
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
        self._thread.shutdown()
        self.wait()

    def _write_best(self) -> None:
        if self._best:
            _write({BEST: self._best}, self._written)
            self._best = None

    def _send(self, written: Path, position: Position) -> None:
        assert self._sink is not None
        with disk.locked(self._home):
            _move_files(written, self._home / "ready")
            (self._home / "position").write_text(json.dumps(position))
        self._sink.commit(functools.partial(_take_ready, self._home))  # a rank pickles this


def _take_ready(home: Path, folder: Path) -> Position | None:
    """Move any checkpoint in `home/ready` to `folder`, and return its position in the training."""
    with disk.locked(home):
        if not (note := home / "position").exists():
            return None
        position = Position(*json.loads(note.read_text()))
        _move_files(home / "ready", folder)
        note.unlink()
        return position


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
