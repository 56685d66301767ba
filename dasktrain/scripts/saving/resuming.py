"""Whether a script has resumed from where its checkpoint leaves off."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from dasktrain.runner.saving.pairing import Scored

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
