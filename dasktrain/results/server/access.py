"""Who may see the pages: the token, and the names under which the server answers."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import socket
from pathlib import Path

from dasktrain import disk
from dasktrain.store.registry import state_folder

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
"""Any other `Host` may be a foreign site whose name has been pointed at this machine."""


def token_for(folder: Path, port: int) -> str:
    """A token that a restart keeps, so that open pages go on. It opens no other folder or port."""
    return hmac.new(
        _key(), os.fsencode(f"{socket.gethostname()}:{port}:{folder}"), "sha256"
    ).hexdigest()[:32]


def _key() -> bytes:
    """The user's private key, or one for this process alone where none can be kept private."""
    key = secrets.token_bytes(32)
    with contextlib.suppress(OSError):
        path = state_folder() / "serve.key"
        path.parent.mkdir(parents=True, exist_ok=True)
        with disk.locked(path.parent):
            if not _is_private(path):
                disk.write(path, key, mode=0o600)
            return path.read_bytes() if _is_private(path) else key
    return key


def _is_private(path: Path) -> bool:
    if not path.is_file():
        return False
    status = path.stat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077 and status.st_size == 32
