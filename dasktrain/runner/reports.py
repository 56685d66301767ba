"""A trial's reports: their metrics as plain numbers, their epochs, and pruning or pausing."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NoReturn

from dasktrain.errors import Paused, Pruned, TrialError
from dasktrain.protocol.attempt_types import Assignment, Report
from dasktrain.runner.channel import Channel

_MAX_WHOLE_METRIC = 3 * 10**38
"""The largest whole number that TensorBoard can hold."""
_MAX_EPOCH = 2**53
"""The largest whole number that the HTML report's JavaScript can hold."""


class Reporter:
    """Sends one attempt's reports, and raises `Pruned` or `Paused` when the trial is to end."""

    def __init__(self, assignment: Assignment, channel: Channel, epoch: int | None) -> None:
        self._assignment, self._channel = assignment, channel
        self.epoch = epoch
        """The epoch of the last report, or else of the checkpoint that the attempt resumes from."""
        self.count = 0
        self.pause_at = assignment.pause_at
        self.is_at_its_rung = False
        """Whether the trial has made the report after which it is to save and pause."""
        self.ending: type[Pruned | Paused] | None = None
        """`Pruned` or `Paused`, once it has been raised. Kept because user code may catch it."""

    def epoch_of(self, metrics: Mapping[str, float], epoch: int | None) -> int:
        """The number of the next report: its `progress` counter, `epoch`, or the last one + 1."""
        counter = self._assignment.progress
        name, before = counter or "epoch", self.epoch or 0
        if counter and (counter != "epoch" or epoch is None):
            if (count := metrics.get(name)) is None:
                raise TrialError(
                    f'progress is "{name}", which a report lacks; it has '
                    f"{', '.join(metrics) or 'no metrics'}. Put the counter in every report"
                )
            if count % 1 != 0:
                raise TrialError(f"progress needs whole numbers, and {name} was {count}")
            epoch = int(count)
        epoch = before + 1 if epoch is None else operator.index(epoch)
        if epoch < 0 or (self.count and epoch < before):
            rule = "progress must not go back" if counter else "epochs go up"
            raise TrialError(f"{name} {epoch} was reported after {before}; {rule}")
        if epoch > _MAX_EPOCH:
            what = name if counter else "an epoch"
            raise TrialError(f"{what} beyond {_MAX_EPOCH:,} was reported; count from 1")
        return epoch

    def send(self, metrics: Mapping[str, Any], epoch: int, *, last: bool) -> None:
        assignment = self._assignment
        if self.ending:
            raise self.ending
        # A report past the rung shows that no checkpoint followed it, and that work is left.
        if self.is_at_its_rung and epoch != self.epoch:
            self.pause()
        plain = plain_metrics(metrics)
        plain.pop("epoch", None)  # the history has that column already
        self.epoch = epoch
        if self._channel.report(Report(epoch, plain, last), assignment.awaits_decision):
            self._prune()
        self.count += 1
        is_score = next(iter(assignment.objectives), None) in plain
        if is_score and self._is_due(epoch) and not (last or self.is_at_its_rung):
            if assignment.asks_at_rungs:
                decision = self._channel.ask_at_rung()
                self.pause_at = decision.pause_at
                if decision.pruned:
                    self._prune()
            self.is_at_its_rung = self._is_due(epoch)
        self.is_at_its_rung &= not last

    def _is_due(self, epoch: int) -> bool:
        return self.pause_at is not None and epoch >= self.pause_at

    def _prune(self) -> NoReturn:
        self.ending = Pruned
        raise Pruned

    def pause(self) -> NoReturn:
        self.ending = Paused
        raise Paused


def final_metrics(result: Any, objectives: Mapping[str, str]) -> dict[str, float] | None:
    """The metrics that a trial's function returned: a mapping, or a number for one objective."""
    if result is not None and not isinstance(result, Mapping) and len(objectives) == 1:
        result = dict.fromkeys(objectives, result)
    return None if result is None else plain_metrics(result)


def plain_metrics(metrics: Any) -> dict[str, float]:
    """Validate `metrics`, and convert scalars of any library to Python's `int` or `float`."""
    if not isinstance(metrics, Mapping):
        raise TrialError(f'metrics are a mapping such as {{"loss": 0.5}}, not {metrics!r:.60}')
    plain = {}
    for name, value in metrics.items():
        is_scalar = getattr(value, "shape", None) is not None and all(n == 1 for n in value.shape)
        number = value.item() if is_scalar and hasattr(value, "item") else value
        if (
            not isinstance(name, str)
            or not hasattr(number, "__float__")
            or hasattr(number, "shape")
        ):
            raise TrialError(
                f"the metric {name!r} is {value!r:.60}; a metric is one number with a text "
                "name. Write anything else to trial.folder"
            )
        if isinstance(number, int) and abs(number) > _MAX_WHOLE_METRIC:
            raise TrialError(
                f"the metric {name!r} is a whole number beyond {_MAX_WHOLE_METRIC:.0e}; "
                "report its logarithm"
            )
        plain[str(name)] = int(number) if isinstance(number, int) else float(number)
    return plain
