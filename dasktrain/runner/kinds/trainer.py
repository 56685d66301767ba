"""Running the built-in trainer. Importing this module imports torch."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping

from dasktrain.project.code import ProjectCode
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.spec.work import TrainerWork
from dasktrain.training import checks
from dasktrain.training.devices import check_device
from dasktrain.training.entry import evaluate, load_ahead, train


def references(work: TrainerWork) -> list[str]:
    return checks.references(work.desc)


def check(work: TrainerWork, *, evaluates: bool, objectives: Mapping[str, str]) -> list[str]:
    warnings = checks.check_desc(work.desc, evaluate=evaluates, objectives=objectives)
    if work.group_size > 1 and not evaluates:
        importlib.import_module(work.group_checks_module).check_group(work.settings)
    return warnings


def describe(work: TrainerWork) -> list[str]:
    return checks.describe_data(work.desc)


def check_node(work: TrainerWork, code: ProjectCode, gpu_count: int) -> None:
    if work.settings.device != "cpu":
        check_device(gpu_count)


def prepare(trial: RunningTrial) -> None:
    load_ahead(trial, evaluates=trial.assignment.evaluates)


def entry(work: TrainerWork, *, evaluates: bool) -> Callable[[RunningTrial], dict[str, float]]:
    return evaluate if evaluates else train
