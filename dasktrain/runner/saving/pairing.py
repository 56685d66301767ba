"""Pure functions that find which report scored a saved model, and which model a trial keeps.

Training code may save before or after it reports, so the order alone does not pair the two. The
evidence is, from the strongest down:

1. optimizer steps: a save belongs to a report if no step lies between them;
2. the saving policy: only one pairing may make the saves those of every report, of each
   improvement, or of a fixed period;
3. the first cycle: code that saves before its first report keeps doing so.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Objective = tuple[str, str]
"""A metric, and `min` or `max`."""
Pairing = tuple[int | None, ...]
"""For each save, the index of the report that scored its weights, if any did."""


@dataclass
class Scored:
    """One report of the objective, with its position in the training."""

    epoch: int
    metrics: dict[str, float]
    phase: int = 0
    """A counter that rises when optimizer steps are seen. It stays 0 if none ever are."""
    attempt: int = 0
    counters: dict[str, float] = field(default_factory=dict)
    """The training code's own counters, such as its epoch and its step."""
    last: bool = False
    is_cut: bool = False
    """True if training resumed from this report, so a kill may have lost the model saved for it."""

    def cost(self, criterion: Objective) -> float:
        return cost_of(self.metrics, criterion)


@dataclass
class Saved:
    """One finished save of a model or checkpoint, with its position among the reports."""

    after: int
    """How many reports came before the save."""
    phase: int = 0
    during: int = 0
    """How many further reports may have preceded the save, where their order was not observed."""
    loop: int | None = None
    """The index of the outermost training loop at the save, as in a report's `counters`."""
    follows_a_load: bool = False
    """True if other weights were loaded between the last report and the save."""


class Kept(NamedTuple):
    save: int
    report: int


class Doubt(NamedTuple):
    """The reason why no model can be kept. A resumed trial may avoid it by restarting."""

    cause: str


def pairings(
    scores: Sequence[Scored], saves: Sequence[Saved], objective: Objective, *, is_over: bool
) -> list[Pairing]:
    """The pairings of saves with reports that fit the evidence, which may be none."""
    ties = [_ties(scores, save) for save in saves]
    has_steps = any(each.phase for each in scores[-1:]) or any(each.phase for each in saves[-1:])
    # Steps can go unseen after the first few, as when a CUDA graph replays them.
    has_steps &= len({save.after for save in saves if save.phase == saves[-1].phase}) < 3
    if has_steps and not any(save.during for save in saves):
        # Reports on both sides of a save have scored the same weights, unless a load came between.
        pairs = zip(saves, ties, strict=True)
        return [
            tuple(tied[-1 if save.follows_a_load else 0] if tied else None for save, tied in pairs)
        ]
    if all(save.after == len(scores) for save in saves):
        return [(len(scores) - 1 if scores else None,) * len(saves)]
    if any(save.during > 1 for save in saves):
        return []
    is_seen = not any(save.during for save in saves)
    regular, irregular = _by_order(scores, saves, is_over=is_over)
    others = _other_criteria(scores, objective)
    optional = {index for index, score in enumerate(scores) if score.is_cut}
    optional |= set() if is_over else {len(scores) - 1}
    # The first report may be of untrained weights, which are not saved.
    tiers = ((regular, optional), (regular + irregular, optional | {0}))
    readings = itertools.product(tiers, ([objective], others))
    for (candidates, may_lack), criteria in itertools.islice(readings, None if is_seen else 1):
        found = []
        for each in dict.fromkeys(candidates):
            saved = {index for index in each if index is not None}
            policies = _policies(scores, criteria, sorted(saved), is_seen=is_seen)
            if saved and any(due - may_lack <= saved <= allowed for due, allowed in policies):
                found.append(each)
        if found:
            return [each for each in found if _shares_loops(scores, saves, each)] or found
    is_scored_once = len(saves) == 1 or len(scores) == 1
    if is_over and is_scored_once and saves[-1].after + max(saves[-1].during, 1) == len(scores):
        return [(*[None] * (len(saves) - 1), len(scores) - 1)]  # saved, and then scored at the end
    if not regular and (by_loop := _by_loop(scores, saves)):
        return [by_loop]
    # Trust the first cycle: all saves follow their reports if the first does, or else lead.
    return [each for each in regular if is_seen and each[0] == 0]


def _other_criteria(scores: Sequence[Scored], objective: Objective) -> list[Objective]:
    """The other metrics by which the training code may choose its best model."""
    names = (name for score in scores[-1:] for name in score.metrics if name != objective[0])
    return list(itertools.product(names, ("min", "max")))


def _shares_loops(scores: Sequence[Scored], saves: Sequence[Saved], pairing: Pairing) -> bool:
    pairs = zip(saves, pairing, strict=True)
    return all(i is None or scores[i].counters.get("loop") == save.loop for save, i in pairs)


def _by_loop(scores: Sequence[Scored], saves: Sequence[Saved]) -> Pairing | None:
    """Pair by loop index, for code that saves in more iterations than it reports in."""
    reports = {score.counters.get("loop"): index for index, score in enumerate(scores)}
    passes = {save.loop for save in saves}
    if None in {*reports, *passes} or (len(reports), len(passes)) != (len(scores), len(saves)):
        return None
    return tuple(reports.get(save.loop) for save in saves)


def _ties(scores: Sequence[Scored], save: Saved) -> list[int]:
    beside = range(max(save.after - 1, 0), min(save.after + 1, len(scores)))
    return [index for index in beside if scores[index].phase == save.phase]


def _by_order(
    scores: Sequence[Scored], saves: Sequence[Saved], *, is_over: bool
) -> tuple[list[Pairing], list[Pairing]]:
    """The pairings by order alone: regular ones, and those with an extra first or last save."""
    count = len(scores)
    sides = [
        [save.after + save.during - 1 for save in saves],  # each save follows its report
        [save.after for save in saves],  # each save precedes its report
    ]
    if any(save.during for save in saves):
        sides += [[save.after - 1 for save in saves], [save.after + save.during for save in saves]]
        sides.append(list(range(len(saves))))

    def fits(indexes: list[int], first: int = 0) -> bool:
        is_beside = (
            s.after - 1 <= i <= s.after + s.during
            for s, i in zip(saves[first:], indexes, strict=False)
        )
        ends = [-1, *indexes, count + (not is_over)]
        return bool(indexes) and all(is_beside) and all(a < b for a, b in itertools.pairwise(ends))

    def known(indexes: Sequence[int | None]) -> Pairing:
        return tuple(None if index == count else index for index in indexes)

    regular = [known(side) for side in sides if fits(side)]
    irregular = []
    for side in sides:
        # an extra save of untrained weights
        if saves[0].after + saves[0].during == 0 and fits(side[1:], 1):
            irregular.append(known([None, *side[1:]]))
        if is_over and saves[-1].after == count and fits(side[:-1]):  # saved again at the end
            irregular.append((*side[:-1], count - 1 if side[-2] == count - 1 else None))
    return regular, irregular


def _policies(
    scores: Sequence[Scored], criteria: Sequence[Objective], saved: list[int], *, is_seen: bool
) -> Iterator[tuple[set[int], set[int]]]:
    """For each usual saving policy, the indexes of the reports at which it must and may save.

    A pairing is plausible if it fits one: saving at each report, on improvement, or periodically.
    """
    everything = set(range(len(scores)))
    yield everything, everything
    for criterion, forgets in itertools.product(criteria, (False, True)):
        yield improvements(scores, criterion, forgets=forgets)
    if not is_seen:  # too many periods would fit by chance
        return
    epochs = [score.counters.get("epoch", score.counters.get("loop")) for score in scores]
    if 1 < len(set(epochs)) < len(epochs) and None not in epochs:
        ends = {i for i in everything if epochs[i : i + 1] != epochs[i + 1 : i + 2]}
        yield ends, ends
    elif len(saved) > 1 and saved[0] in (0, (period := saved[1] - saved[0]) - 1):
        due = set(range(saved[0], len(scores), period))
        yield due, due | {len(scores) - 1}


def improvements(
    scores: Sequence[Scored], criterion: Objective, *, forgets: bool
) -> tuple[set[int], set[int]]:
    """The reports that beat all earlier ones, and those that beat or equal them.

    With `forgets`, the best value is reset at each resume.
    """
    better, as_good, best = set(), set(), math.inf
    for index, score in enumerate(scores):
        if forgets and index and score.attempt != scores[index - 1].attempt:
            best = math.inf
        if (cost := score.cost(criterion)) <= best:
            as_good.add(index)
        if cost < best:
            better.add(index)
            best = cost
    return better, as_good


def cost_of(metrics: Mapping[str, float], criterion: Objective) -> float:
    """The metric with its sign set so that lower is better. Infinite if missing or not finite."""
    value = float(metrics.get(criterion[0], math.nan))
    return (value if criterion[1] == "min" else -value) if math.isfinite(value) else math.inf


def _best(scores: Sequence[Scored], among: Sequence[int], criterion: Objective) -> int:
    return min(among, key=lambda index: (scores[index].cost(criterion), index))


def choices(
    scores: Sequence[Scored],
    saves: Sequence[Saved],
    objective: Objective,
    *,
    best: bool,
    is_over: bool,
) -> list[Kept]:
    """The models that an uninterrupted trial might keep, given the evidence.

    With `best`, a trial keeps its best scored model, and otherwise the last that it saved.
    """
    found: dict[tuple[int, int | None], Kept] = {}
    for pairing in pairings(scores, saves, objective, is_over=is_over):
        save_of = {report: save for save, report in enumerate(pairing) if report is not None}
        reports = sorted(save_of)
        if not reports or (is_over and 2 * len(reports) < min(len(scores), len(saves))):
            continue  # on two schedules, a save meets a report only by chance
        for report in (
            [_best(scores, reports, objective)] if best else _last(scores, reports, objective)
        ):
            kept = Kept(save_of[report], report)
            # Only the last report can have two saves of its weights.
            key = (report, None if report == len(scores) - 1 else kept.save)
            found[key] = max(found.get(key, kept), kept)
    return list(found.values())


def _last(scores: Sequence[Scored], saved: list[int], objective: Objective) -> list[int]:
    """The last report in `saved`, or an earlier best one that the code forgot at a resume."""
    pairs = enumerate(itertools.pairwise(scores), 1)
    resumes = {index for index, (one, other) in pairs if one.attempt != other.attempt}
    if not resumes:
        return saved[-1:]

    cut = {index for index, score in enumerate(scores) if score.is_cut}

    def saves_improvements(criterion: Objective) -> bool:
        due = improvements(scores, criterion, forgets=False)[0] - cut
        has_all = due <= set(saved) or (criterion == objective and resumes <= set(saved))
        return has_all and set(saved) <= improvements(scores, criterion, forgets=True)[1]

    is_selective = len({*saved, *cut}) < len(scores)
    others = _other_criteria(scores, objective) if is_selective else []
    for criterion in filter(saves_improvements, (objective, *others)):
        lowest = _best(scores, saved, criterion)
        if scores[lowest].cost(criterion) < scores[saved[-1]].cost(criterion):
            # Code that has saved at every report may do so whatever the score.
            return [lowest] if is_selective else [lowest, saved[-1]]
        break
    return saved[-1:]


def worth_keeping(
    scores: Sequence[Scored], saves: Sequence[Saved], objective: Objective, *, best: bool
) -> set[int]:
    """The saves that may still become the model to keep, after further reports and saves."""
    found = choices(scores, saves, objective, best=best, is_over=False)
    return {kept.save for kept in found} | set(range(len(saves))[-2:])


def choose(
    scores: Sequence[Scored],
    saves: Sequence[Saved],
    objective: Objective,
    *,
    best: bool,
    has_reloaded: bool = False,
) -> Kept | Doubt:
    """The model to keep for a finished trial with at least one report and one save.

    `has_reloaded` says that the trial loaded other weights after its last report, which it did not
    do between reports, and then made its last save.
    """
    everything, last = range(len(scores)), len(scores) - 1
    top = _best(scores, everything, objective)
    is_last_the_best = scores[top].cost(objective) == scores[last].cost(objective)
    if all(save.after == len(scores) for save in saves) and not scores[max(last - 1, 0)].is_cut:
        if is_last_the_best or best == has_reloaded:
            return Kept(len(saves) - 1, top if best and has_reloaded else last)
        if best:
            return Doubt("it saves its model only at the end, so the best report has none")
        return Doubt("it loads other weights after its last report, and saves those unscored")
    found = choices(
        scores, saves[: -1 if has_reloaded else None], objective, best=best, is_over=True
    )
    if not found and is_last_the_best and saves[-1].after + saves[-1].during >= last:
        is_unseen = any(save.during for save in saves)  # every policy ends with this model
        found = [Kept(len(saves) - 1, last)] if is_unseen else []
    if len(found) != 1:
        return Doubt("the order of its saves and reports does not show which model was scored")
    (kept,) = found
    if best and len(saves) == 1 and kept.report == last and not is_last_the_best:
        return Doubt("it saves its model only at the end, so the best report has none")
    return _lost_save(scores, saves, objective, kept) or kept


def _lost_save(
    scores: Sequence[Scored], saves: Sequence[Saved], objective: Objective, kept: Kept
) -> Doubt | None:
    """A `Doubt` if a kill between saving a checkpoint and a model may have lost the right model."""
    for index, score in enumerate(scores):
        if not score.is_cut:
            continue
        is_better = score.cost(objective) < scores[kept.report].cost(objective)
        is_unsaved = not any(save.after + save.during == index + 1 for save in saves)
        may_be_untrained = index == kept.report and not score.phase
        if is_unsaved and (is_better or may_be_untrained or index == len(scores) - 1 > kept.report):
            return Doubt(f"it was ended at epoch {score.epoch}, perhaps before it saved its model")
    return None
