"""Building the sampler or pruner that a step's `sampler` or `pruner` setting names."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from dasktrain.search.asha import AshaPruner
from dasktrain.search.samplers import GridSampler, RandomSampler
from dasktrain.search.view import Pruner, Sampler
from dasktrain.spec.schema.algorithms import AshaSettings, GpSettings, TpeSettings
from dasktrain.spec.schema.settings import Component
from dasktrain.spec.schema.space import Space

Resolve = Callable[[str], Any]
"""Imports the user's object with a name such as `module:Class`."""


def make_sampler(
    component: Component, space: Space, taken: Container[str], resolve: Resolve
) -> Sampler:
    if component.type == "random":
        return RandomSampler()
    if component.type == "grid":
        return GridSampler(space, taken)
    if component.type == "tpe":
        from dasktrain.search.tpe import TpeSampler

        return TpeSampler(TpeSettings(**component.arguments))
    if component.type == "gp":
        from dasktrain.search.gp import GpSampler

        return GpSampler(GpSettings(**component.arguments))
    sampler: Sampler = resolve(component.type)(**component.arguments)
    return sampler


def make_pruner(component: Component, resolve: Resolve, keep: int = 1) -> Pruner:
    if component.type == "asha":
        return AshaPruner(AshaSettings(**component.arguments), keep)
    pruner: Pruner = resolve(component.type)(**component.arguments)
    return pruner
