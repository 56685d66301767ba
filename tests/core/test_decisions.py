import itertools
import math

import pytest

from dasktrain.core.slots import Gang, NodeState, ResourceRequest, Slot
from dasktrain.core.state import events
from dasktrain.core.state.checkpoint import Checkpoint, checkpoint_after, event_for
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.core.steps.endings import may_have_failed_by_resuming
from dasktrain.errors import RunFailed
from dasktrain.protocol.attempt_types import Outcome, Position
from dasktrain.protocol.node_messages import Offer
from tests.core.simulation import Simulation, bowl, pipeline, search


def grid(values, **keys):
    return search(sampler="grid", trials=None, space={"params.x": {"choice": values}}, **keys)


def fails_for(bad):
    def metrics(desc, epoch):
        if desc["params"]["x"] in bad:
            raise ArithmeticError(f"cannot do {desc['params']['x']}")
        return bowl(desc, epoch)

    return metrics


def opened(*steps):
    run = Simulation(pipeline(*steps)).state()
    name = steps[0]["name"]
    return StepDecisions(run, name, run.steps[name].apply, {}.get, 0.0)


def saved(epoch, step=0, **checksums):
    return Checkpoint("delivery", Position(epoch, step), checksums)


def started(decisions):
    trial = decisions.next_trial(None, 0.0)
    node = NodeState("node", Offer("host", 1, ()))
    gang = Gang("step", ResourceRequest(1, 0, 1), 0, 0, 0, fresh_process=False)
    gang.slots = [Slot("slot", gang, node, ())]
    decisions.start(trial, gang.slots[0], 0.0)
    return trial


@pytest.mark.parametrize("pruner", [None, "asha"])
def test_nan_and_infinity_are_never_kept(pruner):
    scores = [math.nan, 0.9, math.inf, 0.95]
    step = grid([0, 1, 2, 3], keep=2, objectives={"score": "max"}, pruner=pruner)
    run = Simulation(pipeline(step), lambda desc, _: {"score": scores[desc["params"]["x"]]}).run()
    assert run.steps["search"].kept == [3, 1]
    assert run.steps["search"].trials[0].status == ("pruned" if pruner else "finished")
    assert not run.steps["search"].trials[0].holds_files


@pytest.mark.parametrize(("score", "kept", "loss"), [("last", 1, 3), ("best", 0, 1)])
def test_a_trial_is_ranked_by_its_last_report_or_its_first_best(score, kept, loss):
    curves = [[math.nan, 1, 1, 4], [5, 4, 3, 3]]

    def metrics(desc, epoch):
        return {"loss": curves[desc["params"]["x"]][epoch - 1], "at": epoch}

    step = Simulation(pipeline(grid([0, 1], score=score)), metrics).run().steps["search"]
    assert step.kept == [kept]
    assert step.trials[kept].performance == {"loss": loss, "at": 2 if score == "best" else 4}


def test_a_missing_objective_is_an_error_that_lists_the_metrics():
    step = (
        Simulation(pipeline(search(trials=1)), lambda *_: {"acc": 1, "los": 2})
        .run()
        .steps["search"]
    )
    assert step.trials[0].status == step.status == "error"
    assert 'the objective "loss" is missing; the metrics seen are: acc, los' in step.message


def test_a_search_goes_on_after_failures_and_counts_them():
    step = Simulation(pipeline(grid([1, 2, 3])), fails_for({1})).run().steps["search"]
    assert (step.status, step.message, step.kept) == ("finished", "1 of 3 trials failed", [1])


def test_five_failures_at_the_start_fail_the_run_and_continuing_tries_them_again():
    simulation = Simulation(pipeline(grid(list(range(9)))), fails_for(range(5)))
    step = simulation.run().steps["search"]
    assert step.message == "its first 5 trials all failed. Trial 0: cannot do 0"
    assert len(step.trials) == 5
    simulation.metrics = bowl
    assert [t.status for t in simulation.run().steps["search"].trials.values()] == ["finished"] * 9


@pytest.mark.parametrize("allow", [False, True])
def test_another_step_finishes_the_rest_and_then_fails_unless_allowed(allow):
    units = [{"name": f"u{x}", "params": {"x": x}} for x in range(3)]
    fit = {"name": "fit", "type": "train", "units": units, "allow_failures": allow}
    step = Simulation(pipeline(fit), fails_for({0})).run().steps["fit"]
    assert [trial.status for trial in step.trials.values()] == ["error", "finished", "finished"]
    assert step.status == ("finished" if allow else "error")


def test_deaths_cost_retries_and_lost_nodes_do_not():
    decisions = opened(search(trials=1, retries=1))
    for loss in ("process", *["node"] * 9, "blameless"):
        decisions.lose(trial := started(decisions), loss, "gone", 0.0)
        assert trial.status == "unstarted"
    decisions.lose(started(decisions), "process", "killed by SIGSEGV", 0.0)
    assert (trial.status, trial.message) == ("error", "killed by SIGSEGV (tried 2 times)")


def test_ten_lost_nodes_in_a_row_are_an_error_unless_there_is_progress():
    decisions = opened(search(trials=1))
    for count in range(18):
        trial = started(decisions)
        if count == 9:
            decisions.checkpoint(trial, saved(1))
        decisions.lose(trial, "node", "gone", 0.0)
        assert trial.status == "unstarted"
    decisions.lose(started(decisions), "node", "gone", 0.0)
    assert trial.status == "error"
    assert "lost 10 nodes in a row" in trial.message


@pytest.mark.parametrize(
    ("newer", "is_progress"),
    [(saved(1, 6, a="x"), True), (saved(1, 5, a="y"), True), (saved(1, 5, a="x"), False)],
    ids=["a later step of the epoch", "other files", "the same again"],
)
def test_any_newer_checkpoint_counts_as_progress(newer, is_progress):
    decisions = opened(search(trials=1))
    decisions.checkpoint(started(decisions), saved(1, 5, a="x"))
    decisions.lose(decisions.state.trials[0], "node", "gone", 0.0)
    decisions.checkpoint(trial := started(decisions), newer)
    assert trial.lost_nodes == (0 if is_progress else 1)


def test_a_checkpoints_event_holds_only_what_changed_and_replays_to_the_whole():
    first, second = (
        saved(1, same="a", changes="b", goes="c"),
        saved(2, same="a", changes="d", new="e"),
    )
    event = event_for(0, first, second)
    assert (event.changed, event.removed) == ({"changes": "d", "new": "e"}, ["goes"])
    assert checkpoint_after(first, event) == second
    assert first.checksums == {"same": "a", "changes": "b", "goes": "c"}


def test_history_rewinds_to_the_checkpoint_but_the_first_value_at_a_rung_stands():
    decisions = opened(search(trials=1, pruner="asha"))
    trial = started(decisions)
    for epoch in (1, 2, 3):
        decisions.report(trial, epoch, {"loss": 1 / epoch}, False, 0.0)
    decisions.checkpoint(trial, saved(2))
    decisions.lose(trial, "node", "gone", 0.0)
    assert started(decisions).epoch == 2
    decisions.report(trial, 3, {"loss": math.nan}, False, 0.0)
    assert (trial.curve[3], trial.pruned_by) == (1 / 3, None)


def test_only_trials_that_can_still_be_kept_hold_files():
    simulation = Simulation(pipeline(search(trials=50, keep=2)))
    step = simulation.run(slots=3).steps["search"]
    assert {n for n, trial in step.trials.items() if trial.holds_files} == set(step.kept)
    holding = most = 0
    for _, event in simulation.log:
        holding += isinstance(event, events.TrialEnded) - isinstance(event, events.WeightsDropped)
        most = max(most, holding)
    assert most == 3


def test_a_point_proposed_twice_is_kept_once():
    data = pipeline(search(trials=9, keep=2, space={"params.x": {"choice": [0.3, 5, 9]}}))
    run = Simulation(data).run()
    assert [trial.plan.hps["params.x"] for trial in run.kept("search")] == [0.3, 5]
    assert len({t.plan.hps["params.x"] for t in list(run.steps["search"].trials.values())[:3]}) == 3


def test_several_objectives_keep_the_pareto_front():
    points = [(1, 5), (2, 6), (3, 1), (2, 2), (4, 4)]
    step = grid([0, 1, 2, 3, 4], objectives={"a": "min", "b": "min"})
    metrics = lambda desc, _: dict(zip("ab", points[desc["params"]["x"]], strict=True))  # noqa: E731
    assert Simulation(pipeline(step), metrics).run().steps["search"].kept == [0, 3, 2]


def test_a_time_budget_stops_running_trials_and_keeps_the_finished():
    step = Simulation(pipeline(search(trials=None, time_budget=6))).run(slots=3).steps["search"]
    assert step.status == "finished"
    assert step.message == "the time budget of 6 s is spent"
    assert {trial.status for trial in step.trials.values()} == {"finished", "stopped"}
    assert step.spent == pytest.approx(6, abs=0.3)


def test_a_lane_runs_in_order_on_one_slot():
    units = [{"name": f"{lane}{n}", "lane": lane} for n in range(3) for lane in "ab"]
    fit = {"name": "fit", "type": "train", "units": [*units, {"name": "free"}], "repeats": 2}
    for seed in range(5):
        trials = Simulation(pipeline(fit)).run(slots=4, seed=seed).steps["fit"].trials.values()
        for lane in "ab":
            attempts = [t.attempts[0] for t in trials if t.plan.unit.startswith(lane)]
            assert len(attempts) == 6
            assert len({attempt.slot for attempt in attempts}) == 1
            assert all(one.end < next_.start for one, next_ in itertools.pairwise(attempts))


@pytest.mark.parametrize("sampler", ["random", "grid", {"type": "tpe", "startup_trials": 2}])
def test_conditions_forbidden_points_and_first_points(sampler):
    space = {
        "params.momentum": {"int": [1, 3], "when": {"params.kind": ["sgd"]}},
        "params.kind": {"choice": ["adam", "sgd", True, 1, [2]]},
    }
    step = search(
        sampler=sampler,
        space=space,
        forbid=[{"params.kind": "sgd", "params.momentum": [2]}],
        try_first=[{"params.momentum": 3}],
        trials=6,
    )
    points = [t.plan.hps for t in Simulation(pipeline(step)).run().steps["search"].trials.values()]
    assert points[0] == {"params.kind": "sgd", "params.momentum": 3}
    assert sorted(repr(list(point.values())) for point in points) == sorted(
        ["['adam']", "['sgd', 1]", "['sgd', 3]", "[True]", "[1]", "[[2]]"]
    )


class Halving:
    def __init__(self, until):
        self.until = until

    def propose(self, search):
        seen = [trial.hps["params.x"] for trial in search.trials]
        return None if len(seen) == self.until else {"params.x": min(seen, default=2) / 2}


class OddOnes:
    def prune(self, trial, search):
        return trial.number % 2 == 1 and len(trial.curve) == 2


def test_a_users_own_sampler_and_pruner():
    step = search(sampler={"type": "m:Halving", "until": 3}, pruner="m:OddOnes")
    run = Simulation(pipeline(step), objects={"m:Halving": Halving, "m:OddOnes": OddOnes}).run()
    seen = [
        (t.plan.hps["params.x"], t.status, t.epoch) for t in run.steps["search"].trials.values()
    ]
    assert seen == [(1, "finished", 4), (0.5, "pruned", 2), (0.25, "finished", 4)]


def test_a_sampler_that_leaves_the_space_or_raises_fails_the_run_with_the_cause():
    step = search(sampler={"type": "m:S", "until": 3}, space={"params.x": {"uniform": [0, 0.5]}})
    with pytest.raises(RunFailed, match=r'1\.0 is outside the domain of "params\.x"'):
        Simulation(pipeline(step), objects={"m:S": Halving}).run()
    with pytest.raises(RunFailed, match=r"(?s)the sampler failed.*ZeroDivisionError") as raised:
        Simulation(pipeline(step), objects={"m:S": lambda until: 1 / 0}).run()
    assert __file__ in str(raised.value)
    assert "core/search/" not in str(raised.value)


def test_a_timeout_after_a_pause_is_no_reason_to_restart():
    decisions = opened(search(trials=1, pruner="auto", timeout=10))
    decisions.report(trial := started(decisions), 1, {"loss": 1}, False, 0.0)
    decisions.checkpoint(trial, saved(1))
    decisions.pause(trial, 0.0)
    assert started(decisions) is trial
    plan, outcome = decisions.plan, Outcome(error="it failed")
    assert may_have_failed_by_resuming(plan, trial, outcome, 1)
    assert not may_have_failed_by_resuming(plan, trial, outcome, 10)
