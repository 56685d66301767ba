"""Answering the slots' calls: a claim begins an attempt, and updates report its progress."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import importlib.util
import re
from collections.abc import Mapping

from dasktrain.core.slots import Gang, Lease, Slot, SlotState
from dasktrain.core.state.checkpoint import Checkpoint
from dasktrain.core.state.trial_state import TrialState
from dasktrain.disk import sha256_within
from dasktrain.errors import RunFailed
from dasktrain.master.assignments import DamagedCheckpoint
from dasktrain.master.dispatching import Dispatching
from dasktrain.master.provenance import take_environment
from dasktrain.master.recorder import Recorder
from dasktrain.master.step_run import StepRun
from dasktrain.protocol import wire
from dasktrain.protocol.gpu_errors import OUT_OF_MEMORY
from dasktrain.views.cause import cause
from dasktrain.views.plans import in_words

_STALE = wire.Decision(stale=True)
_NO_MODULE = re.compile(r"^ModuleNotFoundError: No module named '(\w+)'$")


class Attempts:
    """Gives each slot of a lease one assignment for each trial, and records what comes back.

    An attempt may end during any `await`, as when its node is lost, so it is looked up again after.
    """

    def __init__(
        self,
        recorder: Recorder,
        dispatching: Dispatching,
        steps: Mapping[str, StepRun],
        *,
        other_nodes_may_come: bool,
    ) -> None:
        self._recorder, self._dispatching, self._steps = recorder, dispatching, steps
        self._dispatcher, self._inbox = dispatching.dispatcher, dispatching.inbox
        self._other_nodes_may_come = other_nodes_may_come

    def begin(self, call: wire.Begin) -> bool:
        return self._dispatcher.begin(call.slot)

    async def claim(self, call: wire.Claim) -> wire.Assignment | None:
        """The slot's next assignment, once there is one, or `None` if the slot is closed."""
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

    async def _next_assignment(self, slot: Slot, step: StepRun) -> wire.Assignment | None:
        gang, has_waited = slot.gang, False
        while slot.state is not SlotState.CLOSING and len(gang.slots) > 1:
            if gang.lease:
                return await self._only_assignment(slot, gang.lease, step)
            if gang.is_idle and slot is gang.slots[0]:
                break  # the first slot chooses the trial for the gang
            if gang.is_idle:
                self._dispatching.give_turn(gang.slots[0])
            await self._dispatching.wait_for_a_turn(slot)
        while gang.is_idle:
            async with step.choosing:
                trial = await step.next_trial(slot) if gang.is_idle else None
                if trial and gang.is_idle:
                    self.start(trial, gang)
            if trial and gang.lease:
                self._dispatching.give_turns(step.name)
                if assignment := await self._only_assignment(slot, gang.lease, step):
                    return assignment
                continue
            if not has_waited:  # the step may be over; only once, or the two would wake each other
                step.wake()
            self._dispatcher.found_nothing(gang, self._recorder.now())
            if gang.is_idle:
                has_waited = True
                await self._dispatching.wait_for_a_turn(slot)
        return None

    def start(self, trial: TrialState, gang: Gang) -> None:
        self._dispatcher.start(gang, trial, self._recorder.now())
        heading = _heading(trial, gang, self._steps[gang.step].decisions.plan.step.progress)
        self._recorder.append_log(gang.step, trial, heading.encode())

    async def _only_assignment(
        self, slot: Slot, lease: Lease, step: StepRun
    ) -> wire.Assignment | None:
        if not lease.trials:  # the search has stopped the trial
            return None
        (trial,) = lease.trials
        await self._recorder.synced()
        return await self.assignment(trial, slot, lease)

    async def assignment(
        self, trial: TrialState, slot: Slot, lease: Lease
    ) -> wire.Assignment | None:
        """The trial's assignment; `None` if the attempt has ended. Await `Recorder.synced`
        first."""
        try:
            return await self._steps[slot.gang.step].assigner.assign(trial, lease.token, slot)
        except DamagedCheckpoint as damage:
            if self._goes_on(lease, trial):
                self._dispatcher.checkpoint_damaged(lease, trial, str(damage), self._recorder.now())
            return None
        except FileNotFoundError:
            if self._goes_on(lease, trial):
                raise
            return None  # the trial was stopped meanwhile, and its checkpoint removed

    def _goes_on(self, lease: Lease, trial: TrialState) -> bool:
        is_leased = self._dispatcher.lease(lease.token) is not None and trial in lease.trials
        return is_leased and trial.status == "running"

    async def update(self, call: wire.Update, *, sync: bool = True) -> wire.Decision:
        """Record an attempt's log, reports, checkpoint or end.

        With `sync`, a checkpoint or a pruning is on disk before the node hears of it.
        """
        # Dask may run a task twice, and a frozen node may wake up, so a stale token is normal.
        if (lease := self._dispatcher.lease(call.token)) is None:
            return _STALE
        step = self._steps[lease.gang.step]
        trials = [trial for trial in lease.running if call.trial in (None, trial.key)]
        for trial in trials if call.log else ():
            self._recorder.append_log(step.name, trial, call.log)
        if len(trials) != 1 or call.is_shared:
            if trials and call.end:
                self._take_failure_of_all(call.end, lease, step)
            return wire.Decision(stale=not trials)
        (trial,) = trials
        if call.environment:
            take_environment(self._recorder, step.name, trial, call.environment)
        if call.reports or call.progress:
            self._dispatcher.note_report(lease)
        try:
            for each in call.reports:
                step.decisions.report(
                    trial, each.epoch, each.metrics, each.last, self._recorder.now()
                )
            if call.progress:
                step.decisions.progress(trial, call.progress, self._recorder.now())
            await self._take_files_and_end(call, lease, trial, step)
        except RunFailed as error:  # from a user's pruner
            step.fail(error)
            return _STALE
        if call.end is None and not self._dispatcher.lease(call.token):
            return _STALE
        if sync and (call.checkpoint is not None or trial.pruned_by):
            await self._recorder.synced()
        return wire.Decision(pruned=trial.pruned_by is not None)

    def _take_failure_of_all(
        self, end: wire.Outcome | wire.Death, lease: Lease, step: StepRun
    ) -> None:
        if _lacked_memory(end, lease.gang):
            self._dispatcher.out_of_memory(lease, self._recorder.now())
        else:
            why = end.how if isinstance(end, wire.Death) else cause(end.error or "")
            self._dispatcher.split(lease, why, self._recorder.now())
        step.wake()

    async def _take_files_and_end(
        self, call: wire.Update, lease: Lease, trial: TrialState, step: StepRun
    ) -> None:
        folder = self._recorder.folder.trial(step.name, trial)
        # An empty manifest needs an upload only if there are earlier files to remove.
        ends_upload = call.manifest is not None and bool(
            call.manifest or call.checkpoint or trial.delivery
        )
        ending = None
        if _lacked_memory(call.end, lease.gang):
            self._dispatcher.out_of_memory(lease, self._recorder.now())
            return
        if isinstance(call.end, wire.Outcome) and self._take_pause(call.end, lease, trial):
            return
        if isinstance(call.end, wire.Outcome) and (
            synced := self._recorder.sync_log(step.name, trial)
        ):
            await asyncio.wrap_future(synced)
        if not self._goes_on(lease, trial):
            return
        try:
            if ends_upload or call.chunks:
                await self._inbox.take(call, folder, is_last=ends_upload)
            if isinstance(call.end, wire.Outcome) and self._goes_on(lease, trial):
                ending = step.decisions.ending_of(trial, call.end, self._recorder.now())
                if ends_upload and ending.weights:
                    await self._inbox.place_weights(call, ending.weights, folder)
        except ValueError as error:
            if self._goes_on(lease, trial):
                self._dispatcher.files_refused(lease, str(error), self._recorder.now())
                step.wake()
        if not self._goes_on(lease, trial):
            return
        if call.checkpoint is not None or call.end is not None:
            self._dispatcher.note_progress(lease)
        checksums = {name: file.sha256 for name, file in (call.manifest or {}).items()}
        if call.checkpoint is not None:
            name = self._inbox.hand_over(call)
            step.decisions.checkpoint(trial, Checkpoint(name, call.checkpoint, checksums))
        elif isinstance(call.end, wire.Death):
            is_last_try = step.decisions.is_out_of_retries(trial)
            if not (is_last_try and self._retry_elsewhere(call.end.how, lease, trial)):
                self._dispatcher.process_died(lease, call.end.how, self._recorder.now())
        elif call.end and (module := self._module_the_node_lacks(call.end)):
            lack = f'it lacks the module "{module}"'
            self._dispatcher.node_unfit(lease.gang.slots[0], lack, self._recorder.now())
        elif ending and not self._retry_elsewhere(
            call.end.error if call.end else None, lease, trial
        ):
            delivery = self._inbox.hand_over(call) if ends_upload else None
            sha256 = sha256_within(checksums, ending.weights) if ending.weights else None
            ending = dataclasses.replace(ending, delivery=delivery, weights_sha256=sha256)
            self._dispatcher.finish(lease, trial, ending)
            if isinstance(call.end, wire.Outcome) and call.end.what_it_read:
                self._recorder.say(f"{step.name} {trial.label} {call.end.what_it_read}")
        if call.end and trial.status != "finished":
            step.wake()

    def _take_pause(self, outcome: wire.Outcome, lease: Lease, trial: TrialState) -> bool:
        """Whether the attempt has paused, or its trial restarts because of how it has resumed."""
        step, now = self._steps[lease.gang.step], self._recorder.now()
        if outcome.reason == "paused":
            self._dispatcher.note_progress(lease)
            self._dispatcher.pause(lease, trial, now)
            self._dispatching.give_turns(step.name)
        elif outcome.restart:
            self._restart(lease, trial, outcome.restart, ends_pausing=outcome.ends_pausing)
        elif (
            outcome.error
            and not outcome.missing_module
            and step.decisions.may_have_failed_by_resuming(trial, now)
        ):
            self._recorder.append_log(
                step.name, trial, f"{outcome.error}\n".encode(errors="replace")
            )
            why = f"it failed as it went on from its pause: {cause(outcome.error)}"
            self._restart(lease, trial, why, ends_pausing=trial.work.is_subprocess)
        else:
            return False
        return True

    def _restart(self, lease: Lease, trial: TrialState, why: str, *, ends_pausing: bool) -> None:
        step, now = self._steps[lease.gang.step], self._recorder.now()
        self._recorder.append_log(step.name, trial, f"dasktrain: {why}\n".encode(errors="replace"))
        if ends_pausing and step.decisions.plan.rungs.pause:
            step.decisions.end_pausing(why, now)
        self._dispatcher.start_over(lease, trial, why, now)
        self._dispatching.give_turns(step.name)

    def _module_the_node_lacks(self, outcome: wire.Outcome) -> str | None:
        in_a_script = _NO_MODULE.search(cause(outcome.error))
        module = outcome.missing_module or (in_a_script[1] if in_a_script else None)
        return module if module and self._other_nodes_may_come and _head_node_has(module) else None

    def _retry_elsewhere(self, error: str | None, lease: Lease, trial: TrialState) -> bool:
        if not error or trial.pruned_by:
            return False
        if not self._dispatcher.retry_elsewhere(lease, trial, cause(error), self._recorder.now()):
            return False
        self._recorder.append_log(lease.gang.step, trial, f"{error}\n".encode(errors="replace"))
        return True

    def file_edited(self, call: wire.FileEdited) -> None:
        """Stop the run because an input file has changed. All checkpoints predate the edit."""
        if call.slot in self._dispatcher.slots:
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

    def give_up(self, call: wire.GiveUp | wire.GpusFailed) -> None:
        if slot := self._dispatcher.slots.get(call.slot):
            if isinstance(call, wire.GpusFailed):
                self._dispatcher.gpus_failed(slot, call.causes, call.kind, self._recorder.now())
            elif call.may_pass:
                self._dispatcher.slot_failed(slot, call.cause, self._recorder.now())
            else:
                self._dispatcher.node_unfit(slot, call.cause, self._recorder.now())


def _lacked_memory(end: wire.Outcome | wire.Death | None, gang: Gang) -> bool:
    """Whether a trial has run out of memory on a GPU that it did not have to itself."""
    error = end.error if isinstance(end, wire.Outcome) else None
    is_shared = wire.per_gpu(gang.shape.gpus) > 1
    return is_shared and error is not None and OUT_OF_MEMORY.search(error) is not None


def _heading(trial: TrialState, gang: Gang, counter: str | None) -> str:
    """The line in the trial's log that separates an attempt from the one before."""
    if len(trial.attempts) == len(gang.slots) == 1:
        return ""
    hosts = in_words(slot.node.offer.host for slot in gang.slots)
    origin = "the start"
    if trial.checkpoint:
        epoch, step = trial.checkpoint.position
        origin = f"step {step}" if step else f"{counter or 'epoch'} {epoch}"
    why = ", after a pause" if any(each.paused for each in trial.attempts[-2:-1]) else ""
    line = f"--- attempt {len(trial.attempts)}{why}, on {hosts}, from {origin} ---\n"
    if trial.checkpoint or len(trial.attempts) == 1:
        return line
    advice = trial.work.restart_advice
    return f"{line}dasktrain: {advice}\n" if advice else line


@functools.cache
def _head_node_has(module: str) -> bool:
    """Whether the head node has a module. If not, the trial that imports it is at fault."""
    try:
        return "." not in module and importlib.util.find_spec(module) is not None
    except ValueError:
        return False
