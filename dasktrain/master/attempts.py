"""Answering the slots' calls: a claim begins an attempt, and updates report its progress."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

from dasktrain.core.schedule import faults, outcomes
from dasktrain.core.slots import Lease, Slot, SlotState
from dasktrain.core.state import events
from dasktrain.core.state.checkpoint import Checkpoint
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps.endings import ending_of
from dasktrain.core.steps.fusing import active_trials
from dasktrain.disk import sha256_within
from dasktrain.errors import RunFailed
from dasktrain.master.assignments import DamagedCheckpoint
from dasktrain.master.provenance import take_libraries
from dasktrain.master.silences import Silences
from dasktrain.master.steps import StepRun, Steps
from dasktrain.protocol.attempt_types import Assignment, Outcome
from dasktrain.protocol.node_messages import Call
from dasktrain.protocol.slot_messages import (
    AwaitHalt,
    Begin,
    Claim,
    Decision,
    FileEdited,
    Gather,
    GiveUp,
    GpusFailed,
    Halt,
    Imported,
    Lineup,
    Round,
    Silence,
    Update,
)

_STALE = Decision(stale=True)


class Attempts:
    """Gives each slot of a lease one assignment for each trial, and records what comes back.

    An attempt may end during any `await`, as when its node is lost, so it is looked up again after.
    """

    def __init__(self, steps: Steps) -> None:
        self._recorder, self._steps = steps.recorder, steps.open
        self._dispatching = steps.dispatching
        self._dispatcher, self._inbox = steps.dispatching.dispatcher, steps.dispatching.inbox
        self._other_nodes_may_come = not steps.provider.is_fixed
        self._silences = Silences(self._recorder, self._dispatcher, steps.notifier)

    async def answer(self, call: Call[Any]) -> Any:
        pool, now = self._dispatcher, self._recorder.now
        match call:
            case Claim():
                return await self._claim(call)
            case Update():
                return await self._update(call)
            case Round():
                return await self._round(call)
            case Begin():
                return pool.begin(call.slot)
            case Silence():
                return self._silences.hear(call)
            case Gather() | Halt() | AwaitHalt():
                if isinstance(call, Gather) and call.topic == "end":
                    self._silences.note_end(call.token, call.node_rank)
                return await self._dispatching.rendezvous(call)
            case GiveUp() | GpusFailed() | FileEdited() | Imported() if call.slot not in pool.slots:
                return None
            case GiveUp(slot, cause, may_pass):
                settle = faults.slot_failed if may_pass else faults.node_unfit
                return settle(pool, pool.slots[slot], cause, now())
            case GpusFailed(slot, causes, kind):
                return faults.gpus_failed(pool, pool.slots[slot], causes, kind, now())
            case FileEdited():
                return self._file_edited(call)
            case Imported(slot, libraries):
                return take_libraries(self._recorder, pool.slots[slot].gang.step, libraries)
        raise AssertionError(f"unknown call {call!r}")

    async def _claim(self, call: Claim) -> Assignment | None:
        """The slot's next assignment, once there is one, or `None` if the slot is closed."""
        if call.update:
            await self._update(call.update, sync=False)
        slot = self._dispatcher.slots.get(call.slot)
        if slot and slot.state is not SlotState.CLOSING:
            step = self._steps[slot.gang.step]
            self._dispatcher.claim(slot, self._recorder.now())
            try:
                if assignment := await self._next_assignment(slot, step):
                    return assignment
            except RunFailed as error:  # from a user's sampler, say
                step.fail(error)
        await self._recorder.synced()  # the slot's last update may have come with this claim
        return None

    async def _next_assignment(self, slot: Slot, step: StepRun) -> Assignment | None:
        gang, has_waited = slot.gang, False
        while slot.state is not SlotState.CLOSING and len(gang.slots) > 1:
            if gang.lease:
                return await self._only_assignment(slot, gang.lease)
            if gang.is_idle and slot is gang.slots[0]:
                break  # the first slot chooses the trial for the gang
            if gang.is_idle:
                self._dispatching.wake_slot(gang.slots[0])
            await self._dispatching.wait_until_woken(slot)
        while gang.is_idle:
            async with step.choosing:
                trial = await step.next_trial(slot) if gang.is_idle else None
                if trial and gang.is_idle:
                    self._dispatcher.start(gang, trial, self._recorder.now())
            if trial and gang.lease:
                self._dispatching.wake_slots(step.name)
                if assignment := await self._only_assignment(slot, gang.lease):
                    return assignment
                continue
            if not has_waited:  # the step may be over; only once, or the two would wake each other
                step.wake()
            self._dispatcher.found_nothing(gang, self._recorder.now())
            if gang.is_idle:
                has_waited = True
                await self._dispatching.wait_until_woken(slot)
        return None

    async def _only_assignment(self, slot: Slot, lease: Lease) -> Assignment | None:
        if not lease.trials:  # the search has stopped the trial
            return None
        (trial,) = lease.trials
        await self._recorder.synced()
        return await self._assignment(trial, slot, lease)

    async def _assignment(self, trial: TrialState, slot: Slot, lease: Lease) -> Assignment | None:
        """A trial's assignment, or `None` if its attempt ends. Await `Recorder.synced` first."""
        step = self._steps[slot.gang.step]
        try:
            awaits, asks = step.decisions.judges_reports, step.decisions.asks_at_rungs
            made = await step.assigner.assign(trial, lease.token, slot, awaits_decision=awaits)
            return dataclasses.replace(made, asks_at_rungs=True) if asks else made
        except DamagedCheckpoint as damage:
            if self._is_running(lease, trial):
                why = f"its checkpoint is damaged: {damage}"
                outcomes.restart(self._dispatcher, lease, trial, why, self._recorder.now())
            return None
        except FileNotFoundError:
            if self._is_running(lease, trial):
                raise
            return None  # the trial was stopped meanwhile, and its checkpoint removed

    def _is_running(self, lease: Lease, trial: TrialState) -> bool:
        is_leased = self._dispatcher.lease(lease.token) is not None and trial in lease.trials
        return is_leased and trial.status == "running"

    async def _update(self, call: Update, *, sync: bool = True) -> Decision:
        """Record an attempt's log, reports, checkpoint or end.

        With `sync`, a checkpoint, pruning or promotion is on disk before the node hears of it.
        """
        # Dask may run a task twice, and a frozen node may wake up, so a stale token is normal.
        if (lease := self._dispatcher.lease(call.token)) is None:
            return _STALE
        step, now = self._steps[lease.gang.step], self._recorder.now
        trials = [trial for trial in lease.running if call.trial in (None, trial.key)]
        for trial in trials if call.log else ():
            self._recorder.append_log(step.name, trial, call.log)
        if len(trials) != 1 or call.is_shared:
            if trials and call.end:
                outcomes.settle_group_failure(self._dispatcher, lease, call.end, now())
                step.wake()
            return Decision(stale=not trials)
        (trial,) = trials
        if call.environment:
            seen = events.EnvironmentSeen(**trial.ids, **vars(call.environment))
            if trial.environments[-1:] != (seen,):
                self._recorder.record_in(step.name, seen)
        if call.reports or call.progress:
            outcomes.note_report(self._dispatcher, lease)
        try:
            for each in call.reports:
                delay = max(0, call.sent_at - each.made_at)
                step.decisions.report(trial, each.epoch, each.metrics, each.last, now(), delay)
            if call.at_rung:
                step.decisions.at_rung(trial, now())
            if call.progress:
                step.decisions.progress(trial, call.progress, now())
            await self._take_files_and_end(call, lease, trial, step)
        except RunFailed as error:  # from a user's pruner
            step.fail(error)
            return _STALE
        if call.end is None and not self._dispatcher.lease(call.token):
            return _STALE
        if sync and (call.checkpoint is not None or trial.pruned_by or call.at_rung):
            await self._recorder.synced()
        return Decision(pruned=trial.pruned_by is not None, pause_at=trial.until)

    async def _take_files_and_end(
        self, call: Update, lease: Lease, trial: TrialState, step: StepRun
    ) -> None:
        end, pool, now = call.end, self._dispatcher, self._recorder.now
        folder = self._recorder.folder.trial(step.name, trial)
        # An empty manifest needs an upload only if there are earlier files to remove.
        has_files = bool(call.manifest or call.checkpoint or trial.delivery)
        ends_upload = has_files and call.manifest is not None
        ending = None
        if isinstance(end, Outcome):
            if outcomes.settle_unfinished(pool, lease, trial, end, now()):
                self._dispatching.wake_slots(step.name)
                return
            if synced := self._recorder.sync_log(step.name, trial):
                await asyncio.wrap_future(synced)
        if not self._is_running(lease, trial):
            return
        try:
            if ends_upload or call.chunks:
                await self._inbox.take(call, folder, is_last=ends_upload)
            if isinstance(end, Outcome) and self._is_running(lease, trial):
                ending = ending_of(step.decisions.plan, trial, end, now())
                if ends_upload and ending.weights:
                    await self._inbox.place_weights(call, ending.weights, folder)
        except ValueError as error:
            if self._is_running(lease, trial):
                pool.take_back(lease, "node", f"its files were refused: {error}", now())
                step.wake()
        if not self._is_running(lease, trial):
            return
        checksums = {name: file.sha256 for name, file in (call.manifest or {}).items()}
        if call.checkpoint is not None:
            saved = Checkpoint(self._inbox.hand_over(call), call.checkpoint, checksums)
            outcomes.note_checkpoint(pool, lease, trial, saved, now())
        elif end and not outcomes.settle_failure(pool, lease, trial, end, now(), self._others_have):
            assert ending and isinstance(end, Outcome)
            upload = self._inbox.hand_over(call) if ends_upload else None
            sha256 = sha256_within(checksums, ending.weights) if ending.weights else None
            ending = dataclasses.replace(ending, delivery=upload, weights_sha256=sha256)
            outcomes.finish(pool, lease, trial, ending)
            if end.what_it_read:
                self._recorder.say(f"{step.name} {trial.label} {end.what_it_read}")
        if end and trial.status != "finished":
            step.wake()

    async def _round(self, call: Round) -> Lineup:
        """Answer a group at a sync point, with pruning decisions and new trials to refill it."""
        if (lease := self._dispatcher.lease(call.token)) is None:
            return Lineup()
        step, earlier = self._steps[lease.gang.step], lease.running
        await self._update_all(call.updates)
        ended = {each.trial for each in call.updates if each.end is not None}
        lease.leaving = {t for t in lease.running if t in lease.leaving or t.key in call.leaving}
        try:
            joining = await self._refill(lease, step) if call.takes_more else []
            has_saved = any(each.checkpoint is not None for each in call.updates)
            if joining or has_saved or any(trial.pruned_by for trial in active_trials(lease)):
                await self._recorder.synced()
            slot = lease.gang.slots[0]
            assigned = [await self._assignment(each, slot, lease) for each in joining]
        except RunFailed as error:  # from a user's sampler, say
            step.fail(error)
            return Lineup()
        running = set(active_trials(lease)) if self._dispatcher.lease(call.token) else set()
        staying = [trial for trial in earlier if trial in running and trial.key not in ended]
        return Lineup(
            staying=tuple(trial.key for trial in staying),
            pruned=tuple(trial.key for trial in staying if trial.pruned_by),
            joining=tuple(
                each
                for trial, each in zip(joining, assigned, strict=True)
                if each and trial in running
            ),
        )

    async def _update_all(self, updates: Sequence[Update]) -> None:
        """Record the updates. Those with files run concurrently, to share their disk syncs."""
        with_files = []
        for update in updates:
            if update.manifest is None and update.end is None:
                await self._update(update, sync=False)
            else:
                with_files.append(update)
        await asyncio.gather(*(self._update(each, sync=False) for each in with_files))

    async def _refill(self, lease: Lease, step: StepRun) -> list[TrialState]:
        joining, gang = [], lease.gang
        async with step.choosing:
            while self._dispatcher.may_refill(lease):
                trial = await step.next_trial(gang.slots[0])
                if trial is None or not self._dispatcher.may_refill(lease):
                    break
                self._dispatcher.start(gang, trial, self._recorder.now())
                joining.append(trial)
                await asyncio.sleep(0)  # let other calls in, as sampling many trials can be slow
        if joining:
            step.wake()  # the sampler may also have proposed trials that fit other groups
        return joining

    def _others_have(self, module: str) -> bool:
        return self._other_nodes_may_come and _head_node_has(module)

    def _file_edited(self, call: FileEdited) -> None:
        """Stop the run because an input file has changed. All checkpoints predate the edit."""
        stored = self._recorder.run.inputs.stored
        name = call.name.removeprefix(f"{stored.project}/")
        why = ", and a trial reads it in the project itself" if name in stored.sources else ""
        if name.startswith("../") and name not in stored.files:
            why = ", or differs between nodes"
        problem = (
            f"{name} has changed since the run began{why}. So the run has stopped, and has "
            "recorded nothing made with the change. Put the file back to continue, or see "
            "what `dasktrain run` offers for the file as it is"
        )
        self._recorder.fail(RunFailed(problem))


@functools.cache
def _head_node_has(module: str) -> bool:
    """Whether the master can find `module`. If not, an import error is the trial's own fault."""
    try:
        return "." not in module and importlib.util.find_spec(module) is not None
    except ValueError:
        return False
