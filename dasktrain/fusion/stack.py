"""Models of one shape side by side, and the steps that they take together."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dasktrain.fusion import torch_internals
from dasktrain.fusion.batching.memory import new_rows
from dasktrain.fusion.batching.program import Draws, Program
from dasktrain.fusion.blocks import Block, with_tensors
from dasktrain.fusion.tracing.trace import Trace, Value, whole_memory
from dasktrain.fusion.updating import Numbers, Updater


class Recorded(NamedTuple):
    """A step of one trial."""

    trace: Trace
    """It is given the model's tensors and then the batch's. It results in the tensors of `found`,
    and then in a gradient for each trained parameter."""
    found: tuple[Tensor, Any, Any]
    """The loss, the outputs and the targets."""
    size: int
    """How many tensors those are."""


@dataclass(eq=False)
class Chore:
    """What one trial wants done with a block of batches."""

    step: Step
    place: int
    block: Block
    numbers: Sequence[Numbers]
    """The optimizer's, for each batch. Empty if the block is only to be scored."""
    draws: Draws
    is_compared: bool = False
    gradients: Sequence[Tensor] = ()
    """Those of the first batch, if it is to be compared with a plain step."""
    found: tuple[Tensor, Any, Any] = field(init=False)
    """The loss, the outputs and the targets, each with a first axis for the batch."""


class Stack:
    """Always computes all its places, since another width could round differently."""

    def __init__(
        self, width: int, tensors: Sequence[Tensor], trained: Sequence[int], updater: Updater
    ) -> None:
        """`tensors` are those of one model, and `trained` the numbers of `updater`'s among them."""
        self.width, self.trained, self.updater = width, trained, updater
        own = dict(zip(trained, updater.rows, strict=True))
        self.rows = [
            own[number]
            if number in own
            else new_rows(width, t.untyped_storage().nbytes(), t.device)
            for number, t in enumerate(tensors)
        ]
        """The memory of each of the model's tensors."""
        self._first_model = [whole_memory(each).clone() for each in tensors]
        self.taken: set[int] = set()
        self.steps: dict[Hashable, deque[Step]] = defaultdict(lambda: deque(maxlen=width))
        """For each shape of batch, one for each value of the buffers that Python reads."""
        for place in range(width):
            self.vacate(place)

    def vacate(self, place: int) -> None:
        """An empty place is computed too, so it needs a model that has not diverged."""
        self.taken.discard(place)
        torch_internals.copy_all([rows[place] for rows in self.rows], self._first_model)


class Step:
    """A stack's way through batches of one shape, in training or in scoring."""

    def __init__(self, stack: Stack, recorded: Recorded, block: Block, place: int) -> None:
        """`recorded` is of the trial in `place`."""
        self.read = {number: stack.rows[number][place].clone() for number in recorded.trace.read}
        self.trace = recorded.trace
        self._stack, self._found, self.rows = stack, recorded.found, block.rows
        trace, before = recorded.trace, [rows.clone() for rows in stack.rows]
        try:
            self._program = program = Program(trace, stack.width, stack.rows)
        finally:
            for rows, saved in zip(stack.rows, before, strict=True):
                rows.copy_(saved)
        self._inputs = [
            program.memory.wide(Value.of(each[0].clone(memory_format=torch.contiguous_format), n))
            for n, each in enumerate(block.tensors, len(stack.rows))
        ]
        results = [each for each in program.results if each is not None]
        self._outputs, self._gradients = results[: recorded.size], results[recorded.size :]
        self.written = sorted(number for number in trace.written if number < len(stack.rows))
        """Which of the model's tensors the forward pass changes."""
        self._queued: list[Tensor] = []
        self._collected: list[Tensor] = []
        """The inputs and the outputs of a block's batches, by batch and then by place."""

    @property
    def trains(self) -> bool:
        return bool(self._gradients)

    def run(self, chores: Sequence[Chore]) -> None:
        stack, longest = self._stack, max(chore.block.steps for chore in chores)
        if not self._queued or len(self._queued[0]) < longest:
            self._make_room(longest, chores[0].block)
        for chore in chores:
            for queue, tensor in zip(self._queued, chore.block.tensors, strict=True):
                queue[: len(tensor), chore.place] = tensor
        ends = {chore.block.steps for chore in chores}
        for index in range(longest):
            if not index or index in ends:
                active = [chore for chore in chores if chore.block.steps > index]
                draws = {chore.place: chore.draws for chore in active}
                resting = sorted(stack.taken - draws.keys())
            for wide, queue in zip(self._inputs, self._queued, strict=True):
                wide.copy_(queue[index])
            self._compute(draws, resting, index)
            for chore in () if index else (each for each in chores if each.is_compared):
                chore.gradients = [wide[chore.place].clone() for wide in self._gradients]
            if self._gradients:
                torch_internals.copy_all(stack.updater.gradients, self._gradients)
                stack.updater.step({chore.place: chore.numbers[index] for chore in active})
        for chore in chores:
            own = [each[: chore.block.steps, chore.place].clone() for each in self._collected]
            chore.found = with_tensors(self._found, own)

    def _compute(self, draws: dict[int, Draws], resting: list[int], index: int) -> None:
        """A trial that has no batch in this step must keep its batch norm's statistics."""
        changing = [self._stack.rows[number] for number in self.written] if resting else []
        before = [rows[resting] for rows in changing]
        self._program.run(draws)
        for collected, wide in zip(self._collected, self._outputs, strict=True):
            collected[index] = wide
        for rows, saved in zip(changing, before, strict=True):
            rows[resting] = saved

    def _make_room(self, steps: int, block: Block) -> None:
        """An empty place gets a real batch too, since the model may not take any other."""
        self._queued = [
            each[0].expand(steps, *wide.shape).clone(memory_format=torch.contiguous_format)
            for each, wide in zip(block.tensors, self._inputs, strict=True)
        ]
        self._collected = [wide.new_empty((steps, *wide.shape)) for wide in self._outputs]


def run_together(queues: Sequence[Sequence[Chore]]) -> None:
    """Do each trial's chores in their order, and those that have the same step at once."""
    waiting = [list(queue) for queue in queues]
    while heads := [queue[0] for queue in waiting if queue]:
        step = max(heads, key=lambda chore: chore.step.rows).step
        step.run([queue.pop(0) for queue in waiting if queue and queue[0].step is step])
