"""The state of one step, as replaying its events gives it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dasktrain.core.state import events
from dasktrain.core.state.events import Status
from dasktrain.core.state.subtrials import CompositeTrialState
from dasktrain.core.state.trial_state import Promotion, Rivals, TrialState, WeightsFate

Key = TypeVar("Key")


@dataclass(eq=False)
class StepState:
    name: str
    revision: int = 0
    """The revision of the pipeline that the step was last opened under."""
    generation: int = 0
    """The revision at which the step's trial numbers last started from 0."""
    status: Status = "unstarted"
    message: str | None = None
    start_time: float | None = None
    end_time: float | None = None
    gpus: float | None = None
    objective: str | None = None
    trainer_rules: int = 1
    pausing_has_ended: bool = False
    kept: list[int] = field(default_factory=list)
    """The numbers of the kept trials, best first. Empty until the step has finished."""
    trials: dict[int, TrialState] = field(default_factory=dict)
    """The trials that the pipeline asks for, in the order of their numbers."""
    set_aside: dict[int, TrialState] = field(default_factory=dict)
    """The trials that an update made obsolete. Another update may bring them back."""
    archived: list[TrialState] = field(default_factory=list)
    """The trials archived by `--redo` or a restart, which never come back."""
    in_progress: dict[int, TrialState] = field(default_factory=dict)
    """The unstarted and the running ones of `trials`. `paused` has the paused ones."""
    paused: dict[int, TrialState] = field(default_factory=dict)
    waiting: dict[tuple[int, int], TrialState] = field(default_factory=dict)
    """The trials and subtrials that need a slot, by `key`. `running` has those that have one."""
    running: dict[tuple[int, int], TrialState] = field(default_factory=dict)
    promotions_given: int = 0
    earlier: dict[str, list[tuple[dict[str, Any], float]]] = field(default_factory=dict)
    """The results of each run in `learn_from`."""
    costs: events.CostsMeasured | None = None
    costs_measured_at: int = 0
    """The number of `attempts` when `costs` were measured."""
    attempts: int = 0
    most_running: int = 0
    """The most trials and subtrials that have run at once under the present master."""
    version: int = 0
    """Goes up with every event, so that views render only the steps that have changed."""
    spent: float = 0.0
    """The seconds that count against `time_budget`, up to `last_time`."""
    last_time: float | None = None
    """The time of the step's latest event, or `None` while its clock is stopped."""
    _slots: set[str] = field(default_factory=set, repr=False)
    _absent: frozenset[int] = field(default=frozenset(), repr=False)
    """The numbers in `set_aside`, frozen at `StepOpened` so that all `Rivals` share one set."""
    _changed_at: dict[int, int] = field(default_factory=dict, repr=False)
    """The `version` at which each of `trials` last changed, in the order of those versions."""

    @property
    def next_number(self) -> int:
        return len(self.trials) + len(self.set_aside)

    def subject_of(self, event: events.TrialEvent) -> TrialState:
        trial = self.trials[event.number]
        return trial if event.part is None else trial.parts[event.part]

    def unfinished(self) -> list[TrialState]:
        return [*self.in_progress.values(), *self.paused.values()]

    def changed_since(self, version: int) -> list[TrialState]:
        """The trials that have changed since the step had this `version`, the latest first."""
        changes = reversed(self._changed_at.items())
        return [self.trials[n] for n, _ in itertools.takewhile(lambda c: c[1] > version, changes)]

    def elapsed(self, now: float) -> float:
        return self.spent + (0 if self.last_time is None else max(0, now - self.last_time))

    def apply(self, event: events.Event) -> None:
        self.version += 1
        match event:
            case events.StepOpened():
                self._open(event)
            case events.GpusSettled():
                self.gpus = event.gpus
            case events.PausingEnded():
                self.pausing_has_ended = True
            case events.EarlierRunCopied():
                self.earlier[event.name] = event.results
            case events.CostsMeasured():
                self.costs, self.costs_measured_at = event, self.attempts
            case events.StepEnded():
                self.status, self.message = event.status, event.message
                self.end_time, self.kept = event.time, event.kept
                self._advance_clock(event.time)
                self.last_time = None
            case events.StepDisplaced():
                self._advance_clock(event.time)
                self.last_time = None
            case events.ClockJumped():
                self.last_time = self.last_time and self.last_time + event.seconds
            case events.TrialPlanned():
                assert event.number == self.next_number, "numbers are given out in order"
                kind = CompositeTrialState if event.folds or event.seeds > 1 else TrialState
                self.trials[event.number] = kind(event)
                self._sort_by_status(self.trials[event.number])
            case events.TurnGiven():
                trial = self.trials[event.number]
                trial.promote(Promotion(self.promotions_given, event.until, dict(trial.curve)))
                self.promotions_given += 1
                self._sort_by_status(trial)
            case _:
                assert isinstance(event, events.TrialEvent)
                self._apply_to_trial(event)

    def _apply_to_trial(self, event: events.TrialEvent) -> None:
        trial, subject = self.trials[event.number], self.subject_of(event)
        trial.apply(event)
        if isinstance(event, events.AttemptStarted | events.Reported | events.TrialReused):
            subject.revision = self.revision
        if vars(event).get("pruned_by"):
            trial.rivals = Rivals(self.next_number, self._absent)
        # Update the mean curve only now, so that it does not depend on the subtrials' timing.
        if subject.parts and trial.status in ("paused", "finished"):
            trial.curve = trial.curve_of(self.objective) | trial.curve
        self._sort_by_status(trial, subject)
        if isinstance(event, events.AttemptStarted):
            subject.attempts[-1].is_first_of_slot = event.slot not in self._slots
            self._slots.add(event.slot)
            self.attempts += 1
            self.most_running = max(self.most_running, len(self.running))
        time = vars(event).get("time")
        if time is not None and (self.running or self.last_time is not None):
            self._advance_clock(time)

    def _advance_clock(self, time: float) -> None:
        self.spent, self.last_time = self.elapsed(time), time

    def _sort_by_status(self, trial: TrialState, part: TrialState | None = None) -> None:
        """Update the indexes by status. Call this after any change to a trial or its subtrial."""
        self._changed_at.pop(trial.number, None)
        self._changed_at[trial.number] = self.version
        _file(self.in_progress, trial.number, trial, "unstarted", "running")
        _file(self.paused, trial.number, trial, "paused")
        for training in (part or trial).trainings:
            _file(self.waiting, training.key, training, "unstarted")
            _file(self.running, training.key, training, "running")

    def _open(self, event: events.StepOpened) -> None:
        for trial in self.running.values():
            trial.lose(self.last_time or event.time, "the master was lost")
        everything = dict(sorted((self.trials | self.set_aside).items()))
        if event.afresh:
            for trial in everything.values():
                for each in (trial, *trial.parts):
                    each.archive = event.revision
            self.archived += everything.values()
            everything, self.generation, self.earlier = {}, event.revision, {}
        for number, trial in everything.items():
            trial.assume(event.assumed.get(number, {}))
        aside = self._absent = frozenset(event.set_aside)
        self.trials = {number: t for number, t in everything.items() if number not in aside}
        self.set_aside = {number: t for number, t in everything.items() if number in aside}
        if not self.trials:
            self.spent, self.start_time, self.gpus = 0.0, None, None
        with_parts = [each for trial in everything.values() for each in (trial, *trial.parts)]
        if not any(trial.history or trial.performance for trial in with_parts):
            self.trainer_rules = event.trainer_rules
        for trial in with_parts:
            if event.revision != self.revision:  # the update may have changed the pruner
                trial.promotions = ()
                if trial.composite and trial.composite.status != "paused":
                    trial.wake()
            if self.status == "error" and trial.weights_fate is WeightsFate.UNRECOVERED:
                trial.weights_fate = WeightsFate.DROPPED  # continuing a failed step tries again
            if event.objective != self.objective:
                trial.curve = trial.curve_of(event.objective)
        self.objective = event.objective
        for number in event.accepted:
            self.trials[number].accept_result()
        for trial in everything.values():
            if isinstance(trial, CompositeTrialState) and not trial.has_ended:
                trial.follow_parts()
        for number in event.again:
            self.trials[number].reopen(None)
            self.trials[number].promotions = ()
        self.in_progress, self.paused, self.waiting, self.running = {}, {}, {}, {}
        self._changed_at = {}
        for trial in self.trials.values():
            self._sort_by_status(trial)
        self.kept, self.last_time, self.most_running, self._slots = [], None, 0, set()
        if event.revision != self.revision:  # the update may have changed how long training takes
            self.costs, self.costs_measured_at = None, 0
        self.pausing_has_ended &= event.revision == self.revision  # an update may have fixed it
        self.revision, self.status, self.message = event.revision, "running", None
        self.start_time, self.end_time = self.start_time or event.time, None


def _file(group: dict[Key, TrialState], key: Key, trial: TrialState, *statuses: Status) -> None:
    if trial.status in statuses:
        group[key] = trial
    else:
        group.pop(key, None)
