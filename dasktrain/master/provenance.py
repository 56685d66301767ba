"""Keeping a run to one version of each file that trials read, and a step to one of each library."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.master.recorder import Recorder
from dasktrain.project.data_files import Stamp, stamp_if_there
from dasktrain.project.libraries import Library, is_same_version, may_differ, version_here
from dasktrain.protocol.attempt_types import Environment


def take_files(recorder: Recorder, files: Mapping[str, Stamp]) -> str | None:
    """Record these files as read, or return the name of one whose content has changed."""
    known = recorder.run.files_read
    for name in files.keys() & known.keys():
        if files[name][2] != known[name][2]:
            return name
    if new := {name: stamp for name, stamp in files.items() if name not in known}:
        recorder.record(events.InputsSeen(files=dict(new)))
    return None


def take_libraries(recorder: Recorder, step: str, libraries: tuple[Library, ...]) -> str | None:
    """Pin the libraries that are new to the step. Returns why the node is unfit, if it is.

    The head node's version is pinned, or else the first node's.
    """
    for name, version, place in libraries:
        if name not in recorder.run.libraries.get(step, {}):
            pin = (version_here(name, place) or version, place)
            recorder.record(events.InputsSeen(libraries={step: {name: pin}}))
        pinned, folder = recorder.run.libraries[step][name]
        is_free = may_differ(name, recorder.run.inputs.pipeline.may_differ)
        if not is_free and not is_same_version(version, pinned):
            ways = f"install that, or list {name} in the top-level key may_differ"
            if version_here(name, folder) != pinned:
                ways += ", or start the run again with --keep-results"
            return f"it has {name} {version}, and the step uses {pinned}; {ways}"
    return None


def take_environment(
    recorder: Recorder, step: str, trial: TrialState, environment: Environment
) -> None:
    event = events.EnvironmentSeen(**trial.ids, **vars(environment))
    if trial.environments[-1:] != (event,):
        recorder.record_in(step, event)


class SharedInputs:
    """For `reuse`: checks that another run's trial used this run's files and libraries."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._here: dict[str, Stamp | None] = {}
        """This project's stamp for each file that another run has read."""
        self._has_same_files: dict[tuple[RunState, int, int], bool] = {}
        self._adopted: set[tuple[RunState, int, int]] = set()
        self._version_here = functools.cache(version_here)

    async def are_ours(self, run: RunState, its_step: str, source: TrialState, step: str) -> bool:
        ours, allowed = self._recorder.run, self._recorder.run.inputs.pipeline.may_differ
        for seen in source.environments:
            for name in (name for name in seen.direct if not may_differ(name, allowed)):
                pin = ours.libraries.get(step, {}).get(name)
                version = pin[0] if pin else self._version_here(name, _folder(run, its_step, name))
                if not (version and is_same_version(version, seen.packages[name])):
                    return False
        files, key = self._files_of(run)
        if key not in self._has_same_files:
            self._has_same_files[key] = await asyncio.to_thread(self._has_the_same, files)
        return self._has_same_files[key]

    def adopt(
        self, run: RunState, its_step: str, source: TrialState, step: str, trial: TrialState
    ) -> None:
        """Record a reused trial's inputs as this run's, so that a later change is noticed."""
        files, key = self._files_of(run)
        if key not in self._adopted:
            self._adopted.add(key)
            take_files(self._recorder, {name: now for name in files if (now := self._here[name])})
        for seen in source.environments:
            direct = (Library(n, seen.packages[n], _folder(run, its_step, n)) for n in seen.direct)
            take_libraries(self._recorder, step, tuple(direct))
            own = dataclasses.replace(seen, **trial.ids)
            self._recorder.record_in(step, own)

    def _files_of(self, run: RunState) -> tuple[Mapping[str, Stamp], tuple[RunState, int, int]]:
        """The files that `run` read while it had this run's code and data, and a cache key."""
        content = self._recorder.run.inputs.content
        is_current = content == run.inputs.content
        files = run.files_read if is_current else run.read_earlier.get(content, {})
        return files, (run, run.revision, len(files))

    def _has_the_same(self, files: Mapping[str, Stamp]) -> bool:
        ours = self._recorder.run
        project = Path(ours.inputs.stored.project)
        for name, theirs in files.items():
            if name not in self._here:
                self._here[name] = ours.files_read.get(name) or stamp_if_there(project, name, files)
            if (now := self._here[name]) is None or now[2] != theirs[2]:
                return False
        return True


def _folder(run: RunState, step: str, library: str) -> str | None:
    return run.libraries.get(step, {}).get(library, ("", None))[1]
