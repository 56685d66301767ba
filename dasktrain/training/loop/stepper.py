"""The inner loop: a stage's optimizer steps, and its position in the data.

An *interval* is the training that makes one row of the history: an epoch, or `validate_steps`
steps. The end of a stage cuts an interval short.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from dasktrain.errors import TrialError
from dasktrain.training.callbacks import Training
from dasktrain.training.loading.passes import Pass, Position
from dasktrain.training.loop.stage import Stage
from dasktrain.training.scoring.metrics import Tally
from dasktrain.training.setup import Setup


@dataclass
class Counts:
    """The position of the inner loop. Checkpoints store these fields by name."""

    trial_epochs: int = 0
    """The passes over the data that the trial has begun, in all its stages."""
    epochs: int = 0
    """The passes over the data that this stage has begun."""
    steps: int = 0
    """The optimizer steps of this stage."""
    stretch_steps: int = 0
    """The optimizer steps of this interval."""
    rate: float = math.nan
    """The learning rate of the interval's first step."""


class Stepper:
    """Feeds a stage its batches, and counts its steps and epochs."""

    def __init__(self, stage: Stage, setup: Setup, training: Training, counts: Counts) -> None:
        self.counts = counts
        self._stage, self._setup, self._training = stage, setup, training
        self._settings = stage.settings
        self._epochs = 1 if setup.job.assignment.smoke else stage.settings.epochs
        self.reader: Pass | None = None
        self._stream_state: Any = None
        """A seekable stream's `state_dict` after the last epoch. It may hold an epoch counter."""
        self.tally = Tally(stage.task, setup.metrics)

    @property
    def is_stage_over(self) -> bool:
        is_last_epoch = self.counts.epochs == self._epochs
        return self.counts.steps == self._settings.max_steps or (
            is_last_epoch and (self.reader is None or self.reader.is_over)
        )

    @property
    def is_interval_over(self) -> bool:
        if not self.counts.stretch_steps:
            return False
        if every := self._settings.validate_steps:
            return self.counts.stretch_steps == every or self.is_stage_over
        return self.reader is None or self.reader.is_over or self.is_stage_over

    @property
    def may_be_over(self) -> bool:
        """Whether the interval is over, or could be: a stream's end is not known in advance."""
        return self.is_interval_over or (self.reader is not None and self.reader.length is None)

    def steps(self, after_step: Sequence[Callable[[Training], None]]) -> Iterator[None]:
        """Train to the end of the interval, yielding after each step."""
        stage, training, counts = self._stage, self._training, self.counts
        settings, tally = self._settings, self.tally
        while not self.is_interval_over:
            if self.reader is None or self.reader.is_over:
                self._begin_epoch()
            assert self.reader is not None
            if not (group := self.reader.take(settings.accumulate)):
                if not self.reader.taken:
                    advice = "; a stream's __iter__ must restart it" if counts.epochs > 1 else ""
                    raise TrialError(
                        f"data: train gave no rows in epoch {counts.trial_epochs}{advice}"
                    )
                continue
            self.note_rate()
            training.loss = stage.step(group, tally)
            self.count_steps(1)
            for hook in after_step:
                hook(training)
            if settings.log_every and training.step % settings.log_every == 0:
                in_epoch = math.ceil(self.reader.taken / settings.accumulate)
                self.log_loss(training.loss, training.step, in_epoch)
            self.check_loss()
            yield
        if settings.validate_steps and self.reader and counts.epochs == self._epochs:
            self.reader.look_ahead()

    def count_steps(self, count: int) -> None:
        """Count `count` optimizer steps, and advance the learning rate schedule once."""
        self._training.step += count
        self.counts.steps += count
        self.counts.stretch_steps += count
        self._stage.schedule.after_step(self.counts.steps)

    def count_pass(self) -> None:
        self.counts.epochs += 1
        self.counts.trial_epochs += 1

    def train_metrics(self) -> dict[str, float]:
        """The `train_*` metrics of the interval. All ranks must call this."""
        self.tally.sum_up()
        self.check_loss()
        tally = copy.copy(self.tally)  # scoring replaces its totals by those of all processes
        scores = tally.scores(self._setup.replica)
        if not self._settings.counts_steps:
            self._setup.note_classes("train", tally.totals, self._stage.task)
        return {f"train_{name}": value for name, value in scores.items()}

    def end_interval(self, metrics: Mapping[str, float] | None) -> None:
        self.counts.stretch_steps = 0
        self.tally = Tally(self._stage.task, self._setup.metrics)
        if self.reader and self.reader.is_over:
            self._end_epoch()
        if metrics is not None:
            self._stage.schedule.after_validation(self.counts.steps, metrics)

    def state_dict(self) -> dict[str, Any]:
        """This rank's counters, running metrics and position in the data."""
        place = self.reader and self.reader.position()._asdict()
        state = {"counts": asdict(self.counts), "tally": self.tally.state_dict()}
        return state | {"place": place, "stream_state": self._stream_state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the position in the data. Reseeds the RNGs, to reproduce the row order."""
        self.counts = Counts(**state["counts"])
        self._stream_state = state.get("stream_state")
        if state["tally"]:
            self.tally.load_state_dict(state["tally"])
        if state["place"]:
            self._read(Position(**state["place"]))

    def close(self) -> None:
        if self.reader:
            self.reader.close()
        self.reader = None

    def _begin_epoch(self) -> None:
        if self.reader:
            self._end_epoch()
        self.count_pass()
        self._read(Position(stream_state=self._stream_state))

    def _read(self, place: Position) -> None:
        self.reader = self._stage.batches.read(self.seed, place).limit(self._setup.max_batches)

    @property
    def seed(self) -> int:
        return self._setup.job.seed_for_epoch(self.counts.trial_epochs)

    def note_rate(self) -> None:
        if not self.counts.stretch_steps:
            self.counts.rate = float(self._stage.optimizer.param_groups[0]["lr"])

    def _end_epoch(self) -> None:
        assert self.reader is not None
        self._stream_state = copy.deepcopy(self.reader.position().stream_state)
        self.close()
        self._stage.schedule.after_epoch(self.counts.steps)

    def log_loss(self, loss: Tensor | float, step: int, step_in_epoch: int) -> None:
        where = f"epoch {self._training.epoch}, batch {step_in_epoch}"
        where = f"step {step}" if self._settings.counts_steps else where
        self._setup.log(f"{where}: loss {float(loss):.5g}")

    def check_loss(self) -> None:
        if not math.isfinite(loss := self.tally.totals.sums["loss"]):
            training, by_steps = self._training, self._settings.counts_steps
            when = f"by step {training.step}" if by_steps else f"in epoch {training.epoch}"
            raise self._stage.diverged(loss, when)
