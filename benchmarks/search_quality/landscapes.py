"""The samplers on test functions, which have no curves and so no pruner."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import optuna

from benchmarks.project.landscapes import LANDSCAPES, Landscape
from benchmarks.search_quality.dasktrain_tuner import open_search, run_at_once
from benchmarks.tables import progress, table


def regret_of_dasktrain(sampler: str, landscape: Landscape, seed: int, trials: int) -> float:
    space = {f"params.{key}": {"uniform": list(ends)} for key, ends in landscape.bounds.items()}
    search = open_search(seed, function="f:f", space=space, sampler=sampler, trials=trials)
    return min(run_at_once(search, landscape.regret) for _ in range(trials))


def regret_of_optuna(landscape: Landscape, seed: int, trials: int) -> float:
    def objective(trial: optuna.Trial) -> float:
        bounds = landscape.bounds.items()
        return landscape.regret({key: trial.suggest_float(key, *ends) for key, ends in bounds})

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=trials)
    return study.best_value


_SAMPLERS: dict[str, Callable[[Landscape, int, int], float]] = {
    "dasktrain auto": partial(regret_of_dasktrain, "auto"),
    "dasktrain tpe": partial(regret_of_dasktrain, "tpe"),
    "Optuna TPE": regret_of_optuna,
    "dasktrain random": partial(regret_of_dasktrain, "random"),
}


def compare_samplers(seeds: int, trials: int) -> str:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    rows = []
    for name, landscape in LANDSCAPES.items():
        progress(f"{name}: {seeds} searches of {trials} trials with each sampler")
        regrets = {
            sampler: [regret(landscape, seed, trials) for seed in range(seeds)]
            for sampler, regret in _SAMPLERS.items()
        }
        rows += [[name, sampler, *_summary(found)] for sampler, found in regrets.items()]
    return table(["function", "sampler", "mean regret", "median", "worst"], rows)


def _summary(regrets: Sequence[float]) -> list[str]:
    error = statistics.stdev(regrets) / math.sqrt(len(regrets))
    mean = f"{statistics.fmean(regrets):.3f} ± {error:.3f}"
    return [mean, f"{statistics.median(regrets):.3f}", f"{max(regrets):.3f}"]
