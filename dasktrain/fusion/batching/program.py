"""A trace compiled into calls that run all slots of a stack at once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dasktrain.fusion.batching.calls import Call
from dasktrain.fusion.batching.memory import Memory
from dasktrain.fusion.batching.operators import batched_calls, slot_by_slot
from dasktrain.fusion.tracing.trace import Operation, Trace

Draws = dict[torch.Generator, Tensor]
"""One trial's RNG state for each of torch's default generators."""


def current_rng_states(device: torch.device) -> Draws:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return {each: each.get_state() for each in generators}


class Program:
    """The batched calls of a trace. Building them overwrites the `given` model storages."""

    def __init__(self, trace: Trace, width: int, given: Sequence[Tensor]) -> None:
        self.memory = memory = Memory(width, trace.storages, given)
        # Allocate the inputs first: they are filled before the step, so cannot reuse a storage.
        for number in sorted(set(range(len(trace.storages))) - trace.made):
            memory.rows(number)
        self._active: dict[int, Draws] = {}
        self._calls: list[Call] = []
        for operation, dead in zip(trace.operations, trace.dead_storages(), strict=True):
            if operation.is_random:
                self._calls.append(_RandomCall(operation, memory, self._active))
            else:
                self._calls += batched_calls(operation, memory)
            for number in dead:
                memory.release(number)
        self.results = [None if each is None else memory.batched(each) for each in trace.results]

    def run(self, active: dict[int, Draws]) -> None:
        """Run one step in all slots. Only the `active` slots draw random numbers."""
        self._active.clear()
        self._active.update(active)
        for call in self._calls:
            call()


class _RandomCall:
    """Runs a random operation once per active slot, each with its own trial's RNG state."""

    def __init__(self, operation: Operation, memory: Memory, active: dict[int, Draws]) -> None:
        self._calls, self._active = slot_by_slot(operation, memory), active
        self._outputs = [memory.batched(value) for value in operation.outputs]

    def __call__(self) -> None:
        for slot, draws in self._active.items():
            for generator, state in draws.items():
                generator.set_state(state)
            self._calls[slot]()
            for generator in draws:
                draws[generator] = generator.get_state()
        # Refill the inactive slots too, or dropout would rescale a stale mask at every step.
        if others := [each for each in range(len(self._calls)) if each not in self._active]:
            for batched in self._outputs:
                batched[others] = batched[next(iter(self._active))].clone()
