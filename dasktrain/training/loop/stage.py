"""One stage of a trial: its batches, loss, optimizer and scheduler, and one optimizer step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dasktrain.data.splits import Batch
from dasktrain.errors import TrialError
from dasktrain.seeds import derive_seed, seed_all
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.callbacks import Callbacks, StopEarly
from dasktrain.training.forward import Forward, weight_dtype
from dasktrain.training.loading.loading import validated_splits
from dasktrain.training.loop.schedule import Schedule
from dasktrain.training.modes import single_row
from dasktrain.training.optim.optimizers import build_optimizer, load_optimizer, needs_closure
from dasktrain.training.optim.quick_adam import quick_step
from dasktrain.training.scoring.advice import LARGE_SPREAD, about_streams
from dasktrain.training.scoring.attack import attacked, check_range
from dasktrain.training.scoring.goals import scheduler_goal, stopping_goal
from dasktrain.training.scoring.metrics import Tally
from dasktrain.training.setup import Setup


class Stage:
    """The optimizer, scheduler, loss and batches of one stage.

    `forward` calls the model for training: compiled if the trainer asks for that, and through `ddp`
    in a parallel trial.
    """

    def __init__(
        self,
        number: int,
        settings: Trainer,
        setup: Setup,
        forward: Forward,
        ddp: DistributedDataParallel | None,
    ) -> None:
        job, data, device = setup.job, setup.data, setup.replica.device
        self.settings = settings
        self._setup, self._forward, self._ddp = setup, forward, ddp
        seed_all(derive_seed(job.seed, "stage", number), device)
        self.task = setup.task(settings)
        validated = validated_splits(data, number)
        self.val_batches = {name: setup.batches(settings, name, x) for name, x in validated.items()}
        rows = data.train[min(number, len(data.train) - 1)]
        self.batches = setup.batches(settings, "train", rows)
        splits = {"train": rows, **validated}
        unsized = [name for name, each in splits.items() if not hasattr(each.source, "__len__")]
        for line in about_streams(settings, unsized):
            setup.log(line)
        self._batches_done = 0
        self.scale: tuple[Any, Any] | None = None
        """Under `scale_targets`, the mean and the standard deviation of the targets."""
        if settings.scale_targets:
            self.scale = data.facts["target_mean"], data.facts["target_std"]

        self._parameters = list(setup.model.parameters())
        self._stateful_parts: dict[str, Any] = {}
        if isinstance(criterion := self.task.criterion, nn.Module):
            if ddp and list(criterion.parameters()):
                raise TrialError("a loss with parameters cannot be shared between processes")
            self._parameters += criterion.parameters()
            self._stateful_parts["loss"] = criterion
        if not self._parameters:
            raise TrialError("model: it has no parameters to train")
        self.optimizer = build_optimizer(
            settings.optimizer, setup.model, self._parameters, settings.no_decay
        )
        self._needs_closure = needs_closure(self.optimizer)

        self._scaler = None
        # Under autocast, cuDNN may run a recurrent layer in fp16 whatever dtype was asked for.
        may_be_fp16 = settings.precision == "bf16" and device.type == "cuda"
        has_fp16_layer = may_be_fp16 and any(
            isinstance(x, nn.RNNBase) for x in setup.model.modules()
        )
        can_scale = not self._needs_closure and weight_dtype(setup.model) == torch.float32
        if settings.precision == "fp16" or (has_fp16_layer and can_scale):
            self._scaler = self._stateful_parts["scaler"] = torch.GradScaler(device.type)
        monitor = scheduler_goal(settings, job.objectives)
        self.schedule = Schedule(settings, self.optimizer, monitor, self.batches.count)
        if self.schedule.scheduler is not None:
            self._stateful_parts["scheduler"] = self.schedule.scheduler
        builtin = {}
        if settings.early_stopping and (goal := stopping_goal(settings, job.objectives)):
            builtin["early_stopping"] = StopEarly(settings.early_stopping, goal)
        self.callbacks = self._stateful_parts["callbacks"] = Callbacks(builtin)

    @functools.cached_property
    def _quick_step(self) -> Callable[[], object] | None:
        """A faster `optimizer.step`, or `None` if user code might change the optimizer."""
        settings = self.settings
        custom_scheduler = settings.scheduler and not settings.scheduler.is_builtin
        if settings.callbacks or custom_scheduler or not settings.optimizer.is_builtin:
            return None
        return quick_step(self.optimizer)

    def step(self, group: list[Batch], tally: Tally) -> Tensor:
        """Make one optimizer step from a group of batches, and return their mean loss."""
        if self.settings.adversarial:
            group = [self._attacked_if_due(batch) for batch in group]
        if self._needs_closure:
            # An optimizer such as LBFGS calls the closure many times in a step. Only the first call
            # counts towards the metrics.
            tallies = iter([tally])

            def closure() -> Any:
                loss = self._compute_gradients(group, next(tallies, None))
                losses = self._setup.replica.gather(float(loss))
                return loss.new_tensor(sum(losses) / len(losses))

            return torch.as_tensor(self.optimizer.step(closure))
        loss = self._compute_gradients(group, tally)
        if self._scaler:
            self._scaler.step(self.optimizer)
            self._scaler.update()
        else:
            (self._quick_step or self.optimizer.step)()
        return loss

    def losses(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, Any, Any]]:
        """The loss to minimise, and the unscaled (loss, outputs, targets) for the metrics."""
        if batch.size > 1:
            found = self.task.run(self._forward, batch)
        else:
            is_every_batch = self.settings.batch_size <= self._setup.replica.processes
            with single_row(self._setup.model, is_every_batch=is_every_batch):
                found = self.task.run(self._forward, batch)
        if self.scale is None:
            return found[0], found
        mean, std = self.scale
        return self.task.loss((found[1] - mean) / std, (batch.targets - mean) / std), found

    def state_dict(self, *, with_optimizer: bool) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._stateful_parts.items()}
        state |= {"batches": self._batches_done, "task": self.task.state_dict()}
        return state | ({"optimizer": self.optimizer.state_dict()} if with_optimizer else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "optimizer" in state:
            load_optimizer(self.optimizer, state["optimizer"])
        for name, part in self._stateful_parts.items():
            if name in state:  # whether bf16 has a scaler depends on the device
                part.load_state_dict(state[name])
        self._batches_done = state["batches"]
        self.task.class_axis = state.get("class_axis", self.task.class_axis)  # checkpoint format 1
        if "task" in state:
            self.task.load_state_dict(state["task"])

    def close(self) -> None:
        for batches in (self.batches, *self.val_batches.values()):
            batches.close()

    def _attacked_if_due(self, batch: Batch) -> Batch:
        attack, number = self.settings.adversarial, self._batches_done
        assert attack is not None
        self._batches_done += 1
        if not number:
            check_range(batch, attack)
        # Spread the attacked batches evenly, so that they make up the fraction `share`.
        if int((number + 1) * attack.share) == int(number * attack.share):
            return batch
        return attacked(batch, attack, self._setup.forward, self.task)

    def _compute_gradients(self, group: list[Batch], tally: Tally | None) -> Tensor:
        """Compute and clip the gradients of the group's mean loss, and return that loss.

        A group is the batches that are accumulated into one optimizer step.
        """
        for parameter in self._parameters:
            parameter.grad = None
        if len(group) == 1 and not self._ddp:
            loss = self._backward(group[0], 1.0, tally)
        else:
            *early, last = zip(group, self._loss_weights(group), strict=True)
            with self._ddp.no_sync() if self._ddp else contextlib.nullcontext():
                parts = [self._backward(*each, tally, more_follow=True) for each in early]
            loss = sum(parts, self._backward(*last, tally))
        clip_value, clip_norm = self.settings.clip_value, self.settings.clip_norm
        if self._scaler and (clip_value or clip_norm):
            self._scaler.unscale_(self.optimizer)
        if clip_value:
            nn.utils.clip_grad_value_(self._parameters, clip_value)
        if clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, clip_norm)
        return loss

    def _loss_weights(self, group: list[Batch]) -> list[float]:
        """The factor for each batch's loss that gives every row of the group the same weight.

        Batches can differ in size, and so can the ranks' parts of one batch.
        """
        processes = self._setup.replica.processes  # cancels DDP's averaging over the ranks
        if getattr(self.task.criterion, "reduction", None) == "sum":
            return [processes if batch.rows else 0 for batch in group]
        weight = processes / sum(batch.total for batch in group)
        return [batch.rows * weight for batch in group]

    def _backward(
        self, batch: Batch, weight: float, tally: Tally | None, *, more_follow: bool = False
    ) -> Tensor:
        loss, found = self.losses(batch)
        if tally:
            tally.add(*found, batch.rows)
        if weight != 1.0:
            loss = loss * weight
        (self._scaler.scale(loss) if self._scaler else loss).backward()  # type: ignore[no-untyped-call]
        if more_follow and self.settings.compile and self.settings.compile.mode:
            # A gradient may be an output of a CUDA graph, which the next batch would overwrite.
            for parameter in self._parameters:
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        return loss.detach()

    def diverged(self, loss: float, when: str) -> TrialError:
        advice = "lower the learning rate, set trainer.clip_norm, or look for NaN in the data"
        spread = self._setup.data.facts.get("target_std")
        if spread and spread > LARGE_SPREAD and not self.settings.scale_targets:
            advice = (
                f"the targets are large, with a standard deviation of {spread:.3g}, so set "
                f"trainer.scale_targets to true; or {advice}"
            )
        elif spread is None and self.task.kind == "regression":
            advice += ". If the targets are large numbers, scale them with trainer.target_transform"
        return TrialError(f"the training loss is not finite ({loss}) {when}; {advice}")
