"""What the events say about one step."""

from __future__ import annotations

from dataclasses import dataclass, field

from dasktrain.core import events
from dasktrain.core.events import Status
from dasktrain.core.trial_state import TrialState, WeightsFate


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
    kept: list[int] = field(default_factory=list)
    """The numbers of the kept trials, best first. Empty until the step has finished."""
    trials: dict[int, TrialState] = field(default_factory=dict)
    """The trials that the pipeline asks for, in the order of their numbers."""
    set_aside: dict[int, TrialState] = field(default_factory=dict)
    """The trials that an update made obsolete. Another update may bring them back."""
    archived: list[TrialState] = field(default_factory=list)
    """The trials of earlier generations, which never come back."""
    waiting: dict[int, TrialState] = field(default_factory=dict)
    """The unstarted ones of `trials`, as `running` holds the running ones."""
    running: dict[int, TrialState] = field(default_factory=dict)
    version: int = 0
    """Goes up with every event, so that views render only the steps that have changed."""
    spent: float = 0.0
    """The seconds that count against `time_budget`, up to `last_time`."""
    last_time: float | None = None
    """The time of the step's latest event, or `None` while its clock is stopped."""

    @property
    def next_number(self) -> int:
        return len(self.trials) + len(self.set_aside)

    def elapsed(self, now: float) -> float:
        return self.spent + (0 if self.last_time is None else max(0, now - self.last_time))

    def apply(self, event: events.Event) -> None:
        self.version += 1
        match event:
            case events.StepOpened():
                self._open(event)
            case events.GpusSettled():
                self.gpus = event.gpus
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
                self.trials[event.number] = self.waiting[event.number] = TrialState(event)
            case _:
                trial = self.trials[vars(event)["number"]]
                trial.apply(event)
                self._sort_by_status(trial)
                time = vars(event).get("time")
                if time is not None and (self.running or self.last_time is not None):
                    self._advance_clock(time)

    def _advance_clock(self, time: float) -> None:
        self.spent, self.last_time = self.elapsed(time), time

    def _sort_by_status(self, trial: TrialState) -> None:
        for status, group in (("unstarted", self.waiting), ("running", self.running)):
            if trial.status == status:
                group[trial.number] = trial
            else:
                group.pop(trial.number, None)

    def _open(self, event: events.StepOpened) -> None:
        for trial in self.running.values():
            trial.lose(self.last_time or event.time, "the master was lost")
        everything = dict(sorted((self.trials | self.set_aside).items()))
        if event.afresh:
            for trial in everything.values():
                trial.archive = event.revision
            self.archived += everything.values()
            everything, self.generation = {}, event.revision
        aside = set(event.set_aside)
        self.trials = {number: t for number, t in everything.items() if number not in aside}
        self.set_aside = {number: t for number, t in everything.items() if number in aside}
        if not self.trials:
            self.spent, self.start_time, self.gpus = 0.0, None, None
        if not any(trial.history or trial.performance for trial in everything.values()):
            self.trainer_rules = event.trainer_rules
        for trial in everything.values():
            if self.status == "error" and trial.weights_fate is WeightsFate.UNRECOVERED:
                trial.weights_fate = WeightsFate.DROPPED  # continuing a failed step tries again
            if event.objective != self.objective:
                trial.curve = trial.curve_of(event.objective)
        self.objective = event.objective
        for number in event.again:
            self.trials[number].reopen(None)
        self.waiting = {number: t for number, t in self.trials.items() if not t.has_ended}
        self.running, self.kept, self.last_time = {}, [], None
        self.revision, self.status, self.message = event.revision, "running", None
        self.start_time, self.end_time = self.start_time or event.time, None
