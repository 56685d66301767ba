"""The benchmarks run and count correctly. No figure of speed is judged here."""

import json
import math
import random
import sys
from types import SimpleNamespace

import pytest

from benchmarks.bench import Cost, Unmeasurable
from benchmarks.fusing import share_in_use
from benchmarks.scale import SleeperRun, Sleepers
from benchmarks.search_quality import methods
from benchmarks.search_quality.clock import Training, replay
from benchmarks.search_quality.curves import Lookup, read_tables
from dasktrain.core.state import events
from tests.harness import ROOT


def sleeper_run(first_naps=(0, 2), last_trial=6):
    """One slot naps at 0, 2, 4 and 6, and the other at 2, 3 and 5."""
    return SleeperRun(
        sleepers=Sleepers(trials=7, naps=1, seconds=1, slots=2),
        master=Cost(seconds=8, peak_megabytes=1, cpu_by_time={0: 0, 2: 1, 6: 2, 8: 4}),
        naps=[0, 2, 2, 3, 4, 5, 6],
        first_naps=list(first_naps),
        last_trial=last_trial,
    )


def test_a_nap_counts_only_as_far_as_it_lies_in_the_window():
    assert sleeper_run().overall_share() == 7 / 14
    assert sleeper_run().busy_share(2.5, 3.5) == 1.5 / 2


def test_rates_leave_out_the_time_in_which_slots_come_up_or_run_dry():
    assert (sleeper_run().report_rate(), sleeper_run().master_load()) == (5 / 4, 1 / 4)
    with pytest.raises(Unmeasurable, match="last slot"):
        sleeper_run(first_naps=(0, 6)).report_rate()


def test_a_tiny_race_has_a_row_for_each_contestant(project):
    argv = [sys.executable, "-m", "benchmarks", "--quick", "--runs", 1, "--only", "empty"]
    said = project.spawn([*argv, "--without", "ray"], cwd=ROOT).ends()
    for contestant in ("process pool", "Optuna", "dasktrain, function"):
        assert f"\n| {contestant} | " in said
    assert "| Ray Tune" not in said


@pytest.mark.system
def test_slots_are_counted_although_each_trial_has_a_process_of_its_own():
    run = Sleepers(trials=6, naps=1, seconds=0.5, slots=2).run()
    assert (len(run.first_naps), len(run.naps)) == (2, 6)


def test_model_slots_count_as_in_use_only_until_the_last_trial_starts():
    def start(time):
        where = {"host": "", "devices": [], "slot": "", "snapshot": "", "fingerprint": ""}
        return events.AttemptStarted(number=0, time=time, **where)

    def report(number, time):
        return events.Reported(number=number, time=time, epoch=1, metrics={})

    found = [start(0), start(1), report(0, 2), report(0, 3), start(4), report(1, 50), report(2, 99)]
    assert share_in_use(found, 2) == 6 / 8


@pytest.fixture
def curves(tmp_path):
    """A made-up task of 10 epochs. Row n ends at the loss n, and the last row diverges."""
    dice, rows = random.Random(0), []
    for number in range(121):
        losses = [math.nan if number == 120 else number + 10 - epoch for epoch in range(11)]
        settings = {"learning_rate": 1.1**number, "beta1": 1 - 10 ** -dice.uniform(1, 3)}
        rows.append({"hp": settings, "valid": {"loss": losses}})
    (tmp_path / "curves/taskset").mkdir(parents=True)
    for name in ("task", "tuned_on"):
        (tmp_path / f"curves/taskset/{name}.json").write_text(json.dumps(rows))
    return tmp_path / "curves"


def test_regret_runs_from_the_best_row_to_the_median_one(curves):
    table = read_tables(curves)[0]
    assert (table.reports, *(table.row(n).regret for n in (0, 30, 60))) == (10, 0, 0.5, 1)
    assert table.points[60, 0] == pytest.approx(0.5)


def test_a_search_gets_no_row_twice_before_it_has_had_all(curves):
    table = read_tables(curves)[0]
    lookup = Lookup(table)
    ends = [lookup.row(table.points[7]).curve[-1] for _ in range(122)]
    assert ends[0] == ends[121] == 7
    assert sorted(filter(math.isfinite, ends[:121])) == list(range(120))


def test_a_replay_charges_each_start_and_counts_only_finished_trials(curves):
    rows = map(read_tables(curves)[0].row, (60, 30, 0))
    tuner = SimpleNamespace(
        start=lambda slot, tick: Training(tick, next(rows)) if slot == 0 else None,
        report=lambda training, tick: not training.is_complete,
        demand=lambda tick: 2,
    )
    done = replay(tuner, slots=3, start=2, most_ticks=35)
    assert done.kept == [(12, 1), (24, 0.5)]
    assert (done.starts, done.busy, done.given_up, done.regret_at(11)) == (3, 35, 35, None)


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("start", [0, 2, 10])
@pytest.mark.parametrize(("slots", "time"), [(1, 200), (8, 60)])
def test_auto_ends_near_its_time_budget_and_holds_no_idle_slot(
    curves, slots, time, start, as_function
):
    cell = methods.Cell(slots, start, time)
    result = methods.dasktrain(read_tables(curves)[0], 0, cell, as_function=as_function)
    assert 0.8 * time <= result.time <= 1.1 * time
    assert result.regret < 0.5
    assert result.busy > 0.7
    assert result.busy + result.given_up > 0.95


@pytest.mark.parametrize("more", [["--only", "scripts,deadline"], ["--against", "HEAD"]], ids=str)
def test_the_script_and_another_commit_are_measured(project, more):
    argv = [sys.executable, "-m", "benchmarks", "--quick", "--runs", 1, *more]
    said = project.spawn([*argv, "--without", "ray"], cwd=ROOT).ends()
    assert "| 2 trials of a script | " in said
    assert "fails" not in said


@pytest.mark.parametrize(
    ("part", "row"),
    [
        ("curves", "| 8 | 10 | 30 | "),
        ("episodes", "| auto | 4 | "),
        ("functions", "| Branin | dasktrain auto | "),
        ("proposals", "| a proposal after 50 trials | median | slowest |"),
    ],
)
def test_each_replayed_part_of_search_quality_prints_its_table(project, curves, part, row):
    argv = [sys.executable, "-m", "benchmarks", "--quick", "--curves", curves, "--without", "ray"]
    assert row in project.spawn([*argv, "--only", part], cwd=ROOT).ends()
