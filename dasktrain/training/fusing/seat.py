"""One trial's place in a stack. The stack trains, and the trial's own model gets the results."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dasktrain.spec.work import TrainerWork
from dasktrain.training.fusing.blocks import Block
from dasktrain.training.fusing.likeness import likeness_of
from dasktrain.training.fusing.recording import record, unfusable
from dasktrain.training.fusing.stack import Recorded, Stack, Step
from dasktrain.training.fusing.tape import whole_memory
from dasktrain.training.fusing.updating import Updater
from dasktrain.training.models import Head
from dasktrain.training.nested import map_tensors, tensors_in
from dasktrain.training.seeds import generators_kept
from dasktrain.training.setup import Setup
from dasktrain.training.stage import Stage

Stacks = dict[bytes, Stack]
"""A runner's stacks, by the likeness of their models."""


class Seat:
    def __init__(self, setup: Setup, stage: Stage, stacks: Stacks, block: Block) -> None:
        """The model must be in training mode, and have seen a batch. `block` is of training."""
        self._setup, self._stage = setup, stage
        _scale_by_tensors(setup, stage)
        groups = [group["params"] for group in stage.optimizer.param_groups]
        decided = (TrainerWork(setup.job.desc).fuse_group, repr(stage.task.state_dict()))
        likeness = likeness_of((setup.model, stage.task.criterion, stage.scale, groups, decided))
        self._tensors = likeness.tensors
        self._memories = [whole_memory(each) for each in self._tensors]
        self._numbers = {each.untyped_storage(): n for n, each in enumerate(self._tensors)}
        self._trained = [each for group in groups for each in group if each.requires_grad]
        if likeness.digest not in stacks:
            for digest in [digest for digest, stack in stacks.items() if not stack.taken]:
                del stacks[digest]
            if stacks:
                setup.log(
                    "its model differs from its neighbours' in more than its tensors' values, "
                    "so it trains apart from them, and slowly; keep such numbers in buffers"
                )
            stacks[likeness.digest] = self._new_stack(groups, block)
        self._stack = stack = stacks[likeness.digest]
        by_number = {self._number_of(each): each for each in self._trained}
        self._trained = [by_number[number] for number in stack.trained]
        self.place = min(set(range(stack.width)) - stack.taken)
        self._rows = [rows[self.place] for rows in stack.rows]
        torch._foreach_copy_(self._rows, self._memories)
        stack.updater.seat(self.place, self._trained, stage.optimizer, stage.settings)
        stack.taken.add(self.place)

    def leave(self) -> None:
        self._stack.taken.discard(self.place)

    def step_for(self, block: Block, *, trains: bool) -> Step:
        key = (trains, block.rows, *((each.shape[1:], each.dtype) for each in block.tensors))
        if key not in self._stack.steps:
            recorded = self._record(block, trains=trains)
            if None in recorded.tape.results:
                raise unfusable("which parameters get a gradient depends on the size of the batch")
            self._stack.steps[key] = Step(self._stack, recorded, block)
        return self._stack.steps[key]

    def fetch(self, steps: Sequence[Step]) -> None:
        """Bring the trial's model up to date with what these steps have done."""
        changed = {number for step in steps for number in step.written}
        changed.update(self._stack.trained if steps[0].trains else ())
        for number in changed:
            self._memories[number].copy_(self._rows[number])

    def _number_of(self, tensor: Tensor) -> int:
        return self._numbers[tensor.untyped_storage()]

    def _new_stack(self, groups: Sequence[Sequence[Tensor]], block: Block) -> Stack:
        recorded = self._record(block, trains=True)
        gradients = zip(self._trained, recorded.tape.results[recorded.size :], strict=True)
        used = {each for each, gradient in gradients if gradient is not None}
        groups = [[each for each in group if each in used] for group in groups]
        width = self._stage.settings.fuse
        updater = Updater(width, groups, self._stage.optimizer)
        trained = [self._number_of(each) for group in groups for each in group]
        stack = Stack(width, self._tensors, trained, updater)
        for rows, memory in zip(stack.rows, self._memories, strict=True):
            rows.copy_(memory)  # an empty place needs a model too
        return stack

    def _record(self, block: Block, *, trains: bool) -> Recorded:
        setup, stage = self._setup, self._stage
        inputs = [each[0].clone(memory_format=torch.contiguous_format) for each in block.tensors]
        batch = block.batch_of(inputs)
        found: Any = None

        def run() -> list[Tensor | None]:
            nonlocal found
            if not trains:
                found = stage.task.run(setup.forward, batch)
                return list(tensors_in(found))
            minimised, found = stage.losses(batch)
            gradients = torch.autograd.grad(minimised, self._trained, allow_unused=True)
            return [*tensors_in(found), *gradients]

        with contextlib.ExitStack() as undo, torch.set_grad_enabled(trains):
            undo.enter_context(generators_kept(setup.replica.device))
            undo.callback(torch._foreach_copy_, self._memories, [m.clone() for m in self._memories])
            tape = record(run, setup.model, self._tensors, self._trained, inputs)
        return Recorded(tape, map_tensors(Tensor.detach, found), len(list(tensors_in(found))))


def _scale_by_tensors(setup: Setup, stage: Stage) -> None:
    """Each fold has its own mean and spread of the targets, and only tensors may differ."""

    def tensors(*numbers: Any) -> Any:
        return tuple(torch.tensor(each, device=setup.replica.device) for each in numbers)

    stage.scale = stage.scale and tensors(*stage.scale)
    for head in setup.model.modules():
        if isinstance(head, Head) and head.mean is not None:
            head.mean, head.std = tensors(head.mean, head.std or 1.0)
