"""A tape, made ready to run for all places of a stack at once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dasktrain.training.fusing.memory import Memory
from dasktrain.training.fusing.recording import unfusable
from dasktrain.training.fusing.tape import Guard, Tape
from dasktrain.training.fusing.widening import Call, place_by_place, widen

Draws = dict[torch.Generator, Tensor]
"""One trial's states of torch's default generators."""


def current_draws(device: torch.device) -> Draws:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return {each: each.get_state() for each in generators}


class Program:
    """Making one overwrites the `given` memories, which are the tape's first."""

    def __init__(self, tape: Tape, width: int, given: Sequence[Tensor]) -> None:
        self.memory = memory = Memory(width, tape.memories, given)
        self._active: dict[int, Draws] = {}
        self._calls: list[Call] = []
        for entry in tape.entries:
            if isinstance(entry, Guard):
                self._calls.append(partial(_check, memory.wide(entry.value), entry))
            elif entry.is_random:
                self._calls.append(partial(_draw, place_by_place(entry, memory), self._active))
            else:
                self._calls += widen(entry, memory)
        self.results = [None if each is None else memory.wide(each) for each in tape.results]

    def run(self, active: dict[int, Draws]) -> None:
        """Every place is computed, but only the `active` ones draw random numbers."""
        self._active.clear()
        self._active.update(active)
        for call in self._calls:
            call()


def _draw(calls: Sequence[Call], active: dict[int, Draws]) -> None:
    for place, draws in active.items():
        for generator, state in draws.items():
            generator.set_state(state)
        calls[place]()
        for generator in draws:
            draws[generator] = generator.get_state()


def _check(wide: Tensor, guard: Guard) -> None:
    if not torch.equal(wide, guard.expected.expand_as(wide)):
        raise unfusable(f"{guard.line} reads a value that differs between trials or steps")
