"""The end of an attempt decides between a result, a restart and another node."""

import random

import pytest

from dasktrain.core.state import events
from dasktrain.protocol.attempt_types import Death, Outcome
from dasktrain.protocol.node_messages import Offer
from tests.core.simulated_master import SimulatedMaster
from tests.core.simulation import Simulation, outcome, pipeline, search

NODES = [Offer("good", 1, ()), Offer("bare", 2, ())]


def run(data, end_of, nodes=NODES, others_have=False):
    """`end_of(host, trial)` gives the outcome that cuts an attempt short, if any does."""

    class Master(SimulatedMaster):
        def _train(self, lease, trial):
            if end := end_of(lease.gang.slots[0].node.offer.host, trial):
                self._end_attempt(lease, trial, end)
            else:
                super()._train(lease, trial)

        def others_have(self, module):
            return others_have

    world = Simulation(data)
    master = Master(world, random.Random(0), nodes=nodes)
    return master.serve(), master._dispatcher, [event for _, event in world.log]


@pytest.mark.parametrize(
    "end",
    [
        Outcome(error="no import", missing_module="timm"),
        Outcome(error="ModuleNotFoundError: No module named 'timm'"),
    ],
)
def test_a_node_that_lacks_a_module_is_ruled_out_and_no_trial_fails(end):
    data = pipeline(search())
    state, dispatcher, _ = run(data, lambda host, _: host == "bare" and end, others_have=True)
    assert outcome(state) == outcome(Simulation(data).run())
    assert [node.unfit for node in dispatcher.nodes] == [
        {},
        {"search": 'it lacks the module "timm"'},
    ]


def test_a_module_that_no_node_has_is_the_trials_fault():
    end = Outcome(error="no import", missing_module="timm")
    state, dispatcher, _ = run(pipeline(search()), lambda host, trial: end)
    assert "first 5 trials all failed" in state.steps["search"].message
    assert not any(node.unfit for node in dispatcher.nodes)


def test_a_trial_that_fails_as_it_resumes_from_a_pause_restarts():
    def end_of(host, trial):
        return trial.is_at_last_pause and trial.checkpoint and Outcome(error="NameError: loss")

    state, _, log = run(pipeline(search(pruner="auto")), end_of, NODES[:1])
    assert {trial.status for trial in state.steps["search"].trials.values()} == {
        "finished",
        "pruned",
    }
    restarts = {event.message for event in log if isinstance(event, events.TrialReset)}
    assert restarts == {"it failed as it resumed from its pause: NameError: loss"}


@pytest.mark.parametrize(("error", "restarts"), [("NameError: loss", 1), ("OSError: no data", 0)])
def test_only_a_resume_with_no_epoch_left_costs_a_long_training_its_checkpoint(error, restarts):
    def end_of(host, trial):
        if len(trial.attempts) == 1:
            return trial.checkpoint and Death("killed")
        return trial.is_as_resumed and Outcome(error=error)

    _, _, log = run(pipeline(search(trials=1)), end_of, NODES[:1])
    assert sum(isinstance(event, events.TrialReset) for event in log) == restarts


def test_running_out_of_memory_fails_a_trial_only_on_a_gpu_of_its_own():
    end, nodes = Outcome(error="CUDA out of memory"), [Offer("gpu", 4, ("0",))]
    state, _, log = run(pipeline(search(trials=1, resources={"gpus": 0.25})), lambda *_: end, nodes)
    assert [event.gpus for event in log if isinstance(event, events.AttemptLost)] == [0.5, 1]
    assert state.steps["search"].trials[0].status == "error"
