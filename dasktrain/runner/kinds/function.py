"""Running a user's function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from dasktrain.errors import SettingError
from dasktrain.project.code import ProjectCode, resolve
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.runner.signatures import check_call
from dasktrain.spec.work import FunctionWork


def references(work: FunctionWork) -> list[str]:
    return [work.reference]


def check(work: FunctionWork, *, evaluates: bool, objectives: Mapping[str, str]) -> list[str]:
    function = resolve(work.reference)
    check_call("function", function, "with the trial as its one argument", (None,), {})
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise SettingError("function", "must be a plain function; use trial.report")
    return []


def describe(work: FunctionWork) -> list[str]:
    return []


def check_node(work: FunctionWork, code: ProjectCode, cards: int) -> None:
    """Nothing is checked, since a function may use its cards with any library."""


def entry(work: FunctionWork, *, evaluates: bool) -> Callable[[RunningTrial], Any]:
    function = resolve(work.reference)

    def call(trial: RunningTrial) -> Any:
        if not trial.is_distributed:
            return function(trial)
        from dasktrain.runner.function_ranks import call_in_ranks

        return call_in_ranks(work.reference, trial)

    return call
