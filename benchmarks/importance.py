"""How often an estimator of importance ranks first the keys that matter to a known function."""

import itertools
import warnings
from pathlib import Path

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from benchmarks.bench import Setup
from benchmarks.tables import table
from dasktrain.results.report.importance import importances
from tests.results.known_functions import CASES, searched
from tests.story import Story

_DISTRIBUTIONS = {
    "params.lr": FloatDistribution(1e-5, 1e-1, log=True),
    "params.opt": CategoricalDistribution(["adam", "sgd"]),
    "params.width": IntDistribution(1, 4),
    "params.dropout": FloatDistribution(0, 1),
}


def _orders(story: Story) -> dict[str, list[str]]:
    trials, study = list(story.step.trials.values()), optuna.create_study()
    for trial in trials:
        known = {"params": trial.plan.hps, "value": trial.performance["loss"]}
        study.add_trial(optuna.trial.create_trial(**known, distributions=_DISTRIBUTIONS))
    evaluators = {
        "fANOVA": optuna.importance.FanovaImportanceEvaluator(n_trees=16, seed=0),
        "PED-ANOVA": optuna.importance.PedAnovaImportanceEvaluator(),
        "impurity": optuna.importance.MeanDecreaseImpurityImportanceEvaluator(seed=0),
    }
    own = [effect.key for effect in importances(story.plan, trials)[0].effects]
    return {"dasktrain": own} | {
        name: list(optuna.importance.get_param_importances(study, evaluator=evaluator))
        for name, evaluator in evaluators.items()
    }


def importance(setup: Setup) -> str:
    seeds = 1 if setup.quick else 10
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    rows = []
    for case in CASES:
        right: dict[str, int] = {}
        for sampler, seed in itertools.product(("grid", "random"), range(seeds)):
            story, mattering = searched(Path(), case, sampler, 100 + seed)
            for name, order in _orders(story).items():
                right[name] = right.get(name, 0) + (set(order[: len(mattering)]) == mattering)
        rows.append([case, *map(str, right.values())])
    return table([f"right, of {2 * seeds} searches", *right], rows)
