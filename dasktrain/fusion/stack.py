"""A stack of models with the same architecture, and the steps that they take together."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dasktrain.fusion import torch_internals
from dasktrain.fusion.batching.memory import Memory, new_rows
from dasktrain.fusion.batching.operators import Call, batched_calls, slot_by_slot
from dasktrain.fusion.blocks import Block, with_tensors
from dasktrain.fusion.tracing.trace import Trace, Value, storage_bytes
from dasktrain.fusion.updating import Numbers, Updater

Draws = dict[torch.Generator, Tensor]
"""One trial's RNG state for each of torch's default generators."""


def current_rng_states(device: torch.device) -> Draws:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return {each: each.get_state() for each in generators}


class Recorded(NamedTuple):
    """One trial's traced step, with the structure of its results."""

    trace: Trace
    """The step's trace. Its inputs are the model's tensors, then the batch's. Its results are the
    tensors of `found`, then a gradient for each trained parameter."""
    found: tuple[Tensor, Any, Any]
    """The loss, the outputs and the targets."""
    size: int
    """The number of tensors in `found`."""


@dataclass(eq=False)
class BlockRequest:
    """One trial's request to train or score on a block of batches, and the results."""

    step: Step
    slot: int
    block: Block
    numbers: Sequence[Numbers]
    """The optimizer's hyperparameters for each batch. Empty if the block is only scored."""
    draws: Draws
    is_compared: bool = False
    gradients: Sequence[Tensor] = ()
    """The gradients of the first batch, kept only if `is_compared`."""
    found: tuple[Tensor, Any, Any] = field(init=False)
    """The loss, the outputs and the targets, each with a first axis for the batch."""


class Stack:
    """The tensors of `width` models. Empty slots are computed too, to keep rounding the same."""

    def __init__(
        self, width: int, tensors: Sequence[Tensor], trained: Sequence[int], updater: Updater
    ) -> None:
        """`tensors` are one model's, and `trained` indexes those that `updater` trains."""
        self.width, self.trained, self.updater = width, trained, updater
        own = dict(zip(trained, updater.rows, strict=True))
        self.rows = [
            own[number]
            if number in own
            else new_rows(width, t.untyped_storage().nbytes(), t.device)
            for number, t in enumerate(tensors)
        ]
        """For each of the model's tensors, its storage, with one row per slot."""
        self._first_model = [storage_bytes(each).clone() for each in tensors]
        self.taken: set[int] = set()
        self.steps: dict[Hashable, deque[Step]] = defaultdict(lambda: deque(maxlen=width))
        """Compiled steps by batch shape: one for each value of any buffers that Python reads."""
        for slot in range(width):
            self.vacate(slot)

    def vacate(self, slot: int) -> None:
        """Free `slot`, and reset its weights: it is still computed, so must not diverge."""
        self.taken.discard(slot)
        torch_internals.copy_all([rows[slot] for rows in self.rows], self._first_model)


class Step:
    """A stack's batched training or scoring step for batches of one shape."""

    def __init__(self, stack: Stack, recorded: Recorded, block: Block, slot: int) -> None:
        """Compile `recorded`, which is a step of the trial in `slot`."""
        self.read = {number: stack.rows[number][slot].clone() for number in recorded.trace.read}
        self.trace = recorded.trace
        self._stack, self._found, self.rows = stack, recorded.found, block.rows
        trace, before = recorded.trace, [rows.clone() for rows in stack.rows]
        memory = Memory(stack.width, trace.storages, stack.rows)
        self._active: dict[int, Draws] = {}
        """The RNG states of the slots that have a batch. The compiled calls share this dict."""
        try:
            self._calls = _compile(trace, memory, self._active)
        finally:
            for rows, saved in zip(stack.rows, before, strict=True):
                rows.copy_(saved)
        self._inputs = [
            memory.batched(Value.of(each, n))
            for n, each in enumerate(block.first_tensors(), len(stack.rows))
        ]
        results = [memory.batched(each) for each in trace.results if each is not None]
        self._outputs, self._gradients = results[: recorded.size], results[recorded.size :]
        self.trains = bool(self._gradients)
        self.written = sorted(number for number in trace.written if number < len(stack.rows))
        """The indices of the model's tensors that the forward pass changes in place."""
        self._queued: list[Tensor] = []
        self._collected: list[Tensor] = []
        """Buffers for a block's inputs and outputs, indexed by batch and then by slot."""

    def run(self, requests: Sequence[BlockRequest]) -> None:
        stack, longest = self._stack, max(request.block.steps for request in requests)
        if not self._queued or len(self._queued[0]) < longest:
            self._allocate_queues(longest, requests[0].block)
        for request in requests:
            for queue, tensor in zip(self._queued, request.block.tensors, strict=True):
                queue[: len(tensor), request.slot] = tensor
        ends = {request.block.steps for request in requests}
        for index in range(longest):
            if not index or index in ends:
                active = [request for request in requests if request.block.steps > index]
                self._active.clear()
                self._active.update({request.slot: request.draws for request in active})
                idle = sorted(stack.taken - self._active.keys())
            for batched, queue in zip(self._inputs, self._queued, strict=True):
                batched.copy_(queue[index])
            self._compute(idle, index)
            for request in () if index else (each for each in requests if each.is_compared):
                request.gradients = [batched[request.slot].clone() for batched in self._gradients]
            if self.trains:
                torch_internals.copy_all(stack.updater.gradients, self._gradients)
                stack.updater.step({request.slot: request.numbers[index] for request in active})
        for request in requests:
            own = [each[: request.block.steps, request.slot].clone() for each in self._collected]
            request.found = with_tensors(self._found, own)

    def _compute(self, idle: list[int], index: int) -> None:
        """Run batch `index`, and restore the `idle` slots' buffers, such as batch norm's."""
        changing = [self._stack.rows[number] for number in self.written] if idle else []
        before = [rows[idle] for rows in changing]
        for call in self._calls:
            call()
        for collected, batched in zip(self._collected, self._outputs, strict=True):
            collected[index] = batched
        for rows, saved in zip(changing, before, strict=True):
            rows[idle] = saved

    def _allocate_queues(self, steps: int, block: Block) -> None:
        """Allocate a block's buffers. Each slot gets a real batch: the model may reject zeros."""
        self._queued = [
            each[0].expand(steps, *batched.shape).clone(memory_format=torch.contiguous_format)
            for each, batched in zip(block.tensors, self._inputs, strict=True)
        ]
        self._collected = [batched.new_empty((steps, *batched.shape)) for batched in self._outputs]


def _compile(trace: Trace, memory: Memory, active: dict[int, Draws]) -> list[Call]:
    """The batched calls of a trace. Building them overwrites the models' storages.

    The calls compute all slots, and draw random numbers for the slots in `active` when they run.
    """
    # Allocate the inputs first: they are filled before the step, so cannot reuse a storage.
    for number in sorted(set(range(len(trace.storages))) - trace.made):
        memory.rows(number)
    calls: list[Call] = []
    for operation, dead in zip(trace.operations, trace.dead_storages(), strict=True):
        if operation.is_random:
            outputs = [memory.batched(value) for value in operation.outputs]
            calls.append(partial(_draw, slot_by_slot(operation, memory), outputs, active))
        else:
            calls += batched_calls(operation, memory)
        for number in dead:
            memory.release(number)
    return calls


def _draw(calls: Sequence[Call], outputs: Sequence[Tensor], active: dict[int, Draws]) -> None:
    """Run a random operation once per active slot, each with its own trial's RNG state."""
    for slot, draws in active.items():
        for generator, state in draws.items():
            generator.set_state(state)
        calls[slot]()
        for generator in draws:
            draws[generator] = generator.get_state()
    # Refill the inactive slots too, or dropout would rescale a stale mask at every step.
    if others := [each for each in range(len(calls)) if each not in active]:
        for batched in outputs:
            batched[others] = batched[next(iter(active))].clone()
