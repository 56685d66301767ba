"""The reports and saves that a script's checkpoint stores, and whether a resume continues them."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dasktrain import disk
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.runner.saving.pairing import Scored
from dasktrain.scripts.saving.saves import Save
from dasktrain.scripts.scores.reports import Habits

_FILE = f"{OWN_FOLDER}/reading.json"


@dataclass
class History:
    scores: list[Scored] = field(default_factory=list)
    sent: int = 0
    """How many reports the master has. Those beyond a rung wait until the trial is promoted."""
    phase: int = 0
    habits: Habits = field(default_factory=Habits)
    checkpoints: list[Save] = field(default_factory=list)
    models: list[Save] = field(default_factory=list)
    model_on_disk: int | None = None
    checkpoint: str | None = None
    """The file or folder to resume from."""
    outcome: dict[str, Any] | None = None
    """The outcome, if the script finished before it could be paused, so it need not run again."""
    is_whole: bool = True
    """False for a trial begun in run format 2 or 3, which stored no saves or earlier reports."""

    @property
    def is_resumed(self) -> bool:
        return bool(self.checkpoint) or not self.is_whole

    def write(self, folder: Path) -> None:
        disk.write(folder / _FILE, json.dumps(self, default=vars))


def read_history(folder: Path) -> History:
    if not (folder / _FILE).exists():
        return History()
    stored = json.loads((folder / _FILE).read_text())
    if "scores" not in stored:
        return _migrated(stored)
    return dataclasses.replace(
        History(**stored),
        scores=[Scored(**each) for each in stored["scores"]],
        habits=Habits(**stored["habits"]),
        checkpoints=[Save(**each) for each in stored["checkpoints"]],
        models=[Save(**each) for each in stored["models"]],
    )


def dump_outcome(outcome: Outcome) -> dict[str, Any]:
    """Convert an `Outcome` to its stored dict, in which a bool `paused` replaces `reason`."""
    fields = dataclasses.asdict(outcome)
    fields["paused"] = fields.pop("reason") == "paused"
    return fields


def load_outcome(stored: dict[str, Any]) -> Outcome:
    """Rebuild an `Outcome` from its stored dict. `paused` is ignored, as the script finished."""
    return Outcome(**{name: value for name, value in stored.items() if name != "paused"})


def _migrated(stored: dict[str, Any]) -> History:
    unsent = [Scored(**each) for each in stored.get("unsent", ())]
    counters = {} if stored["step"] is None else {"step": stored["step"]}
    return History(
        scores=unsent or [Scored(stored["epoch"], stored["latest"], counters=counters)],
        sent=0 if unsent else 1,
        habits=Habits(latest=dict(stored["latest"]), is_counting=stored["is_counting"]),
        outcome=stored.get("outcome"),
        is_whole=False,
    )


_COUNTERS = ("progress", "epoch", "step", "loop", "heading")
"""The counters that show where a script has resumed, the most trusted first."""
_STEPS = ("progress", "step")
_WORDS = {"loop": "loop counter", "heading": "epoch"}


class Restart(Exception):
    """The trial has to run again from its beginning."""

    def __init__(self, cause: str, *, blames_script: bool) -> None:
        super().__init__(cause)
        self.blames_script = blames_script


class Fault(NamedTuple):
    cause: str
    miscounts: bool
    """True if the record's epochs would be wrong, False if the trial only trains differently."""


NO_COUNTER = Fault(
    "the script gives no epoch or step with its score, so its resumes cannot be checked",
    miscounts=False,
)
FRESH_OPTIMIZER = Fault("the script resumes without its optimizer's state", miscounts=False)
SKIPPED_WEIGHTS = Fault("the script resumes without some of its weights", miscounts=False)


def resume_fault(scores: Sequence[Scored]) -> Fault | None:
    resumes = [i for i in range(1, len(scores)) if scores[i].attempt != scores[i - 1].attempt]
    return next(filter(None, (_fault_at(scores, index) for index in resumes)), None)


def _fault_at(scores: Sequence[Scored], index: int) -> Fault | None:
    before, after = scores[index - 1].counters, scores[index].counters
    names = [name for name in _COUNTERS if name in before and name in after]
    names = [name for name in names if name != "heading"] or names  # any line may name an epoch
    if not names:
        # a script without any counter was checked as it resumed
        return NO_COUNTER if before else None

    def moved(name: str) -> str:
        return (
            f"the script resumed at {_WORDS.get(name, name)} {after[name]:g}, "
            f"from a checkpoint of {before[name]:g}"
        )

    rhythms = {name: _rhythm(scores, name) for name in names}
    lead = next((name for name in names if before[name] != after[name]), names[0])
    if after[lead] < before[lead] or (after[lead] == before[lead] and rhythms[lead].length == 1):
        # One epoch done twice is counted twice, which is not worth a long trial's restart.
        return Fault(moved(lead), miscounts=after[lead] < before[lead] or index == 1)
    if "loop" in names:
        counts_epochs = rhythms["loop"].strides and rhythms["loop"].length == 1
        if after["loop"] < before["loop"] or (after["loop"] == before["loop"] and counts_epochs):
            return Fault("the script's loop starts again when it resumes", miscounts=False)
    for name, (strides, length) in rhythms.items():
        if name in _STEPS and scores[index].phase:  # optimizer steps have placed the checkpoint
            continue
        # Two episodes may well be equally long, so steps need two equal strides to be regular.
        is_regular = len(set(strides)) == 1 and len(strides) >= (2 if name in _STEPS else 1)
        has_skipped = is_regular and after[name] - before[name] > 1.5 * strides[0]
        if has_skipped or (
            name not in _STEPS and _run_before(scores, index, name, length) != length
        ):
            return Fault(f"{moved(name)}, which skips or repeats a score", miscounts=False)
    return None


class _Rhythm(NamedTuple):
    strides: list[float]
    """The increments of a counter, such as the epoch, not counting those across a resume."""
    length: int
    """The number of reports for which the counter keeps one value."""


def _rhythm(scores: Sequence[Scored], name: str) -> _Rhythm:
    strides, lengths = [], []
    trained = (score for score in scores if score.epoch and name in score.counters)
    for _, attempt in itertools.groupby(trained, lambda score: score.attempt):
        counts = (score.counters[name] for score in attempt)
        runs = [(count, len(list(run))) for count, run in itertools.groupby(counts)]
        strides += [other - one for (one, _), (other, _) in itertools.pairwise(runs)]
        lengths += [length for _, length in runs]
    if name == "epoch" and not strides and scores[0].epoch == 1:
        strides = [1]
    if len(lengths) > 2 and scores[-1].counters.get(name) == scores[-2].counters.get(name):
        lengths.pop()  # a script may score its last weights again
    return _Rhythm(strides, max(lengths, default=1))


def _run_before(scores: Sequence[Scored], index: int, name: str, usual: int) -> int:
    """Count the reports with report `index - 1`'s value of `name`, or `usual` if more may come."""
    count = scores[index - 1].counters[name]
    if scores[-1].counters.get(name) == count or not scores[index - 1].epoch:
        return usual
    return sum(score.counters.get(name) == count and score.epoch > 0 for score in scores)
