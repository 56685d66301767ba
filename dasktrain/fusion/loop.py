"""The training loop of a fused trial, which hands its batches to the group to be computed.

The loop is a generator made of the plain `Loop`'s methods. It yields a list of requests, which the
group computes before resuming it, or `None` after an epoch, where `Pruned` may be thrown in.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Mapping

from dasktrain.data.nested import tensors_in
from dasktrain.fusion.blocks import read_blocks
from dasktrain.fusion.model_slot import ModelSlot, first_batch
from dasktrain.fusion.refusal import unfusable
from dasktrain.fusion.stack import BlockRequest, current_rng_states
from dasktrain.fusion.tracing.signature import global_counts
from dasktrain.fusion.updating import Numbers, numbers_of
from dasktrain.seeds import derive_seed, seed_all
from dasktrain.training.inference.evaluation import Scores
from dasktrain.training.job import TrainerTrial
from dasktrain.training.loading.batches import Batches
from dasktrain.training.loading.passes import Pass
from dasktrain.training.loop.loop import Interval, Loop
from dasktrain.training.scoring.metrics import Tally
from dasktrain.training.setup import Setup

_MOST_STEPS = 256
_MOST_VALUES = 1 << 18
"""Limits on what a trial submits at once: the batches, and their input and output values."""

Coroutine = Generator[list[BlockRequest] | None, None, dict[str, float]]
"""A fused trial's training: yields requests, or `None` after an epoch. Returns its metrics."""

Written = Callable[[], Mapping[str, object]]
"""Lists the files that the group wrote in its sandbox, each with a stamp of its last write."""


class FusedLoop(Loop):
    def __init__(self, setup: Setup, trial: TrainerTrial, written: Written) -> None:
        super().__init__(setup, trial, trial.listen)
        self._trial, self._written = trial, written
        self._files: Mapping[str, object] = {}
        self._globals: dict[str, str] = {}
        self._slot: ModelSlot | None = None
        self._values_in_a_row = 1

    def coroutine(self) -> Coroutine:
        """The counterpart of `Loop.run`."""
        try:
            with self._cleaning_up():
                while self._begin_interval():
                    yield from self._train_in_group()
                    interval = self._end_training()
                    if interval.is_validated:
                        yield from self._validate_in_group(interval)
                    self._report(interval)
                    if not self._is_over:
                        yield None
                        self._checkpoint(interval)
                performance = self._finish()
            self._exit(performance)
            self._refuse_new_files()
            return performance
        finally:
            if self._slot:
                self._slot.leave()

    def _train_in_group(self) -> Iterator[list[BlockRequest]]:
        state, started = self._state, time.monotonic()
        stage, stepper = state.stage, state.stepper
        self._slot = self._slot or self._take_slot()
        stepper.count_pass()
        stepper.note_rate()

        def numbers(steps: int) -> list[Numbers]:
            """The optimizer's hyperparameters for each of the next steps, from the schedule."""
            if not stage.schedule.acts_after(stepper.counts.steps):
                stepper.count_steps(steps)
                return [numbers_of(stage.optimizer)] * steps
            found = []
            for _ in range(steps):
                found.append(numbers_of(stage.optimizer))
                stepper.count_steps(1)
            return found

        handing = self._hand_over(stage.batches, stepper.seed, stepper.tally, numbers)
        with contextlib.closing(handing):
            for requests in handing:
                yield requests
                stepper.check_loss()
                self._log_losses(requests)
        stepper.reader = Pass.that_is_over(stepper.counts.stretch_steps)
        state.totals.train_seconds += time.monotonic() - started
        state.totals.kind = stage.task.kind

    def _log_losses(self, requests: list[BlockRequest]) -> None:
        """Log the steps of these finished requests that `log_every` selects."""
        stepper = self._state.stepper
        if every := self._state.stage.settings.log_every:
            losses = [loss for request in requests for loss in request.found[0].tolist()]
            for back, loss in enumerate(losses, 1 - len(losses)):
                if (step := self._training.step + back) % every == 0:
                    stepper.log_loss(loss, step, stepper.counts.stretch_steps + back)

    def _validate_in_group(self, interval: Interval) -> Iterator[list[BlockRequest]]:
        setup, stage, scores = self._setup, self._state.stage, Scores({}, {})
        started = time.monotonic()
        setup.model.eval()
        for split, batches in stage.val_batches.items():
            tally, seed = Tally(stage.task, setup.metrics), self._job.seed_for_scoring(split)
            yield from self._hand_over(batches, seed, tally, None)
            scores.add(split, tally, setup, stage.task)
        self._take_scores(interval, scores, time.monotonic() - started)
        for name, value in global_counts(self._trial.code).items():
            if self._globals.get(name, value) != value:
                raise unfusable(f"training changes the global {name}, which a group's trials share")
        if self._state.epoch == 1:  # fail early, and not only at the end
            self._refuse_new_files()

    def _refuse_new_files(self) -> None:
        """Refuse to fuse if the trials write files, since they all share one sandbox."""
        for name, stamp in self._written().items() if self._slot else ():
            if self._files.get(name) != stamp:
                raise unfusable(
                    f"the group's trials write {name}, which they would share, outside writable"
                )

    def _save(self) -> bool:
        is_saved = super()._save()
        self._saver.wait()  # the folder is sent as soon as the loop yields
        return is_saved

    def _hand_over(
        self,
        batches: Batches,
        seed: int,
        tally: Tally,
        numbers: Callable[[int], list[Numbers]] | None,
    ) -> Generator[list[BlockRequest]]:
        slot, device = self._slot, self._setup.replica.device
        assert slot is not None
        slot.put(trains=numbers is not None)
        epoch = self._state.epoch
        is_last = self._training.stopping or epoch == self._state.stage.settings.epochs
        # A fused step is compared with an unfused one at powers of 2 and multiples of 16, too.
        is_compared = is_last or epoch.bit_count() == 1 or not epoch % 16
        steps = _MOST_VALUES // (self._values_in_a_row * batches.batch_size)
        steps = min(max(steps, 1), _MOST_STEPS)
        for number, blocks in enumerate(read_blocks(batches, seed, steps, self._setup.max_batches)):
            draws = current_rng_states(device)
            requests = [
                BlockRequest(
                    slot.step_for(block, trains=numbers is not None),
                    slot.index,
                    block,
                    numbers(block.steps) if numbers else (),
                    draws,
                )
                for block in blocks
            ]
            requests[0].is_compared = is_compared and not number
            first_draws = dict(draws)
            yield requests
            if requests[0].is_compared:
                slot.compare(requests[0], first_draws)
            seed_all(derive_seed(seed, number), device)  # other trials have used the RNGs
            for generator, state in draws.items():
                generator.set_state(state)
            slot.fetch([request.step for request in requests])
            tally.add_blocks([(*request.found, request.block.rows) for request in requests])

    def _take_slot(self) -> ModelSlot:
        setup, stage = self._setup, self._state.stage
        seed = self._job.seed_for_epoch(1)
        ((block,),) = read_blocks(stage.batches, seed, most_steps=1, limit=1)
        found = first_batch(setup, stage, block)
        values = sum(each.numel() for each in tensors_in((block.tensors, found)))
        self._values_in_a_row = -(-values // block.rows)
        slot = ModelSlot(setup, stage, self._trial.cache.setdefault("stacks", {}), block)
        self._globals, self._files = global_counts(self._trial.code), self._written()
        return slot
