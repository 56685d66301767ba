"""Showing a run's progress: a live display on a terminal, and occasional lines elsewhere."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from dasktrain.cli.step_progress import ProgressMeter, StepProgress
from dasktrain.cli.summary import count_done, failure, how_far, print_summary, time_left
from dasktrain.cli.terminal import can_redraw, write_line
from dasktrain.core.state.run_state import RunState
from dasktrain.store.layout import RunFolder
from dasktrain.views.records import Describer

if TYPE_CHECKING:
    from dasktrain.cli.live import LiveDisplay

_FIRST_INTERVAL_SECONDS = 10.0
_MAX_INTERVAL_SECONDS = 600.0
_MAX_ANNOUNCED_FAILURES = 20


class Progress:
    """The master's `Observer`, which shows the run's progress.

    `announces_events` also prints failed trials and changes of a step's status, for
    `status --watch`, which does not get the master's own messages.
    """

    def __init__(
        self, *, announces_events: bool = False, clock: Callable[[], float] = time.time
    ) -> None:
        self._announces_events = announces_events
        self._clock = clock
        self._display: LiveDisplay | None = None
        self._is_plain = False
        self._last: dict[str, tuple[float, float, object]] = {}
        """For each step: its last plain line's time, the next interval, and the progress shown."""
        self._meters: dict[str, ProgressMeter] = {}
        self._statuses: dict[str, str] = {}

    def say(self, text: str) -> None:
        if self._display:
            self._display.say(text)
        else:
            write_line(text)

    def show(self, folder: RunFolder, run: RunState) -> None:
        if not (self._display or self._is_plain) and can_redraw():
            from dasktrain.cli.live import LiveDisplay

            self._display = LiveDisplay()
        self._is_plain = self._display is None
        now = self._clock()
        self._meters = {
            name: self._meters.get(name) or ProgressMeter(name) for name in run.inputs.plans
        }
        steps = [meter.read(run, now) for meter in self._meters.values()]
        for step in steps if self._announces_events else ():
            self._announce(step)
        if self._display:
            self._display.draw(steps)
            return
        for step in steps:
            if step.status == "running":
                self._print_if_due(step, now)

    def _print_if_due(self, step: StepProgress, now: float) -> None:
        """Print a plain line, for files and job logs, at growing intervals."""
        first = (now, _FIRST_INTERVAL_SECONDS, None)
        printed_at, interval, printed = self._last.setdefault(step.plan.name, first)
        progress = (step.ended, [(trial.key, how_far(trial, None)) for trial, _ in step.running])
        if now - printed_at >= interval and progress != printed:
            self._last[step.plan.name] = (now, min(1.5 * interval, _MAX_INTERVAL_SECONDS), progress)
            write_line(_one_line(step))

    def _announce(self, step: StepProgress) -> None:
        name = step.plan.name
        remaining = _MAX_ANNOUNCED_FAILURES - (step.failed - len(step.new_failures))
        for trial in step.new_failures[: max(remaining, 0)]:
            self.say(f"{name} {failure(trial)}")
        if step.status != self._statuses.get(name, "unstarted"):
            self._statuses[name] = step.status
            self.say(f"{name}: {step.status}")

    def clear(self) -> None:
        if self._display:
            self._display.clear()
        self._display, self._is_plain, self._last = None, False, {}

    def close(self, folder: RunFolder, run: RunState) -> None:
        self.clear()
        write_line("")
        print_summary(Describer(folder, run, alive=False))


def _one_line(step: StepProgress) -> str:
    parts = [count_done(step, "trials"), f"{len(step.running)} running"]
    if len(step.running) == 1:
        parts[1] += f" ({how_far(step.running[0][0], None, step.plan.step.progress)})"
    parts += [f"{step.paused} paused" if step.paused else ""]
    parts += [f"{step.failed} failed" if step.failed else "", time_left(step)]
    if step.best:
        parts.append(f"best {step.best.text(step.plan.objectives)}")
    return f"{step.plan.name}: {', '.join(filter(None, parts))}"
