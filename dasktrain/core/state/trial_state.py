"""The state of one trial, as replaying its events gives it. ARCHITECTURE.md has a diagram."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from dasktrain.core.state import events
from dasktrain.core.state.checkpoint import Checkpoint, checkpoint_after
from dasktrain.core.state.events import Metrics, Status
from dasktrain.spec.plain import value_key
from dasktrain.spec.planning.layers import add_sampled
from dasktrain.spec.planning.subtrials import Subtrials
from dasktrain.spec.work import Work, work_of


class Purpose(Enum):
    """Why an unfinished trial has to run. Budgets and targets never stop a retry or a retrain."""

    FIRST_RUN = auto()
    RETRY = auto()
    """The trial failed, and runs again on resume or under `--retry-failed`."""
    RETRAIN = auto()
    """The trial had finished and its weights were deleted, but the step now keeps it."""


class WeightsFate(Enum):
    """What has become of the weights that an ended trial saved, if it saved any."""

    INTACT = auto()
    DROPPED = auto()
    """Removed, since the trial could no longer be kept. Retraining brings them back."""
    UNRECOVERED = auto()
    """Removed, and retraining has failed."""


class Moment(NamedTuple):
    time: float
    epoch: int


@dataclass(slots=True)
class Attempt:
    """One interval in which a trial ran on one slot."""

    start: float
    host: str
    devices: list[str]
    slot: str
    end: float | None = None
    lost: str | None = None
    """Why the attempt stopped without ending the trial, if it did."""
    is_blameless: bool = False
    """Whether it was stopped on purpose then, as by a pre-emption or SIGTERM."""
    progress: events.Progressed | None = None
    silent_since: float | None = None
    """The time of the trial's last sign of life, if that is unusually long ago."""
    paused: bool = False
    ending: events.TrialEnded | None = None
    """The event with which the attempt ended its trial, kept even if the trial runs again."""
    other_slots: list[tuple[str, list[str], str]] = field(default_factory=list)
    """For a trial over several nodes: the host, devices and slot on each node but the first."""
    from_epoch: int = 0
    first_report: Moment | None = None
    last_report: Moment | None = None
    is_first_of_slot: bool = False
    """Whether the attempt had to wait for the imports and the data that later ones share."""


class Promotion(NamedTuple):
    """Permission for a trial to run up to a rung."""

    position: int
    """The promotion's index among all those of its step."""
    until: int | None
    before: dict[int, float]
    """The trial's curve at the time of the promotion."""


class Rivals(NamedTuple):
    """The trials that a pruned trial was compared with: numbers below `planned`, less `absent`."""

    planned: int
    absent: frozenset[int]


@dataclass(slots=True, eq=False)
class TrialState:
    plan: events.TrialPlanned
    composite: TrialState | None = field(default=None, repr=False)
    part: int | None = None
    """A subtrial's index in `composite.parts`. Subtrials share the number of their trial."""
    parts: tuple[TrialState, ...] = ()
    promotions: tuple[Promotion, ...] = ()
    archive: int | None = None
    """The revision at which the trial was archived with its whole step, as by `--redo`."""
    status: Status = "unstarted"
    purpose: Purpose = Purpose.FIRST_RUN
    message: str | None = None
    performance: Metrics = field(default_factory=dict)
    scored_epoch: int | None = None
    """The epoch whose report `performance` comes from, if the kept model is paired with one."""
    history: list[Metrics] = field(default_factory=list)
    """A row of metrics for each epoch, rewound to the checkpoint when an attempt starts."""
    curve: dict[int, float] = field(default_factory=dict)
    """The first objective by epoch, as the pruner saw it. Unlike `history`, the curve is never
    rewound, so that a resume cannot change what the pruner has decided."""
    pruned_by: str | None = None
    """The hash of the pruning rule that stopped the trial."""
    rivals: Rivals | None = None
    attempts: list[Attempt] = field(default_factory=list)
    end_time: float | None = None
    checkpoint: Checkpoint | None = None
    delivery: str | None = None
    """The name of the last recorded upload, which a new master may have to finish moving."""
    upload_is_beside: bool = False
    """Whether the last upload is a failed attempt's, and so must not replace the checkpoint."""
    weights: str | None = None
    """The saved model's path within the trial's folder; `None` once the model is deleted."""
    weights_sha256: str | None = None
    weights_fate: WeightsFate = WeightsFate.INTACT
    trained: float | None = None
    """When training ended, in this run or in the run that the result was reused from."""
    earlier_result: TrialState | None = None
    """The finished result, kept while the trial retrains to get its deleted weights back."""
    deaths: int = 0
    """How often the trial's process has died, which counts against the step's `retries`."""
    lost_nodes: int = 0
    """How many nodes the trial has lost in a row since its last new checkpoint."""
    least_gpus: float = 0
    """The smallest share of a GPU that the trial may get, after running out of memory with less."""
    group_limit: int | None = None
    """The largest group that the trial may join, lowered to find the trial that fails a group."""
    was_stopped_by_request: bool = False
    is_at_last_pause: bool = False
    """Whether the trial has reported no new epoch since it last paused."""
    is_as_resumed: bool = False
    """Whether the last attempt began from a checkpoint, and has reported nothing."""
    lacks_objective: bool = False
    """The trial has trained to its end, and failed only because an objective was missing."""
    seeds_itself: bool = False
    revision: int | None = None
    """The run's revision when the trial last ran. A composite trial stores it in its subtrials."""
    snapshot: str | None = None
    fingerprint: str | None = None
    reused_from: str | None = None
    unhashed_code: str | None = None
    """Only up to format 2: a source file that the trial ran, and that no hash covers."""
    environments: tuple[events.EnvironmentSeen, ...] = ()
    """The environments of the attempts that contributed to the checkpoint or the result."""
    version: int = 0
    """Goes up with every change, so that views render only the trials that have changed."""

    point: str = field(init=False)
    """Text that is equal for trials with the same hps."""
    work: Work = field(init=False)
    sampled: dict[str, Any] = field(init=False)
    """The hps that the trial was planned with. `plan.hps` also has those that `was` gives it."""

    def __post_init__(self) -> None:
        self.point, self.work = value_key(self.plan.hps), work_of(self.plan.desc)
        self.sampled = self.plan.hps

    def assume(self, hps: dict[str, Any]) -> None:
        """Add `hps` to the sampled ones, in place of any that were assumed before."""
        for each in (self, *self.parts) if hps or self.plan.hps != self.sampled else ():
            each.version += 1
            each.plan = replace(each.plan, hps=self.sampled | hps)
            each.point = value_key(each.plan.hps)

    @property
    def assumed_desc(self) -> dict[str, Any]:
        """The desc with the assumed hps, which code that was edited since may need."""
        assumed = {key: x for key, x in self.plan.hps.items() if key not in self.sampled}
        return add_sampled(self.plan.desc, assumed) if assumed else self.plan.desc

    @property
    def next_desc(self) -> dict[str, Any]:
        """The next attempt's desc. A trial that has progress goes on as it began."""
        return self.plan.desc if self.checkpoint or self.curve else self.assumed_desc

    def _take_next_desc(self) -> None:
        if self.next_desc is not self.plan.desc:
            for each in filter(None, (self, self.composite)):
                each.plan = replace(each.plan, desc=each.assumed_desc)
                each.work = work_of(each.plan.desc)

    @property
    def number(self) -> int:
        return self.plan.number

    @property
    def key(self) -> tuple[int, int]:
        return self.plan.number, self.part or 0

    @property
    def ids(self) -> events.TrialIds:
        return {"number": self.plan.number, "part": self.part}

    @property
    def subtrials(self) -> Subtrials:
        return Subtrials(self.plan.folds, self.plan.seeds)

    @property
    def subtrial_name(self) -> str | None:
        if self.composite is None or self.part is None:
            return None
        return self.composite.subtrials.name_of(self.part)

    @property
    def label(self) -> str:
        """The trial's name in messages, such as "#3 fold_1"."""
        return f"#{self.number} {self.subtrial_name or ''}".rstrip()

    @property
    def trainings(self) -> tuple[TrialState, ...]:
        """The units that run on slots: the trial's subtrials, or else the trial itself."""
        return self.parts or (self,)

    @property
    def until(self) -> int | None:
        """The rung at which the trial pauses next, or `None` if it runs to its end."""
        trial = self.composite or self
        return trial.promotions[-1].until if trial.promotions and not trial.retraining else None

    @property
    def reached(self) -> int:
        """The last epoch of the curve, which a resume does not lower."""
        return next(reversed(self.curve), 0)

    @property
    def is_saved_at_its_rung(self) -> bool:
        saved = self.checkpoint
        return bool(saved and self.until and self.until <= self.reached <= saved.position.epoch)

    @property
    def retraining(self) -> bool:
        return self.purpose is Purpose.RETRAIN

    @property
    def weights_dropped(self) -> bool:
        return self.weights_fate is not WeightsFate.INTACT

    @property
    def has_ended(self) -> bool:
        return self.status not in ("unstarted", "running", "paused")

    @property
    def epoch(self) -> int:
        return int(self.history[-1]["epoch"]) if self.history else 0

    @property
    def axis(self) -> str:
        """The column of the history that displays use as the x axis."""
        return "step" if self.work.reports_steps else "epoch"

    @property
    def place(self) -> int:
        """The epoch or step of the last report, whichever `axis` names."""
        is_step = self.history and self.axis == "step"
        return int(self.history[-1]["step"]) if is_step else self.epoch

    @property
    def last_metrics(self) -> Metrics:
        return self._scores_in(self.history[-1] if self.history else {})

    def best_metrics(self, objective: str, direction: str) -> Metrics | None:
        """The first of the reports that are best by `objective`, if any has a finite value."""
        rows = [row for row in self.history if math.isfinite(row.get(objective, math.nan))]
        best = min if direction == "min" else max
        return self._scores_in(best(rows, key=lambda row: row[objective])) if rows else None

    def _scores_in(self, row: Metrics) -> Metrics:
        return {name: value for name, value in row.items() if name not in self.work.not_scores}

    @property
    def holds_files(self) -> bool:
        """Whether the trial has weights or a checkpoint."""
        return self.weights is not None or self.checkpoint is not None

    @property
    def may_run_again(self) -> bool:
        """Whether the trial has failed or stopped, so that a retry or an update may reopen it."""
        return self.status in ("error", "stopped") and not self.was_stopped_by_request

    @property
    def can_resume(self) -> bool:
        """Whether a checkpoint holds progress. The trainer's epoch-0 checkpoint does not."""
        if self.checkpoint is None or self.checkpoint.position.flaw:
            return False
        return any(self.checkpoint.position) or not self.work.checkpoint_files

    def curve_of(self, metric: str | None) -> dict[int, float]:
        """A metric by epoch, from the history."""
        return {int(row["epoch"]): row[metric] for row in self.history if metric and metric in row}

    def apply(self, event: events.Event) -> None:
        self.version += 1
        match event:
            case events.AttemptStarted():
                self._start(event)
            case events.EnvironmentSeen():
                self.environments += (event,)
            case events.Reported():
                self._add_report(event)
            case events.PrunedAtRung():
                self.pruned_by = event.pruned_by
            case events.Progressed():
                self.attempts[-1].progress = event
            case events.SilenceSeen():
                self.attempts[-1].silent_since = event.since
            case events.CheckpointSaved():
                old, new = self.checkpoint, checkpoint_after(self.checkpoint, event)
                if not event.flaw and (
                    old is None or (old.position, old.checksums) != (new.position, new.checksums)
                ):
                    self.lost_nodes = 0
                self.checkpoint = new
                self.delivery, self.upload_is_beside = event.delivery, False
            case events.AttemptLost():
                self.lose(event.time, event.message)
                self.attempts[-1].is_blameless = event.loss == "blameless"
                self.deaths += event.loss == "process"
                self.lost_nodes += event.loss == "node"
                self.least_gpus = event.gpus or self.least_gpus
                self.group_limit = event.group_limit or self.group_limit
            case events.TrialPaused():
                self._end_attempt(event.time, paused=True)
                self.status, self.message, self.is_at_last_pause = "paused", None, True
            case events.TrialEnded() | events.TrialReused():
                self._end(event)
            case events.WeightsDropped():
                if self.weights is not None:
                    self.weights_fate = WeightsFate.DROPPED
                self.weights = self.checkpoint = None
            case events.TrialReset():
                self._set_result_aside()
                self.checkpoint = self.weights = None
                self.reopen(event.message)
                if event.outdated:
                    self.curve, self.promotions, self.revision = {}, (), None
            case _:
                raise AssertionError(f"{event} is not about a trial")

    def _set_result_aside(self) -> None:
        """Keep a finished trial's result while it retrains, since that may fail."""
        if self.status == "finished" and not self.retraining:
            self.earlier_result, self.purpose = self._copy(), Purpose.RETRAIN

    def _copy(self) -> TrialState:
        copied = copy.copy(self)
        copied.history, copied.curve = list(self.history), dict(self.curve)
        copied.parts = tuple(part._copy() for part in self.parts)
        return copied

    def accept_result(self) -> None:
        """Finish a trial that lacked an objective, now that the objectives have changed."""
        if self.lacks_objective:
            self.version += 1
            self.status, self.message, self.lacks_objective = "finished", None, False

    def promote(self, promotion: Promotion) -> None:
        self.version += 1
        self.promotions += (promotion,)
        self.wake()

    def wake(self) -> None:
        if self.status == "paused":
            self.version += 1
            self.status = "unstarted"

    def _end_attempt(self, time: float, *, paused: bool = False) -> None:
        if self.status == "running" and not self.parts:
            self.attempts[-1].end, self.attempts[-1].paused = time, paused

    def lose(self, time: float, why: str) -> None:
        """End the running attempt as lost, and leave the trial waiting for another."""
        self.version += 1
        self.status, self.message = "unstarted", why
        self.attempts[-1].end, self.attempts[-1].lost = time, why

    def reopen(self, why: str | None) -> None:
        """Make the trial wait to run again, from its checkpoint if it still has one."""
        self.version += 1
        if self.status == "error":
            self.purpose = Purpose.RETRY
        self.status, self.message, self.performance, self.end_time = "unstarted", why, {}, None
        self.deaths = self.lost_nodes = 0
        self.scored_epoch = None
        self.was_stopped_by_request = self.is_at_last_pause = self.lacks_objective = False
        self.weights_fate, self.reused_from, self.pruned_by = WeightsFate.INTACT, None, None
        if self.checkpoint is None:
            self.history, self.environments = [], ()
            self.curve = self.curve if self.retraining else {}

    def _start(self, event: events.AttemptStarted) -> None:
        self._take_next_desc()
        self.status, self.message = "running", None
        self.snapshot, self.fingerprint = event.snapshot, event.fingerprint
        self.attempts.append(
            Attempt(
                event.time, event.host, event.devices, event.slot, other_slots=event.other_slots
            )
        )
        if self.checkpoint and self.checkpoint.position.flaw:
            self.checkpoint = None
        saved, self.is_as_resumed = self.checkpoint, self.checkpoint is not None
        self.attempts[-1].from_epoch = saved.position.epoch if saved else 0
        self.environments = self.environments if saved else ()
        if saved is None or self.work.rewinds_history:
            self.history = [r for r in self.history if saved and r["epoch"] <= saved.position.epoch]

    def _add_report(self, event: events.Reported) -> None:
        self.is_as_resumed = False
        for attempt in self.attempts[-1:]:
            attempt.last_report = Moment(event.time - event.delay, event.epoch)
            attempt.first_report = attempt.first_report or attempt.last_report
        # A trial that ignores its checkpoint reports the earlier epochs again.
        while self.history and self.epoch > event.epoch:
            self.history.pop()
        if not self.history or self.epoch != event.epoch:
            self.history.append({"epoch": event.epoch})
        self.history[-1] = self.history[-1] | event.metrics
        if event.value is not None:
            self.curve[event.epoch], self.is_at_last_pause = event.value, False
        self.pruned_by = self.pruned_by or event.pruned_by

    def _end(self, event: events.TrialEnded | events.TrialReused) -> None:
        if self.status == "running" and not self.parts and isinstance(event, events.TrialEnded):
            self.attempts[-1].ending = event
        self._end_attempt(event.time)
        self.status, self.performance, self.end_time = event.status, event.performance, event.time
        self.weights, self.purpose = event.weights, Purpose.FIRST_RUN
        self.scored_epoch = event.scored_epoch if event.status != "pruned" else None
        if event.delivery:
            beside = isinstance(event, events.TrialEnded) and event.beside_checkpoint
            self.delivery, self.upload_is_beside = event.delivery, beside
        earlier, self.earlier_result = self.earlier_result, None
        if isinstance(event, events.TrialReused):
            self._adopt_reused(event)
            return
        self.message, self.trained = event.message, event.time
        self.seeds_itself = event.seeds_itself
        self.was_stopped_by_request, self.lacks_objective = event.by_request, event.lacks_objective
        self.pruned_by = self.pruned_by or event.pruned_by
        self.unhashed_code, self.weights_sha256 = event.unhashed_code, event.weights_sha256
        if earlier and event.status == "error":
            self._restore_result(earlier)

    def _adopt_reused(self, event: events.TrialReused) -> None:
        self._take_next_desc()
        self.message, self.reused_from, self.trained = None, event.run, event.trained
        self.history, self.curve = list(event.history), dict(event.curve)
        self.weights_fate = WeightsFate.DROPPED if event.weights_dropped else WeightsFate.INTACT
        self.pruned_by, self.weights_sha256 = event.pruned_by, None
        self.snapshot, self.fingerprint = event.snapshot, event.fingerprint

    def _restore_result(self, earlier: TrialState) -> None:
        """Restore the earlier result, still without weights, after retraining has failed."""
        self.status, self.weights_fate = "finished", WeightsFate.UNRECOVERED
        self.weights = self.checkpoint = None
        self.performance, self.history = earlier.performance, earlier.history
        self.end_time, self.trained = earlier.end_time, earlier.trained
        self.environments, self.scored_epoch = earlier.environments, earlier.scored_epoch
        self.snapshot, self.fingerprint = earlier.snapshot, earlier.fingerprint
        self.curve, self.revision, self.lacks_objective = earlier.curve, earlier.revision, False
        for part, earlier_part in zip(self.parts, earlier.parts, strict=True):
            part._restore_result(earlier_part)
