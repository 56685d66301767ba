"""The methods that are compared on tables of curves."""

import itertools
from typing import Any

from benchmarks.search_quality import optuna_tuner, syne_tuner
from benchmarks.search_quality.dasktrain_tuner import DasktrainTuner
from benchmarks.search_quality.scores import Method


def _dasktrain(name: str, *, is_aside: bool = True, **keys: Any) -> Method:
    return Method(
        f"dasktrain {name}",
        lambda table, seed, budget: DasktrainTuner(table, seed, epoch_budget=budget, **keys),
        keeps_budget=True,
        is_aside=is_aside,
    )


def _optuna(sampler: str, pruner: str) -> Method:
    return Method(
        f"Optuna {sampler}, {pruner}",
        lambda table, seed, _: optuna_tuner.OptunaTuner(sampler, pruner, table, seed),
    )


AUTO = _dasktrain("auto", is_aside=False, sampler="auto", pruner="auto")
VARIANTS = [
    _dasktrain("auto, for a function", sampler="auto", pruner="auto", as_function=True),
    _dasktrain("random, pausing", sampler="random", pruner="auto"),
    _dasktrain("auto, not pausing", sampler="auto", pruner="asha"),
]
OPTUNA = list(
    itertools.starmap(_optuna, itertools.product(optuna_tuner.SAMPLERS, optuna_tuner.PRUNERS))
)
SYNE_TUNE = Method(
    "Syne Tune ASHA, CQR",
    lambda table, seed, _: syne_tuner.SyneTuner(table, seed),
    is_aside=True,
    is_slow=True,
)
