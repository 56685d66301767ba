"""Lets the senders of one run folder take turns."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
from collections.abc import Iterator

from dasktrain.store.layout import RunFolder

_CANNOT_LOCK = (errno.EACCES, errno.EROFS, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Turns:
    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.track_lock
        self._own_name = secrets.token_hex(8).encode()

    @contextlib.contextmanager
    def take(self) -> Iterator[bool]:
        """Waits for the turn, and yields whether another sender may have had the last one."""
        with contextlib.ExitStack() as stack:
            try:
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                # Someone else's run can be sent too. Runs that are doubled then are deleted later.
                if error.errno not in _CANNOT_LOCK:
                    raise
                last = self._own_name
            else:
                last = os.read(descriptor, len(self._own_name))
                if last != self._own_name:
                    os.pwrite(descriptor, self._own_name, 0)
            yield last != self._own_name
