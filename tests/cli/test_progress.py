import io
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import termios

import pytest

from dasktrain.cli import step_progress, summary
from dasktrain.cli.progress import Progress
from dasktrain.cli.step_progress import ProgressMeter
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.results.run import describe
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader
from tests.harness import DASKTRAIN, wait_until

SEARCH = {
    "name": "step",
    "type": "search",
    "function": "work:train",
    "space": {"params.x": {"uniform": [0, 1]}},
    "objectives": {"score": "max"},
}


class Story:
    """The state of a run whose first step is `step`, made from events as a master would."""

    def __init__(self, *steps):
        stored = events.PipelineStored(
            time=0,
            revision=1,
            pipeline={"name": "run", "steps": list(steps)},
            project="",
            snapshot="",
            sources={},
            files={},
            folders={},
        )
        self.run = RunState.beginning(stored)
        self.apply = self.run.steps["step"].apply
        self.open(0)

    def open(self, time, again=()):
        self.run.apply(events.MasterStarted(time=time, host="head", home=1, options={}))
        self.apply(events.StepOpened(time=time, revision=1, again=list(again)))

    def start(self, number, time, desc=None):
        if number not in self.run.steps["step"].trials:
            plan = {"identity": "", "origin": "", "hps": {}, "desc": desc or {}}
            self.apply(events.TrialPlanned(number=number, **plan))
        place = {"host": "node", "devices": [], "slot": "", "snapshot": "", "fingerprint": ""}
        self.apply(events.AttemptStarted(number=number, time=time, **place))

    def end(self, number, time, score=0.0, status="finished"):
        outcome = {"status": status, "performance": {"score": score}, "message": "a\nwhy"}
        self.apply(events.TrialEnded(number=number, time=time, **outcome))

    def trial(self, number, *outcome):
        self.start(number, 10 * number)
        self.end(number, 10 * number + 10, *outcome)


def test_a_pausing_search_counts_the_trials_that_have_started():
    story = Story(SEARCH | {"trials": 6, "pruner": {"type": "asha", "pause": True}})
    for number in range(3):
        story.start(number, number)
        story.apply(events.TrialPaused(number=number, time=number + 1))
    story.apply(events.TurnGiven(number=0, until=3))
    story.apply(events.TrialPlanned(number=3, identity="", origin="", hps={}, desc={}))
    reading = ProgressMeter("step").read(story.run, 5)
    assert summary.count_done(reading, "trials") == "3/6 trials started"


def test_the_best_is_a_finished_trial_with_a_finite_score():
    story = Story(SEARCH | {"trials": 10})
    for number, outcome in enumerate([[0.5], [float("inf")], [0.9, "pruned"], [0.7], [1, "error"]]):
        story.trial(number, *outcome)
    reading = ProgressMeter("step").read(story.run, 50)
    assert (reading.best.trials[0].number, reading.ended, reading.failed) == (3, 5, 1)
    assert (reading.fraction, reading.seconds_left) == (0.5, 50)


def test_one_long_trial_moves_the_bar_by_its_epochs():
    story = Story({"name": "step", "type": "train", "model": "a:b", "data": "a:c"})
    story.start(0, 0, {"trainer": {"stages": [{"epochs": 30}, {"epochs": 10}]}})
    story.apply(events.Reported(number=0, time=100, epoch=10, metrics={}))
    reading = ProgressMeter("step").read(story.run, 100)
    assert (reading.fraction, reading.seconds_left, reading.running[0][1]) == (0.25, 300, 40)


def test_a_time_budget_moves_the_bar_by_the_clock():
    story = Story(SEARCH | {"time_budget": 200})
    story.trial(0)
    reading = ProgressMeter("step").read(story.run, 50)
    assert (reading.total, reading.fraction, reading.seconds_left) == (None, 0.25, 150)


def test_a_failure_that_a_new_master_mends_no_longer_counts():
    story, meter = Story(SEARCH | {"trials": 2}), ProgressMeter("step")
    story.trial(0, 0, "error")
    assert meter.read(story.run, 10).failed == 1
    story.open(20, again=[0])
    story.trial(0, 0.5)
    assert meter.read(story.run, 30).failed == 0


def test_each_of_10_000_trials_is_judged_once(monkeypatch):
    judged, entry_of = [], step_progress.entry_of
    monkeypatch.setattr(
        step_progress, "entry_of", lambda *given: judged.append(0) or entry_of(*given)
    )
    story, meter = Story(SEARCH | {"trials": 10_000}), ProgressMeter("step")
    for number in range(10_000):
        story.trial(number, number % 777)
        if number % 100 == 99:
            reading = meter.read(story.run, 0)
    assert (len(judged), reading.best.trials[0].number) == (10_000, 776)


def test_steps_side_by_side_each_get_lines_and_one_without_a_slot_says_so(capsys):
    story, now = (
        Story(SEARCH | {"trials": 4}, SEARCH | {"name": "later", "trials": 4, "after": []}),
        0,
    )
    story.run.steps["later"].apply(events.StepOpened(time=0, revision=1))
    story.start(0, 0)
    progress = Progress(clock=lambda: now)
    for now in (0, 10):  # noqa: B007
        progress.show(None, story.run)
    assert capsys.readouterr().out.splitlines() == [
        "step: 0/4 trials, 1 running (epoch 0)",
        "later: 0/4 trials, 0 running, waiting for a slot",
    ]


def test_a_log_gets_few_plain_lines_in_ten_hours(capsys):
    story, now = Story(SEARCH | {"trials": 4000}), 0
    progress = Progress(clock=lambda: now)
    for number in range(3600):
        story.trial(number, 0.5)
        now += 10
        progress.show(None, story.run)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "step: 2/4000 trials, 0 running, 11 h 6 min left, best score=0.5"
    assert 60 <= len(lines) <= 75


def test_on_a_terminal_a_long_line_of_the_summary_breaks_between_scores(
    monkeypatch, capsys, ended_run
):
    monkeypatch.setattr(summary, "can_redraw", lambda: True)
    monkeypatch.setenv("COLUMNS", "16")
    summary.print_summary(describe(RunReader(RunFolder(ended_run))))
    assert "\n  #0  loss=0\n      =sum=1\n" in capsys.readouterr().out


def test_a_watcher_tells_new_failures_up_to_a_limit(capsys):
    story, progress = (
        Story(SEARCH | {"trials": 100}),
        Progress(announces_events=True, clock=lambda: 0),
    )
    for number in range(100):
        progress.show(None, story.run)
        story.trial(number, 0, "error")
    failures = [f"step #{number} failed: why" for number in range(20)]
    assert capsys.readouterr().out.splitlines() == ["step: running", *failures]


@pytest.mark.parametrize("trouble", ["stalls", "closes"])
def test_a_terminal_that_stalls_or_closes_does_not_hold_up_the_master(monkeypatch, trouble):
    far, near = pty.openpty()
    with open(near, "w", encoding="ascii") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        monkeypatch.setenv("TERM", "xterm")
        story, progress = Story(SEARCH | {"trials": 50}), Progress()
        progress.show(None, story.run)
        termios.tcflow(near, termios.TCOOFF) if trouble == "stalls" else os.close(far)
        for number in range(50):
            story.trial(number)
            progress.show(None, story.run)
            progress.say(f"é{number}")
        if trouble == "stalls":
            termios.tcflow(near, termios.TCOON)
            seen = io.BytesIO()
            while b"\\xe949" not in seen.getvalue():
                seen.write(os.read(far, 65536))
            assert re.findall(rb"\\xe9(\d+)", seen.getvalue()) == [b"%d" % n for n in range(50)]
            os.close(far)
        progress.clear()
        assert not terminal.isatty()


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux, as a real terminal")
def test_the_display_at_80_columns(gated):
    def tmux(*arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", "tmux.socket", *map(str, arguments)]
        return subprocess.check_output(command, cwd=gated.base, env=gated.env, text=True)

    def screen_with(window, pattern):
        def look():
            screen = tmux("capture-pane", "-p", "-S", "-", "-t", window)
            return screen if re.search(pattern, screen, re.DOTALL) else None

        return wait_until(look, pattern)

    def open_window(name, *arguments):
        line = f"{shlex.join(map(str, [*DASKTRAIN, *arguments]))}; echo exit $?; read _"
        tmux("new-session", "-d", "-s", name, "-x", 80, "-y", 24, line)

    open_window("run", "run", gated.file, "--out", gated.out, "--cpus", 2, "--gpu-ids", "4,5")
    waiting = r"loss=2\.5.*loss=3\.5.*unstarted"
    screens = [screen_with("run", waiting)]
    open_window("watch", "status", gated.out, "--watch")
    screens.append(screen_with("watch", waiting))
    for screen in screens:
        bar, best, two, three, later = screen.rstrip().splitlines()[-5:]
        assert re.fullmatch(r"search +━+─+  2/4  1 failed  .*", bar)
        assert best == "  best #0  loss=0.5  params.x=[red]x[/red]"
        assert re.fullmatch(r"  #2  \S+  GPU [45]  epoch 2  loss=2\.5", two)
        assert re.fullmatch(r"  #3  \S+  GPU [45]  epoch 2  loss=3\.5", three)
        assert later == "[b]again  unstarted"
    assert "search #1 failed: ValueError: [bold]broken[/bold] \\x1b[2J" in screens[0]

    for number in (2, 3):
        (gated.folder / f"open/{number}").touch()
    for window in ("run", "watch"):
        screen = screen_with(window, "exit 0")
        assert "gated: finished" in screen
        assert "━" not in screen
