import errno
import os
import threading
from pathlib import Path

import pytest

from dasktrain import disk
from dasktrain.store import lock
from dasktrain.store.layout import RunFolder


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("call", [(disk, "write"), (Path, "read_text")], ids=["write", "read"])
def test_the_heartbeat_outlives_a_network_mounts_errors(tmp_path, monkeypatch, code, call):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(disk, "RETRY_SECONDS", (0, 0))
    real, errors, has_recovered = getattr(*call), iter(range(7)), threading.Event()

    def flaky(*arguments):
        if next(errors, None) is not None:
            raise OSError(code, os.strerror(code))
        has_recovered.set()
        return real(*arguments)

    held = lock.RunLock(RunFolder(tmp_path))
    try:
        monkeypatch.setattr(*call, flaky)
        assert has_recovered.wait(10)
        held.confirm()
    finally:
        monkeypatch.undo()
        held.release()
    assert lock.live_master(RunFolder(tmp_path)) is None
