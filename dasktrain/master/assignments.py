"""Builds the `Assignment` that starts an attempt: the desc, the checkpoint and the parent."""

from __future__ import annotations

import asyncio
import dataclasses
import pickletools
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dasktrain.core import planning
from dasktrain.core.slots import Slot
from dasktrain.core.state.checkpoint import Checkpoint
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.disk import sha256_within, walk
from dasktrain.errors import RunFailed
from dasktrain.master.transfers import FileServer
from dasktrain.protocol.attempt_types import Assignment, Candidate, TrialInfo
from dasktrain.protocol.file_messages import FileRef
from dasktrain.protocol.trial_files import CHECKPOINT, FAILED_ATTEMPT, LOG, MODEL_FILE, is_part_of
from dasktrain.spec.pipeline import MeanOfLast
from dasktrain.spec.planning.plan import FolderModel, StepPlan
from dasktrain.store.layout import RunFolder
from dasktrain.store.models import files_for_children, recorded_hashes
from dasktrain.views.records import Describer


class DamagedCheckpoint(Exception):
    """A checkpoint's files differ from what was saved. The message names the first such file."""


def changed_weights(path: Path) -> str:
    return (
        f"the model {path} has changed since it was recorded; restore it from a backup, or "
        "--redo the step that made or read it"
    )


def _loads_parent_weights(plan: StepPlan) -> bool:
    works = plan.distinct_code
    return plan.needs_parent_weights or any(work.names_parent_model for work in works)


class Assigner:
    def __init__(
        self, folder: RunFolder, run: RunState, step: str, file_server: FileServer
    ) -> None:
        self._folder, self._run, self._step, self._file_server = folder, run, step, file_server
        self._smoke, plan = run.inputs.stored.smoke, self._plan
        self._weights_are_used = any(
            plan in later.parent_steps and _loads_parent_weights(later)
            for later in run.inputs.plans.values()
        )
        describer = Describer(folder, run, alive=True)
        self._recorders = {step.name: describer.recorder(step.name) for step in plan.parent_steps}

    @property
    def _plan(self) -> StepPlan:
        return self._run.inputs.plans[self._step]

    async def assign(
        self, trial: TrialState, token: str, slot: Slot | None, *, awaits_decision: bool
    ) -> Assignment:
        """Build the assignment. Await `Recorder.synced` first, so that the checkpoint is in place.

        Raises `DamagedCheckpoint`, or `RunFailed` if the parent's files are gone or changed.
        """
        plan = self._plan
        assignment = Assignment(
            token=token,
            number=trial.number,
            desc=trial.plan.desc,
            objectives=plan.objectives,
            evaluates=plan.evaluates,
            start_from_parent=plan.needs_parent_weights,
            timeout=plan.step.timeout,
            awaits_decision=awaits_decision,
            smoke=self._smoke,
            cut_short=self._smoke and not self._weights_are_used and plan.step.export is None,
            grace=plan.pipeline.grace,
            listens_before_training=trial.work.saves_on_request and not plan.evaluates,
            stall=plan.step.stall,
            processes=plan.step.processes,
            nodes=len(slot.gang.slots) if slot else 1,
            node_rank=slot.gang.slots.index(slot) if slot else 0,
            pause_at=trial.until,
            has_paused=any(attempt.paused for attempt in trial.attempts),
            score="mean" if isinstance(plan.step.score, MeanOfLast) else plan.step.score,
            progress=plan.step.progress,
            is_searched=plan.step.type == "search",
            is_repeated=plan.step.repeats > 1,
            layer=plan.step.layer if plan.evaluates else {},
            info=TrialInfo(
                run_name=self._folder.root.name,
                step_name=plan.name,
                number=trial.number,
                hps=trial.plan.hps,
                desc=trial.plan.desc,
                fold=trial.plan.desc.get("fold"),
                part=trial.subtrial_name,
            ),
            key=trial.key,
            group_size=plan.group_size_of(trial.work),
        )
        if not (trial.checkpoint or trial.plan.parent or trial.plan.candidates):
            return assignment
        return await asyncio.to_thread(self._with_files, assignment, trial)

    def _with_files(self, assignment: Assignment, trial: TrialState) -> Assignment:
        if checkpoint := trial.checkpoint:
            files = self._files_of(checkpoint, trial)
            assignment = dataclasses.replace(assignment, files=files)
        if trial.plan.candidates:
            return self._with_candidates(assignment, trial.plan.candidates)
        plan = self._plan
        parent = planning.parent_of(self._run, plan, trial)
        if parent is None:
            return assignment
        record: dict[str, Any]
        if isinstance(parent, FolderModel):
            folder, names = Path(self._run.inputs.stored.project, parent.folder), parent.files
            shared = ("step_name", "worker_id", "desc", "hps", "performance", "objectives")
            record = {"status": "finished"} | {key: getattr(parent, key) for key in shared}
            hashes = [(parent.weights, parent.content)] if parent.weights and parent.content else []
        else:
            assert trial.plan.parent is not None
            parent_step = trial.plan.parent["step_name"]
            folder = self._folder.trial(parent_step, parent)
            names = files_for_children(self._folder, parent_step, parent)
            hashes = list(recorded_hashes(parent))
            record = self._recorders[parent_step](parent) | {"history": parent.history}
            record.pop("parts", None)
            if not (plan.evaluates or trial.checkpoint):
                group = ((parent.composite or parent).plan.folds or {}).get("group")
                assignment = dataclasses.replace(assignment, parent_group=group)
        if not planning.gets_parent_files(plan, trial.work):
            return dataclasses.replace(assignment, parent=record)
        files = self._offer_model(folder, names, hashes)
        return dataclasses.replace(
            assignment, parent=record, parent_files=files, parent_weights=parent.weights
        )

    def _with_candidates(self, assignment: Assignment, links: list[dict[str, Any]]) -> Assignment:
        candidates, files = [], []
        for position, link in enumerate(links):
            step, parent = link["step_name"], planning.linked(self._run, link)
            assert parent.weights is not None
            folder, place = self._folder.trial(step, parent), str(position)
            names = [n for n, _ in walk(folder) if n == MODEL_FILE or is_part_of(n, parent.weights)]
            offered = self._offer_model(folder, names, recorded_hashes(parent))
            files += [file._replace(name=f"{place}/{file.name}") for file in offered]
            desc = parent.plan.desc
            candidates.append(Candidate(step, parent.number, desc, place, parent.weights))
        return dataclasses.replace(
            assignment, candidates=tuple(candidates), parent_files=tuple(files)
        )

    def _offer_model(
        self, folder: Path, names: list[str], recorded: Iterable[tuple[str, str]]
    ) -> tuple[FileRef, ...]:
        """Offer a parent's files to nodes, after checking its models against `recorded` hashes."""
        names = [name for name in names if name != CHECKPOINT]  # `clean` may remove it at any time
        try:
            files = self._file_server.offer(folder, names)
        except FileNotFoundError as error:
            raise RunFailed(f"{error.filename}, of this step's models_folder, is gone") from None
        hashes = {file.name: file.sha256 for file in files}
        for weights, expected in recorded:
            if sha256_within(hashes, weights) != expected:
                raise RunFailed(changed_weights(folder / weights))
        return files

    def _files_of(self, checkpoint: Checkpoint, trial: TrialState) -> tuple[FileRef, ...]:
        folder = self._folder.trial(self._step, trial)
        if checkpoint.checksums is None:
            names = [name for name, _ in walk(folder) if not is_part_of(name, FAILED_ATTEMPT)]
            for name in {CHECKPOINT, *trial.work.checkpoint_files}.intersection(names):
                if not _is_well_formed(folder / name):
                    raise DamagedCheckpoint(f"{folder / name} cannot be read")
            return self._file_server.offer(folder, [name for name in names if name != LOG])
        try:
            files = self._file_server.offer(folder, checkpoint.checksums)
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{error.filename} is gone") from None
        for file in files:
            if file.sha256 != checkpoint.checksums[file.name]:
                raise DamagedCheckpoint(f"{folder / file.name} has changed since it was saved")
        return files


def _is_well_formed(path: Path) -> bool:
    """Whether a checkpoint file parses. Format 1 has no checksums, so no more can be checked."""
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                # A truncated archive could be mistaken for the archive of weights inside it.
                return "log.pkl" in archive.namelist() and archive.testzip() is None
        if path.suffix == ".pkl":
            with path.open("rb") as file:  # two pickles, which are parsed and not run
                return all(sum(1 for _ in pickletools.genops(file)) for _ in ("epoch", "state"))
    except (zipfile.BadZipFile, ValueError):
        return False
    return True
