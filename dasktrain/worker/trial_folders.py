"""A trial's own folder and its parent's on a node: downloading, uploading and removing them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from dasktrain import disk
from dasktrain.protocol import folder_layout
from dasktrain.protocol.attempt_types import Assignment
from dasktrain.protocol.lease_messages import Update
from dasktrain.protocol.masking import Mask
from dasktrain.protocol.trial_files import inside
from dasktrain.worker.downloads import Downloads
from dasktrain.worker.scratch import Scratch
from dasktrain.worker.uploads import Uploads


class TrialFolders:
    def __init__(self, assignment: Assignment, scratch: Scratch, mask: Mask) -> None:
        self._assignment, self._mask = assignment, mask
        self.own, self.parent = scratch.new_path("trial"), scratch.new_path("parent")
        self.remarks: dict[str, None] = {}
        """The worker's messages for the end of the trial's log, as an ordered set."""
        self._uploads = Uploads(self.own, mask)

    @property
    def closing_lines(self) -> bytes:
        lines = "".join(f"dasktrain: {line}\n" for line in self.remarks)
        return self._mask.log(lines.encode(errors="backslashreplace"))

    async def fetch(self, downloads: Downloads) -> None:
        assignment = self._assignment
        if assignment.files:
            await downloads.trial_folder(assignment.files, self.own)
            self._uploads.assume_sent(assignment.files)
        if assignment.parent is not None or assignment.candidates:
            self.parent.mkdir()
        if files := assignment.parent_files:
            await downloads.cached([(file, inside(self.parent, file.name)) for file in files])
            folder_layout.restore(self.parent, for_a_trial=False)

    async def upload(
        self,
        update: Update,
        send: Callable[[Update], Awaitable[object]],
        open_files: Collection[str] = (),
    ) -> Update:
        """Send the changed files. Returns `update`, with their last batch and the manifest."""
        if not self.own.exists():
            return replace(update, manifest={})
        batches = self._uploads.batches(open_files)
        while True:
            chunks, is_last = await asyncio.to_thread(next, batches)
            if is_last:
                break
            await send(Update(update.token, chunks=chunks, trial=update.trial))
        for name, target in self._uploads.external_links.items():
            line = f"the link {name} leaves trial.folder, so {target} is not saved with it"
            self.remarks[line] = None
        for name in sorted(self._uploads.masked):
            self.remarks[f"{name} held a secret, and is stored with stars in its place"] = None
        return replace(update, chunks=chunks, manifest=self._uploads.manifest)

    async def remove(self) -> None:
        """Delete both folders. `Scratch.close` removes whatever cannot be deleted now."""
        for folder in (self.own, self.parent):
            if folder.exists():
                await asyncio.to_thread(disk.remove, folder, ignore_errors=True)
