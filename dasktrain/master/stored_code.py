"""The code and the pipeline that a recorded trial ran with, which updates may have replaced."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from dasktrain.core.state.run_state import Inputs, RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import InputError
from dasktrain.master.transfers import FileServer
from dasktrain.project import data_files
from dasktrain.project.code import ProjectCode
from dasktrain.store.layout import RunFolder


class StoredCode:
    def __init__(self, folder: RunFolder, run: RunState, trial: TrialState, spare: Path) -> None:
        """An empty folder is made at `spare` in place of the project, if that is gone."""
        stored = (run.inputs_of(trial) or run.inputs).stored
        self.has_project = Path(stored.project).is_dir()
        if not self.has_project:
            spare.mkdir()
            stored = dataclasses.replace(stored, project=str(spare))
        self.run = dataclasses.replace(run, inputs=Inputs(stored))
        """The run, with the pipeline that it had when the trial ran."""
        content = self.run.inputs.content
        read = (
            run.files_read if content == run.inputs.content else run.read_earlier.get(content, {})
        )
        self._data = read | stored.files
        snapshot = folder.snapshot(stored.snapshot)
        if not snapshot.is_dir():
            raise InputError(f"{snapshot} is missing; restore it from a backup")
        self.file_server = FileServer(folder, self.run.inputs)
        bundle = self.file_server.bundle  # it verifies the snapshot
        self.code = ProjectCode(
            snapshot, Path(stored.project), bundle.import_folders, bundle.writable
        )

    def changed_data(self) -> str | None:
        """Which of the data files that the run had then are different now, if any."""
        known = self._data
        now = {name: data_files.stamp_if_there(self.code.project, name, known) for name in known}
        changed = [name for name, stamp in now.items() if not stamp or stamp[2] != known[name][2]]
        more = f" and {len(changed) - 1:,} more files have" if len(changed) > 1 else " has"
        return f"{changed[0]}{more} changed since the run" if changed else None
