"""Trials that differ only in their seeds, shown as one setting and ranked by their mean."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dasktrain.core.state.events import Metrics
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search import ranking
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.planning.subtrials import means_and_deviations
from dasktrain.views.figures import with_deviation
from dasktrain.views.records import Describer, has_diverged


@dataclass(frozen=True)
class Setting:
    """The repeats of one setting. A trial that has none is a setting by itself."""

    trials: list[TrialState]
    branch: str | None = None
    """The step that its trials descend from, if a step has merged several."""
    diverged_earlier: int = 0
    failed_earlier: int = 0
    """How many of its seeds were lost in earlier steps, and so have no trial in this one."""

    @functools.cached_property
    def finished(self) -> list[TrialState]:
        return [trial for trial in self.trials if trial.status == "finished"]

    @functools.cached_property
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
        earlier = {"diverged": self.diverged_earlier, "failed": self.failed_earlier}
        lost = "".join(f", {count} {how} earlier" for how, count in earlier.items() if count)
        if len(self.trials) == 1 and not lost:
            return str(subtrials) if subtrials.folds else f"n={len(subtrials)}" if subtrials else ""
        planned = f" of {len(self.trials)}" if self.finished != self.trials else ""
        return f"n={len(self.finished)}{planned}{lost}"

    def name(self, describer: Describer) -> str:
        unit = self.trials[0].plan.unit if len(self.trials) > 1 else None
        branch = self.branch and f"from {self.branch}"
        return " ".join(filter(None, (unit, branch, *map(describer.label, self.trials))))

    def headline(self, objectives: Iterable[str]) -> list[str]:
        """The objectives and the test metrics."""
        deviations = {f"{metric}_std" for metric in self.scores}
        tests = (m for m in self.scores if m.startswith("test") and m not in deviations)
        return list(dict.fromkeys([*objectives, *tests]))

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
    if not (has_repeats(run.inputs.plans[name]) and run.is_current(name)):
        return repr((name, trial.number))
    parent = next(ancestors(run, name, trial), None)
    source = setting_of(run, *parent) if parent else repr(trial.plan.model)
    return repr((name, trial.plan.unit)) + source


def ancestors(run: RunState, name: str, trial: TrialState) -> Iterator[tuple[str, TrialState]]:
    """A trial's parent with its step, then that one's parent, and so on."""
    link = trial.plan.parent
    if link and run.inputs.plans[name].parent_steps and run.is_current(name):
        step = link["step_name"]
        if parent := run.steps[step].trials.get(link["worker_id"]):
            yield step, parent
            yield from ancestors(run, step, parent)


def branch_of(run: RunState, name: str, trial: TrialState) -> str | None:
    """Which of several merged steps the trial descends from, if there was such a merge."""
    steps = [name, *(step for step, _ in ancestors(run, name, trial))]
    merged = (b for a, b in itertools.pairwise(steps) if len(run.inputs.plans[a].parent_steps) > 1)
    return next(merged, None)


def settings_of(
    run: RunState, name: str, trials: Iterable[TrialState] | None = None
) -> list[Setting]:
    """The settings with a finished trial, among `trials` or all the step's, the best mean first.

    Those with a seed that has diverged come last, in later steps too.
    """

    def grouped(step: str, trials: Iterable[TrialState]) -> dict[str, list[TrialState]]:
        groups: dict[str, list[TrialState]] = {}
        for trial in trials:
            groups.setdefault(setting_of(run, step, trial), []).append(trial)
        return groups

    all_of = functools.cache(lambda step: grouped(step, run.steps[step].trials.values()))

    def setting(repeats: list[TrialState]) -> Setting:
        earlier = [
            (each, run.inputs.plans[step].objectives)
            for step, ancestor in ancestors(run, name, repeats[0])
            if has_repeats(run.inputs.plans[step])
            for each in all_of(step)[setting_of(run, step, ancestor)]
        ]
        diverged = sum(has_diverged(*each) for each in earlier)
        failed = sum(each.status == "error" for each, _ in earlier)
        return Setting(repeats, branch_of(run, name, repeats[0]), diverged, failed)

    def order(each: Setting) -> tuple[object, ...]:
        costs = ranking.costs(each.scores, run.inputs.plans[name].objectives)
        return costs is None, each.diverged_earlier > 0, costs or ()

    groups = all_of(name) if trials is None else grouped(name, trials)
    return sorted((each for each in map(setting, groups.values()) if each.finished), key=order)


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
