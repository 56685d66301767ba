"""`reuse: true`: copying results from the other runs in the same parent folder."""

from __future__ import annotations

import asyncio
import functools
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from dasktrain.core import planning
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps import endings
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.errors import InputError
from dasktrain.master.provenance import take_files, take_libraries
from dasktrain.master.recorder import Recorder
from dasktrain.project.data_files import Stamp, stamp_if_there
from dasktrain.project.libraries import Library, is_same_version, may_differ, version_here
from dasktrain.protocol.attempt_types import TRAINER_RULES
from dasktrain.protocol.trial_files import is_part_of
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader, runs_in
from dasktrain.store.uploads import Upload

_REFRESH_SECONDS = 5


@dataclass(frozen=True)
class _Donor:
    """A trial of another run, whose result may be reused."""

    folder: RunFolder
    step: str
    plan: StepPlan | None
    """The plan of the trial's step; `None` if that run's pipeline may no longer describe it."""
    trial: TrialState
    run: RunState

    def folder_of(self, library: str) -> str | None:
        return self.run.libraries.get(self.step, {}).get(library, ("", None))[1]


class Reuse:
    """Finds reusable trials in the other runs' own journals, so that no index can go stale."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._inputs = _SharedInputs(recorder)
        self._readers: dict[RunFolder, RunReader | None] = {}
        self._donors: dict[str | None, list[_Donor]] = {}
        self._refreshed = -float("inf")
        self._in_use = asyncio.Lock()
        """Serializes concurrent steps, since a refresh changes the donors in another thread."""

    async def try_reuse(self, decisions: StepDecisions, trial: TrialState) -> bool:
        """Give `trial` the result of a donor with the same fingerprint. False if there is none."""
        async with self._in_use:
            return await self._try_reuse(decisions, trial)

    async def _try_reuse(self, decisions: StepDecisions, trial: TrialState) -> bool:
        if time.monotonic() - self._refreshed > _REFRESH_SECONDS:
            for problem in await asyncio.to_thread(self._refresh):
                self._recorder.say(f"reuse skips a run: {problem}")
            self._refreshed = time.monotonic()
        fingerprint, step = decisions.fingerprint(trial), decisions.plan.name
        donors = [d for d in self._donors.get(fingerprint, ()) if _is_same_experiment(d, trial)]
        donors = [d for d in donors if await self._inputs.are_ours(d, step)]
        for donor in donors:
            if rows := _rows_to_rung(donor.trial, trial, decisions):
                if trial.status == "unstarted":  # it may have been stopped meanwhile
                    self._inputs.adopt(donor, step, trial)
                    self._replay_to_rung(rows, trial, decisions)
                return True
        donors = [donor for donor in donors if _has_the_result(donor, trial, decisions)]
        donors.sort(key=lambda donor: (donor.trial.status != "finished", not donor.trial.weights))
        for donor in donors:
            upload = Upload(self._recorder.folder, secrets.token_hex(8))
            target = self._recorder.folder.trial(decisions.plan.name, trial)
            try:
                await asyncio.to_thread(_copy, donor, upload, target)
            except FileNotFoundError:  # a live run has just removed those weights
                await asyncio.to_thread(upload.discard)
                continue
            if trial.status == "unstarted":  # a time budget may have ended it meanwhile
                self._inputs.adopt(donor, step, trial)
                decisions.end(trial, self._event(donor, trial, decisions, upload.name))
            return True
        return False

    def _replay_to_rung(
        self, rows: list[events.Metrics], trial: TrialState, decisions: StepDecisions
    ) -> None:
        """Replay a donor's reports, and pause. The trial trains only past all donors' last rung."""
        for row in rows:
            metrics = {name: value for name, value in row.items() if name != "epoch"}
            decisions.report(trial, int(row["epoch"]), metrics, False, self._recorder.now())
        decisions.pause(trial, self._recorder.now())

    def _event(
        self, donor: _Donor, trial: TrialState, decisions: StepDecisions, upload: str
    ) -> events.TrialReused:
        source, objective = donor.trial, next(iter(decisions.plan.objectives), "")
        return events.TrialReused(
            **trial.ids,
            time=self._recorder.now(),
            run=os.path.relpath(donor.folder.root, self._recorder.folder.root),
            trained=source.trained or 0.0,
            status=source.status,
            performance=source.performance,
            history=source.history,
            curve=source.curve_of(objective),
            pruned_by=source.pruned_by,
            weights=source.weights,
            weights_dropped=source.weights_dropped,
            snapshot=self._recorder.run.inputs.stored.snapshot,
            fingerprint=decisions.fingerprint(trial),
            delivery=upload,
            scored_epoch=source.scored_epoch,
        )

    def _refresh(self) -> list[str]:
        problems, self._donors = [], {}
        for folder in runs_in(self._recorder.folder.root.parent):
            reader = self._readers.setdefault(folder, RunReader(folder))
            if folder == self._recorder.folder or reader is None:
                continue
            try:
                run = reader.refresh()
            except InputError as error:
                self._readers[folder] = None
                problems.append(str(error))
                continue
            if run is None:
                continue
            for step in run.steps.values():
                if max(run.redone.get(step.name, 0), run.restarted) > step.revision:
                    continue  # these trials are about to be archived, with the files that they read
                plan = run.inputs.plans.get(step.name) if run.is_current(step.name) else None
                trials = (*step.trials.values(), *step.set_aside.values())
                for trial in (each for one in trials for each in one.trainings):
                    its_plan = plan if trial.number in step.trials else None
                    donor = _Donor(folder, step.name, its_plan, trial, run)
                    self._donors.setdefault(trial.fingerprint, []).append(donor)
        return problems


class _SharedInputs:
    """Checks that a donor used this run's files and libraries."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._here: dict[str, Stamp | None] = {}
        """This project's stamp for each file that another run has read."""
        self._has_same_files: dict[tuple[RunState, int, int], bool] = {}
        self._adopted: set[tuple[RunState, int, int]] = set()
        self._version_here = functools.cache(version_here)

    async def are_ours(self, donor: _Donor, step: str) -> bool:
        ours, allowed = self._recorder.run, self._recorder.run.inputs.pipeline.may_differ
        for seen in donor.trial.environments:
            for name in (name for name in seen.direct if not may_differ(name, allowed)):
                pin = ours.libraries.get(step, {}).get(name)
                version = pin[0] if pin else self._version_here(name, donor.folder_of(name))
                if not (version and is_same_version(version, seen.packages[name])):
                    return False
        files, key = self._files_of(donor.run)
        if key not in self._has_same_files:
            self._has_same_files[key] = await asyncio.to_thread(self._has_the_same, files)
        return self._has_same_files[key]

    def adopt(self, donor: _Donor, step: str, trial: TrialState) -> None:
        """Record a reused trial's inputs as this run's, so that a later change is noticed."""
        files, key = self._files_of(donor.run)
        if key not in self._adopted:
            self._adopted.add(key)
            take_files(self._recorder, {name: now for name in files if (now := self._here[name])})
        for seen in donor.trial.environments:
            direct = (Library(n, seen.packages[n], donor.folder_of(n)) for n in seen.direct)
            take_libraries(self._recorder, step, tuple(direct))
            self._recorder.record_in(step, replace(seen, **trial.ids))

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


def _is_same_experiment(donor: _Donor, trial: TrialState) -> bool:
    source = donor.trial
    is_scored_otherwise = donor.run.steps[donor.step].trainer_rules != TRAINER_RULES
    if source.unhashed_code or (is_scored_otherwise and source.work.depends_on_trainer_rules):
        return False
    # The origin tells apart two trainings of the same parent, whose weights may differ.
    return source.plan.origin == trial.plan.origin and bool(source.weights or not trial.retraining)


def _rows_to_rung(
    source: TrialState, trial: TrialState, decisions: StepDecisions
) -> list[events.Metrics]:
    """`source`'s history rows up to `trial`'s next rung; empty if `trial` would not pause there."""
    curve = source.curve_of(decisions.state.objective)
    stop = next((epoch for epoch in curve if trial.until and epoch >= trial.until), None)
    if stop is None or (source.status == "finished" and stop == source.epoch):
        return []
    return [row for row in source.history if min(trial.epoch, stop) <= row["epoch"] <= stop]


def _has_the_result(donor: _Donor, trial: TrialState, decisions: StepDecisions) -> bool:
    source, plan = donor.trial, decisions.plan
    if source.status != "pruned":
        has_scores = plan.objectives.keys() <= source.performance.keys()
        is_ranked = source.status == "finished" and has_scores
        return is_ranked and endings.is_scored_alike(plan, trial, source)
    if source.pruned_by != planning.pruning_rule(plan) or not decisions.judges_reports:
        return False
    # Pruning depends on the other trials, so it holds only if the search or our pruner agrees.
    same_search = donor.plan and _search_of(donor.plan) == _search_of(plan)
    return same_search or decisions.would_prune(trial, source.curve)


def _search_of(plan: StepPlan) -> object:
    return plan.domains, plan.step.forbid, plan.step.try_first, plan.sampler, plan.trials


def _copy(donor: _Donor, upload: Upload, target: Path) -> None:
    sizes = upload.copy_from(donor.folder.trial(donor.step, donor.trial))
    weights = donor.trial.weights
    if weights and not any(is_part_of(name, weights) for name in sizes):
        raise FileNotFoundError(weights)
    upload.seal(sizes, target)
    if weights:
        upload.place_early(weights, target)
