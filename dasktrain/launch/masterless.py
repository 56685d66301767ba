"""Applying `dasktrain set` or `stop` to a run with no live master, while holding its lock."""

from __future__ import annotations

import asyncio
import contextlib

from dasktrain.errors import RunFailed
from dasktrain.master.recorder import Recorder
from dasktrain.master.steering import Steering
from dasktrain.store.journal import JournalWriter
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import RunLock
from dasktrain.store.reading import RunReader
from dasktrain.store.requests import Request
from dasktrain.views.result_files import Views


def steer_stopped_run(folder: RunFolder, request: Request) -> str:
    """Apply a request to a stopped run, and return the message for the user."""
    reader = RunReader(folder)
    reader.read()  # a damaged folder is refused before it is locked
    try:
        return asyncio.run(_steer(reader, request))
    except OSError as error:
        raise RunFailed(f"{error.filename or folder.root}: {error.strerror or error}") from None


async def _steer(reader: RunReader, request: Request) -> str:
    with contextlib.ExitStack() as stack:
        lock = RunLock(reader.folder)
        stack.callback(lock.release)
        run = reader.read()
        journal = JournalWriter(reader.folder.reports, "run", reader.run_journal.offset)
        recorder = stack.enter_context(contextlib.closing(Recorder(reader, journal, lock, print)))
        message = Steering(recorder).do(request)
        recorder.log(message)
        await recorder.synced()
        Views(reader.folder, run).render().write()
        return message
