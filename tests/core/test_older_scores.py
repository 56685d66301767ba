"""An older run gets no scores that cannot be ranked with those that it has."""

import dataclasses

import pytest
import yaml

from dasktrain.core.state import events
from dasktrain.errors import InputError
from dasktrain.launch.loading import load
from dasktrain.launch.preparing import prepare
from dasktrain.spec.planning.changes import changes
from tests.core.simulation import Simulation


def fits(loss, repeats=2):
    step = {"name": "fit", "type": "train", "model": "m:net", "data": "m:data", "repeats": repeats}
    return {"steps": [step | {"trainer": {"loss": loss}}]}


def older(data, *, is_finished):
    world = Simulation(data, lambda desc, epoch: {"val_loss": 1 / epoch})
    world.run()
    for place, (step, event) in enumerate(world.log):
        if isinstance(event, events.StepOpened):
            world.log[place] = step, dataclasses.replace(event, trainer_rules=1)
        if isinstance(event, events.TrialEnded) and not is_finished:
            del world.log[place + 1 :]
    return world


@pytest.mark.parametrize("keys", [{"reduction": "sum"}, {"weight": [1, 2]}, {"ignore_index": 0}])
def test_it_asks_for_redo_if_its_loss_was_averaged_otherwise(keys):
    data = fits(loss := {"type": "cross_entropy", **keys})
    world = older(data, is_finished=False)
    with pytest.raises(InputError, match="--redo fit"):
        world.update(data)
    assert world.update(data, redo=("fit",)).update(data).run().is_finished("fit")

    world = older(data, is_finished=True).update(data)
    with pytest.raises(InputError, match="--redo fit"):
        world.update(fits(loss, repeats=3), update=True)


def test_it_keeps_the_defaults_that_it_began_with(tmp_path):
    step = {"name": "fit", "type": "train", "model": "mlp", "trainer": {"metrics": ["f1"]}}
    data = {"steps": [step | {"data": {"type": "csv", "path": "t.parquet", "target": "y"}}]}
    (file := tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(data))
    new = prepare(load(str(file), []), None)
    corrected = {"stratify": "auto", "f1_class": "rarer", "drop_ids": True, "expand_lists": True}
    assert new.data["trainer_defaults"] == corrected
    desc = new.plans["fit"].examples[0].desc
    assert corrected.items() <= (desc["data"] | desc["trainer"]).items()

    run = older(data, is_finished=True).state()  # it has no trainer_defaults
    resumed = new.as_settled_in(run)
    assert resumed.data["trainer_defaults"] == dict.fromkeys(corrected, False) | {"f1_class": "second"}  # fmt: skip
    assert not changes(run.inputs.plans, resumed.plans)
    assert resumed.plans["fit"].examples[0].desc["data"] == data["steps"][0]["data"]


def test_any_other_is_resumed():
    world = older(data := fits("cross_entropy"), is_finished=False)
    assert world.update(data).run().is_finished("fit")
    assert world.started("fit") == [0, 1]
