"""That the benchmark runs, and counts rightly. No figure of speed is judged here."""

import sys

import pytest

from benchmarks.bench import Cost, Unmeasurable
from benchmarks.scale import Night, Sleepers
from benchmarks.tables import Target
from tests.harness import ROOT


def night(first_naps=(0, 2), last_trial=6):
    """One slot naps at 0, 2, 4 and 6, and the other at 2, 3 and 5."""
    return Night(
        sleepers=Sleepers(trials=7, naps=1, seconds=1, slots=2),
        master=Cost(seconds=8, peak_megabytes=1, cpu_by_time={0: 0, 2: 1, 6: 2, 8: 4}),
        naps=[0, 2, 2, 3, 4, 5, 6],
        first_naps=list(first_naps),
        last_trial=last_trial,
    )


def test_a_nap_counts_only_as_far_as_it_lies_in_the_window():
    assert night().overall_share() == 7 / 14
    assert night().busy_share(2.5, 3.5) == 1.5 / 2


def test_rates_leave_out_the_time_in_which_slots_come_up_or_run_dry():
    assert (night().report_rate(), night().master_load()) == (5 / 4, 1 / 4)
    with pytest.raises(Unmeasurable, match="last slot"):
        night(first_naps=(0, 6)).report_rate()


@pytest.mark.parametrize(("value", "verdict"), [(5, "met"), (4.9, "**missed**"), (None, "not measured")])  # fmt: skip
def test_a_target_is_met_only_by_a_figure_that_reaches_it(value, verdict):
    assert Target("speed", value, "at least", 5).row()[-1] == verdict


def test_a_tiny_race_has_a_row_for_each_contestant(project):
    argv = [sys.executable, "-m", "benchmarks.speed", "--quick", "--runs", 1, "--only", "empty"]
    said = project.spawn([*argv, "--without", "ray-reuse,ray-default"], cwd=ROOT).ends()
    for contestant in ("process pool", "Optuna", "dasktrain, function"):
        assert f"\n| {contestant} | " in said
    assert "| at least 12.00 |  | not measured |" in said
