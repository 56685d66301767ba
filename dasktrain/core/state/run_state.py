"""The state of a run, as replaying its events gives it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from dasktrain.core.state import events
from dasktrain.core.state.events import Status
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.project.libraries import is_same_version, may_differ
from dasktrain.search import ranking
from dasktrain.spec.pipeline import PipelineSpec
from dasktrain.spec.plain import digest
from dasktrain.spec.planning.plan import FolderModel, StepPlan, plan_steps

Value = TypeVar("Value")


@dataclass(frozen=True)
class Inputs:
    """A stored pipeline, with the spec and the step plans that are derived from it."""

    stored: events.PipelineStored

    @cached_property
    def pipeline(self) -> PipelineSpec:
        return PipelineSpec.model_validate(self.stored.pipeline)

    @cached_property
    def plans(self) -> dict[str, StepPlan]:
        folders = {
            step: [FolderModel(**model) for model in models]
            for step, models in self.stored.folders.items()
        }
        return plan_steps(self.pipeline, folders)

    @cached_property
    def content(self) -> str:
        """A hash of the code, the named data files, and accepted changes to other files."""
        named = {name: stamp[2] for name, stamp in self.stored.files.items()}
        return digest(self.stored.sources, named, *filter(None, [self.stored.edits]))

    @cached_property
    def versions(self) -> dict[str, str]:
        """The hashes of the code and of the data, keyed by the word that messages use for each."""
        data = {name: file[2] for name, file in self.stored.files.items()}
        return {"code": digest(self.stored.sources), "data": digest(data, self.stored.edits)}


@dataclass(eq=False)
class RunState:
    inputs: Inputs
    steps: dict[str, StepState] = field(default_factory=dict)
    """Every step that the run has ever had. `inputs.plans` names those of the current pipeline."""
    status: Status = "unstarted"
    message: str | None = None
    start_time: float | None = None
    end_time: float | None = None
    ended_unasked: bool = False
    """The `unasked` of the last `RunEnded`."""
    master: events.MasterStarted | None = None
    jobs: dict[str, events.JobSubmitted] = field(default_factory=dict)
    """The queue jobs that have not ended, by name. A copy of a run folder inherits none."""
    redone: dict[str, int] = field(default_factory=dict)
    """For each step, the last revision that asked to redo it."""
    restarted: int = 0
    """The last revision at which every step restarted, since the run held no results."""
    retried: int = 0
    """The last revision that asked for failed trials to be tried again."""
    files_read: dict[str, events.Stamp] = field(default_factory=dict)
    """The files that trials have read, other than the snapshot's and the named ones."""
    read_earlier: dict[str, dict[str, events.Stamp]] = field(default_factory=dict)
    """For each earlier version of the code and data (`Inputs.content`), its final `files_read`."""
    libraries: dict[str, dict[str, events.Pin]] = field(default_factory=dict)
    """By step, the version of each distribution that its code imports."""
    has_new_libraries: bool = False
    """Whether `--keep-results` or `--redo` has ever accepted another version of a library."""
    inputs_at: dict[int, Inputs] = field(default_factory=dict)
    """The inputs of each revision."""

    @classmethod
    def beginning(cls, event: events.PipelineStored) -> RunState:
        run = cls(Inputs(event), start_time=event.time)
        run.apply(event)
        return run

    @property
    def revision(self) -> int:
        return self.inputs.stored.revision

    @property
    def holds_results(self) -> bool:
        """Whether a trial has finished, or continuing the run would resume one."""
        return any(
            trial.status == "finished" or (trial.can_resume and not self._stays_ended(step, trial))
            for step, trial in self._all_trials()
        )

    @property
    def holds_failed_work(self) -> bool:
        """Whether any trial has a checkpoint to resume, or failed only for a missing metric."""
        trainings = (each for _, trial in self._all_trials() for each in trial.trainings)
        return any(each.can_resume or each.lacks_objective for each in trainings)

    def _all_trials(self) -> Iterator[tuple[str, TrialState]]:
        for name, step in self.steps.items():
            yield from ((name, t) for t in (*step.trials.values(), *step.set_aside.values()))

    def _stays_ended(self, step: str, trial: TrialState) -> bool:
        plan = self.inputs.plans.get(step)
        is_tolerated = plan is None or plan.step.type == "search" or plan.step.allow_failures
        return trial.has_ended and (is_tolerated or any(t.lacks_objective for t in trial.trainings))

    def inputs_of(self, trial: TrialState) -> Inputs | None:
        """The inputs that the trial last ran with, if it has run."""
        return self.inputs_at.get(trial.trainings[0].revision or 0)

    def changes_since(self, trial: TrialState) -> list[str]:
        """Which of "code" and "data" have changed since the trial, or any of its subtrials, ran."""
        revisions = {each.revision for each in trial.trainings} - {self.revision}
        earlier = [self.inputs_at[each].versions for each in revisions if each in self.inputs_at]
        current = self.inputs.versions if earlier else {}
        return [what for what in current if any(each[what] != current[what] for each in earlier)]

    def outdated(self, trial: TrialState) -> str | None:
        """A label such as "older code" if the trial's inputs have changed since it ran."""
        changes = self.changes_since(trial)
        if self.has_new_libraries and self._used_other_libraries(trial):
            changes.append("libraries")
        return f"older {' and '.join(changes)}" if changes else None

    def _used_other_libraries(self, trial: TrialState) -> bool:
        steps = (
            s
            for s in self.steps.values()
            if trial in (s.trials.get(trial.number), s.set_aside.get(trial.number))
        )
        pins = next((self.libraries.get(step.name, {}) for step in steps), {})
        return any(
            not is_same_version(seen.packages[name], pins[name][0])
            for each in trial.trainings
            for seen in each.environments
            for name in seen.direct
            if name in pins and not may_differ(name, self.inputs.pipeline.may_differ)
        )

    def apply(self, event: events.Event) -> None:
        match event:
            case events.PipelineStored():
                if event.revision != self.revision:
                    self.status = "unstarted"
                    self._leave_inputs_for(event)
                self.inputs = self.inputs_at[event.revision] = Inputs(event)
                self.redone |= dict.fromkeys(event.redo, event.revision)
                self.restarted = event.revision if event.restart else self.restarted
                self.retried = event.revision if event.retry_failed else self.retried
                for step in event.pipeline["steps"]:
                    self.steps.setdefault(step["name"], StepState(step["name"]))
            case events.InputsSeen():
                _update(self.files_read, event.files)
                for name, pins in event.libraries.items():
                    known = self.libraries.setdefault(name, {})
                    self.has_new_libraries |= not known.keys().isdisjoint(pins)
                    _update(known, pins)
            case events.JobSubmitted():
                self.jobs[event.name] = event
            case events.JobEnded():
                self.jobs.pop(event.name, None)
            case events.MasterStarted():
                if self.master and self.master.home != event.home:
                    self.jobs = {}  # the folder is a copy, and the jobs serve the original
                self.master, self.status, self.message, self.end_time = event, "running", None, None
            case events.HostsChanged():
                assert self.master
                hosts = {"hosts": event.hosts, "hosts_left": event.left}
                self.master = replace(self.master, options=self.master.options | hosts)
            case events.RunEnded():
                self.status, self.message, self.end_time = event.status, event.message, event.time
                self.ended_unasked = event.unasked
            case _:
                raise AssertionError(f"{event} is not about a run")

    def _leave_inputs_for(self, event: events.PipelineStored) -> None:
        if self.files_read:
            self.read_earlier[self.inputs.content] = dict(self.files_read)
        if self.begins_anew_with(event):
            self.files_read, self.read_earlier, self.libraries = {}, {}, {}
        for name in event.redo:
            self.libraries.pop(name, None)

    def begins_anew_with(self, event: events.PipelineStored) -> bool:
        """Whether applying `event` discards all of the run's trials so far."""
        return event.restart or self.steps.keys() <= set(event.redo)

    def is_current(self, name: str) -> bool:
        """Whether the step was opened since the last update. Until then it keeps no trials."""
        return self.steps[name].revision == self.revision

    def is_finished(self, name: str) -> bool:
        return self.is_current(name) and self.steps[name].status == "finished"

    def kept(self, name: str) -> list[TrialState]:
        """A step's kept trials, best first; while it runs, the best so far."""
        step = self.steps[name]
        if not self.is_current(name):
            return []
        if step.status == "finished":
            return [step.trials[number] for number in step.kept]
        return best_of(self.inputs.plans[name], list(step.trials.values()))


def _update(known: dict[str, Value], changes: Mapping[str, Value | None]) -> None:
    for name, value in changes.items():
        if value is None:
            known.pop(name, None)
        else:
            known[name] = value


def keep_rule(plan: StepPlan) -> ranking.Keep:
    return plan.step.keep or ("front" if plan.step.type == "search" else "all")


def entry_of(plan: StepPlan, trial: TrialState) -> ranking.Entry | None:
    """The trial's entry for ranking; `None` if it is unfinished or an objective is not finite."""
    costs = ranking.costs(trial.performance, plan.objectives)
    if trial.status != "finished" or costs is None:
        return None
    point = trial.point if plan.step.type == "search" else str(trial.number)
    return ranking.Entry(costs, trial.number, point)


def best_of(
    plan: StepPlan, trials: list[TrialState], keep: ranking.Keep | None = None
) -> list[TrialState]:
    """The trials that `keep` picks, by default the step's own rule, best first."""
    by_number = {trial.number: trial for trial in trials}
    entries = [entry for trial in trials if (entry := entry_of(plan, trial))]
    return [by_number[number] for number in ranking.kept(entries, keep or keep_rule(plan))]
