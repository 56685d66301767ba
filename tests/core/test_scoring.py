"""The step keys `score` and `progress`: in plans, in older runs, and in what may be reused."""

import pytest
import yaml

from dasktrain.core.state.checkpoint import Checkpoint
from dasktrain.core.steps import endings
from dasktrain.errors import InputError
from dasktrain.launch.loading import load
from dasktrain.launch.preparing import prepare
from dasktrain.protocol.attempt_types import Outcome, Position
from dasktrain.spec.planning.changes import changes
from tests.core.simulation import Simulation


def fit(**keys):
    step = {"name": "fit", "type": "train", "function": "m:f", "objectives": {"loss": "min"}}
    return {"steps": [step | keys]}


def trained(losses=(4, 1, 2, 6), **keys):
    world = Simulation(fit(**keys), lambda _, epoch: {"loss": losses[epoch - 1], "at": epoch})
    run = world.run()
    return world, run.inputs.plans["fit"], run.steps["fit"].trials[0]


def prepared(folder, data):
    (file := folder / "pipeline.yaml").write_text(yaml.safe_dump(data))
    return prepare(load(str(file), []), None)


@pytest.mark.parametrize(
    ("count", "mean", "at_its_model"), [(1, 6, 1), (3, 3, 2.5), (99, 3.25, 2.5)]
)
def test_mean_of_last_averages_the_objectives_only(count, mean, at_its_model):
    _, plan, trial = trained(score={"mean_of_last": count})
    assert trial.performance == {"loss": mean, "at": 4}
    paired = Outcome({"loss": 1, "at": 2}, scored_epoch=2)
    assert endings.performance_of(plan, trial, paired) == {"loss": at_its_model, "at": 2}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"score": {"mean_of_last": 0}}, "whole N from 1"),
        ({"score": "mean"}, "saved, best, last or"),
        ({"score": {"mean_of_last": 2}, "objectives": None}, "add objectives"),
        ({"progress": "loss"}, "is an objective"),
        ({"progress": "step", "function": None, "model": "m:n", "data": "m:d"}, "trainer counts"),
    ],
)
def test_what_cannot_apply_is_refused(tmp_path, keys, cause):
    with pytest.raises(InputError, match=cause):
        prepared(tmp_path, fit(**keys))


def test_a_new_run_stores_saved_and_an_older_one_keeps_last(tmp_path):
    new = prepared(tmp_path, fit())
    assert new.data["steps"][0]["score"] == "saved"
    older = trained()[0].state()
    assert not changes(older.inputs.plans, new.as_settled_in(older).plans)
    explicit = trained(score="last")[0].state()
    assert new.as_settled_in(explicit).plans["fit"].step.score == "saved"


@pytest.mark.parametrize("keys", [{"score": "saved"}, {"score": {"mean_of_last": 2}}, {"progress": "at"}])  # fmt: skip
def test_an_update_never_ranks_scores_of_two_rules_together(keys):
    step = trained()[0].update(fit(**keys), update=True).run().steps["fit"]
    assert (list(step.set_aside), list(step.trials)) == ([0], [1])


@pytest.mark.parametrize(
    ("losses", "files", "is_alike"),
    [
        ((4, 3, 2, 1), {}, True),
        ((4, 1, 2, 6), {}, False),
        ((4, 3, 2, 1), {".dasktrain/model.pt": "0"}, False),
    ],
)
@pytest.mark.parametrize(("ours", "theirs"), [("saved", "last"), ("best", "best")])
def test_an_unpaired_record_is_reused_only_if_its_score_is_its_models(losses, files, is_alike, ours, theirs):  # fmt: skip
    (_, plan, trial), twin = trained(losses, score=ours), trained(losses, score=theirs)[2]
    twin.weights, twin.checkpoint = ".dasktrain/model.pt", Checkpoint("", Position(4), files)
    assert endings.is_scored_alike(plan, trial, twin) == is_alike
    twin.weights = None
    assert endings.is_scored_alike(plan, trial, twin)
