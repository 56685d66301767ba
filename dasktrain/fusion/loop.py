"""The trainer's loop for a fused trial, which hands its batches over and waits for the results.

It is a generator. It yields a list of chores, which are done when it is resumed, or `None` at the
end of an epoch, where `Pruned` may be thrown in.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Mapping

from dasktrain.data.nested import tensors_in
from dasktrain.fusion.batching.program import current_draws
from dasktrain.fusion.blocks import Block, read_blocks
from dasktrain.fusion.model_slot import ModelSlot, Stacks, first_batch, is_due
from dasktrain.fusion.refusal import unfusable
from dasktrain.fusion.stack import Chore
from dasktrain.fusion.tracing.outside_state import global_counts
from dasktrain.fusion.updating import Numbers, numbers_of
from dasktrain.project.code import ProjectCode
from dasktrain.seeds import derive_seed, seed_all
from dasktrain.training.evaluation import Scores
from dasktrain.training.loading.batches import Batches
from dasktrain.training.loop.loop import Loop, Turns
from dasktrain.training.scoring.metrics import Tally
from dasktrain.training.setup import Setup
from dasktrain.training.trial import Sink

_MOST_STEPS = 256
_MOST_VALUES = 1 << 18
"""Limits on the batches that a trial hands over at once, and on their inputs and outputs."""

Written = Callable[[], Mapping[str, object]]
"""Lists the files that the group has written in its view, each with a stamp of its last write."""


class FusedLoop(Loop):
    def __init__(
        self,
        setup: Setup,
        sink: Sink,
        listen: Callable[[], None],
        stacks: Stacks,
        code: ProjectCode,
        written: Written,
    ) -> None:
        super().__init__(setup, sink, listen)
        self._stacks, self._code, self._written = stacks, code, written
        self._files: Mapping[str, object] = {}
        self._globals: dict[str, str] = {}
        self._seat: ModelSlot | None = None
        self._values_in_a_row = 1

    def turns(self) -> Turns[dict[str, float]]:
        try:
            metrics = yield from super().turns()
            self._refuse_new_files()
            return metrics
        finally:
            if self._seat:
                self._seat.leave()

    def _train(self) -> Turns[None]:
        state, started = self._state, time.monotonic()
        stage, stepper = state.stage, state.stepper
        self._seat = self._seat or self._sit_down()
        seed, tally = stepper.begin_whole_epoch()

        def numbers(steps: int) -> list[Numbers]:
            """Schedules need no result of a batch, so they can run ahead."""
            if not stage.schedule.acts_after(stepper.counts.steps):
                stepper.count_steps(steps)
                return [numbers_of(stage.optimizer)] * steps
            found = []
            for _ in range(steps):
                found.append(numbers_of(stage.optimizer))
                stepper.count_steps(1)
            return found

        with contextlib.closing(self._hand_over(stage.batches, seed, tally, numbers)) as turns:
            for chores in turns:
                yield chores
                stepper.note_losses([chore.found[0] for chore in chores])
        stepper.end_whole_epoch()
        state.so_far.train_seconds += time.monotonic() - started
        state.so_far.kind = stage.task.kind

    def _validate(self, train_metrics: dict[str, float]) -> Turns[dict[str, float]]:
        metrics = yield from super()._validate(train_metrics)
        for name, value in global_counts(self._code).items():
            if self._globals.get(name, value) != value:
                raise unfusable(f"training changes the global {name}, which a group's trials share")
        if self._training.epoch == 1:  # so that it fails early
            self._refuse_new_files()
        return metrics

    def _refuse_new_files(self) -> None:
        """No trial could keep such a file as its own, and each could read another's."""
        for name, stamp in self._written().items() if self._seat else ():
            if self._files.get(name) != stamp:
                raise unfusable(
                    f"the group's trials write {name}, which they would share, outside writable"
                )

    def _generators_kept(self) -> contextlib.AbstractContextManager[None]:
        """Here an epoch follows, which is seeded afresh."""
        return contextlib.nullcontext()

    def _score(self) -> Turns[Scores]:
        setup, stage, scores = self._setup, self._state.stage, Scores({}, {})
        setup.model.eval()
        for split, batches in stage.val_batches.items():
            tally, seed = Tally(stage.task, setup.metrics), self._job.seed_for_scoring(split)
            yield from self._hand_over(batches, seed, tally, None)
            scores.add(split, tally, setup, stage.task)
        return scores

    def _await_verdict(self) -> Turns[None]:
        yield None

    def _save(self) -> bool:
        is_saved = super()._save()
        self._saver.wait()  # the folder is sent as soon as this turn is over
        return is_saved

    def _hand_over(
        self,
        batches: Batches,
        seed: int,
        tally: Tally,
        numbers: Callable[[int], list[Numbers]] | None,
    ) -> Generator[list[Chore]]:
        seat, device = self._seat, self._setup.replica.device
        assert seat is not None
        seat.put(trains=numbers is not None)
        training = self._training
        is_last = training.stopping or training.epoch == self._state.stage.settings.epochs
        for turn, blocks in enumerate(self._blocks(batches, seed)):
            draws = current_draws(device)
            chores = [
                Chore(
                    seat.step_for(block, trains=numbers is not None),
                    seat.index,
                    block,
                    numbers(block.steps) if numbers else (),
                    draws,
                )
                for block in blocks
            ]
            chores[0].is_compared = not turn and (is_last or is_due(training.epoch))
            first_draws = dict(draws)
            yield chores
            if chores[0].is_compared:
                seat.compare(chores[0], first_draws)
            seed_all(derive_seed(seed, turn), device)  # other trials have had their turns
            for generator, state in draws.items():
                generator.set_state(state)
            seat.fetch([chore.step for chore in chores])
            tally.add_blocks([(*chore.found, chore.block.rows) for chore in chores])

    def _blocks(self, batches: Batches, seed: int) -> Iterator[list[Block]]:
        steps = _MOST_VALUES // (self._values_in_a_row * batches.batch_size)
        return read_blocks(batches, seed, min(max(steps, 1), _MOST_STEPS), self._setup.max_batches)

    def _sit_down(self) -> ModelSlot:
        setup, stage = self._setup, self._state.stage
        seed = self._job.seed_for_epoch(1)
        ((block,),) = read_blocks(stage.batches, seed, most_steps=1, limit=1)
        found = first_batch(setup, stage, block)
        values = sum(each.numel() for each in tensors_in((block.tensors, found)))
        self._values_in_a_row = -(-values // block.rows)
        seat = ModelSlot(setup, stage, self._stacks, block)
        self._globals, self._files = global_counts(self._code), self._written()
        return seat
