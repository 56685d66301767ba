"""No trial mixes two versions of the code, in its scores or in the verdicts on it."""

import contextlib
import random
from collections import Counter

import pytest

from dasktrain.core.search import pausing
from dasktrain.core.state import events
from dasktrain.errors import InputError
from dasktrain.search import asha
from dasktrain.store.requests import Request
from tests.core.simulation import Crash, Simulation, bowl, pipeline, search
from tests.core.test_decisions import grid

PAUSE = {"type": "asha", "pause": True, "reduction_factor": 2}
SEEDS = 40


def version_of(loss):
    """Version 1 scores about 10, version 2 about 1,000, and so on. A mean over two is neither."""
    (version,) = (v for v in range(1, 9) if 0 <= loss - 100**v / 10 < 3)
    return version


def versions_in(trial):
    return {
        version_of(loss)
        for each in (trial, *trial.parts)
        for row in (*each.history, each.performance, *({"loss": v} for v in each.curve.values()))
        if (loss := row.get("loss")) is not None
    }


class Project(Simulation):
    """A run whose user edits the code."""

    def __init__(self, data):
        super().__init__(data, self._score, {"m:Spy": lambda: self})
        self.data, self.version, self.failures = data, 1, random.Random(0)
        self.failure_rate = 0.0

    def _score(self, desc, epoch):
        if self.failures.random() < self.failure_rate:
            raise ArithmeticError("bad luck")
        return {"loss": bowl(desc, epoch)["loss"] + 100**self.version / 10}

    def edit(self, version, data=None, **flags):
        self.version, self.data = version, data or self.data
        code = "one" if version == 1 else str(version)
        return self.update(self.data, code, update=True, keep_results=True, **flags)

    def assert_current(self, trials):
        for trial in trials:
            losses = (*trial.curve.values(), *filter(None, [trial.performance.get("loss")]))
            assert set(map(version_of, losses)) <= {self.version}

    def prune(self, trial, search):
        """As a pruner of the user's, which sees whole trials."""
        self.assert_current([trial, *search.trials])
        return trial.number % 3 == 2


def test_the_folds_of_a_trial_are_all_trained_by_one_version():
    project = Project(pipeline({"name": "fit", "type": "train", "folds": 2}))
    with pytest.raises(Crash):
        project.run(crash_after=12)
    assert project.state().steps["fit"].trials[0].parts[0].status == "finished"
    assert versions_in(project.edit(2).run().steps["fit"].trials[0]) == {2}


@pytest.mark.parametrize("pruner", ["asha", PAUSE], ids=["asha", "pause"])
def test_new_trials_are_not_pruned_by_the_scores_of_older_code(pruner):
    project = Project(pipeline(grid([0.9, 0.8], pruner=pruner)))
    project.run()
    run = project.edit(2, pipeline(grid([0.9, 0.8, 0.3], pruner=pruner))).run()
    trials = run.steps["search"].trials.values()
    assert trials.mapping[2].status == "finished"
    assert list(map(run.outdated, trials)) == ["older code", "older code", None]
    run = project.edit(1).run()
    assert list(map(run.outdated, run.steps["search"].trials.values())) == [
        None,
        None,
        "older code",
    ]


def drawn_pipeline(dice, fixed):
    keys = {"trials": dice.randint(2, 7), "keep": dice.randint(1, 3), "retries": 9}
    keys["pruner"] = dice.choice([fixed["pruner"]] * 4 + [None, "asha", PAUSE])
    keys["space"] = {"params.x": {"uniform": [dice.choice([0, 0, 0, 0.3]), 1]}}
    fit = {"name": "fit", "type": "train", "folds": 2, "retries": 9}
    return pipeline(search(**fixed | keys), fit)


def test_whatever_the_user_does_no_trial_or_verdict_mixes_two_versions(monkeypatch):
    cost_at_rung, promoter, seen = asha._CostAtRung.__call__, pausing.Promoter, Counter()

    def judged_by_asha(measure, trial):
        project.assert_current([trial] if trial.curve else [])
        return cost_at_rung(measure, trial)

    def judged_for_promotion(settings, standing):
        project.assert_current(trial for trial in standing.trials.in_order() if trial.curve)
        return promoter(settings, standing)

    def user(steering, chance=0.01):
        if dice.random() < chance:
            key, step = dice.choice(["trials", "concurrency"]), dice.choice(["search", "fit"])
            state = project.state().steps[step]
            number = dice.choice([*state.in_progress, *state.paused] or [0])
            requests = [
                Request("stop_trial", (step, str(number))),
                Request("set", (f"steps.search.{key}={dice.randint(1, 8)}",)),
            ]
            with contextlib.suppress(InputError):  # no such trial, or it has ended
                steering.do(request := dice.choice(requests))
                seen[request.action] += 1

    monkeypatch.setattr(asha._CostAtRung, "__call__", judged_by_asha)
    monkeypatch.setattr(pausing, "Promoter", judged_for_promotion)
    for seed in range(SEEDS):
        dice = random.Random(seed)
        fixed = {
            "folds": dice.choice([None, 2]),
            "pruner": dice.choice(["asha", PAUSE, PAUSE, "m:Spy"]),
            "reproducible": dice.choice([None, None, 2]),
        }
        project = Project(drawn_pipeline(dice, fixed))
        for life in range(6):
            project.failure_rate = dice.choice([0, 0, 0.03])
            with contextlib.suppress(Crash):
                crash_after = dice.randint(5, 90)
                project.run(
                    dice.randint(1, 3), life, crash_after=crash_after, faults=0.01, user=user
                )
            assert_no_trial_is_mixed(project, seed)
            user(project.steering(), chance=0.3)
            version = dice.choice([project.version, dice.randint(1, 4)])
            data = dice.choice([None, drawn_pipeline(dice, fixed)])
            project.edit(version, data, retry_failed=dice.random() < 0.3)
        project.failure_rate = 0
        project.run(2)  # a step that has failed tries its trials again in the next
        assert project.run(2).is_finished("fit"), seed
        assert_no_trial_is_mixed(project, seed)
        seen.update(type(event) for _, event in project.log)
    assert (
        min(seen[each] for each in ("stop_trial", "set", events.TrialPaused, events.TrialReset)) > 5
    )


def assert_no_trial_is_mixed(project, seed):
    run = project.state()
    for step in run.steps.values():
        for trial in (*step.trials.values(), *step.set_aside.values()):
            versions = versions_in(trial)
            assert len(versions) <= 1, seed
            if versions and trial.has_ended:
                assert bool(run.outdated(trial)) == (versions != {project.version}), seed
