"""How a runner does each kind of work: one module for each, with the functions of `Kind`."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

from dasktrain.project.code import ProjectCode
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.spec.work import Work


class Kind(Protocol):
    """The functions that a kind's module defines. Each is only given work of that kind."""

    def references(self, work: Work) -> list[str]:
        """The import names of the user's code that the work runs."""

    def check(self, work: Work, *, evaluates: bool, objectives: Mapping[str, str]) -> list[str]:
        """Raise `SettingError` for a setting that would fail a trial, and return any warnings.

        The work's references have already been imported.
        """

    def describe(self, work: Work) -> list[str]:
        """Extra lines for `dasktrain check` to print about valid work that trains."""

    def check_node(self, work: Work, code: ProjectCode, gpu_count: int) -> None:
        """Raise if this node lacks what the work needs, or if the work cannot use its GPUs."""

    def prepare(self, trial: RunningTrial) -> None:
        """Do the set-up that trials with equal `data` and `data_seed` share, before they fork."""

    def entry(self, work: Work, *, evaluates: bool) -> Callable[[RunningTrial], Any]:
        """The function that does a trial, and returns its metrics, `None`, or an `Outcome`."""


def kind_of(work: Work) -> Kind:
    return cast(Kind, importlib.import_module(work.runner_module))
