"""The lock that allows one master for each run.

The lock is a POSIX file lock, plus a note (`.master.json`) with the master's host, pid and
heartbeat. The note covers file systems whose locks do not reach other hosts, or that have no locks.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import socket
import threading
import time
from dataclasses import asdict, dataclass

from dasktrain import disk
from dasktrain.errors import InputError, RunFailed
from dasktrain.store.layout import RunFolder

HEARTBEAT_SECONDS = 3.0
STALE_SECONDS = 60.0
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class Holder:
    """The master that holds a run, as `.master.json` describes it."""

    host: str
    pid: int
    home: int
    """The run folder's inode. A copy of the folder has another inode, so its note is ignored."""
    heartbeat: float

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_this_process(self) -> bool:
        return self.is_local and self.pid == os.getpid()

    @property
    def is_fresh(self) -> bool:
        return time.time() - self.heartbeat < STALE_SECONDS


def _read_note(folder: RunFolder) -> Holder | None:
    try:
        holder = Holder(**json.loads(folder.master_note.read_text()))
    except (FileNotFoundError, ValueError, TypeError):
        return None  # after a power cut a note can be empty, and its master is gone
    return holder if holder.home == folder.root.stat().st_ino else None


def live_master(folder: RunFolder) -> Holder | None:
    """The master that holds the run now, if there is one."""
    holder = disk.retried(lambda: _read_note(folder))
    # Closing any descriptor of the lock file would release this process's own lock.
    if holder is None or holder.is_this_process:
        return holder
    if not holder.is_local:
        return holder if holder.is_fresh else None
    try:
        with folder.lock.open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return None
    except OSError as error:
        return holder if error.errno not in _NO_LOCKS or holder.is_fresh else None
    return None


class RunLock:
    """A POSIX lock, which no child inherits and which ends with its process.

    A thread renews the note from the moment of locking, whatever else the master is busy with.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._descriptor = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
        self._beating, self._released = threading.Lock(), threading.Event()
        self._error: LockLost | OSError | None = None
        try:
            disk.retried(self._take)
        except BaseException:
            os.close(self._descriptor)
            raise
        threading.Thread(target=self._keep_beating, name="lock", daemon=True).start()

    def _take(self) -> None:
        self._acquire()
        self._write_note()

    def _acquire(self) -> None:
        locked = True
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in disk.TRANSIENT:
                raise
            if error.errno not in _NO_LOCKS:
                raise self._refusal(_read_note(self._folder)) from None
            locked = False
        holder = _read_note(self._folder)
        if holder is None or (holder.is_local and locked):
            return
        # Only a heartbeat that moves shows that a master on another host still lives. An old one is
        # watched too, though not as long, since that host's clock may be behind.
        for _ in range(20 if holder.is_fresh else 7):
            time.sleep(HEARTBEAT_SECONDS / 5)
            if (latest := _read_note(self._folder)) is None:
                return
            if latest != holder:
                raise self._refusal(latest)

    def _refusal(self, holder: Holder | None) -> InputError:
        return InputError(
            f"{self._folder.root} is held by another master ({holder or 'just starting'}); "
            "wait for it, end it with `dasktrain stop`, or give another --out"
        )

    def _write_note(self) -> None:
        home = self._folder.root.stat().st_ino
        note = Holder(socket.gethostname(), os.getpid(), home, time.time())
        disk.write(self._folder.master_note, json.dumps(asdict(note)))
        self._last_beat = note.heartbeat

    def _has_lapsed(self) -> bool:
        """Whether this master has been suspended for so long that another may have taken over."""
        return abs(time.time() - self._last_beat) > 2 * HEARTBEAT_SECONDS

    def beat(self) -> None:
        """Renew the heartbeat in the note. Raises `LockLost` if another master has replaced it."""
        disk.retried(self._beat)  # check again on each retry, as another master may take over

    def _beat(self) -> None:
        with self._beating:
            holder = _read_note(self._folder)
            if holder is not None and not holder.is_this_process:
                self._error = LockLost(f"another master ({holder}) has taken the run over")
            elif holder is None and self._has_lapsed():
                self._error = LockLost(
                    "another master has had the run while this one was suspended"
                )
            if isinstance(self._error, LockLost):
                raise self._error
            if not self._released.is_set():
                self._write_note()

    def confirm(self) -> None:
        """Raise unless this master still holds the run. Cheap enough to call before each write."""
        if self._error:
            raise self._error
        if self._has_lapsed():
            self.beat()

    def _keep_beating(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            try:
                self._beat()
            except (LockLost, OSError) as error:
                if isinstance(error, OSError) and error.errno in disk.TRANSIENT:
                    continue  # if the error lasts, the heartbeat lapses and `confirm` raises it
                self._error = error
                return

    def release(self) -> None:
        with self._beating:
            self._released.set()
        try:
            disk.retried(self._remove_note)
        finally:
            os.close(self._descriptor)

    def _remove_note(self) -> None:
        holder = _read_note(self._folder)
        if holder is not None and holder.is_this_process:
            self._folder.master_note.unlink()


class LockLost(RunFailed):
    """Another master has taken the run over, so this master must not write to it again."""
