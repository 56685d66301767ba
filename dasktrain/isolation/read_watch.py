"""Watching a trial's reads with inotify, since compiled code raises no audit events."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from inotify_simple import flags

from dasktrain.isolation.patches.observer import NO_INPUTS, WATCHED, add_usage_note, usage_beside
from dasktrain.isolation.sandbox import is_foreign

_MAX_WATCHES = 200
_SEARCHED_IN_A_FOLDER = 500
_EVENTS = flags.ACCESS | flags.CLOSE_NOWRITE | flags.CREATE | flags.MODIFY | flags.MOVED_TO


class ReadWatch:
    """Adds watches to the worker's inotify instance, since only a runner can see its sandbox.

    The project's top folders are watched, and the symlinked files in them.
    """

    def __init__(self, inotify: int, folder: Path, writable: Sequence[str], notes: Path) -> None:
        os.set_inheritable(inotify, False)
        self._inotify, self._folder, self._notes = inotify, folder, usage_beside(str(notes))
        self._add_watch = ctypes.CDLL(None).inotify_add_watch
        self._names = list(itertools.islice(self._places(writable), _MAX_WATCHES))

    def renew(self) -> None:
        """Add the watches again, which is needed after each reset of the sandbox."""
        watches = {
            self._add_watch(
                self._inotify, os.fsencode(f"{self._folder}/{name}"), int(_EVENTS)
            ): name
            for name in self._names
        }
        add_usage_note(self._notes, WATCHED, "", json.dumps(watches))

    def _places(self, writable: Sequence[str]) -> Iterator[str]:
        yield ""
        waiting = deque([""])
        while waiting:
            above = waiting.popleft()
            with contextlib.suppress(OSError), os.scandir(self._folder / above) as entries:
                for entry in itertools.islice(entries, _SEARCHED_IN_A_FOLDER):
                    name = os.path.join(above, entry.name)
                    if entry.name.startswith(".") or entry.name in NO_INPUTS or name in writable:
                        continue
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    if entry.is_symlink() and os.path.isfile(entry):
                        yield name
                    elif is_folder and not is_foreign(self._folder / name):
                        waiting.append(name)
                        yield name
