"""Every decision about a step's trials. A decision takes effect only by recording an event."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Sequence

from dasktrain.core import planning
from dasktrain.core.opening import opening
from dasktrain.core.search.costs import due_measurement
from dasktrain.core.search.pausing import PausingSearcher
from dasktrain.core.search.searching import Searcher
from dasktrain.core.slots import Lease, ResourceRequest, Slot
from dasktrain.core.state import events
from dasktrain.core.state.checkpoint import Checkpoint, event_for
from dasktrain.core.state.events import Metrics, Status
from dasktrain.core.state.run_state import RunState, best_of
from dasktrain.core.state.subtrials import CompositeTrialState
from dasktrain.core.state.trial_state import Purpose, TrialState
from dasktrain.core.steps import fusing
from dasktrain.core.steps.diagnostics import early_failure, step_failure, summary, unused_seeds
from dasktrain.core.steps.endings import ending, ending_after_loss
from dasktrain.core.steps.lanes import Lanes
from dasktrain.core.steps.retention import Retention
from dasktrain.protocol.attempt_types import Progress
from dasktrain.protocol.node_messages import Offer, per_gpu
from dasktrain.search.algorithms import Resolve
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.node_traits import bytes_in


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
        self.lanes = Lanes(self.plan, self.state)
        self._searcher: Searcher | None = None

        parents = planning.parents_of(run, self.plan)
        emit(opening(run, self.plan, parents, now))
        if self.plan.step.type == "search":
            self._searcher = self._new_searcher()
        else:
            planned_already = {trial.plan.identity for trial in self.state.trials.values()}
            for child in planning.children(run, self.plan, parents):
                if child.identity not in planned_already:
                    emit(dataclasses.replace(child, number=self.state.next_number))
        for trial in list(self.state.waiting.values()):
            if trial.pruned_by:
                self._emit(ending(self.plan, trial, now, "pruned"))
        self._retention = Retention(run, self.state, emit)
        trainings = (each for trial in self.state.trials.values() for each in trial.trainings)
        self._short_of_memory = [each for each in trainings if each.least_gpus]
        for trial in list(self.state.in_progress.values()):
            self._aggregate(trial, now)
        for trial in self.state.unfinished():
            if run.changes_since(trial):
                self.restart(trial, "its code or data changed")
        for trial in list(self.state.waiting.values()):
            if trial.is_saved_at_its_rung:
                self.pause(trial, now)
        self._promote_due(now)

    @property
    def plan(self) -> StepPlan:
        """The step's current plan, which `dasktrain set` may change while the step runs."""
        return self._run.inputs.plans[self.state.name]

    def _new_searcher(self) -> Searcher:
        """The step's searcher. A reproducible one stays a `PausingSearcher` after `end_pausing`."""
        pauses = self.plan.rungs.pause and not self._run.inputs.stored.smoke
        if self.state.pausing_has_ended and not self.plan.step.reproducible:
            pauses = False
        return (PausingSearcher if pauses else Searcher)(self._run, self.plan, self._resolve)

    @property
    def judges_reports(self) -> bool:
        """Whether a trial has to wait for the pruner's decision after each report."""
        return self._searcher is not None and self._searcher.judges_reports

    @property
    def asks_at_rungs(self) -> bool:
        """Whether a trial that reaches its rung has to wait for `at_rung`."""
        return self._searcher is not None and self._searcher.asks_at_rungs

    # Handing out trials

    @property
    def request(self) -> ResourceRequest | None:
        """The resources of each trial; `None` until `settle_gpus` has resolved `gpus: auto`."""
        return None if self.state.gpus is None else request_for(self.plan, self.state.gpus)

    @property
    def least_request(self) -> ResourceRequest:
        """`request`, or what a node needs in any case while `gpus: auto` is unresolved."""
        return request_for(self.plan, self.state.gpus or 0)

    def larger_requests(self) -> dict[TrialState, ResourceRequest]:
        """A larger resource request for each trial that ran out of memory on its share of a GPU."""
        if not (self._short_of_memory and (request := self.request) and request.gpus):
            return {}
        self._short_of_memory = [trial for trial in self._short_of_memory if not trial.has_ended]
        return {
            trial: dataclasses.replace(request, gpus=trial.least_gpus)
            for trial in self._short_of_memory
            if trial.least_gpus > request.gpus and trial.status != "paused"
        }

    def settle_gpus(self, offers: Sequence[Offer]) -> None:
        gpus = gpus_for(self.plan, self.state.gpus, offers)
        if gpus is not None and gpus != self.state.gpus:
            self._emit(events.GpusSettled(gpus=gpus))

    def sizing_warning(self) -> str | None:
        """A warning for the user, if the step's groups of trials will be mostly empty."""
        return fusing.sizing_warning(self.plan, self.state)

    def note_displaced(self, now: float) -> None:
        """Stop the `time_budget` clock while the step waits for resources that other steps hold."""
        if self.state.last_time is not None:
            self._emit(events.StepDisplaced(time=now))

    def demand(self, now: float) -> int | None:
        """How many slots the step could use at once, from now on; `None` for any number."""
        plan, size = self.plan, self.plan.max_group_size
        step, parts = plan.step, len(plan.parts) or 1
        more = self._searcher.remaining(now) if self._searcher else 0
        limits = [
            step.concurrency and math.ceil(step.concurrency / size),
            step.reproducible and math.ceil(step.reproducible * parts / size),
        ]
        if more is not None and size > 1:
            limits.append(fusing.slots_in_demand(plan, self.state, more * parts))
        elif more is not None:
            limits.append(self.lanes.width() + more * parts)
        return min((limit for limit in limits if limit is not None), default=None)

    def next_trial(self, slot: Slot | None, now: float) -> TrialState | None:
        """The trial that `slot` should run next, or add to its group, if one may start."""
        spare = (self.plan.step.concurrency or math.inf) - len(self.state.running)
        if spare <= 0 or early_failure(self.state):
            return None
        if slot and slot.gang.lease and self.plan.max_group_size > 1:
            return self._next_for_group(slot.gang.lease, now)
        larger = {t: need for t, need in self.larger_requests().items() if t.status == "unstarted"}
        if slot and slot.gang.request != self.request:
            return next((t for t, request in larger.items() if request == slot.gang.request), None)
        if spare <= len(larger):
            return None
        if self._searcher is None:
            return self.lanes.next_trial(slot.name if slot else None, larger)
        if trial := self._first_waiting(self._searcher, larger, now):
            return trial
        self._propose(self._searcher, now)
        return self._first_waiting(self._searcher, larger, now)

    def _next_for_group(self, lease: Lease, now: float) -> TrialState | None:
        plan, searcher, waiting = self.plan, self._searcher, self.state.waiting
        while lease.running and fusing.has_capacity(plan, lease):
            for trial in fusing.compatible_with(plan, lease, waiting.values()):
                if not searcher or searcher.may_start(trial, now):
                    return trial
            before = len(waiting)
            if searcher and fusing.may_propose(plan, lease, self.state):
                self._propose(searcher, now)
            if len(waiting) == before:
                break
        return None

    def _propose(self, searcher: Searcher, now: float) -> None:
        if planned := searcher.propose(now):
            self._emit(planned)
            searcher.note_planned(self.state.trials[planned.number])
        self._promote_due(now, has_slot=True)

    def _first_waiting(
        self, searcher: Searcher, passed: Container[TrialState], now: float
    ) -> TrialState | None:
        waiting = sorted(self.state.waiting.items())
        if searcher.asks_at_rungs:  # a trial that went on ahead of lower ones keeps its turn
            waiting.sort(key=lambda item: item[1].is_at_last_pause or not item[1].attempts)
        trials = (trial for _, trial in waiting if trial not in passed)
        return next((trial for trial in trials if searcher.may_start(trial, now)), None)

    def _promote_due(self, now: float, *, has_slot: bool = False) -> None:
        """Record the promotions and prunings that are due after a trial is planned or stops."""
        for event in (
            self._searcher.promotion_events(now, has_slot=has_slot) if self._searcher else ()
        ):
            if isinstance(event, events.TrialEnded):
                self._end_alone(self.state.trials[event.number], event)
            else:
                self._emit(event)

    def fingerprint(self, trial: TrialState) -> str:
        return planning.fingerprint(self._run, self.plan, trial)

    def start(self, trial: TrialState, slot: Slot, now: float) -> None:
        fingerprint = self.fingerprint(trial)
        if trial.fingerprint not in (None, fingerprint) and (trial.checkpoint or trial.curve):
            self.restart(trial, "its code or data changed")
            fingerprint = self.fingerprint(trial)  # from the start, it gets any assumed hps
        if self.state.pausing_has_ended and trial.is_at_last_pause and trial.checkpoint:
            self.restart(trial, "its code does not resume faithfully")
        if self.state.pausing_has_ended and self.judges_reports and trial.until:
            self._emit(events.TurnGiven(number=trial.number, until=None))
        self.lanes.note_start(trial, slot.name)
        others = slot.gang.slots[1:]
        self._emit(
            events.AttemptStarted(
                **trial.ids,
                time=now,
                host=slot.node.offer.host,
                devices=list(slot.gpu_ids),
                slot=slot.name,
                other_slots=[(s.node.offer.host, list(s.gpu_ids), s.name) for s in others],
                snapshot=self._run.inputs.stored.snapshot,
                fingerprint=fingerprint,
            )
        )

    def restart(self, trial: TrialState, why: str) -> None:
        """Make a trial that is not running discard its checkpoint, and run from epoch 0.

        If the code or data has changed since any subtrial ran, all the subtrials restart.
        """
        is_outdated = bool(self._run.changes_since(trial.composite or trial))
        part = None if is_outdated else trial.part
        self._emit(
            events.TrialReset(number=trial.number, part=part, message=why, outdated=is_outdated)
        )

    # Recording what attempts do

    def report(
        self,
        trial: TrialState,
        epoch: int,
        metrics: Metrics,
        last: bool,
        now: float,
        delay: float = 0,
    ) -> None:
        value = metrics.get(next(iter(self.plan.objectives), ""))
        if trial.curve and epoch <= trial.reached:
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
                **trial.ids,
                time=now,
                epoch=epoch,
                metrics=metrics,
                value=value,
                pruned_by=rule,
                delay=delay,
            )
        )

    def progress(self, trial: TrialState, progress: Progress, now: float) -> None:
        self._emit(events.Progressed(**trial.ids, time=now, **vars(progress)))

    def would_prune(self, trial: TrialState, curve: dict[int, float]) -> bool:
        """Whether the pruner would stop `trial` somewhere along this curve."""
        return self._searcher is not None and self._searcher.prunes_along(trial, curve)

    def checkpoint(self, trial: TrialState, checkpoint: Checkpoint) -> None:
        self._emit(event_for(trial.number, trial.checkpoint, checkpoint, trial.part))

    def at_rung(self, trial: TrialState, now: float) -> None:
        """Promote or prune a trial that has reported at its rung. If neither, it is to pause."""
        if self._searcher and trial.until and trial.until <= trial.reached and not trial.pruned_by:
            self._measure_costs()
            if event := self._searcher.at_rung(trial, now):
                self._emit(event)
                self._promote_due(now)

    def _measure_costs(self) -> None:
        is_timed = self._searcher and self._searcher.measures_costs
        if is_timed and (costs := due_measurement(self.state)):
            self._emit(costs)

    def pause(self, trial: TrialState, now: float) -> None:
        """Record that the trial has stopped at its rung."""
        self._emit(events.TrialPaused(**trial.ids, time=now))
        self._measure_costs()
        self._aggregate(trial.composite, now)
        self._promote_due(now)

    def end_pausing(self, why: str, now: float) -> None:
        """Disable `pause` and continue as plain ASHA. Promoted trials restart from epoch 0."""
        if not self.state.pausing_has_ended:
            self._emit(events.PausingEnded(message=why))
            self._searcher = self._searcher and self._new_searcher()
            self._promote_due(now)

    def lose(
        self,
        trial: TrialState,
        loss: events.Loss,
        message: str,
        now: float,
        gpus: float | None = None,
        group_limit: int | None = None,
    ) -> None:
        """Record a lost attempt. The trial gets another, unless it is pruned or out of retries.

        `gpus` and `group_limit` are limits for its later attempts, as in `AttemptLost`.
        """
        if trial.is_saved_at_its_rung and not trial.pruned_by:
            self.pause(trial, now)
        elif event := ending_after_loss(self.plan, trial, loss, message, now):
            self.end(trial, event)
        else:
            self._emit(
                events.AttemptLost(
                    **trial.ids,
                    time=now,
                    loss=loss,
                    message=message,
                    gpus=gpus,
                    group_limit=group_limit,
                )
            )

    def enlarge(self, trial: TrialState, had: float, now: float) -> None:
        """Retry a trial with a larger share of a GPU, after it ran out of memory on share `had`."""
        gpus = 1 / (per_gpu(had) // 2 or 1)
        more = "a whole GPU" if gpus == 1 else f"{gpus:.2g}"
        message = f"it ran out of memory with {had:.2g} of a GPU, and now gets {more}"
        self.lose(trial, "blameless", message, now, gpus)
        if trial not in self._short_of_memory:
            self._short_of_memory.append(trial)

    def end(self, trial: TrialState, event: events.TrialEnded | events.TrialReused) -> None:
        self._end_alone(trial, event)
        if len(trial.history) > 1:
            self._measure_costs()
        self._aggregate(trial.composite, event.time)
        self._promote_due(event.time)

    def _end_alone(self, trial: TrialState, event: events.TrialEnded | events.TrialReused) -> None:
        self._emit(event)
        if trial.composite is None:
            if self._searcher:
                self._searcher.note_end(trial)
            self._retention.note_end(trial)

    def _aggregate(self, trial: TrialState | None, now: float) -> None:
        """Pause or end a composite trial once all its subtrials have, or as soon as one fails."""
        if isinstance(trial, CompositeTrialState) and (event := trial.next_event(now)):
            if not isinstance(event, events.TrialEnded):
                self._emit(event)
            elif event.status == "finished" and (problem := unused_seeds(self.plan, trial.parts)):
                self._end_alone(trial, ending(self.plan, trial, now, "error", problem, {}))
            else:
                self._end_alone(trial, event)

    # The end of the step

    def conclude(self, now: float) -> events.StepEnded | None:
        """Stop the trials that a budget or a target has made needless.

        Once the step is over, returns its `StepEnded` for the caller to record.
        """
        if failure := early_failure(self.state):
            return self.abandon("error", failure, now)
        reason = self._searcher.reason_to_stop(now) if self._searcher else None
        for trial in self.state.unfinished() if reason else ():
            if trial.purpose is Purpose.FIRST_RUN or trial.status == "paused":
                status: Status = "pruned" if trial.pruned_by else "stopped"
                self._end_alone(trial, ending(self.plan, trial, now, status, reason))
        self._promote_due(now)  # the time may be up, or `set` may have changed `trials`
        return self._step_ending(now) if self.demand(now) == 0 else None

    def _step_ending(self, now: float) -> events.StepEnded | None:
        """The `StepEnded` once no trial is left; `None` if a kept trial must retrain first."""
        trials, searcher = list(self.state.trials.values()), self._searcher
        kept = best_of(self.plan, trials)
        tolerates = searcher is not None and not self._run.inputs.stored.smoke
        if failure := step_failure(trials, kept, tolerates or self.plan.step.allow_failures):
            return self.abandon("error", failure, now)
        if lacking := [trial for trial in kept if trial.weights_dropped]:
            why = "it is kept now, and its weights had been removed, so it trains again"
            for trial in lacking:
                self.restart(trial, why)
            return None
        numbers = [trial.number for trial in kept]
        self._retention.drop_all_but(numbers)
        note = searcher.why_it_ended(now) if searcher else unused_seeds(self.plan, trials)
        message = summary(self.plan, trials, kept, note)
        return events.StepEnded(time=now, status="finished", message=message, kept=numbers)

    def abandon(self, status: Status, message: str, now: float) -> events.StepEnded:
        """Record the running attempts as lost, and return a `StepEnded` that keeps no trials."""
        for trial in list(self.state.running.values()):
            self.lose(trial, "blameless", "the run stopped", now)
        return events.StepEnded(time=now, status=status, message=message, kept=[])


def request_for(plan: StepPlan, gpus: float) -> ResourceRequest:
    resources = plan.step.resources
    memory = bytes_in(resources.gpu_memory) if gpus else 0
    return ResourceRequest(resources.cpus, gpus, resources.nodes, memory, tuple(resources.labels))


def gpus_for(plan: StepPlan, settled: float | None, offers: Sequence[Offer]) -> float | None:
    """The GPUs for each trial. `auto` is resolved once, by the first nodes with the labels."""
    asked = plan.step.resources.gpus
    if asked != "auto":
        return asked
    if plan.step.resources.gpu_memory:
        return 1
    offers = list(filter(request_for(plan, 0).suits, offers))
    if settled is not None or not offers:
        return settled
    return 1 if any(offer.gpu_ids for offer in offers) else 0
