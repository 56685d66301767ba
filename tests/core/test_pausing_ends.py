"""A pausing search goes on as plain ASHA once a script proves not to resume faithfully."""

import contextlib
import random

import pytest

from dasktrain.core.state import events
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.node_messages import Offer
from tests.core.simulated_master import SimulatedMaster
from tests.core.simulation import Crash, Simulation, bowl, outcome, pipeline, search

LENGTH = 10


class UnfaithfulMaster(SimulatedMaster):
    """The first trial that resumes at or beyond the epoch `world.unfaithful_from` is found out."""

    def _train(self, lease, trial):
        decisions = self._open[lease.gang.step]
        has_resumed = trial.is_at_last_pause and trial.checkpoint
        is_found_out = decisions.state.pausing_has_ended or (
            trial.epoch >= self._world.unfaithful_from
        )
        if has_resumed and is_found_out:
            self._end_attempt(lease, trial, Outcome(restart="it began again", ends_pausing=True))
        else:
            super()._train(lease, trial)


class Unfaithful(Simulation):
    def __init__(self, metrics=bowl, unfaithful_from=1, **keys):
        keys = {"pruner": "auto", "params": {"length": LENGTH}, **keys}
        super().__init__(pipeline(search(**keys)), metrics)
        self.unfaithful_from = unfaithful_from

    def run(self, slots=1, seed=0, **conditions):
        nodes = [Offer("host", slots, ())]
        return UnfaithfulMaster(self, random.Random(seed), nodes=nodes, **conditions).serve()

    def after_the_switch(self):
        log = [event for _, event in self.log]
        (place,) = (n for n, event in enumerate(log) if isinstance(event, events.PausingEnded))
        return log[place:]


def crossing(desc, epoch):
    """A trial's rank at one epoch says nothing of its rank at another."""
    return {"loss": random.Random(f"{desc['seed']} {epoch}").random()}


def ordered(desc, epoch):
    return {"loss": desc["params"]["x"] + 1 / epoch}


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("keys", [{}, {"folds": 2}], ids=str)
def test_it_still_prunes_and_the_best_wins_with_no_resumed_training(keys, slots):
    simulation = Unfaithful(ordered, trials=14, **keys)
    run = simulation.run(slots)
    trials = list(run.steps["search"].trials.values())
    assert {trial.status for trial in trials} == {"finished", "pruned"}
    (best,) = run.kept("search")
    assert best is min(trials, key=lambda trial: trial.plan.hps["params.x"])
    for training in best.trainings:
        assert [row["epoch"] for row in training.history] == list(range(1, LENGTH + 1))
    if not keys:  # folds have to wait for one another at each rung
        later = simulation.after_the_switch()
        assert sum(isinstance(event, events.TrialPaused) for event in later) < slots


@pytest.mark.parametrize("unfaithful_from", [3, 9])
@pytest.mark.parametrize("pruner", ["auto", {"type": "asha", "pause": True}], ids=str)
def test_a_restarted_trial_is_not_judged_again_at_rungs_that_it_has_passed(pruner, unfaithful_from):
    for seed in range(25):
        simulation = Unfaithful(crossing, unfaithful_from, trials=18, pruner=pruner, seed=seed)
        run = simulation.run(1 + seed % 3, seed)
        assert [trial.epoch for trial in run.kept("search")] == [LENGTH]
        for trial in run.steps["search"].trials.values():
            passed = max((max(turn.before, default=0) for turn in trial.promotions), default=0)
            assert trial.reached > passed


@pytest.mark.parametrize("keys", [{}, {"folds": 2, "trials": 4}, {"reproducible": 2}], ids=str)
def test_a_crash_after_any_event_changes_nothing(keys):
    keys = {"trials": 5, "params": {"length": 4}, **keys}
    whole = Unfaithful(**keys)
    expected = outcome(whole.run())
    assert any(trial[1] == "pruned" for trial in expected["search"][2])
    for count in range(len(whole.log) - len(whole.after_the_switch()) - 3, len(whole.log)):
        crashed = Unfaithful(**keys)
        with pytest.raises(Crash):
            crashed.run(crash_after=count)
        assert outcome(crashed.run()) == expected, f"after event {count}"


@pytest.mark.parametrize("keys", [{}, {"folds": 2}], ids=str)
def test_a_reproducible_search_decides_as_if_every_resume_were_faithful(keys):
    keys = {"trials": 14, "reproducible": 3, "keep": 2, "retries": 99, **keys}
    expected = outcome(Unfaithful(unfaithful_from=LENGTH + 1, **keys).run())
    for seed, slots in enumerate((1, 3, 6)):
        simulation = Unfaithful(unfaithful_from=1 + seed, **keys)
        for attempt in range(4):
            with contextlib.suppress(Crash):
                simulation.run(slots, seed + attempt, crash_after=31, faults=0.03)
        assert outcome(simulation.run(slots, seed)) == expected
        assert any(isinstance(e, events.TrialReset) for e in simulation.after_the_switch())


@pytest.mark.parametrize("slots", [1, 3])
def test_as_many_trials_finish_as_the_step_keeps(slots):
    space = {"params.x": {"choice": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}}
    run = Unfaithful(ordered, sampler="grid", space=space, keep=3).run(slots)
    assert [trial.plan.hps["params.x"] for trial in run.kept("search")] == [0.1, 0.2, 0.3]
    assert any(trial.status == "pruned" for trial in run.steps["search"].trials.values())
