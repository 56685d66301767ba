"""Receives the files that attempts upload. They reach a trial's folder once an event names them."""

from __future__ import annotations

import asyncio
import secrets
from pathlib import Path

from dasktrain.master.recorder import Recorder
from dasktrain.protocol.attempt_types import TrialKey
from dasktrain.protocol.lease_messages import Update
from dasktrain.protocol.trial_files import inside
from dasktrain.store.uploads import Upload


class Inbox:
    """The uploads in progress, by lease token and trial."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._uploads: dict[tuple[str, TrialKey | None], Upload] = {}
        self._being_written: set[str] = set()

    async def take(self, update: Update, target: Path, *, is_last: bool) -> None:
        """Store an update's chunks. With `is_last`, also check them against the manifest and sync.

        Raises `ValueError` if the files are not as they were announced.
        """
        sender = update.token, update.trial
        if sender not in self._uploads:
            self._uploads[sender] = Upload(self._recorder.folder, secrets.token_hex(8))
        upload = self._uploads[sender]

        def store() -> None:
            upload.add(update.chunks)
            if is_last:
                sizes = {name: file.size for name, file in (update.manifest or {}).items()}
                upload.set_times_and_modes(update.manifest or {})
                upload.seal(sizes, target)

        self._being_written.add(upload.name)
        try:
            await asyncio.to_thread(store)
        finally:
            self._being_written.discard(upload.name)
            if sender not in self._uploads:  # `discard` was called during the write
                self._recorder.after_sync(upload.discard)

    async def place_weights(self, update: Update, weights: str, target: Path) -> None:
        """Move the weights in place before the trial's end is recorded, so no record lacks them."""
        inside(target, weights)  # raises `ValueError` for a path that leaves the folder
        work = self._uploads[update.token, update.trial].place_early
        await asyncio.wrap_future(self._recorder.after_sync(work, weights, target))

    def hand_over(self, update: Update) -> str:
        """Release a complete upload, and return its name for the event that will record it."""
        return self._uploads.pop((update.token, update.trial)).name

    def discard(self, token: str) -> None:
        """Delete what an ended lease has uploaded since its last checkpoints."""
        for sender in [sender for sender in self._uploads if sender[0] == token]:
            upload = self._uploads.pop(sender)
            if upload.name not in self._being_written:
                self._recorder.after_sync(upload.discard)
