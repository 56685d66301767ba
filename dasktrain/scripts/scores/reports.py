"""Making a trial's reports from the values that its script prints or logs, in their order."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from dasktrain.errors import TrialError
from dasktrain.runner.saving.pairing import Scored
from dasktrain.scripts.scores.values import Values

MAX_METRICS = 200
"""The most metrics that are kept besides objectives, as scripts print all sorts of numbers."""
_MAX_EPOCH = 2**53
_STEP_NAMES = ("step", "global_step", "iter", "iteration", "_step", "trainer/global_step")
SOURCES = {
    "output": "the output",
    "file": "the metrics file",
    "tensorboard": "TensorBoard",
    "wandb": "W&B",
    "mlflow": "MLflow",
    "lightning": "Lightning's self.log",
}


@dataclass
class Habits:
    """What has been learned of how a script prints or logs its metrics. Checkpoints store it."""

    source: str | None = None
    """Where the first objective was first read: a key of `SOURCES`, such as `output` or `wandb`."""
    sources: dict[str, str] = field(default_factory=dict)
    """The key in `SOURCES` from which each metric is read, by metric name."""
    latest: dict[str, float] = field(default_factory=dict)
    """The latest values of the metrics that the script gives before the objective."""
    trailing: list[str] = field(default_factory=list)
    """The names of the metrics that the script gives after the objective."""
    undecided: dict[str, float] = field(default_factory=dict)
    """New metrics since the last report. They join that report, unless the script ends first."""
    kinds: dict[str, str] = field(default_factory=dict)
    """The text of each line that gave the last score, keyed by its kind (source and wording)."""
    echoes: list[str] = field(default_factory=list)
    """The kinds of line (see `kinds`) that have given the same score as another kind."""
    clash: list[str] = field(default_factory=list)
    """Two lines with conflicting scores, if any: [the usual kind, its text, the other's text]."""
    offset: int = 0
    """1 if the script counts its epochs from 0."""
    is_counting: bool = False
    """Whether reports are numbered 1, 2, ..., as the script's epochs are fractional or invalid."""


@dataclass(eq=False)
class Reports:
    objectives: Collection[str]
    progress: str | None = None
    scores: list[Scored] = field(default_factory=list)
    habits: Habits = field(default_factory=Habits)
    phase: int = 0

    def __post_init__(self) -> None:
        self._objective = next(iter(self.objectives), None)
        self.attempt = self.scores[-1].attempt + 1 if self.scores else 0
        self.later: dict[str, float] = {}
        """The metrics read since the last report that do not belong to it."""
        self.counts: Counter[str] = Counter()
        """How often each metric has been read."""
        self.repeats = 0
        """How often the resumed script has repeated the score of its checkpoint."""
        self.has_optimizer = self.has_loaded = False
        """Whether an optimizer exists; whether weights were loaded since the last report/step."""
        self.loads_between_reports = self.has_scored_a_load = False
        self._first_phase, self._banner = self.phase, dict[str, float]()
        """The initial `phase`, and numbers printed before training, as in a model summary."""
        self._heading: float | None = None
        """The last epoch that a line without the objective has named."""
        self._held: Values | None = None
        """A progress bar's values, which may change until its epoch is over."""

    def take(self, values: Values) -> None:
        held = self._held
        if held and values.epoch is not None and held.epoch not in (None, values.epoch):
            self.finish()
        is_other_source = self.habits.source not in (None, values.source)
        if not self._makes_a_report(values) or (values.is_bar and is_other_source):
            self._take_others(values)
        elif values.may_change:
            name = self._objective or ""
            is_same = held and held.metrics.get(name) == values.metrics.get(name)
            self._take_others(values)
            self._held = replace(values, phase=held.phase if held and is_same else self.phase)
        else:
            self._held = None
            self._take_score(values)

    def finish(self) -> None:
        """Report the progress bar's values that have been held back."""
        if (values := self._held) is not None:
            self._held = None
            self._take_score(values)

    def note_training(self) -> None:
        self._settle_undecided()
        self.loads_between_reports |= self.has_loaded and self._has_reported
        self.has_loaded = False
        self._banner = self._banner if self.phase > self._first_phase else dict(self.later)
        self.phase += 1

    @property
    def _has_reported(self) -> bool:
        return bool(self.scores) and self.scores[-1].attempt == self.attempt

    def _makes_a_report(self, values: Values) -> bool:
        if self._objective:
            return self._objective in values.metrics
        return values.epoch is not None and bool(values.metrics)

    # The first objective

    def _take_score(self, values: Values) -> None:
        habits, kind = self.habits, f"{values.source} {values.wording}"
        habits.source = habits.source or values.source
        for usual, text in () if _splits_in(self._objective) else habits.kinds.items():
            # A name used for both training and validation is refused, even if the values agree.
            if {"".join(_splits_in(kind)), "".join(_splits_in(usual))} == {"train", "val"}:
                raise TrialError(self._two_meanings(text, self._text_of(values)))
        if self._repeats_the_checkpoints(values):
            self.repeats += 1
        elif self._is_echo(values, kind):
            self._take_echo(values, kind)
        elif self._is_another_metric(values, kind):
            renamed = {f"test_{name}": value for name, value in values.metrics.items()}
            self._take_others(
                replace(values, metrics=renamed if "test" in _splits_in(kind) else {})
            )
        else:
            self._add_report(values)
            habits.kinds = {kind: self._text_of(values)}

    def _repeats_the_checkpoints(self, values: Values) -> bool:
        if not self.scores or self._has_reported:
            return False
        last = self.scores[-1]
        if self.phase:
            return self.phase == last.phase and self._movement(values) != "on"
        return self._movement(values) == "none" and self._agrees(values, last)

    def _movement(self, values: Values) -> str | None:
        """How the line's counters have moved since the last report: `on`, `back` or `none`."""
        before, now = self.scores[-1].counters, self._counters(values)
        common = [name for name in ("epoch", "step") if name in before and name in now]
        for name in common:
            if now[name] != before[name]:
                return "on" if now[name] > before[name] else "back"
        return "none" if common else None

    def _agrees(self, values: Values, score: Scored) -> bool:
        name = self._objective or next(iter(values.metrics))
        return _is_same_score(values.metrics[name], score.metrics.get(name, math.inf))

    def _is_echo(self, values: Values, kind: str) -> bool:
        """Whether the line only repeats an earlier score, as another rank or a logger may."""
        if not self.scores:
            return False
        last, movement = self.scores[-1], self._movement(values)
        is_own_source = values.source == self.habits.source
        if kind in self.habits.kinds and is_own_source:
            is_same_place = movement == "none" or (not movement and 0 < last.phase == self.phase)
            return is_same_place and values.metrics.items() <= last.metrics.items()
        if is_own_source and movement == "on":
            return False
        # A score after a load of weights is new, and so is one from a line that alternates with
        # another. Only the last report can then be what the line repeats.
        is_new = (self.has_loaded and is_own_source) or self.habits.clash[:1] == [kind]
        earlier = [last] if is_new else reversed(self.scores)
        return any(self._agrees(values, score) for score in earlier)

    def _take_echo(self, values: Values, kind: str) -> None:
        habits, last = self.habits, self.scores[-1]
        if self._agrees(values, last) and kind not in habits.kinds:
            habits.echoes = sorted({*habits.echoes, *habits.kinds, kind})
            habits.kinds[kind], habits.clash = self._text_of(values), []
            last.last |= values.is_last
            if values.source == habits.source:
                last.counters = self._counters(values) | last.counters
            others = {n: v for n, v in values.metrics.items() if n not in self.objectives}
            self._take_others(replace(values, metrics=others), is_of_last=True)

    def _is_another_metric(self, values: Values, kind: str) -> bool:
        """Whether the line uses the objective's name for another metric, such as a test score.

        Raises if two kinds of line alternate, since either may be the intended one.
        """
        habits, is_other_source = self.habits, values.source != self.habits.source
        if not habits.kinds:
            return False
        usual, text = next(iter(habits.kinds.items()))
        if habits.clash[:1] == [kind]:
            raise TrialError(self._two_meanings(*habits.clash[1:]))
        if kind in habits.kinds or {kind, usual} <= set(habits.echoes):
            return is_other_source
        if "test" in _splits_in(kind) - _splits_in(usual):
            return True
        has_counters = values.epoch is not None or values.step is not None
        is_new = self._movement(values) == "on" or (has_counters and not self._movement(values))
        if is_other_source or not is_new:
            habits.clash = [usual, text, self._text_of(values)]
        return is_other_source

    def _text_of(self, values: Values) -> str:
        score = values.metrics.get(self._objective or "")
        return values.text or f"{self._objective}={score}, to {SOURCES[values.source]}"

    def _two_meanings(self, one: str, other: str) -> str:
        return (
            f'the script gives "{self._objective}" in two ways:\n'
            f"  | {one}\n  | {other}\n"
            f'"{self._objective}" has two meanings, in "{one:.60}" and "{other:.60}"; choose a '
            "line with command.patterns, or a source with command.logger"
        )

    def _counters(self, values: Values) -> dict[str, float]:
        progress = self.progress and self._progress_in(values)
        found = {"progress": progress, "epoch": values.epoch, "step": values.step}
        found |= {"loop": values.loop, "heading": self._heading}
        return {name: count for name, count in found.items() if isinstance(count, int | float)}

    def _progress_in(self, values: Values) -> float | None:
        name = self.progress or ""
        stated = values.epoch if name == "epoch" else values.step if name in _STEP_NAMES else None
        count = values.metrics.get(name, stated)
        return (self.habits.latest | self.later).get(name) if count is None else count

    def _add_report(self, values: Values) -> None:
        self._settle_undecided()
        if values.source not in ("output", "file"):
            for name, value in self._banner.items():
                if self.habits.latest.get(name) is value and self.habits.sources[name] == "output":
                    del self.habits.latest[name]
        own = {name: value for name, value in values.metrics.items() if self._admits(name, values)}
        # Summaries show the first few metrics, and the others may be mere settings.
        metrics = own | self.habits.latest | own
        self.habits.latest |= own
        phase = self.phase if values.phase is None else values.phase
        counters = self._counters(values)
        epoch = self._number(values, counters)
        self.loads_between_reports |= self.has_loaded and self._has_reported
        self.has_scored_a_load = self.has_loaded
        self.scores.append(Scored(epoch, metrics, phase, self.attempt, counters, values.is_last))
        self.later, self.has_loaded = {}, False

    def _number(self, values: Values, counters: dict[str, float]) -> int:
        habits, previous = self.habits, self.scores[-1].epoch if self.scores else 0
        if self.progress:
            count = counters.get("progress", math.nan)
            if not (previous if self._has_reported else 0) <= count <= _MAX_EPOCH:
                found = f"is {count:g} after {previous}" if count == count else "was not given"
                seen = ", ".join(dict.fromkeys([*values.metrics, *habits.latest, "step"]))
                raise TrialError(
                    f'progress: "{self.progress}" {found}; name a counter among {seen}'
                )
            return int(count)
        is_at_step_0 = values.step == 0 and values.source in ("output", "file")
        is_untrained = self.has_optimizer and not self.phase
        if not self.scores and not values.epoch and (is_untrained or is_at_step_0):
            return 0
        stated = values.epoch
        if stated is not None:
            habits.is_counting |= not (0 <= stated <= _MAX_EPOCH and stated == int(stated))
            habits.offset |= not previous and stated == 0
        if stated is None or habits.is_counting:
            return previous + 1
        return max(previous + 1, int(stated) + habits.offset)

    # The other metrics

    def _take_others(self, values: Values, *, is_of_last: bool = False) -> None:
        habits, last = self.habits, self.scores[-1] if self.scores else None
        self._heading = self._heading if values.epoch is None else values.epoch
        is_beside = last and last.epoch and last.phase == self.phase and self._has_reported
        # A script that loads its best weights to test them has left its last epoch.
        has_left = self.has_loaded and not self.loads_between_reports and len(self.scores) > 1
        movement = self._movement(values) if is_beside and not has_left else "on"
        for name, value in values.metrics.items():
            if name == self._objective or not self._admits(name, values):
                continue
            if last and (is_of_last or (name not in habits.latest and movement == "none")):
                habits.trailing += [] if name in habits.trailing else [name]
            if last and name in habits.trailing and (is_of_last or movement in (None, "none")):
                last.metrics[name] = value
                continue
            self.later[name] = value
            if movement is None and name not in habits.latest:
                habits.undecided[name] = value
            elif name not in habits.trailing:
                habits.latest[name] = value

    def _settle_undecided(self) -> None:
        habits = self.habits
        if self.scores:
            self.scores[-1].metrics |= habits.undecided
        habits.trailing += habits.undecided
        self.later = {name: v for name, v in self.later.items() if name not in habits.undecided}
        habits.undecided = {}

    def _admits(self, name: str, values: Values) -> bool:
        """Whether to record a metric. If two sources give one name, the objective's source wins."""
        sources = self.habits.sources
        if name not in sources and len(sources) >= MAX_METRICS and name not in self.objectives:
            return False
        if sources.get(name) == self.habits.source != values.source and name in sources:
            return False
        sources[name] = values.source
        self.counts[name] += 1
        return True


def _splits_in(words: str | None) -> set[str]:
    return set(re.findall(r"(?<![a-z])(train|val|test)", words or ""))


def _is_same_score(one: float, other: float) -> bool:
    """Whether two scores are equal, given that either may be rounded or in percent."""
    if not (math.isfinite(one) and math.isfinite(other)):
        return str(one) == str(other)
    return any(
        math.isclose(a, b, rel_tol=6e-4) or any(round(a, digits) == b for digits in range(2, 7))
        for x, y in ((one, other), (other, one))
        for a, b in ((x, y), (100 * x, y))
    )
