"""One trial's slot in a stack: copying its model in and out, and checking the fused step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dasktrain.data.nested import map_tensors, tensors_in
from dasktrain.data.splits import Batch
from dasktrain.fusion import torch_internals
from dasktrain.fusion.blocks import Block
from dasktrain.fusion.refusal import unfusable
from dasktrain.fusion.stack import BlockRequest, Draws, Recorded, Stack, Step
from dasktrain.fusion.tracing.recording import in_simple_operators, record
from dasktrain.fusion.tracing.signature import plain_state, signature_of
from dasktrain.fusion.tracing.trace import storage_bytes
from dasktrain.fusion.updating import Updater
from dasktrain.seeds import generators_kept
from dasktrain.spec.work import TrainerWork
from dasktrain.training.loop.stage import Stage
from dasktrain.training.models import Head
from dasktrain.training.modes import has_own_modes
from dasktrain.training.setup import Setup

Stacks = dict[bytes, Stack]
"""A runner's stacks, by the digest of their models' signature."""

_NOT_BATCHED = (
    "its model has a Python number that differs from the other trials', so it trains apart from "
    "them, and slowly; keep that number in a buffer, and use it as a tensor"
)


class ModelSlot:
    def __init__(self, setup: Setup, stage: Stage, stacks: Stacks, block: Block) -> None:
        """Join a stack. The model must be in training mode, and `first_batch` must have run."""
        self._setup, self._stage = setup, stage
        _scale_by_tensors(setup, stage)
        _separate_recurrent_weights(setup.model)
        groups = [group["params"] for group in stage.optimizer.param_groups]
        decided = (TrainerWork(setup.job.desc).group_key, repr(stage.task.state_dict()))
        traced = (setup.model, stage.task.criterion, stage.scale, groups, decided)
        signature, self._tensors = signature_of(traced)
        self._at_first = self._plain_state() if has_own_modes(setup.model) else None
        self._storages = [storage_bytes(each) for each in self._tensors]
        self._numbers = {each.untyped_storage(): n for n, each in enumerate(self._tensors)}
        self._trained = [each for group in groups for each in group if each.requires_grad]
        if signature not in stacks:
            for digest in [digest for digest, stack in stacks.items() if not stack.taken]:
                del stacks[digest]
            if stacks:
                setup.log(_NOT_BATCHED)
            stacks[signature] = self._new_stack(groups, block)
        self._stack = stack = stacks[signature]
        by_number = {self._number_of(each): each for each in self._trained}
        self._trained = [by_number[number] for number in stack.trained]
        self.index = min(set(range(stack.width)) - stack.taken)
        self._rows = [rows[self.index] for rows in stack.rows]
        stack.updater.adopt(self.index, self._trained, stage.optimizer, stage.settings)
        stack.taken.add(self.index)

    def leave(self) -> None:
        self._stack.vacate(self.index)

    def put(self, *, trains: bool) -> None:
        """Copy the model into the stack. Repeat after `train()` or `eval()`: both may edit it."""
        torch_internals.copy_all(self._rows, self._storages)
        if trains and self._at_first:
            for name, value in self._plain_state().items():
                if self._at_first.get(name, value) != value:
                    raise unfusable(f"each epoch changes {name}")

    def step_for(self, block: Block, *, trains: bool) -> Step:
        shapes = ((each.shape[1:], each.dtype) for each in block.tensors)
        steps = self._stack.steps[trains, block.rows, *shapes]
        for step in steps:
            if all(torch.equal(self._storages[n], value) for n, value in step.read.items()):
                return step
        if steps:
            self._setup.log(_NOT_BATCHED)
        recorded = self._record(block, trains=trains)
        if None in recorded.trace.results:
            raise unfusable("which parameters get a gradient differs between batches or trials")
        steps.append(Step(self._stack, recorded, block, self.index))
        return steps[-1]

    def compare(self, request: BlockRequest, draws: Draws) -> None:
        """Refuse the trial if the fused step on the first batch differs from an unfused one.

        This must be called before `fetch`. `draws` are the RNG states from before the fused step.
        """
        block, trains = request.block, request.step.trains
        with self._rolled_back(), in_simple_operators():
            for generator, state in draws.items():
                generator.set_state(state)
            found, gradients = self._plain_step(
                block.batch_of(block.first_tensors()), trains=trains
            )
            plain = [each.detach().clone() for each in tensors_in(found)]
        fused = [each[0] for each in tensors_in(request.found)]
        dtype = torch.bfloat16 if self._stage.settings.precision == "bf16" else torch.float32
        tolerance = torch.finfo(dtype).eps ** 0.5
        parts: list[tuple[Any, Any]] = [(fused[:1], plain[:1]), (fused, plain)]
        parts += [(request.gradients, [x for x in gradients if x is not None])] if trains else []
        if all(_agree(*each, tolerance) for each in parts):
            return
        # Near a minimum the gradient is mostly rounding error, so only a large gap is proof.
        is_far = _is_beyond_rounding(fused, plain, tolerance)
        if is_far or not self._record(block, trains=trains).trace.does_the_same_as(
            request.step.trace
        ):
            raise unfusable(
                "a fused step differs from a plain one, so the model or the loss depends on "
                "something besides its tensors and the batch, such as a global that has changed"
            )

    def fetch(self, steps: Sequence[Step]) -> None:
        """Copy the tensors that `steps` have changed from the stack back to the trial's model."""
        changed = {number for step in steps for number in step.written}
        changed.update(self._stack.trained if steps[0].trains else ())
        for number in changed:
            self._storages[number].copy_(self._rows[number])

    def _plain_state(self) -> dict[str, object]:
        return plain_state(self._setup.model, self._stage.task.criterion)

    def _number_of(self, tensor: Tensor) -> int:
        return self._numbers[tensor.untyped_storage()]

    def _new_stack(self, groups: Sequence[Sequence[Tensor]], block: Block) -> Stack:
        recorded = self._record(block, trains=True)
        gradients = zip(self._trained, recorded.trace.results[recorded.size :], strict=True)
        used = {each for each, gradient in gradients if gradient is not None}
        groups = [[each for each in group if each in used] for group in groups]
        width = self._stage.settings.fuse
        updater = Updater(width, groups, self._stage.optimizer)
        trained = [self._number_of(each) for group in groups for each in group]
        return Stack(width, self._tensors, trained, updater)

    def _record(self, block: Block, *, trains: bool) -> Recorded:
        inputs = block.first_tensors()
        found: Any = None

        def run() -> list[Tensor | None]:
            nonlocal found
            found, gradients = self._plain_step(block.batch_of(inputs), trains=trains)
            return [*tensors_in(found), *gradients]

        with self._rolled_back():
            trace = record(run, self._plain_state, self._tensors, self._trained, inputs)
        return Recorded(trace, map_tensors(Tensor.detach, found), len(list(tensors_in(found))))

    def _plain_step(self, batch: Batch, *, trains: bool) -> tuple[Any, list[Tensor | None]]:
        """Run the trial's own model. Returns (loss, outputs, targets), and the gradients."""
        with torch.set_grad_enabled(trains):
            if not trains:
                return self._stage.task.run(self._setup.forward, batch), []
            minimised, found = self._stage.losses(batch)
            minimised.backward()  # type: ignore[no-untyped-call]
        gradients = [each.grad for each in self._trained]
        for each in self._trained:
            each.grad = None
        return found, gradients

    @contextlib.contextmanager
    def _rolled_back(self) -> Iterator[None]:
        before = [each.clone() for each in self._storages]
        with generators_kept(self._setup.replica.device):
            try:
                yield
            finally:
                torch_internals.copy_all(self._storages, before)


def _separate_recurrent_weights(model: nn.Module) -> None:
    """Give each RNN weight its own storage, as a stack needs. cuDNN packs them into one."""
    for layer in model.modules():
        for weight in layer.parameters() if isinstance(layer, nn.RNNBase) else ():
            weight.data = weight.data.clone()


def first_batch(setup: Setup, stage: Stage, block: Block) -> Any:
    """Run the unfused model once, so that the task detects its kind and lazy layers initialise.

    Returns the loss, the outputs and the targets. The model's tensors keep their values.
    """
    model = setup.model
    known = [each for each in (*model.parameters(), *model.buffers()) if not is_lazy(each)]
    with torch.no_grad():
        before = [each.clone() for each in known]
        flags = [dict(vars(each)) for each in model.modules()]
        _, found = stage.losses(block.batch_of([each[0].clone() for each in block.tensors]))
        pairs = zip(known, before, strict=True)
        is_set = any(isinstance(now, nn.Parameter) and not now.equal(old) for now, old in pairs)
        for now, old in zip(known, before, strict=True):
            now.copy_(old)
    for flag, module in zip(flags, model.modules(), strict=False) if is_set else ():
        if any(
            isinstance(value, int) and flag.get(k) != value for k, value in vars(module).items()
        ):
            raise unfusable(f"{type(module).__name__} sets parameters from the first batch")
    return found


def _scale_by_tensors(setup: Setup, stage: Stage) -> None:
    """Store the targets' mean and std as tensors, so that they may differ between slots."""

    def tensors(*numbers: Any) -> Any:
        return tuple(torch.tensor(each, device=setup.replica.device) for each in numbers)

    stage.scale = stage.scale and tensors(*stage.scale)
    for head in setup.model.modules():
        if isinstance(head, Head) and head.mean is not None:
            head.mean, head.std = tensors(head.mean, head.std or 1.0)


def _agree(fused: Sequence[Tensor], plain: Sequence[Tensor], tolerance: float) -> bool:
    """Whether two lists of tensors, each flattened, differ only by rounding. NaN matches all."""
    if [each.shape for each in fused] != [each.shape for each in plain]:
        return False
    ours, theirs = _vector(fused), _vector(plain)
    return not ours.dist(theirs) > tolerance * theirs.norm()


def _is_beyond_rounding(fused: Sequence[Tensor], plain: Sequence[Tensor], tolerance: float) -> bool:
    """Whether the loss (the first tensor) and most values of some output both differ widely.

    A few rows prove nothing: rounding can flip a `max` or `topk`, and change them by any amount.
    """
    if [each.shape for each in fused] != [each.shape for each in plain]:
        return True
    loss, *outputs = (
        ((ours - theirs).abs() > tolerance * (1 + theirs.abs().max())).float().mean() > 0.5
        for ours, theirs in zip(fused, plain, strict=True)
        if theirs.is_floating_point() and theirs.numel()
    )
    return bool(loss) and (any(outputs) or not outputs)


def _vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().flatten().float() for each in tensors])
