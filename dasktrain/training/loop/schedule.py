"""A stage's learning rates: a linear warm-up, then the scheduler, at its interval."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from dasktrain.data.splits import Split
from dasktrain.errors import SettingError, TrialError
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.optim.optimizers import build_scheduler, check_warm_up, scheduler_interval
from dasktrain.training.scoring.goals import Goal


def most_steps(settings: Trainer, batches: int | None) -> int | None:
    """How many optimizer steps a stage makes, given the number of `batches` in an epoch."""
    if batches is None or settings.epochs is None:
        return settings.max_steps
    in_epochs = settings.epochs * math.ceil(batches / settings.accumulate)
    return min(in_epochs, settings.max_steps or in_epochs)


def steps_of_stages(stages: Sequence[Trainer], splits: Sequence[Split]) -> list[int | None]:
    """`most_steps` of each stage, as far as that is known without running the user's code."""
    counts = []
    for number, settings in enumerate(stages):
        split, loader = splits[min(number, len(splits) - 1)], settings.loader_of("train")
        batches = None
        if hasattr(split.source, "__len__") and not loader.sampler:
            rounded = math.floor if loader.drop_last else math.ceil
            batches = rounded(len(split) / settings.batch_size)
        counts.append(most_steps(settings, batches))
    return counts


class Schedule:
    """Sets the learning rates. `steps` is always the stage's number of optimizer steps so far.

    The scheduler is not stepped during the warm-up, and its length is what remains afterwards.
    """

    def __init__(
        self,
        settings: Trainer,
        optimizer: Optimizer,
        monitor: Goal | None,
        count_batches: Callable[[], int | None],
    ) -> None:
        self._settings, self._optimizer, self._monitor = settings, optimizer, monitor
        self._count_batches = count_batches
        self._interval = scheduler_interval(settings)
        self._warm_steps = self._count_warm_steps()
        self.scheduler: Any = None
        if settings.scheduler:
            had_a_rate = self._has_a_rate()
            mode = monitor.mode if monitor else None
            self.scheduler = build_scheduler(settings.scheduler, optimizer, self._length, mode)
            starts_at_zero = had_a_rate and not self._has_a_rate()
            if starts_at_zero and settings.warmup:
                raise SettingError(
                    "trainer.warmup", "the scheduler warms up from 0 by itself; set only one"
                )
            if self._interval == "epoch":
                check_warm_up(settings, starts_at_zero=starts_at_zero)
        if self._warm_steps:
            self._full_rates = [float(group["lr"]) for group in optimizer.param_groups]
            self._warm_up(1)

    def acts_after(self, steps: int) -> bool:
        """Whether `after_step` may still change the optimizer once `steps` steps have been made."""
        return steps < self._warm_steps or self._interval == "batch"

    def after_step(self, steps: int) -> None:
        if steps < self._warm_steps:
            self._warm_up(steps + 1)
        elif steps > self._warm_steps and self._interval == "batch":
            self.scheduler.step()

    def after_epoch(self, steps: int) -> None:
        if steps >= self._warm_steps and self._interval == "epoch":
            self.scheduler.step()

    def after_validation(self, steps: int, metrics: Mapping[str, float]) -> None:
        if steps >= self._warm_steps and self._monitor and self._interval == "metric":
            self.scheduler.step(self._monitor.value_in(metrics))

    def _warm_up(self, coming_step: int) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._full_rates, strict=False):
            group["lr"] = rate * (coming_step / self._warm_steps)

    def _has_a_rate(self) -> bool:
        return any(group.get("lr") for group in self._optimizer.param_groups)

    def _count_warm_steps(self) -> int:
        if not (warmup := self._settings.warmup):
            return 0
        total = most_steps(self._settings, self._count_batches())
        if warmup < 1:
            if total is None:
                problem = "is a share, but train has no length; give it in steps, or set max_steps"
                raise SettingError("trainer.warmup", problem)
            return min(math.ceil(round(warmup * total, 9)), total - 1)
        if total is not None and warmup >= total:
            raise SettingError("trainer.warmup", f"would last for all {total} steps")
        return int(warmup)

    def _length(self) -> int:
        """How many times the scheduler will be stepped."""
        settings, is_by_batch = self._settings, self._interval == "batch"
        if not (is_by_batch or settings.max_steps or self._warm_steps):
            return settings.epochs or 0
        batches = self._count_batches()
        total = most_steps(settings, batches)
        if total and is_by_batch:
            return total - self._warm_steps
        if total and batches:
            in_an_epoch = math.ceil(batches / settings.accumulate)
            warm_epochs = max(0, self._warm_steps - 1) // in_an_epoch
            return math.ceil(total / in_an_epoch) - warm_epochs
        advice = ", or set trainer.max_steps" * is_by_batch
        raise TrialError(f"train has no length; give the scheduler its number of steps{advice}")
