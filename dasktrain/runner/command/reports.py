"""Making a trial's reports from the values that its script gives, line by line."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping

from dasktrain.protocol.wire import Report
from dasktrain.runner.command.values import Values

MAX_METRICS = 200
"""Scripts print all sorts of numbers. Further names are passed over, unless they are objectives."""
_MAX_EPOCH = 2**53


class Reports:
    def __init__(
        self,
        objectives: Collection[str],
        send: Callable[[Report], None],
        *,
        epoch: int = 0,
        step: float | None = 0,
        is_counting: bool = False,
        latest: Mapping[str, float] = {},
    ) -> None:
        """The keywords are the state at the checkpoint."""
        self._objectives, self._send = objectives, send
        self.is_counting = is_counting
        """The script's own epochs are of no use, since they have been fractions or gone back."""
        self.latest = dict(latest)
        self.later: dict[str, float] = {}
        """The values that have come since the last report."""
        self.times = [(time.time(), epoch)]
        """When the attempt began and when each report came, with the epoch then."""
        self._steps = {epoch: step}
        self._last: Report | None = None
        self._held: Values | None = None
        """A progress bar's values, which may change until its epoch is over."""

    def state_at(self, epoch: int) -> dict[str, object]:
        """The keywords with which an attempt goes on from a checkpoint of this epoch."""
        step, latest = self._steps[epoch], dict(self.latest)
        return {"epoch": epoch, "step": step, "is_counting": self.is_counting, "latest": latest}

    def take(self, values: Values, *, may_change: bool = False) -> None:
        if self._held and values.epoch is not None and self._held.epoch not in (None, values.epoch):
            self.finish()
        for name, value in values.metrics.items():
            if len(self.latest) < MAX_METRICS or name in self.latest or name in self._objectives:
                self.latest[name] = self.later[name] = value
        if self._makes_a_report(values):
            self._held = values
            if not may_change:
                self.finish()

    def _makes_a_report(self, values: Values) -> bool:
        if self._objectives:
            return next(iter(self._objectives)) in values.metrics
        return values.epoch is not None and bool(values.metrics)

    def finish(self) -> None:
        """Report what has been held back."""
        if (values := self._held) is None:
            return
        self._held, self.later = None, {}
        # Summaries show the first few metrics, and the others may be mere settings.
        own = {name: value for name, value in values.metrics.items() if name in self.latest}
        report = Report(self._epoch_of(values), own | self.latest, values.is_last)
        if report != self._last:  # several ranks may print the same line
            self._last = report
            self._steps[report.epoch] = values.step
            self.times.append((time.time(), report.epoch))
            self._send(report)

    def _epoch_of(self, values: Values) -> int:
        stated, previous = values.epoch, self.times[-1][1]
        is_where_it_began = values.step is not None and values.step == self._steps[previous]
        if stated is None and self._last is None and is_where_it_began:
            return previous  # a score from before any training, such as that of "step 0"
        if stated is not None:
            is_whole = 0 <= stated <= _MAX_EPOCH and stated == int(stated)
            self.is_counting |= not is_whole or (self._last is not None and stated < previous)
        return previous + 1 if stated is None or self.is_counting else int(stated)
