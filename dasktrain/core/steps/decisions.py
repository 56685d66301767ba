"""Every decision about a step's trials. A decision takes effect only by recording an event."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Container, Sequence

from dasktrain.core import planning
from dasktrain.core.search.pausing import PausingSearcher
from dasktrain.core.search.searching import Searcher
from dasktrain.core.slots import Lease, ResourceRequest, Slot
from dasktrain.core.state import events
from dasktrain.core.state.checkpoint import Checkpoint, event_for
from dasktrain.core.state.events import Metrics, Status
from dasktrain.core.state.run_state import RunState, best_of, entry_of
from dasktrain.core.state.subtrials import CompositeTrialState
from dasktrain.core.state.trial_state import Purpose, TrialState, WeightsFate
from dasktrain.core.steps import fusing
from dasktrain.core.steps.lanes import Lanes
from dasktrain.core.steps.repeats import unused_seeds
from dasktrain.core.steps.retention import Retention
from dasktrain.core.steps.scoring import performance_of
from dasktrain.protocol.wire import Offer, Outcome, Progress, per_gpu
from dasktrain.search.algorithms import Resolve
from dasktrain.spec.planning.plan import StepPlan

FIRST_FAILURES = 5
"""A step is given up if this many of its first trials have all failed."""
MAX_LOST_NODES = 10
"""A trial fails once it has lost this many nodes with no new checkpoint: it may be their killer."""


class StepDecisions:
    """Decides which trials a step runs, how each ends, and when the step is over.

    Constructing one records `StepOpened`. A master can die between two events that belong
    together, so the constructor also records whatever the state shows to be missing.
    """

    def __init__(
        self, run: RunState, name: str, emit: events.Emit, resolve: Resolve, now: float
    ) -> None:
        self.state = run.steps[name]
        self._run = run
        self._emit, self._resolve = emit, resolve
        self._lanes = Lanes(self.plan, self.state)
        self._searcher: Searcher | None = None

        parents = planning.parents_of(run, self.plan)
        emit(planning.opening(run, self.plan, parents, now))
        if self.plan.step.type == "search":
            self._searcher = self._new_searcher()
        else:
            planned_already = {trial.plan.identity for trial in self.state.trials.values()}
            for child in planning.children(run, self.plan, parents):
                if child.identity not in planned_already:
                    emit(dataclasses.replace(child, number=self.state.next_number))
        for trial in list(self.state.waiting.values()):
            if trial.pruned_by:
                self._emit(self._ending(trial, now, "pruned"))
        self._retention = Retention(run, self.state, emit)
        self._short_of_memory = [
            each
            for trial in self.state.trials.values()
            for each in trial.trainings
            if each.least_gpus
        ]
        for trial in list(self.state.under_way.values()):
            self._sum_up(trial, now)
        for trial in [*self.state.under_way.values(), *self.state.paused.values()]:
            if run.changes_since(trial):
                self.start_over(trial, "its code or data changed")
        for trial in list(self.state.waiting.values()):
            if trial.is_saved_at_its_rung:
                self.pause(trial, now)
        self._give_turns(now)

    @property
    def plan(self) -> StepPlan:
        """The step's current plan, which `dasktrain set` may change while the step runs."""
        return self._run.inputs.plans[self.state.name]

    def _new_searcher(self) -> Searcher:
        """The searcher for the step. A reproducible search keeps its schedule after
        `end_pausing`."""
        pauses = self.plan.rungs.pause and not self._run.inputs.stored.smoke
        if self.state.pausing_has_ended and not self.plan.step.reproducible:
            pauses = False
        return (PausingSearcher if pauses else Searcher)(self._run, self.plan, self._resolve)

    @property
    def judges_reports(self) -> bool:
        """Whether a trial has to wait for the pruner's decision after each report."""
        return self._searcher is not None and self._searcher.judges_reports

    # Handing out trials

    @property
    def shape(self) -> ResourceRequest | None:
        """The resources of each trial; `None` until `settle_gpus` has resolved `gpus: auto`."""
        gpus, resources = self.state.gpus, self.plan.step.resources
        return None if gpus is None else ResourceRequest(resources.cpus, gpus, resources.nodes)

    def larger_shapes(self) -> dict[TrialState, ResourceRequest]:
        """The unfinished trials that need more of a GPU than `request`, each with its own
        request."""
        if not (self._short_of_memory and (shape := self.shape) and shape.gpus):
            return {}
        self._short_of_memory = [trial for trial in self._short_of_memory if not trial.has_ended]
        return {
            trial: dataclasses.replace(shape, gpus=trial.least_gpus)
            for trial in self._short_of_memory
            if trial.least_gpus > shape.gpus and trial.status != "paused"
        }

    def settle_gpus(self, offers: Sequence[Offer]) -> None:
        gpus = gpus_for(self.plan, self.state.gpus, offers)
        if gpus is not None and gpus != self.state.gpus:
            self._emit(events.GpusSettled(gpus=gpus))

    def note_displaced(self, now: float) -> None:
        """Stop the `time_budget` clock while the step waits for resources that other steps hold."""
        if self.state.last_time is not None:
            self._emit(events.StepDisplaced(time=now))

    def demand(self, now: float) -> int | None:
        """How many slots the step could use at once, from now on; `None` for any number."""
        plan, places = self.plan, self.plan.max_group_size
        step, parts = plan.step, len(plan.parts) or 1
        more = self._searcher.remaining(now) if self._searcher else 0
        limits = [
            step.concurrency and math.ceil(step.concurrency / places),
            step.reproducible and math.ceil(step.reproducible * parts / places),
        ]
        if more is not None and places > 1:
            limits.append(fusing.slots_in_demand(plan, self.state, more * parts))
        elif more is not None:
            limits.append(self._lanes.width() + more * parts)
        return min((limit for limit in limits if limit is not None), default=None)

    def next_trial(self, slot: Slot | None, now: float) -> TrialState | None:
        """The trial that `slot` should run next, or add to its group, if one may start."""
        room = (self.plan.step.concurrency or math.inf) - len(self.state.running)
        if room <= 0 or self._first_trials_failed():
            return None
        if slot and slot.gang.lease and self.plan.max_group_size > 1:
            return self._next_neighbour(slot.gang.lease, now)
        larger = {t: shape for t, shape in self.larger_shapes().items() if t.status == "unstarted"}
        if slot and slot.gang.shape != self.shape:
            return next((t for t, shape in larger.items() if shape == slot.gang.shape), None)
        if room <= len(larger):
            return None
        if self._searcher is None:
            return self._lanes.next_trial(slot.name if slot else None, larger)
        if trial := self._first_waiting(self._searcher, larger, now):
            return trial
        self._go_on_searching(self._searcher, now)
        return self._first_waiting(self._searcher, larger, now)

    def _next_neighbour(self, lease: Lease, now: float) -> TrialState | None:
        plan, searcher, waiting = self.plan, self._searcher, self.state.waiting
        while lease.running and fusing.has_room(plan, lease):
            for trial in fusing.neighbours_for(plan, lease, waiting.values()):
                if not searcher or searcher.may_start(trial, now):
                    return trial
            before = len(waiting)
            if searcher and fusing.may_propose(plan, lease, self.state):
                self._go_on_searching(searcher, now)
            if len(waiting) == before:
                break
        return None

    def _go_on_searching(self, searcher: Searcher, now: float) -> None:
        if planned := searcher.propose(now):
            self._emit(planned)
            searcher.note_planned(self.state.trials[planned.number])
        self._give_turns(now)

    def _first_waiting(
        self, searcher: Searcher, passed: Container[TrialState], now: float
    ) -> TrialState | None:
        waiting = (trial for _, trial in sorted(self.state.waiting.items()) if trial not in passed)
        return next((trial for trial in waiting if searcher.may_start(trial, now)), None)

    def _give_turns(self, now: float) -> None:
        """Record the promotions and prunings that are due after a trial is planned or stops."""
        for event in self._searcher.turn_events(now) if self._searcher else ():
            if isinstance(event, events.TrialEnded):
                self._end_alone(self.state.trials[event.number], event)
            else:
                self._emit(event)

    def note_closed(self, slot: str) -> None:
        self._lanes.note_closed(slot)

    def fingerprint(self, trial: TrialState) -> str:
        return planning.fingerprint(self._run, self.plan, trial)

    def start(self, trial: TrialState, slot: Slot, now: float) -> None:
        fingerprint = self.fingerprint(trial)
        if trial.fingerprint not in (None, fingerprint) and (trial.checkpoint or trial.curve):
            self.start_over(trial, "its code or data changed")
        if self.state.pausing_has_ended and trial.is_as_paused and trial.checkpoint:
            self.start_over(trial, "its script does not resume faithfully")
        if self.state.pausing_has_ended and self.judges_reports and trial.until:
            self._emit(events.TurnGiven(number=trial.number, until=None))
        self._lanes.note_start(trial, slot.name)
        self._emit(
            events.AttemptStarted(
                number=trial.number,
                part=trial.part,
                time=now,
                host=slot.node.offer.host,
                devices=list(slot.gpu_ids),
                slot=slot.name,
                other_slots=[
                    (s.node.offer.host, list(s.gpu_ids), s.name) for s in slot.gang.slots[1:]
                ],
                snapshot=self._run.inputs.stored.snapshot,
                fingerprint=fingerprint,
            )
        )

    def start_over(self, trial: TrialState, why: str) -> None:
        """Make a trial that is not running discard its checkpoint, and run from epoch 0.

        If the code or data has changed since any subtrial ran, all the subtrials restart.
        """
        is_outdated = bool(self._run.changes_since(trial.whole or trial))
        part = None if is_outdated else trial.part
        self._emit(
            events.TrialReset(number=trial.number, part=part, message=why, outdated=is_outdated)
        )

    # Recording what attempts do

    def report(
        self, trial: TrialState, epoch: int, metrics: Metrics, last: bool, now: float
    ) -> None:
        value = metrics.get(next(iter(self.plan.objectives), ""))
        if trial.curve and epoch <= next(reversed(trial.curve)):
            value = None  # the pruner has seen this epoch, from this attempt or a lost one
        pruned = (
            value is not None
            and self._searcher is not None
            and self._searcher.judges_reports
            and not (last or trial.retraining or trial.pruned_by)
            and self._searcher.prunes_at(trial, epoch, value)
        )
        rule = planning.pruning_rule(self.plan) if pruned else None
        self._emit(
            events.Reported(
                number=trial.number,
                part=trial.part,
                time=now,
                epoch=epoch,
                metrics=metrics,
                value=value,
                pruned_by=rule,
            )
        )

    def progress(self, trial: TrialState, progress: Progress, now: float) -> None:
        self._emit(
            events.Progressed(number=trial.number, part=trial.part, time=now, **vars(progress))
        )

    def would_prune(self, trial: TrialState, curve: dict[int, float]) -> bool:
        """Whether the pruner would stop `trial` somewhere along this curve."""
        return self._searcher is not None and self._searcher.prunes_along(trial, curve)

    def checkpoint(self, trial: TrialState, checkpoint: Checkpoint) -> None:
        self._emit(event_for(trial.number, trial.checkpoint, checkpoint, trial.part))

    def pause(self, trial: TrialState, now: float) -> None:
        """Record that the trial has stopped at its rung."""
        self._emit(events.TrialPaused(number=trial.number, part=trial.part, time=now))
        self._sum_up(trial.whole, now)
        self._give_turns(now)

    def end_pausing(self, why: str, now: float) -> None:
        """Continue as plain ASHA. Paused trials that pass their rungs restart from epoch 0."""
        if self._searcher and self.plan.step.pruner and not self.state.pausing_has_ended:
            self._emit(events.PausingEnded(message=why))
            self._searcher = self._new_searcher()
            self._give_turns(now)

    def is_out_of_retries(self, trial: TrialState) -> bool:
        return trial.deaths >= self.plan.step.retries

    def has_timed_out(self, trial: TrialState, now: float) -> bool:
        return now - trial.attempts[-1].start >= (self.plan.step.timeout or math.inf)

    def may_have_failed_by_resuming(self, trial: TrialState, now: float) -> bool:
        """Whether an error may come of a pause after the last epoch, so that a restart helps."""
        return trial.may_have_been_complete and not self.has_timed_out(trial, now)

    def ending_of(self, trial: TrialState, outcome: Outcome, now: float) -> events.TrialEnded:
        """The event that ends a trial whose work has returned or raised. Pass it to `end`."""
        metrics = performance_of(self.plan, trial, outcome)
        missing = [metric for metric in self.plan.objectives if metric not in metrics]
        if trial.pruned_by:
            ending = self._ending(trial, now, "pruned")
        elif outcome.error is not None:
            ending = self._ending(trial, now, "error", outcome.error)
        elif missing:
            seen = ", ".join(sorted(metrics)) or "none (return them, or use trial.report)"
            detail = outcome.where_it_looked or f"the metrics seen are: {seen}"
            problem = f'the objective "{missing[0]}" is missing; {detail}'
            ending = self._ending(trial, now, "error", problem, metrics)
            ending = dataclasses.replace(ending, lacks_objective=True)
        else:
            not_finite = [m for m in self.plan.objectives if not math.isfinite(metrics[m])]
            note = (
                f"{not_finite[0]} is {metrics[not_finite[0]]}, so it cannot be kept"
                if not_finite
                else None
            )
            ending = self._ending(trial, now, "finished", note, metrics)
        # Under `allow_failures` the last files are the trial's result, and so take its folder.
        is_final = ending.lacks_objective or self.plan.step.allow_failures
        if ending.status == "error" and not is_final and trial.checkpoint and not trial.retraining:
            return dataclasses.replace(ending, beside_checkpoint=True)
        return dataclasses.replace(
            ending,
            weights=outcome.weights,
            seeds_itself=outcome.seeds_itself,
            scored_epoch=outcome.scored_epoch,
        )

    def lose(
        self,
        trial: TrialState,
        loss: events.Loss,
        message: str,
        now: float,
        gpus: float | None = None,
        group_limit: int | None = None,
    ) -> None:
        """An attempt broke off. The trial gets another, unless it is pruned or out of tries.

        `gpus` and `group_limit` are those of `AttemptLost`.
        """
        if trial.pruned_by:
            self.end(trial, self._ending(trial, now, "pruned"))
        elif trial.is_saved_at_its_rung:
            self.pause(trial, now)
        elif loss == "process" and self.is_out_of_retries(trial):
            tries = f" (tried {trial.deaths + 1} times)" if trial.deaths else ""
            self.end(trial, self._ending(trial, now, "error", message + tries))
        elif loss == "node" and trial.lost_nodes + 1 >= MAX_LOST_NODES:
            problem = (
                f"lost {MAX_LOST_NODES} nodes in a row with no new checkpoint; last: {message}"
            )
            self.end(trial, self._ending(trial, now, "error", problem))
        else:
            self._emit(
                events.AttemptLost(
                    number=trial.number,
                    part=trial.part,
                    time=now,
                    loss=loss,
                    message=message,
                    gpus=gpus,
                    group_limit=group_limit,
                )
            )

    def enlarge(self, trial: TrialState, had: float, now: float) -> None:
        """Retry a trial with a larger share of a GPU, after it ran out of memory with `had`."""
        gpus = 1 / (per_gpu(had) // 2 or 1)
        more = "a whole GPU" if gpus == 1 else f"{gpus:.2g}"
        message = f"it ran out of memory with {had:.2g} of a GPU, and now gets {more}"
        self.lose(trial, "blameless", message, now, gpus)
        if trial not in self._short_of_memory:
            self._short_of_memory.append(trial)

    def end(self, trial: TrialState, ending: events.TrialEnded | events.TrialReused) -> None:
        self._end_alone(trial, ending)
        self._sum_up(trial.whole, ending.time)
        self._give_turns(ending.time)

    def _end_alone(self, trial: TrialState, ending: events.TrialEnded | events.TrialReused) -> None:
        self._emit(ending)
        if trial.whole is None:
            if self._searcher:
                self._searcher.note_end(trial)
            self._retention.note_end(trial)

    def _sum_up(self, trial: TrialState | None, now: float) -> None:
        """Pause or end a trial whose subtrials have all done so, or one of which has failed."""
        if isinstance(trial, CompositeTrialState) and (event := trial.next_event(now)):
            if not isinstance(event, events.TrialEnded):
                self._emit(event)
            elif event.status == "finished" and (problem := unused_seeds(self.plan, trial.parts)):
                self._end_alone(trial, self._ending(trial, now, "error", problem, {}))
            else:
                self._end_alone(trial, event)

    def _ending(
        self,
        trial: TrialState,
        now: float,
        status: Status,
        message: str | None = None,
        performance: Metrics | None = None,
    ) -> events.TrialEnded:
        if performance is None:
            performance = performance_of(self.plan, trial, Outcome())
        return events.TrialEnded(
            number=trial.number,
            part=trial.part,
            time=now,
            status=status,
            performance=performance,
            message=message,
        )

    # The end of the step

    def conclude(self, now: float) -> events.StepEnded | None:
        """Stop the trials that a budget or a target has made needless.

        Once the step is over, returns its `StepEnded` for the caller to record.
        """
        if self._first_trials_failed():
            first = next(iter(self.state.trials.values()))
            return self._failure(f"its first {FIRST_FAILURES} trials all failed", first, now)
        reason = self._searcher.reason_to_stop(now) if self._searcher else None
        for trial in (
            [*self.state.under_way.values(), *self.state.paused.values()] if reason else ()
        ):
            if trial.purpose is Purpose.FIRST_RUN or trial.status == "paused":
                status: Status = "pruned" if trial.pruned_by else "stopped"
                self._end_alone(trial, self._ending(trial, now, status, reason))
        self._give_turns(now)  # the time may be up, or `set` may have changed `trials`
        return self._step_ending(now) if self.demand(now) == 0 else None

    def _step_ending(self, now: float) -> events.StepEnded | None:
        """The end of a step with no trial left to run; `None` if a kept trial must retrain
        first."""
        trials = list(self.state.trials.values())
        kept = best_of(self.plan, trials)
        failed = [trial for trial in trials if trial.status == "error"]
        failure_note = f"{len(failed)} of {len(trials)} trials failed" if failed else None
        if not kept:
            cause = failed[0] if failed else next((t for t in trials if t.message), None)
            return self._failure(f"it has nothing to keep ({_tally(trials)})", cause, now)
        tolerates_failures = self._searcher is not None and not self._run.inputs.stored.smoke
        if failure_note and not (tolerates_failures or self.plan.step.allow_failures):
            return self._failure(failure_note, failed[0], now)
        lacking = [trial for trial in kept if trial.weights_dropped]
        for stuck in (t for t in lacking if t.weights_fate is WeightsFate.UNRECOVERED):
            return self._failure("a kept trial could not be trained again", stuck, now)
        for trial in lacking:
            why = "it is kept now, and its weights had been removed, so it trains again"
            self.start_over(trial, why)
        if lacking:
            return None
        numbers = [trial.number for trial in kept]
        self._retention.drop_all_but(numbers)
        not_finite = sum(t.status == "finished" and not entry_of(self.plan, t) for t in trials)
        stopped = sum(trial.was_stopped_by_request for trial in trials)
        pruned, keep = sum(trial.status == "pruned" for trial in trials), self.plan.step.keep
        is_short = pruned and isinstance(keep, int) and len(kept) < keep
        notes = (
            self._searcher.why_it_ended(now) if self._searcher else unused_seeds(self.plan, trials),
            is_short and f"it keeps {len(kept)}, not {keep}, as the pruner stopped {pruned}",
            failure_note,
            stopped and f"{stopped} of {len(trials)} trials were stopped by `dasktrain stop`",
            not_finite
            and f"{not_finite} of {len(trials)} cannot be kept, as an objective is not finite",
        )
        message = "; ".join(note for note in notes if note) or None
        return events.StepEnded(time=now, status="finished", message=message, kept=numbers)

    def abandon(self, status: Status, message: str, now: float) -> events.StepEnded:
        """Take back the running trials, and return the event that ends the step unfinished."""
        for trial in list(self.state.running.values()):
            self.lose(trial, "blameless", "the run stopped", now)
        return events.StepEnded(time=now, status=status, message=message, kept=[])

    def _first_trials_failed(self) -> bool:
        first = list(itertools.islice(self.state.trials.values(), FIRST_FAILURES))
        return len(first) == FIRST_FAILURES and all(trial.status == "error" for trial in first)

    def _failure(self, what: str, cause: TrialState | None, now: float) -> events.StepEnded:
        detail = f". Trial {cause.number}: {cause.message}" if cause else ""
        return self.abandon("error", what + detail, now)


def stop_by_request(trial: TrialState, now: float) -> events.TrialEnded:
    """The event that ends one trial for `dasktrain stop`."""
    return events.TrialEnded(
        number=trial.number,
        time=now,
        status="stopped",
        performance=trial.last_metrics,
        message="stopped by `dasktrain stop`",
        by_request=True,
    )


def gpus_for(plan: StepPlan, settled: float | None, offers: Sequence[Offer]) -> float | None:
    """The GPUs for each trial. `auto` is resolved once, by the first nodes that the step sees."""
    asked = plan.step.resources.gpus
    if asked != "auto":
        return asked
    if settled is not None or not offers:
        return settled
    return 1 if any(offer.gpu_ids for offer in offers) else 0


def _tally(trials: list[TrialState]) -> str:
    statuses = sorted(trial.status for trial in trials)
    counts = (f"{len(list(group))} {status}" for status, group in itertools.groupby(statuses))
    return ", ".join(counts) or "no trials"
