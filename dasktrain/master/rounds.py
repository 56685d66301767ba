"""Answering a group of trials at a sync point: pruning decisions, and new trials to refill it."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence

from dasktrain.core.schedule.dispatcher import Dispatcher
from dasktrain.core.slots import Lease
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps.fusing import active_trials
from dasktrain.errors import RunFailed
from dasktrain.master.attempts import Attempts
from dasktrain.master.recorder import Recorder
from dasktrain.master.step_run import StepRun
from dasktrain.protocol.lease_messages import Lineup, Round, Update


class Rounds:
    def __init__(
        self,
        recorder: Recorder,
        dispatcher: Dispatcher,
        steps: Mapping[str, StepRun],
        attempts: Attempts,
    ) -> None:
        self._recorder, self._dispatcher = recorder, dispatcher
        self._steps, self._attempts = steps, attempts

    async def answer(self, call: Round) -> Lineup:
        if (lease := self._dispatcher.lease(call.token)) is None:
            return Lineup()
        step, earlier = self._steps[lease.gang.step], lease.running
        await self._take(call.updates)
        ended = {each.trial for each in call.updates if each.end is not None}
        lease.leaving = {t for t in lease.running if t in lease.leaving or t.key in call.leaving}
        try:
            joining = await self._refill(lease, step) if call.takes_more else []
            has_saved = any(each.checkpoint is not None for each in call.updates)
            if joining or has_saved or any(trial.pruned_by for trial in active_trials(lease)):
                await self._recorder.synced()
            slot = lease.gang.slots[0]
            assigned = [await self._attempts.assignment(each, slot, lease) for each in joining]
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

    async def _take(self, updates: Sequence[Update]) -> None:
        """Record the updates. Those with files run concurrently, to share their disk syncs."""
        with_files = []
        for update in updates:
            if update.manifest is None and update.end is None:
                await self._attempts.update(update, sync=False)
            else:
                with_files.append(update)
        await asyncio.gather(*(self._attempts.update(each, sync=False) for each in with_files))

    async def _refill(self, lease: Lease, step: StepRun) -> list[TrialState]:
        joining, gang = [], lease.gang
        async with step.choosing:
            while self._dispatcher.may_refill(lease):
                trial = await step.next_trial(gang.slots[0])
                if trial is None or not self._dispatcher.may_refill(lease):
                    break
                self._attempts.start(trial, gang)
                joining.append(trial)
                await asyncio.sleep(0)  # let other calls in, as sampling many trials can be slow
        if joining:
            step.wake()  # the sampler may also have proposed trials that fit other groups
        return joining
