"""Folds and seeds that are not what they seem: repeats of one seed, and a model that is gone."""

import pytest

from dasktrain.core.steps.decisions import StepDecisions
from tests.core.simulation import Simulation, bowl, pipeline, search


def seeds_itself(desc, epoch):
    return bowl(desc | {"seed": 1}, epoch)


@pytest.mark.parametrize(
    "step",
    [search(trials=2), search(trials=2, folds=2), {"name": "search", "type": "train"}],
    ids=["search", "folds", "train"],
)
@pytest.mark.parametrize(
    ("words", "metrics", "status"),
    [("", seeds_itself, "error"), ("", bowl, "finished"), ("{seed}", seeds_itself, "finished")],
    ids=["seeds itself", "is not seeded", "gets its seed"],
)
def test_equal_repeats_of_a_command_without_its_seed_are_an_error(step, words, metrics, status):
    command = f"train {words} {'{fold}' if 'folds' in step else ''}"
    data = pipeline(step | {"command": command, "repeats": 3})
    ended = Simulation(data, metrics).run(2).steps["search"]
    # Only a search makes one record of its repeats. A train step's are each true, so it goes on.
    assert ended.status == (status if step["type"] == "search" else "finished")
    assert ("give it {seed}" in (ended.message or "")) == (status == "error")


def test_repeats_that_differ_in_their_loss_may_have_the_same_accuracy():
    step = search(trials=2, command="train", repeats=2, objectives={"accuracy": "max"})
    run = Simulation(pipeline(step), lambda *moment: bowl(*moment) | {"accuracy": 1.0}).run(2)
    assert [trial.status for trial in run.steps["search"].trials.values()] == ["finished"] * 2


@pytest.mark.parametrize(("code", "attempts"), [("one", [2, 1]), ("two", [2, 2])])
def test_a_fold_that_lost_its_model_trains_again_alone_unless_the_code_changed(code, attempts):
    data = pipeline({"name": "fit", "type": "train", "folds": 2})
    simulation = Simulation(data)
    before = simulation.run().kept("fit")[0].performance
    run = simulation.update(data, code, keep_results=True).state()

    def emit(event):
        simulation.log.append(("fit", event))
        run.steps["fit"].apply(event)

    decisions = StepDecisions(run, "fit", emit, {}.get, simulation.now)
    decisions.restart(decisions.state.trials[0].parts[0], "its model is gone")
    (trial,) = simulation.run().kept("fit")
    assert [len(part.attempts) for part in trial.parts] == attempts
    assert (trial.performance, trial.weights_dropped) == (before, False)
    assert all(each.weights for each in (trial, *trial.parts))
