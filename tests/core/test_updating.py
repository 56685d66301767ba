import pytest

from dasktrain.core.state.events import Reported
from dasktrain.errors import InputError
from dasktrain.launch.admission import describe_update
from tests.core.simulation import Crash, Simulation, bowl, outcome, pipeline, search
from tests.core.test_decisions import fails_for, grid

TRAIN = {"name": "train", "type": "train"}


def finished(*steps, **keys):
    simulation = Simulation(pipeline(*steps), **keys)
    simulation.run()
    return simulation, len(simulation.log)


def points(run):
    return [trial.plan.hps["params.x"] for trial in run.steps["search"].trials.values()]


def test_a_changed_range_or_direction_is_refused_with_both_values():
    simulation, _ = finished(search())
    changed = search(space={"params.x": {"uniform": [0, 2]}}, objectives={"loss": "max"})
    with pytest.raises(InputError) as refused:
        simulation.update(pipeline(changed))
    assert "steps.search.space.params.x.uniform: [0.0, 1.0] -> [0.0, 2.0]" in str(refused.value)
    assert '["loss: min"] -> ["loss: max"]' in str(refused.value)
    assert all(way in str(refused.value) for way in ("dasktrain resume", "--update", "--out"))


def test_keys_that_change_no_result_may_change_freely():
    simulation, mark = finished(search())
    simulation.update(pipeline(search(timeout=5, retries=3, concurrency=1), tags=["x"])).run()
    assert len(simulation.log) == mark + 1
    assert simulation.state().inputs.pipeline.tags == ["x"]


def test_a_run_without_results_takes_any_change_and_counts_from_zero():
    simulation, _ = finished(grid([1, 2]), metrics=fails_for({1, 2}))
    run = simulation.update(pipeline(grid([2, 3, 4])), code="two").run()
    assert points(run) == [2, 3, 4]
    assert run.steps["search"].kept == [1]


@pytest.mark.parametrize("sampler", ["random", {"type": "tpe", "startup_trials": 2}])
def test_more_trials_are_those_of_one_longer_run(sampler):
    simulation, mark = finished(search(trials=4, sampler=sampler))
    longer = pipeline(search(trials=8, sampler=sampler))
    forecast = list(describe_update(simulation.update(longer, update=True).state()))
    assert forecast == ["  search: keeps 4 trials, sets aside 0, runs 4 trials"]
    assert outcome(simulation.run()) == outcome(Simulation(longer).run())
    assert simulation.started("search", mark) == [4, 5, 6, 7]


def test_a_new_choice_is_tried_and_only_new_parents_get_children():
    simulation, mark = finished(grid([0.5, 2, 3], keep=2), TRAIN)
    run = simulation.update(pipeline(grid([0.3, 0.5, 2, 3], keep=2), TRAIN), update=True).run()
    assert points(run) == [0.5, 2, 3, 0.3]
    assert (simulation.started("search", mark), simulation.started("train", mark)) == ([3], [2])
    assert {t.plan.parent["worker_id"] for t in run.steps["train"].trials.values()} == {3, 0}
    assert list(run.steps["train"].set_aside) == [1]


def test_trials_outside_a_narrower_space_are_set_aside_and_can_come_back():
    simulation, mark = finished(grid([0.3, 1, 2]))
    run = simulation.update(pipeline(grid([1, 2])), update=True).run()
    assert (run.steps["search"].kept, list(run.steps["search"].set_aside)) == ([1], [0])
    assert simulation.started("search", mark) == [1], "its weights had been removed"
    mark = len(simulation.log)
    assert simulation.update(pipeline(grid([0.3, 1, 2])), update=True).run().steps[
        "search"
    ].kept == [0]
    assert simulation.started("search", mark) == []


def test_keeping_more_says_that_it_retrains_and_does():
    simulation, mark = finished(search(keep=1, pruner=None))
    simulation.update(pipeline(search(keep=3)), update=True)
    assert "retrains 2 whose weights had been removed" in next(describe_update(simulation.state()))
    run = simulation.run()
    assert sorted(simulation.started("search", mark)) == sorted(run.steps["search"].kept[1:])
    assert outcome(run) == outcome(Simulation(pipeline(search(keep=3))).run())


def test_a_new_step_runs_alone():
    simulation, mark = finished(search())
    assert simulation.update(pipeline(search(), TRAIN), update=True).run().is_finished("train")
    assert simulation.started("search", mark) == []


def test_changed_code_needs_a_choice_and_each_record_names_its_code():
    simulation, _ = finished(search(trials=2))
    with pytest.raises(
        InputError,
        match=r"(?s)m\.py has changed.*not been modified.*stored pipeline and code.*--keep-results.*--redo search",
    ):
        simulation.update(pipeline(search(trials=3)), code="two", update=True)
    simulation.update(pipeline(search(trials=3)), code="two", update=True, keep_results=True)
    trials = simulation.run().steps["search"].trials.values()
    assert [trial.snapshot for trial in trials] == ["one", "one", "two"]


def test_a_checkpoint_is_not_loaded_under_other_code():
    simulation = Simulation(pipeline(search(trials=1)))
    with pytest.raises(Crash):
        simulation.run(crash_after=7)
    assert simulation.state().steps["search"].trials[0].checkpoint.position.epoch == 2
    simulation.metrics = lambda *_: {"loss": 7}
    run = simulation.update(pipeline(search(trials=1)), code="two", keep_results=True).run()
    assert [row["loss"] for row in run.steps["search"].trials[0].history] == [7] * 4


def test_redo_does_that_step_and_the_later_ones_and_deletes_no_record():
    steps = (search(), TRAIN, {"name": "more", "type": "train"})
    simulation, mark = finished(*steps)
    run = simulation.update(pipeline(*steps), redo=["train"]).run()
    assert [simulation.started(name, mark) for name in run.steps] == [[], [0], [0]]
    assert [trial.status for trial in run.steps["train"].archived] == ["finished"]
    with pytest.raises(InputError, match='did you mean "train"'):
        simulation.update(pipeline(*steps), redo=["trian"])


def test_retry_failed_runs_only_those():
    simulation, mark = finished(grid([0.3, 1, 2]), metrics=fails_for({0.3}))
    simulation.metrics = bowl
    assert simulation.run().steps["search"].kept == [1], "continuing alone leaves them"
    run = simulation.update(pipeline(grid([0.3, 1, 2])), retry_failed=True).run()
    assert (simulation.started("search", mark), run.steps["search"].kept) == ([0], [0])


@pytest.mark.parametrize(
    ("keys", "choices"),
    [
        (
            {"trials": 9, "keep": 3, "space": {"params.x": {"uniform": [0.2, 0.9]}}},
            {"update": True},
        ),
        ({}, {"redo": ["search"]}),
    ],
)
def test_an_update_survives_a_crash_after_any_event(keys, choices):
    def updated():
        simulation, _ = finished(search(trials=6, keep=2, pruner="asha"), TRAIN)
        step = search(**{"trials": 6, "keep": 2, "pruner": "asha"} | keys)
        return simulation.update(pipeline(step, TRAIN), **choices)

    whole = updated()
    mark = len(whole.log)
    expected = outcome(whole.run())
    for count in range(1, len(whole.log) - mark + 1):
        crashed = updated()
        with pytest.raises(Crash):
            crashed.run(crash_after=count)
        assert outcome(crashed.run()) == expected


def test_a_misspelt_objective_loses_no_weights_and_can_be_taken_back():
    simulation, _ = finished(search(keep=2))
    before = outcome(simulation.state())
    mistaken = simulation.update(pipeline(search(keep=2, objectives={"los": "min"})), update=True)
    assert mistaken.run().steps["search"].status == "error"
    mark = len(simulation.log)
    assert outcome(simulation.update(pipeline(search(keep=2)), update=True).run()) == before
    assert simulation.started("search", mark) == []


def test_after_a_change_of_objective_the_pruner_compares_like_with_like():
    def metrics(desc, epoch):
        return {"loss": 100, "acc": desc["params"]["x"]}

    simulation, _ = finished(grid([1, 2]), metrics=metrics)
    wider = grid([1, 2, 3, 9], objectives={"acc": "max"}, pruner="asha")
    assert simulation.update(pipeline(wider), update=True).run().steps["search"].kept == [3]


def test_a_parent_that_is_trained_again_gets_new_children():
    simulation, _ = finished(grid([1, 2], keep=2), TRAIN)
    simulation.update(pipeline(grid([1, 2], keep=1), TRAIN), update=True).run()
    mark = len(simulation.log)
    simulation.update(pipeline(grid([1, 2], keep=2), TRAIN), update=True).run()
    assert (simulation.started("search", mark), simulation.started("train", mark)) == ([1], [2])


def test_verdicts_go_with_the_rivals_that_caused_them():
    simulation, _ = finished(grid([0.3, 1, 2], pruner="asha"))
    run = simulation.update(pipeline(grid([1, 2], pruner="asha")), update=True).run()
    assert [trial.plan.hps for trial in run.kept("search")] == [{"params.x": 1}]


def test_a_retraining_that_fails_fails_the_step_and_erases_no_result():
    simulation, _ = finished(grid([1, 2, 3]))
    before = [trial.performance for trial in simulation.state().steps["search"].trials.values()]
    simulation.metrics = fails_for({2})
    step = simulation.update(pipeline(grid([1, 2, 3], keep=2)), update=True).run().steps["search"]
    assert step.message == "a kept trial could not be trained again. Trial 1: cannot do 2"
    assert [trial.performance for trial in step.trials.values()] == before
    simulation.metrics = bowl
    assert [trial.weights for trial in simulation.run().kept("search")] == ["model.pt"] * 2


def test_retry_failed_is_not_stopped_by_a_target_that_was_reached():
    data = grid([1, 0.3, 2], target=0.4)
    simulation, _ = finished(data, metrics=fails_for({1}))
    simulation.metrics = bowl
    run = simulation.update(pipeline(data), retry_failed=True).run()
    assert [trial.status for trial in run.steps["search"].trials.values()] == ["finished"] * 2


def test_1_is_1_point_0_but_not_true():
    simulation, _ = finished(grid([1, 2]))
    assert points(simulation.update(pipeline(grid([1.0, 2.0, 2.5])), update=True).run()) == [
        1,
        2,
        2.5,
    ]
    with pytest.raises(InputError, match=r"-> \[true, 2.0, 2.5\]"):
        simulation.update(pipeline(grid([True, 2.0, 2.5])))


def test_a_reproducible_search_stays_so_through_an_update():
    def result(slots, seed):
        keys = {
            "trials": 14,
            "sampler": {"type": "tpe", "startup_trials": 2},
            "pruner": "asha",
            "reproducible": 3,
        }
        simulation, _ = finished(
            search(**keys), metrics=lambda d, e: bowl(d, e / (d["seed"] % 4 != 0 or 0))
        )
        simulation.metrics = bowl
        narrower = search(**keys, space={"params.x": {"uniform": [0.25, 1]}})
        return outcome(
            simulation.update(pipeline(narrower), update=True, retry_failed=True).run(slots, seed)
        )

    assert all(result(4, seed) == result(1, 0) for seed in range(4))


def branches(**keys):
    left, right = search(name="left", trials=2), search(name="right", trials=2, after=[])
    below = {"name": "below", "type": "train", "from": "left", "after": []}
    both = {"name": "both", "type": "train", "from": ["right", "below"], **keys}
    return left, right, below, both


@pytest.mark.parametrize(
    ("redo", "again"),
    [
        (["left"], ["left", "below", "both"]),
        (["right"], ["right", "both"]),
        (["below", "right"], ["right", "below", "both"]),
    ],
)
def test_redo_does_the_steps_that_wait_for_it_directly_or_not(redo, again):
    simulation, mark = finished(*branches())
    run = simulation.update(pipeline(*branches()), redo=redo).run()
    assert [name for name in run.steps if simulation.started(name, mark)] == again


def test_changed_code_is_refused_with_the_way_to_redo_every_branch():
    simulation, _ = finished(*branches())
    with pytest.raises(InputError, match="--redo left --redo right\n"):
        simulation.update(pipeline(*branches()), code="two")


def test_after_may_change_freely_and_another_parent_step_adds_only_its_own_children():
    simulation, mark = finished(*branches(**{"from": "right"}))
    simulation.update(pipeline(*branches(**{"from": ["right"], "after": ["left"]}))).run()
    assert len(simulation.log) == mark + 1
    with pytest.raises(InputError, match=r'from: "right" -> \["right", "below"\]'):
        simulation.update(pipeline(*branches()))
    forecast = list(describe_update(simulation.update(pipeline(*branches()), update=True).state()))
    assert forecast[-1] == "  both: keeps 1 trial, sets aside 0, runs 1 trial"
    assert outcome(simulation.run()) == outcome(Simulation(pipeline(*branches())).run())
    assert simulation.started("both", mark) == [1]


@pytest.mark.parametrize("flags", [{"update": True}, {}], ids=["--update", "no flag"])
@pytest.mark.parametrize(
    "step", [search(trials=3), TRAIN | {"name": "search", "repeats": 2}], ids=["search", "train"]
)
def test_models_outlast_a_misspelt_objective_and_the_right_name_trains_nothing(step, flags):
    simulation, mark = finished(step | {"objectives": {"los": "min"}})
    failed = simulation.state().steps["search"]
    assert {(t.status, t.weights) for t in failed.trials.values()} == {("error", "model.pt")}
    run = simulation.update(pipeline(step), **flags).run()
    assert simulation.started("search", mark) == []
    assert outcome(run) == outcome(Simulation(pipeline(step)).run())


def test_folds_that_lacked_only_the_objective_are_not_trained_again():
    simulation, _ = finished(search(trials=2, folds=2, objectives={"los": "min"}))
    run = simulation.update(pipeline(search(trials=2, folds=2)), update=True).run()
    assert [len(trial.attempts) for trial in run.steps["search"].trials.values()] == [2, 2]
    assert outcome(run) == outcome(Simulation(pipeline(search(trials=2, folds=2))).run())


@pytest.mark.parametrize("keys", [{}, {"folds": 2}], ids=str)
def test_a_failed_trial_of_a_search_is_retried_from_its_checkpoint(keys):
    def times_out(desc, epoch):
        return bowl(desc, epoch / (epoch != 3 or desc["params"]["x"] != 0.3))

    simulation, mark = finished(grid([0.3, 1], **keys), metrics=times_out)
    simulation.metrics = bowl
    run = simulation.update(pipeline(grid([0.3, 1], **keys)), retry_failed=True).run()
    assert run.steps["search"].kept == [0]
    assert next(e.epoch for _, e in simulation.log[mark:] if isinstance(e, Reported)) == 3


def test_a_trial_that_the_time_budget_stopped_resumes_under_a_larger_one():
    simulation, mark = finished(search(trials=2, time_budget=1.1))
    stopped = simulation.state().steps["search"].trials[1]
    assert stopped.status == "stopped"
    assert stopped.epoch >= 2
    simulation.update(pipeline(search(trials=2, time_budget=9)), update=True).run()
    assert next(e.epoch for _, e in simulation.log[mark:] if isinstance(e, Reported)) > 2


def test_a_search_whose_trials_all_failed_takes_mended_code_without_a_flag():
    simulation, _ = finished(search(), metrics=lambda desc, epoch: bowl(desc, epoch / (epoch < 3)))
    simulation.metrics = bowl
    assert simulation.update(pipeline(search()), code="two").run().is_finished("search")


@pytest.mark.parametrize("keys", [{}, {"reproducible": 9}, {"folds": 2}], ids=str)
def test_with_fewer_trials_those_whose_rivals_left_run_again(keys):
    step = grid([9, 8, 7, 6, 5, 4, 3, 2, 1], pruner="auto", **keys)
    simulation, _ = finished(step)
    run = simulation.update(pipeline(step | {"trials": 2}), update=True).run()
    assert [trial.plan.hps for trial in run.kept("search")] == [{"params.x": 8}]
    run = simulation.update(pipeline(step | {"trials": 4}), update=True).run()
    assert [trial.plan.hps for trial in run.kept("search")] == [{"params.x": 6}]


def test_a_verdict_stands_if_only_later_trials_leave():
    step = grid([1, 2, 3, 4], pruner="asha")
    simulation, mark = finished(step)
    run = simulation.update(pipeline(step | {"trials": 2}), update=True).run()
    assert [t.status for t in run.steps["search"].trials.values()] == ["finished", "pruned"]
    assert simulation.started("search", mark) == []


def test_a_set_aside_verdict_does_not_come_back_without_its_rivals():
    simulation, _ = finished(grid([0.3, 1, 2], pruner="asha"))
    with pytest.raises(Crash):
        simulation.update(pipeline(grid([1, 2], pruner="asha")), update=True).run(crash_after=1)
    run = simulation.update(pipeline(grid([1, 2], pruner="asha", keep=2)), update=True).run()
    assert [trial.plan.hps for trial in run.kept("search")] == [{"params.x": 1}]
