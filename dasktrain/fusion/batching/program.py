"""A tape, made ready to run for all places of a stack at once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dasktrain.fusion.batching.calls import Call
from dasktrain.fusion.batching.memory import Memory
from dasktrain.fusion.batching.operators import place_by_place, widen
from dasktrain.fusion.tracing.trace import Operation, Trace

Draws = dict[torch.Generator, Tensor]
"""One trial's states of torch's default generators."""


def current_draws(device: torch.device) -> Draws:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return {each: each.get_state() for each in generators}


class Program:
    """Making one overwrites the `given` memories, which are the tape's first."""

    def __init__(self, trace: Trace, width: int, given: Sequence[Tensor]) -> None:
        self.memory = memory = Memory(width, trace.memories, given)
        # The batch is filled in before the first operation, so it cannot have a spent memory.
        for number in sorted(set(range(len(trace.memories))) - trace.made):
            memory.rows(number)
        self._active: dict[int, Draws] = {}
        self._calls: list[Call] = []
        for operation, spent in zip(trace.operations, trace.spent_memories(), strict=True):
            if operation.is_random:
                self._calls.append(_Drawing(operation, memory, self._active))
            else:
                self._calls += widen(operation, memory)
            for number in spent:
                memory.release(number)
        self.results = [None if each is None else memory.wide(each) for each in trace.results]

    def run(self, active: dict[int, Draws]) -> None:
        """Every place is computed, but only the `active` ones draw random numbers."""
        self._active.clear()
        self._active.update(active)
        for call in self._calls:
            call()


class _Drawing:
    """A random operation, for which each active place has its own state of the generators."""

    def __init__(self, operation: Operation, memory: Memory, active: dict[int, Draws]) -> None:
        self._calls, self._active = place_by_place(operation, memory), active
        self._outputs = [memory.wide(value) for value in operation.outputs]

    def __call__(self) -> None:
        for place, draws in self._active.items():
            for generator, state in draws.items():
                generator.set_state(state)
            self._calls[place]()
            for generator in draws:
                draws[generator] = generator.get_state()
        # The others need sound numbers too: dropout would scale an old mask again and again.
        if others := [each for each in range(len(self._calls)) if each not in self._active]:
            for wide in self._outputs:
                wide[others] = wide[next(iter(self._active))].clone()
