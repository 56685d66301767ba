"""Trials that differ only in their seeds, shown as one setting and ranked by their mean."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from dasktrain.core.state.events import Metrics
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search import ranking
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.planning.subtrials import means_and_deviations
from dasktrain.views.figures import with_deviation


@dataclass(frozen=True)
class Setting:
    """The repeats of one setting. A trial that has none is a setting by itself."""

    trials: list[TrialState]

    @cached_property
    def finished(self) -> list[TrialState]:
        return [trial for trial in self.trials if trial.status == "finished"]

    @cached_property
    def scores(self) -> Metrics:
        """The finished trials' means, each with its sample standard deviation as `<metric>_std`.

        One seed that has diverged makes a mean NaN. The others alone would flatter the setting.
        """
        rows = [trial.performance for trial in self.finished]
        if len(rows) < 2:
            return dict(rows[0]) if rows else {}
        over_folds = {f"{name}_std" for name in rows[0]}
        return means_and_deviations([{k: r[k] for k in r if k not in over_folds} for r in rows])

    @property
    def size(self) -> str:
        """What the means are taken over, as in `n=3 of 5` or `5 folds`. Empty for one training."""
        subtrials = self.trials[0].subtrials
        if len(self.trials) == 1:
            return str(subtrials) if subtrials.folds else f"n={len(subtrials)}" if subtrials else ""
        planned = f" of {len(self.trials)}" if self.finished != self.trials else ""
        return f"n={len(self.finished)}{planned}"

    def text(self, metrics: Iterable[str]) -> str:
        """These scores, as in `val_loss=0.41 ± 0.02  (n=3)`."""
        scores = self.scores
        shown = [
            f"{metric}={with_deviation(scores[metric], scores.get(f'{metric}_std'))}"
            for metric in metrics
            if metric in scores
        ]
        return "  ".join([*shown, f"({self.size})"] if self.size else shown)


def has_repeats(plan: StepPlan) -> bool:
    """Whether several of the step's trials may be one setting."""
    if plan.step.type in ("search", "ensemble"):
        return False
    return plan.step.repeats > 1 or any(map(has_repeats, plan.parent_steps))


def setting_of(run: RunState, name: str, trial: TrialState) -> str:
    """A key that trials share if they differ only in their seeds, or if their parents do."""
    plan, link = run.inputs.plans[name], trial.plan.parent
    if not (has_repeats(plan) and run.is_current(name)):
        return repr((name, trial.number))
    source = trial.plan.model
    if link and plan.parent_steps:
        parent = run.steps[link["step_name"]].trials.get(link["worker_id"])
        source = setting_of(run, link["step_name"], parent) if parent else repr(link)
    return repr((name, trial.plan.unit)) + (source or "")


def settings_of(
    run: RunState, name: str, trials: Iterable[TrialState] | None = None
) -> list[Setting]:
    """The settings with a finished trial, among `trials` or all the step's, the best mean first."""
    groups: dict[str, list[TrialState]] = {}
    for trial in run.steps[name].trials.values() if trials is None else trials:
        groups.setdefault(setting_of(run, name, trial), []).append(trial)
    objectives = run.inputs.plans[name].objectives
    settings = [each for each in map(Setting, groups.values()) if each.finished]
    return sorted(settings, key=lambda each: ranking.costs(each.scores, objectives) or (math.inf,))


def leading(run: RunState, name: str) -> list[Setting]:
    """What stands for a step's result, best first: its settings, or else its kept trials."""
    if has_repeats(run.inputs.plans[name]) and run.is_current(name):
        return settings_of(run, name)
    return [Setting([trial]) for trial in run.kept(name)]


def later_test(run: RunState, name: str, trial: TrialState) -> tuple[str, Setting] | None:
    """The last step that gave a test score to a descendant of `trial`, and its best setting."""
    family, found = {(name, trial.number)}, None
    for later in filter(run.is_current, run.inputs.plans):
        children = [
            each
            for each in (run.steps[later].trials.values() if later != name else ())
            if (link := each.plan.parent) and (link["step_name"], link["worker_id"]) in family
        ]
        family.update((later, each.number) for each in children)
        for setting in settings_of(run, later, children)[:1]:
            if any(metric.startswith("test") for metric in setting.scores):
                found = later, setting
    return found
