"""Detecting changes in the files that a run's trials have read, and in their library versions."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from dasktrain.core.state.events import InputsSeen
from dasktrain.core.state.run_state import Inputs, RunState
from dasktrain.launch.request import UpdateFlags
from dasktrain.project import data_files
from dasktrain.project.libraries import is_same_version, may_differ, version_here
from dasktrain.spec.plain import digest


@dataclass(frozen=True)
class Drift:
    """The changes, since a run's last start, in the files and libraries that its trials used."""

    files: dict[str, str] = field(default_factory=dict)
    """A message for each file whose content has changed, keyed by its path."""
    libraries: list[str] = field(default_factory=list)
    """A message for each library whose version has changed."""
    accepted: InputsSeen = field(default_factory=InputsSeen)

    @classmethod
    def of(cls, run: RunState | None, new: Inputs, flags: UpdateFlags) -> Drift:
        drift = cls()
        if run:
            drift._compare_files(run, new)
            drift._compare_libraries(run, new, flags)
        return drift

    @property
    def lines(self) -> list[str]:
        return [*dict.fromkeys(self.libraries), *sorted(self.files.values())]

    def edits_after(self, earlier: str | None) -> str | None:
        """The new value of `PipelineStored.edits`, a hash of all accepted file changes."""
        stamps = {name: self.accepted.files[name] for name in self.files}
        hashes = {name: stamp and stamp[2] for name, stamp in stamps.items()}
        return digest(earlier, hashes) if hashes else earlier

    def event_for(self, run: RunState) -> InputsSeen | None:
        """The event that accepts the changes to files and libraries that `run` still tracks."""
        files = {name: now for name, now in self.accepted.files.items() if name in run.files_read}
        pins = {step: now for step, now in self.accepted.libraries.items() if step in run.libraries}
        return InputsSeen(files=files, libraries=pins) if files or pins else None

    def _compare_files(self, run: RunState, new: Inputs) -> None:
        project, writable = Path(new.stored.project), new.pipeline.writable
        for name, before in run.files_read.items():
            if data_files.is_within(name, writable):
                self.accepted.files[name] = None
                continue
            now = data_files.stamp_if_there(project, name, run.files_read)
            if now is None and name.startswith("../"):
                continue  # code that only other nodes have
            if now != before:
                self.accepted.files[name] = now
            if now is None or now[2] != before[2]:
                how = "has changed" if now else "is gone"
                if os.path.basename(name).startswith("*"):
                    how += ": a trial has listed that folder, and such a file was added or removed"
                self.files[name] = f"{name} {how}"

    def _compare_libraries(self, run: RunState, new: Inputs, flags: UpdateFlags) -> None:
        pins = self.accepted.libraries
        for step in (step for step in run.libraries if step in new.plans):
            for name, (before, folder) in run.libraries[step].items():
                if may_differ(name, new.pipeline.may_differ):
                    continue
                now = version_here(name, folder)
                if now and not is_same_version(now, before):
                    pins.setdefault(step, {})[name] = (now, folder)
                    self.libraries.append(f"the library {name} {before} is now {now}")
                elif now is None and flags.keep_results:  # the first node decides again
                    pins.setdefault(step, {})[name] = None
