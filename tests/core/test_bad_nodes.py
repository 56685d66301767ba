"""A node on which trials fail for a cause of its own, beside nodes on which they work."""

import random

import pytest

from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.node_messages import Offer
from tests.core.simulated_master import SimulatedMaster
from tests.core.simulation import Simulation, bowl, outcome, pipeline, search


class WithBadNodes(SimulatedMaster):
    """`fails(host, trial)` says whether a trial fails as it begins."""

    def _train(self, lease, trial):
        if self.fails(lease.gang.slots[0].node.offer.host, trial):
            self._end_attempt(lease, trial, Outcome(error="no such file"))
        else:
            super()._train(lease, trial)


def run(hosts, fails, seed, trials=30, cores=(1, 2, 8)):
    dice = random.Random(seed)
    nodes = [Offer(host, dice.choice(cores), ()) for host in dice.sample(hosts, len(hosts))]
    world = Simulation(pipeline(search(trials=trials, sampler="random")), bowl)
    master = WithBadNodes(world, dice, nodes=nodes)
    master.fails = fails
    state = master.serve()
    ruled_out = {node.offer.host for node in master._dispatcher.nodes if node.unfit}
    return state, list(state.steps["search"].trials.values()), ruled_out


@pytest.mark.parametrize("hosts", [["bad", "good"], ["bad1", "bad2", "bad3", "good"]])
def test_bad_nodes_are_ruled_out_and_change_no_result(hosts):
    expected = outcome(run(["good"], lambda *_: False, 0, trials=60)[0])
    for seed in range(20):
        state, _, ruled_out = run(hosts, lambda host, _: host != "good", seed, trials=60)
        assert outcome(state) == expected, f"seed {seed}"
        assert ruled_out == set(hosts) - {"good"}


def test_a_node_that_goes_bad_costs_two_trials():
    for seed in range(20):
        _, trials, out = run(["a", "b"], lambda h, t: h == "a" and t.number > 19, seed, 80, [1])
        assert (sum(trial.status == "error" for trial in trials), out) == (2, {"a"}), f"seed {seed}"


@pytest.mark.parametrize("share", [0.2, 0.6])
def test_trials_that_fail_anywhere_are_errors_and_cost_no_node(share):
    def fails(_, trial):
        return trial.number != 4 and trial.plan.desc["params"]["x"] < share

    for seed in range(20):
        _, trials, ruled_out = run(["a", "b", "c"], fails, seed)
        assert [trial.status == "error" for trial in trials] == [fails("", t) for t in trials]
        assert (len(trials), ruled_out) == (30, set())
        assert max(len(trial.attempts) for trial in trials) <= 3


def test_code_that_fails_everywhere_still_fails_its_step():
    state, trials, ruled_out = run(list("abcdef"), lambda *_: True, 0, trials=500)
    assert (state.steps["search"].status, ruled_out) == ("error", set())
    assert len(trials) < 100
