"""A step that has scores by older rules gets no scores that cannot be ranked with them."""

import dataclasses

import pytest

from dasktrain.core import events
from dasktrain.errors import InputError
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


def test_any_other_is_resumed():
    world = older(data := fits("cross_entropy"), is_finished=False)
    assert world.update(data).run().is_finished("fit")
    assert world.started("fit") == [0, 1]
