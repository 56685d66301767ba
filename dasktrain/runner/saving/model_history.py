"""The history of a function's reports and saves, with the evidence that pairs them. No I/O."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dasktrain.runner.saving import pairing
from dasktrain.runner.saving.pairing import Objective

_TICK_NANOSECONDS = 10_000_000
"""How far a file's time may lag behind the clock."""


@dataclass
class Scored:
    """A report that includes the step's first objective."""

    epoch: int
    metrics: dict[str, float]
    cost: float
    """The objective with its sign set so that lower is better. Infinite if it is not finite."""
    attempt: int
    reported_at: int = 0
    stepped_at: int = 0
    """The times of the report and of the last optimizer step before it, in nanoseconds."""
    sample: list[int] = field(default_factory=list)
    """Checksums of the weights that were being trained."""


@dataclass
class Save:
    number: int
    gap: int
    """How many reports came before the save."""
    report: int | None = None
    """The position of the report that scored the model, once there is evidence of it."""
    is_unscored: bool = False
    """True if optimizer steps separate the save from the reports before and after it."""
    is_older: bool = False
    """True if the weights belong to an earlier report than the save's position suggests."""
    stated: dict[str, float] | None = None
    """The model's metrics, if a callback has stated them."""
    is_spare: bool = False
    """True for a callback's final weights, which count only if the function returns metrics."""


class Choice(NamedTuple):
    save: Save
    report: int


@dataclass
class ModelHistory:
    reports: list[Scored] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    first_files: list[str] = field(default_factory=list)
    """The names of the files that the function had written by its first report."""

    @property
    def last_save(self) -> Save:
        return next((save for save in reversed(self.saves) if not save.is_spare), self.saves[-1])

    @property
    def lowest_cost(self) -> float:
        return min(report.cost for report in self.reports)

    def choices(self, objective: Objective, *, best: bool) -> list[Choice]:
        """The saves that could be the model to keep, once the function has returned."""
        scores, saves, ours = self._paired_or_in_order(self.saves)
        if not saves:
            return []
        found = pairing.choices(scores, saves, objective, best=best, is_over=True)
        return [Choice(ours[kept.save], kept.report) for kept in found]

    def worth_keeping(self, objective: Objective, *, best: bool) -> set[int]:
        """The numbers of the saves that may yet be chosen."""
        numbers, end = {self.last_save.number}, len(self.reports)
        # A save since the last report belongs either to that report or to the next.
        for position in (end - 1, end):
            placed = [
                replace(save, report=position) if save.gap == end and save.report is None else save
                for save in self.saves
            ]
            scores, saves, ours = self._paired_or_in_order(placed)
            if saves and saves[0].phase:
                found = pairing.choices(scores, saves, objective, best=best, is_over=False)
                numbers |= {ours[kept.save].number for kept in found}
            elif saves:
                worth = pairing.worth_keeping(scores, saves, objective, best=best)
                numbers |= {ours[position].number for position in worth}
        return numbers

    def _paired_or_in_order(
        self, saves: list[Save]
    ) -> tuple[list[pairing.Scored], list[pairing.Saved], list[Save]]:
        """The reports and saves as `pairing` takes them. A known pair gets the same `phase`."""
        end, last = len(self.reports), self.last_save
        saves = [save for save in saves if not (save.is_spare or save.is_unscored)]
        within = [save for save in saves if save.gap < end]
        is_paired = last.is_older or not within or any(s.report is not None for s in within)
        may_forget = all(save.stated is None for save in saves)
        scores = [
            pairing.Scored(each.epoch, each.metrics, n if is_paired else 0, attempt)
            for n, each in enumerate(self.reports, 1)
            for attempt in [each.attempt if may_forget else 0]
        ]
        if not is_paired:
            return scores, [pairing.Saved(save.gap) for save in saves], saves
        places = [(s.report + 1, s) for s in saves if s.report is not None and 0 <= s.report < end]
        places.sort(key=lambda place: place[0])
        return scores, [pairing.Saved(n, n) for n, _ in places], [save for _, save in places]

    def reports_of_file(self, name: str | None, written_at: int) -> list[int]:
        """The reports that may have scored a file that was last written at this time.

        `name` is `None` for a file in a place that `first_files` does not cover.
        """
        gap = sum(report.reported_at <= written_at for report in self.reports)
        last = len(self.reports) - 1
        if gap > last or self.reports[gap].stepped_at > written_at + _TICK_NANOSECONDS:
            return [gap - 1] if gap else []
        has_trained = gap and self.reports[gap - 1].reported_at <= self.reports[gap].stepped_at
        if not gap or (has_trained and self.reports[gap].stepped_at < written_at):
            return [gap]
        # Assume that the file was written at each report, or at each improvement.
        lowest = self.lowest_cost
        fitting = [n for n in (gap - 1, gap) if n == last or self.reports[n].cost == lowest]
        if len(fitting) == 1 or name is None:
            return fitting or [gap - 1, gap]
        return [gap] if name in self.first_files else fitting[:1] or [gap - 1, gap]
