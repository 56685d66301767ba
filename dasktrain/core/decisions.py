"""Every decision about a step's trials. Each takes effect as an event, and in no other way."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dasktrain.core import events, planning
from dasktrain.core.events import Metrics, Status
from dasktrain.core.run_state import RunState, best_of, entry_of, keep_rule
from dasktrain.core.searching import Searcher
from dasktrain.core.trial_state import TrialState
from dasktrain.search import ranking
from dasktrain.search.algorithms import Resolve

FIRST_FAILURES = 5
MAX_LOST_NODES = 10

Emit = Callable[[events.Event], None]
"""Records an event, and applies it to the step's state before it returns."""


@dataclass(frozen=True)
class Slot:
    name: str
    host: str
    devices: Sequence[str] = ()


class StepDecisions:
    """Opens a step and sees it to its end.

    A master can die between any two events, so all that follows from an event must also
    follow from the state that it leaves: opening the step again catches up.
    """

    def __init__(self, run: RunState, name: str, emit: Emit, resolve: Resolve, now: float) -> None:
        self.plan = run.inputs.plans[name]
        self.state = run.steps[name]
        self._run = run
        self._emit = emit
        self._lanes = {u.name: u.lane for u in self.plan.step.units or () if u.lane is not None}
        self._lane_slots: dict[str | int, str] = {}
        self._searcher: Searcher | None = None

        parents = planning.parents_of(run, self.plan)
        emit(planning.opening(run, self.plan, parents, now))
        if self.plan.step.type == "search":
            self._searcher = Searcher(run, self.plan, resolve)
        else:
            have = {trial.plan.identity for trial in self.state.trials.values()}
            for child in planning.children(run, self.plan, parents):
                if child.identity not in have:
                    emit(dataclasses.replace(child, number=self.state.next_number))
        for trial in list(self.state.waiting.values()):
            if trial.pruned_by:
                self._emit(self._ending(trial, now, "pruned"))
        self._holders = {
            n: t for n, t in self.state.trials.items() if t.has_ended and t.holds_files
        }
        self._drop_needless_files()

    # Giving out trials

    def demand(self, now: float) -> int | None:
        """How many slots the step could use at once, from now on; `None` for any number."""
        step, unfinished = self.plan.step, len(self.state.waiting) + len(self.state.running)
        if self._lanes:
            trials = itertools.chain(self.state.waiting.values(), self.state.running.values())
            unfinished = len({self._lanes.get(t.plan.unit or "", t) for t in trials})
        more = self._searcher.remaining(now) if self._searcher else 0
        limits = [step.concurrency, step.reproducible, None if more is None else unfinished + more]
        return min((limit for limit in limits if limit is not None), default=None)

    def next_trial(self, slot: str | None, now: float) -> TrialState | None:
        """The trial that `slot` should run next, if one may start now."""
        if len(self.state.running) >= (self.plan.step.concurrency or math.inf) or self._doomed():
            return None
        if self._searcher is None:
            return self._next_in_lanes(slot) if self._lanes else _first(self.state.waiting)
        for _, trial in sorted(self.state.waiting.items()):
            if self._searcher.may_start(trial, now):
                return trial
        if planned := self._searcher.propose(now):
            self._emit(planned)
            self._searcher.note_planned(self.state.trials[planned.number])
            return self.state.trials[planned.number]
        return None

    def _next_in_lanes(self, slot: str | None) -> TrialState | None:
        busy = {self._lanes.get(trial.plan.unit or "") for trial in self.state.running.values()}
        other = None
        for _, trial in sorted(self.state.waiting.items()):
            lane = self._lanes.get(trial.plan.unit or "")
            if lane is None or lane not in self._lane_slots:
                other = other or trial
            elif lane not in busy and self._lane_slots[lane] == slot:
                return trial
        return other

    def free_slot(self, slot: str) -> None:
        self._lane_slots = {lane: name for lane, name in self._lane_slots.items() if name != slot}

    def fingerprint(self, trial: TrialState) -> str:
        return planning.fingerprint(self._run, self.plan, trial)

    def start(self, trial: TrialState, slot: Slot, now: float) -> None:
        fingerprint = self.fingerprint(trial)
        if trial.fingerprint not in (None, fingerprint) and (trial.checkpoint, trial.curve) != (
            None,
            {},
        ):
            self._emit(events.TrialReset(number=trial.number, message="its code or data changed"))
        if (lane := self._lanes.get(trial.plan.unit or "")) is not None:
            self._lane_slots[lane] = slot.name
        self._emit(
            events.AttemptStarted(
                number=trial.number,
                time=now,
                host=slot.host,
                devices=list(slot.devices),
                slot=slot.name,
                snapshot=self._run.inputs.stored.snapshot,
                fingerprint=fingerprint,
            )
        )

    # What comes of an attempt

    def report(
        self, trial: TrialState, epoch: int, metrics: Metrics, last: bool, now: float
    ) -> None:
        value = metrics.get(next(iter(self.plan.objectives), ""))
        if trial.curve and epoch <= next(reversed(trial.curve)):
            value = None  # said before, by this attempt or a lost one
        pruned = (
            value is not None
            and self._searcher is not None
            and not (last or trial.retraining or trial.pruned_by)
            and self._searcher.prunes(trial, {**trial.curve, epoch: value})
        )
        rule = planning.pruning_rule(self.plan) if pruned else None
        self._emit(
            events.Reported(
                number=trial.number,
                time=now,
                epoch=epoch,
                metrics=metrics,
                value=value,
                pruned_by=rule,
            )
        )

    def would_prune(self, trial: TrialState, curve: dict[int, float]) -> bool:
        """Whether the pruner would stop `trial` somewhere along this curve."""
        points, searcher = list(curve.items()), self._searcher
        starts = (dict(points[:length]) for length in range(1, len(points) + 1))
        return searcher is not None and any(searcher.prunes(trial, start) for start in starts)

    def checkpoint(self, trial: TrialState, epoch: int, delivery: str) -> None:
        self._emit(events.CheckpointSaved(number=trial.number, epoch=epoch, delivery=delivery))

    def finish(
        self,
        trial: TrialState,
        now: float,
        *,
        performance: Metrics | None = None,
        error: str | None = None,
        weights: str | None = None,
        delivery: str | None = None,
    ) -> None:
        """The trial's function returned, raised `error`, or was stopped by the pruner."""
        metrics = trial.last_metrics if performance is None else performance
        missing = [metric for metric in self.plan.objectives if metric not in metrics]
        if trial.pruned_by:
            ending = self._ending(trial, now, "pruned")
        elif error is not None:
            ending = self._ending(trial, now, "error", error)
        elif missing:
            seen = ", ".join(sorted(metrics)) or "none (return them, or use trial.report)"
            problem = f'the objective "{missing[0]}" is missing; the metrics seen are: {seen}'
            ending = dataclasses.replace(
                self._ending(trial, now, "error", problem), performance=metrics
            )
        else:
            odd = [m for m in self.plan.objectives if not math.isfinite(metrics[m])]
            note = f"{odd[0]} is {metrics[odd[0]]}, so it cannot be kept" if odd else None
            ending = dataclasses.replace(
                self._ending(trial, now, "finished", note), performance=metrics
            )
        self.end(trial, dataclasses.replace(ending, weights=weights, delivery=delivery))

    def lose(self, trial: TrialState, loss: events.Loss, message: str, now: float) -> None:
        """The attempt is over, and has not ended the trial."""
        if trial.pruned_by:
            self.end(trial, self._ending(trial, now, "pruned"))
        elif loss == "process" and trial.deaths >= self.plan.step.retries:
            tries = f" (tried {trial.deaths + 1} times)" if trial.deaths else ""
            self.end(trial, self._ending(trial, now, "error", message + tries))
        elif loss == "node" and trial.lost_nodes + 1 >= MAX_LOST_NODES:
            problem = (
                f"lost {MAX_LOST_NODES} nodes in a row with no new checkpoint; last: {message}"
            )
            self.end(trial, self._ending(trial, now, "error", problem))
        else:
            self._emit(
                events.AttemptLost(number=trial.number, time=now, loss=loss, message=message)
            )

    def end(self, trial: TrialState, ending: events.TrialEnded | events.TrialReused) -> None:
        self._emit(ending)
        if self._searcher:
            self._searcher.note_end(trial)
        if trial.holds_files:
            self._holders[trial.number] = trial
            self._drop_needless_files()

    def _ending(
        self, trial: TrialState, now: float, status: Status, message: str | None = None
    ) -> events.TrialEnded:
        return events.TrialEnded(
            number=trial.number,
            time=now,
            status=status,
            performance=trial.last_metrics,
            message=message,
        )

    def _drop_needless_files(self) -> None:
        step, keep = self.plan.step, keep_rule(self.plan)
        # Such a step fails, and continuing it takes the trial up from its checkpoint.
        will_retry = step.type != "search" and not step.allow_failures
        entries, needless = [], []
        for number, trial in list(self._holders.items()):
            entry = entry_of(self.plan, trial)
            if entry is None and not (will_retry and trial.status == "error"):
                needless.append(number)
            elif entry is None or keep == "all":
                del self._holders[number]
            else:
                entries.append(entry)
        for number in needless + ranking.hopeless(entries, keep):
            del self._holders[number]
            self._emit(events.WeightsDropped(number=number))

    # The end of the step

    def conclude(self, now: float) -> events.StepEnded | None:
        """Stop what has to stop. Returns the step's last event, unrecorded, once it is over."""
        if self._doomed():
            first = next(iter(self.state.trials.values()))
            return self._failure(f"its first {FIRST_FAILURES} trials all failed", first, now)
        reason = self._searcher.reason_to_stop(now) if self._searcher else None
        for trial in [*self.state.running.values(), *self.state.waiting.values()] if reason else ():
            if not (trial.retraining or trial.retried):
                status: Status = "pruned" if trial.pruned_by else "stopped"
                self.end(trial, self._ending(trial, now, status, reason))
        return self._verdict(reason, now) if self.demand(now) == 0 else None

    def _verdict(self, reason: str | None, now: float) -> events.StepEnded | None:
        trials = list(self.state.trials.values())
        kept = best_of(self.plan, trials)
        failed = [trial for trial in trials if trial.status == "error"]
        counted = f"{len(failed)} of {len(trials)} trials failed" if failed else None
        if not kept:
            cause = failed[0] if failed else next((t for t in trials if t.message), None)
            return self._failure(f"it has nothing to keep ({_tally(trials)})", cause, now)
        goes_on = self._searcher is not None and not self._run.inputs.stored.smoke
        if counted and not (goes_on or self.plan.step.allow_failures):
            return self._failure(counted, failed[0], now)
        lacking = [trial for trial in kept if trial.weights_dropped]
        if stuck := next((trial for trial in lacking if trial.retraining_failed), None):
            return self._failure("a kept trial could not be trained again", stuck, now)
        for trial in lacking:
            why = "it is kept now, and its weights had been removed, so it trains again"
            self._emit(events.TrialReset(number=trial.number, message=why))
        if lacking:
            return None
        for number in sorted(self._holders.keys() - {trial.number for trial in kept}):
            del self._holders[number]
            self._emit(events.WeightsDropped(number=number))
        odd = sum(t.status == "finished" and not entry_of(self.plan, t) for t in trials)
        notes = (
            reason or (self._searcher.target_message if self._searcher else None),
            counted,
            odd and f"{odd} of {len(trials)} cannot be kept, as an objective is not finite",
        )
        message = "; ".join(note for note in notes if note) or None
        numbers = [trial.number for trial in kept]
        return events.StepEnded(time=now, status="finished", message=message, kept=numbers)

    def abandon(self, status: Status, message: str, now: float) -> events.StepEnded:
        """Take back the running trials, and return the event that ends the step unfinished."""
        for trial in list(self.state.running.values()):
            self.lose(trial, "blameless", "the run stopped", now)
        return events.StepEnded(time=now, status=status, message=message, kept=[])

    def _doomed(self) -> bool:
        first = list(itertools.islice(self.state.trials.values(), FIRST_FAILURES))
        return len(first) == FIRST_FAILURES and all(trial.status == "error" for trial in first)

    def _failure(self, what: str, cause: TrialState | None, now: float) -> events.StepEnded:
        detail = f". Trial {cause.number}: {cause.message}" if cause else ""
        return self.abandon("error", what + detail, now)


def _first(trials: dict[int, TrialState]) -> TrialState | None:
    """The next in line. A trial that lost its attempt joined the end, and goes first."""
    last = next(reversed(trials.values()), None)
    return last if last and last.attempts else next(iter(trials.values()), None)


def _tally(trials: list[TrialState]) -> str:
    statuses = sorted(trial.status for trial in trials)
    counts = (f"{len(list(group))} {status}" for status, group in itertools.groupby(statuses))
    return ", ".join(counts) or "no trials"
