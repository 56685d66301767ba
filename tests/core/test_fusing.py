"""Which trials share a slot. The simulation checks each group's size and shape as it fills."""

import contextlib
import random
from collections import Counter

import pytest

from dasktrain.core.state import events
from dasktrain.core.steps import endings, fusing
from dasktrain.errors import InputError
from dasktrain.protocol.node_messages import Offer
from tests.core.simulation import Crash, Simulation, inputs_of, outcome

RATES = {"trainer.optimizer.lr": {"loguniform": [0.001, 0.1]}}


def pipeline(*steps, fuse=4, trainer=(), **keys):
    defaults = {"model": "m:net", "data": "m:data", "trainer": {"fuse": fuse, **dict(trainer)}}
    return {"name": "sim", "defaults": defaults, "steps": list(steps), **keys}


def search(**keys):
    return {"name": "search", "type": "search", "trials": 24, "space": RATES, **keys}


def train(name="train", **keys):
    return {"name": name, "type": "train", **keys}


def curve(desc, epoch):
    return {"val_loss": random.Random(f"{desc['seed']} {desc.get('fold')}").random() + 1 / epoch}


def sizes_at_each_start(simulation, step):
    """How many trials a slot has, each time that one more begins there."""
    slots, sizes = {}, []
    for event in (event for name, event in simulation.log if name == step):
        if isinstance(event, events.AttemptStarted):
            slots[event.number, event.part] = event.slot
            sizes.append((event.slot, Counter(slots.values())[event.slot]))
        elif isinstance(event, (events.TrialEnded, events.AttemptLost, events.TrialPaused)):
            slots.pop((event.number, event.part), None)
    return sizes


STEPS = {
    "asha": search(pruner="asha", reproducible=8),
    "pausing": search(pruner={"type": "asha", "pause": True}, reproducible=8),
    "folds": search(trials=6, folds=3, pruner="asha", reproducible=3),
    "two shapes": search(space=RATES | {"model.width": {"choice": [8, 16]}}),
    "units": train(repeats=5, units=[{"name": "a"}, {"name": "b", "trainer": {"batch_size": 4}}]),
}


@pytest.mark.parametrize("name", STEPS)
def test_neither_slots_nor_faults_nor_crashes_change_a_fused_step(name, monkeypatch):
    monkeypatch.setattr(endings, "MAX_LOST_NODES", 99)
    data = pipeline(STEPS[name] | {"retries": 99})
    calm = Simulation(data, curve)
    expected = outcome(calm.run())
    assert [status for status, _, _ in expected.values()] == ["finished"]
    assert max(size for _, size in sizes_at_each_start(calm, STEPS[name]["name"])) == 4

    for seed in range(6):
        simulation, conditions = Simulation(data, curve), {"slots": 3, "faults": 0.03}
        with contextlib.suppress(Crash):
            simulation.run(seed=seed, crash_after=20 + 15 * seed, **conditions)
        assert outcome(simulation.run(seed=seed, **conditions)) == expected, f"seed {seed}"


@pytest.mark.parametrize(("keys", "slots"), [({}, 3), ({"concurrency": 8}, 2)])
def test_a_step_opens_a_slot_for_each_group_and_not_for_each_trial(keys, slots):
    simulation = Simulation(pipeline(train(repeats=12, **keys)), curve)
    simulation.run(slots=8)

    assert len({slot for slot, _ in sizes_at_each_start(simulation, "train")}) == slots


def test_a_group_runs_out_to_make_way_for_an_earlier_step():
    steps = (
        train("first", trainer={"fuse": 1}),
        train("second", trainer={"fuse": 1}, resources={"cpus": 2}),
        train("endless", repeats=200, after=[], **{"from": None}),
    )
    simulation = Simulation(pipeline(*steps), curve)
    simulation.run(nodes=[Offer("host", 2, ())])

    starts = [step for step, event in simulation.log if isinstance(event, events.AttemptStarted)]
    assert 1 < starts.index("second") < 20


def test_a_group_is_filled_while_its_own_step_waits_for_more_room():
    alone = {"after": [], "from": None, "trainer": {"fuse": 1}}
    steps = (train("first", **alone), train("fused", repeats=16, trainer={"fuse": 4}))
    long = train("long", params={"length": 400}, function="m:f", after=[], **{"from": None})
    simulation = Simulation(pipeline(*steps, long), curve)
    simulation.run(slots=2)

    assert [size for _, size in sizes_at_each_start(simulation, "fused")][:6] == [1, 2, 3, 4, 4, 4]


def test_a_step_is_warned_if_its_groups_cannot_be_half_full():
    def warning(step):
        run = Simulation(pipeline(step, fuse=16), curve).run()
        return fusing.sizing_warning(run.inputs.plans[step["name"]], run.steps[step["name"]])

    assert warning(search()) is warning(train(repeats=2, folds=4)) is None
    assert "about 1 of its 16 model slots" in warning(train())
    widths = warning(search(space={"model.width": {"int": [1, 8]}}))
    assert "about 3 of" in widths and widths.endswith("fewer values of model.width")
    assert "about 2 of" in warning(search(concurrency=2))


@pytest.mark.parametrize(
    ("step", "trainer", "key"),
    [
        (train(), {"accumulate": 2}, "trainer.accumulate"),
        (train(), {"max_steps": 9}, "trainer.max_steps"),
        (train(), {"validate_steps": 9}, "trainer.validate_steps"),
        (train(), {"callbacks": ["m:Hook"]}, "trainer.callbacks"),
        (train(), {"stages": [{}, {}]}, "trainer.stages"),
        (train(), {"adversarial": {"eps": 1}}, "trainer.adversarial"),
        (train(), {"compile": True}, "trainer.compile"),
        (train(), {"processes": 2}, "trainer.processes"),
        (train(), {"precision": "fp16"}, "trainer.precision"),
        (train(), {"loader": {"num_workers": 2}}, "trainer.loader"),
        (train(), {"loss": {"type": "nll", "weight": [0, 1]}}, "trainer.loss.weight"),
        (train(timeout=9), {}, "timeout"),
        (train(resources={"gpus": 2}), {}, "resources.gpus"),
        (train(resources={"nodes": 2}), {}, "resources.nodes"),
        (train(resources={"fresh_process": True}), {}, "resources.fresh_process"),
        (train(units=[{"name": "a", "lane": 1}]), {}, "lane"),
        (search(space={"model.dropout": {"uniform": [0, 1]}}), {}, "model.dropout"),
    ],
)
def test_a_setting_that_cannot_be_fused_is_refused_by_name(step, trainer, key):
    inputs_of(pipeline(step, fuse=1, trainer=trainer))
    with pytest.raises(InputError, match=f"{key}.*fused.*set trainer.fuse to 1"):
        inputs_of(pipeline(step, trainer=trainer))


def test_an_evaluation_inherits_fuse_and_ignores_it():
    scoring = {"name": "test", "type": "evaluate", "trainer": {"adversarial": {"eps": 1}}}
    simulation = Simulation(pipeline(train(repeats=4), scoring | {"timeout": 9}), curve)
    simulation.run()

    assert [size for _, size in sizes_at_each_start(simulation, "test")] == [1] * 4
