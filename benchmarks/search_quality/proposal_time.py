"""How long the `auto` sampler takes for one proposal late in a search."""

import dataclasses
import random
import statistics
import time

from benchmarks.tables import table
from dasktrain.search.algorithms import make_sampler
from dasktrain.search.samplers import draw
from dasktrain.search.view import Search, SearchTrial
from dasktrain.spec.planning.auto import best_sampler
from dasktrain.spec.schema.settings import Component
from dasktrain.spec.schema.space import Domain, Space

_SPACE = {
    **{f"x{index}": Domain(loguniform=[1e-5, 1]) for index in range(8)},
    "layers": Domain(int=[1, 8]),
    "optimizer": Domain(choice=["adam", "adamw", "sgd"]),
    "momentum": Domain(uniform=[0, 1], when={"optimizer": ["sgd"]}),
}
_EPOCHS = 50
_REPEATS = 5


def time_proposals(trials: int) -> str:
    """Time the first proposal of new samplers, as after a restart, so that no cache helps."""
    rows = []
    for name, pauses in (("pausing", True), ("not pausing", False)):
        past = [_past_trial(number, pauses) for number in range(trials)]
        settings = Component.model_validate(best_sampler(pauses=pauses, objectives=1))
        seconds = [_seconds_to_propose(settings, past, seed) for seed in range(_REPEATS)]
        rows.append([name, f"{statistics.median(seconds):.3f} s", f"{max(seconds):.3f} s"])
    return table([f"a proposal after {trials:,} trials", "median", "slowest"], rows)


def _past_trial(number: int, is_pruned: bool) -> SearchTrial:
    dice = random.Random(number)
    curve = {epoch + 1: dice.random() for epoch in range(_EPOCHS)}
    hps = draw(_SPACE, number, {})
    trial = SearchTrial(number=number, hps=hps, status="pruned", performance={}, curve=curve)
    finished = dataclasses.replace(trial, status="finished", performance={"loss": dice.random()})
    return trial if is_pruned else finished


def _seconds_to_propose(settings: Component, past: list[SearchTrial], seed: int) -> float:
    sampler = make_sampler(settings, Space(_SPACE), taken=(), resolve=__import__)
    search = Search(
        number=len(past), seed=seed, space=_SPACE, objectives={"loss": "min"}, _others=lambda: past
    )
    start = time.perf_counter()
    sampler.propose(search)
    return time.perf_counter() - start
