"""Goals: the metrics watched by a trial's objectives, early stopping and scheduler."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from dasktrain.errors import SettingError, TrialError
from dasktrain.spec.schema.settings import suggest
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.optim.optimizers import scheduler_interval
from dasktrain.training.scoring.losses import kind_of_loss
from dasktrain.training.scoring.metrics import CLASS_METRICS, DIRECTIONS, ERROR_METRICS


@dataclass(frozen=True)
class Goal:
    """A watched metric. `key` is the setting that names it; `mode` is `min`, `max` or unknown."""

    key: str
    metric: str
    mode: str | None

    def value_in(self, metrics: Mapping[str, float]) -> float:
        if self.metric not in metrics:
            seen = ", ".join(sorted(metrics))
            raise TrialError(f'{self.key}: there is no metric "{self.metric}"; there are: {seen}')
        return metrics[self.metric]

    def improves(self, value: float, best: float | None, by: float = 0.0) -> bool:
        if best is None or math.isnan(best):
            return not math.isnan(value)
        return value < best - by if self.mode == "min" else value > best + by


def objective_goals(objectives: Mapping[str, str]) -> list[Goal]:
    return [Goal(f"objectives.{metric}", metric, mode) for metric, mode in objectives.items()]


def stopping_goal(trainer: Trainer, objectives: Mapping[str, str]) -> Goal | None:
    if not (stopping := trainer.early_stopping):
        return None
    key = "trainer.early_stopping.metric"
    return _goal(key, stopping.metric, stopping.mode, trainer, objectives)


def scheduler_goal(trainer: Trainer, objectives: Mapping[str, str]) -> Goal | None:
    if not trainer.scheduler or scheduler_interval(trainer) != "metric":
        return None
    monitor, mode = trainer.scheduler.monitor, trainer.scheduler.arguments.get("mode")
    return _goal("trainer.scheduler.monitor", monitor, mode, trainer, objectives)


def all_goals(trainer: Trainer, objectives: Mapping[str, str]) -> list[Goal]:
    goals = objective_goals(objectives)
    for stage in trainer.by_stage():
        goals += filter(None, (stopping_goal(stage, objectives), scheduler_goal(stage, objectives)))
    return goals


def is_validated(split: str) -> bool:
    """Whether training scores this split. All others are left to `evaluate` steps."""
    return split == "val" or split.startswith("val_")


def implied_task(trainer: Trainer, objectives: Mapping[str, str]) -> str | None:
    """`classification` or `regression`, if the loss or the metrics leave no doubt."""
    if kind := kind_of_loss(trainer.by_stage()[-1].loss):
        return "regression" if kind == "regression" else "classification"
    names = {each.type for each in (trainer.metrics or {}).values()}
    names |= {_split_and_metric(goal.metric, trainer)[1] for goal in all_goals(trainer, objectives)}
    if names & set(CLASS_METRICS):
        return "classification"
    return "regression" if names & set(ERROR_METRICS) else None


def check_goal(goal: Goal, trainer: Trainer, splits: set[str] | None, evaluate: bool) -> None:
    """Refuse a goal that can never be measured. `splits` are the data's, if they are known."""
    split, metric = _split_and_metric(goal.metric, trainer)
    possible = _possible_metrics(trainer, evaluate)
    if metric not in possible:
        if trainer.callbacks and not evaluate:
            return  # a callback may add the metric
        usual = ("val", "test") if evaluate else ("train", "val")
        advice = suggest(goal.metric, [f"{split}_{name}" for split in usual for name in possible])
        if metric:
            advice = f"add {metric} to trainer.metrics"
        raise SettingError(goal.key, f'the trainer reports no "{goal.metric}"; {advice}')
    if evaluate and split == "train":
        problem = "an evaluate step does not score train; give the step its own objectives"
    elif not evaluate and split != "train" and not is_validated(split):
        problem = f'training scores only train, val and val_* splits; use "val_{metric}"'
    elif split == "train" and metric == "adversarial_accuracy":
        problem = f'train is not scored under attack; use "val_{metric}"'
    elif splits is not None and split not in splits:
        problem = f'the data has no split "{split}"; add data.splits.{split}'
        problem += " or data.test_split" if split == "test" else ""
    else:
        return
    raise SettingError(goal.key, problem)


def _possible_metrics(trainer: Trainer, evaluate: bool) -> list[str]:
    kind = kind_of_loss(trainer.by_stage()[-1].loss)
    names = ["loss", *(trainer.metrics or ())]
    if trainer.metrics is None:
        names += ["accuracy"] if kind != "regression" else []
        names += ERROR_METRICS if kind in (None, "regression") else []
    return names + (["adversarial_accuracy"] if evaluate and trainer.attack() else [])


def _split_and_metric(name: str, trainer: Trainer) -> tuple[str, str]:
    """Split `val_loss` into `val` and `loss`. Both are empty if `name` ends in no known metric."""
    for metric in sorted({*DIRECTIONS, *(trainer.metrics or ())}, key=len, reverse=True):
        if name.endswith(f"_{metric}"):
            return name.removesuffix(f"_{metric}"), metric
    return "", ""


def _goal(
    key: str, metric: str | None, mode: str | None, trainer: Trainer, objectives: Mapping[str, str]
) -> Goal:
    metric = metric or next(iter(objectives))
    name = _split_and_metric(metric, trainer)[1]
    if trainer.metrics and name in trainer.metrics:
        name = trainer.metrics[name].type
    return Goal(key, metric, mode or objectives.get(metric) or DIRECTIONS.get(name))
