"""What `--smoke` adds to a command: an early end, a test of its resume, and a summary."""

from __future__ import annotations

from dasktrain.errors import Pruned, TrialError
from dasktrain.runner.running_trial import SMOKE_REPORTS, RunningTrial
from dasktrain.scripts.monitor import Monitor
from dasktrain.scripts.scores import explaining
from dasktrain.scripts.scores.reports import SOURCES
from dasktrain.spec.work import CommandWork


class StoppedForSmoke(Exception):
    """The script has saved a checkpoint, and is stopped so that its resume can be tested."""


class SmokeTest:
    """The checks of one attempt under `--smoke`. Only trial 0 has to resume and save its model."""

    def __init__(self, work: CommandWork, trial: RunningTrial, monitor: Monitor) -> None:
        self._work, self._trial, self._monitor = work, trial, monitor
        self._tests_saving = trial.id == 0 and trial.nodes == 1

    def end_if_enough(self) -> None:
        """Raise `StoppedForSmoke` to test the resume, or `Pruned` once there are enough reports."""
        monitor, scores = self._monitor, self._monitor.scores
        if not scores or scores[-1].last:
            return
        if self._tests_saving and monitor.checkpoints and not monitor.is_resumed:
            # Without optimizer steps, a second start at epoch 1 looks like a repeated score.
            needed = 1 if monitor.reports.phase else 2
            if monitor.checkpointer.saved_reports >= needed and monitor.is_between_saves:
                raise StoppedForSmoke
            return
        if self._tests_saving and monitor.models and not monitor.models.saves.all:
            return
        is_enough = len(scores) >= max(SMOKE_REPORTS, monitor.resumed_at + 1)
        has_all = self._trial.objectives.keys() <= scores[-1].metrics.keys()
        if self._trial.job.assignment.cut_short and is_enough and has_all:
            raise Pruned

    def check_checkpoint(self) -> None:
        """Fail a finished script that has saved nothing at `command.checkpoint`."""
        checkpoints = self._monitor.checkpoints
        if self._tests_saving and checkpoints and not checkpoints.all:
            raise TrialError(explaining.missing_save(self._work, "checkpoint", self._trial.folder))

    def summary(self) -> str:
        """One line on the reports that were read, and on the files that the paths matched."""
        monitor, reports = self._monitor, self._monitor.reports
        epochs = [score.epoch for score in reports.scores]
        shown = ", ".join(map(str, epochs if len(epochs) < 6 else [*epochs[:3], "...", epochs[-1]]))
        last = (reports.scores[-1].metrics if epochs else {}) | reports.later
        values = "  ".join(f"{name}={value:.6g}" for name, value in last.items()) or "none"
        parts = [
            f"reported epochs {shown}" if epochs else "made no report",
            f"the last values read are {values}",
        ]
        if source := reports.habits.source:
            parts.append(f"its scores come from {SOURCES[source]}")
        model_saves = monitor.models and monitor.models.saves
        for key, saves in (("checkpoint", monitor.checkpoints), ("model", model_saves)):
            if saves and saves.all:
                parts.append(f"{key} matched {saves.all[-1].match}")
        if monitor.resumed_at:
            parts.append(f"it was stopped and resumed at epoch {epochs[monitor.resumed_at - 1]}")
        return "; ".join(parts)
