"""Ensembles: scoring the weighted mean of several models' outputs, and choosing the models.

The models run one after another. Selection is greedy with replacement, on held-out rows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dasktrain.data.nested import map_tensors, tensors_in, weighted_sum
from dasktrain.errors import TrialError
from dasktrain.protocol.members import Member, scaled
from dasktrain.spec.planning.subtrials import means_and_deviations
from dasktrain.spec.work import TrainerWork
from dasktrain.training.building import read_model_file
from dasktrain.training.devices import set_up_replica
from dasktrain.training.job import Job, TrainerTrial
from dasktrain.training.scoring.goals import is_validated, objective_goals
from dasktrain.training.scoring.losses import LOSSES, kind_of_loss
from dasktrain.training.scoring.metrics import Metrics, Tally, Totals, as_number
from dasktrain.training.scoring.task import Task
from dasktrain.training.setup import Setup

PICKS = 25
_ROUNDING = 1e-6
"""A relative gain below this may be rounding error, and does not count as an improvement."""

Cost = tuple[float, float]
"""The objective, negated if it is maximised, and the loss, which breaks ties."""


class Scope(NamedTuple):
    """A split, or one fold of `val`, on which only the models that held it out are scored."""

    split: str
    fold: int | None


Outputs = dict[Scope, list[Any]]
"""A model's outputs for each scope, as a list of batches on the CPU."""


class _Truth(NamedTuple):
    """A batch's targets and row count, and the output shapes that every model must match."""

    targets: Any
    rows: int
    shapes: list[torch.Size]


class Averager:
    """Runs models, and scores any mean of their outputs by the loss and the metrics of `job`."""

    def __init__(
        self, job: Job, trial: TrainerTrial, reference: Member, wanted: Callable[[str], bool]
    ) -> None:
        """`wanted` picks splits by name. All models use the batch size of the model `reference`."""
        self._job, self._trial, self._reference, self._wanted = job, trial, reference, wanted
        self._replica = set_up_replica(job)
        self._batching = TrainerWork(reference.desc).settings.by_stage()[-1]
        self._truths: dict[Scope, list[_Truth]] = {}
        self._scorer: tuple[Task, Metrics, list[Any] | None] | None = None
        """The task, metrics and classes of the first model that runs, which score all outputs."""
        self.classes: dict[str, Any] = {}
        """For each split, the per-class counts from the latest call of `scores`."""

    def outputs_of(self, groups: Sequence[Sequence[Member]]) -> list[Outputs]:
        """For each group of models, the mean of their outputs, weighted by `Member.share`."""
        found: list[Outputs] = [{} for _ in groups]
        work = [(member, index) for index, group in enumerate(groups) for member in group]
        # Models with the same data run one after another, so that it is loaded once.
        work.sort(key=lambda w: (w[0].fold or 0, json.dumps(w[0].desc["data"], sort_keys=True)))
        for member, index in work:
            sums = found[index]
            for scope, batches in self._run(member):
                peers = (each for each in groups[index] if scope.fold in (None, each.fold))
                weight = member.share / sum(each.share for each in peers)
                if scope in sums:
                    sums[scope] = weighted_sum([sums[scope], batches], [1, weight])
                else:
                    sums[scope] = weighted_sum([batches], [weight])
        return found

    def scores(self, outputs: Outputs) -> dict[str, float]:
        """Score `outputs` as `<split>_<metric>`. Folds give a mean and a standard deviation."""
        assert self._scorer is not None
        (task, metrics, classes), device = self._scorer, self._replica.device
        by_split: dict[str, list[dict[str, float]]] = {}
        totals: dict[str, Totals] = {}
        for scope, batches in outputs.items():
            tally, split = Tally(task, metrics), scope.split
            with torch.no_grad():
                for batch, truth in zip(batches, self._truths[scope], strict=True):
                    found, targets = map_tensors(lambda t: t.to(device), (batch, truth.targets))
                    tally.add(task.loss(found, targets), found, targets, truth.rows)
            own = tally.scores(self._replica).items()
            by_split.setdefault(split, []).append({f"{split}_{k}": as_number(k, v) for k, v in own})
            totals.setdefault(split, Totals()).absorb(tally.totals)
        counts = ((split, each.by_class(classes)) for split, each in totals.items())
        self.classes = {split: each for split, each in counts if each}
        scores: dict[str, float] = {}
        for folds in by_split.values():
            scores |= means_and_deviations(folds) if len(folds) > 1 else folds[0]
        return scores

    def join_batches(self, several: list[Outputs]) -> None:
        """Concatenate each split's batches where shapes allow, which makes scoring far faster."""
        for scope, truths in self._truths.items():
            targets = [truth.targets for truth in truths]
            if _fit_together(targets) and _fit_together(several[0][scope]):
                self._truths[scope] = [_Truth(torch.cat(targets), sum(t.rows for t in truths), [])]
                for outputs in several:
                    outputs[scope] = [torch.cat(outputs[scope])]

    def _run(self, member: Member) -> Iterator[tuple[Scope, list[Any]]]:
        self._check_meaning(member)
        job = self._job.for_member(member, self._trial)
        setup = Setup(job, self._replica, self._trial.cache, evaluate=True, quiet=True)
        setup.model.eval()
        scoring, stage = self._job.trainer.by_stage()[-1], job.trainer.by_stage()[-1]
        stage = stage.model_copy(update={"loss": scoring.loss, "predict": scoring.predict})
        task, splits = setup.task(stage), setup.data.scored(len(setup.data.train))
        self._scorer = self._scorer or (task, setup.metrics, setup.classes)
        for name in filter(self._wanted, splits):
            sized = stage.with_batch_size(self._batching.batch_size_of(name))
            batches = setup.batches(sized, name, splits[name])
            read = batches.read(job.seed_for_scoring(name)).limit(setup.max_batches)
            outputs, truths = [], []
            with torch.no_grad(), contextlib.closing(batches), contextlib.closing(read):
                for batch in read:
                    found, targets = map_tensors(Tensor.cpu, task.run(setup.forward, batch)[1:])
                    outputs.append(found)
                    truths.append(_Truth(targets, batch.rows, [t.shape for t in tensors_in(found)]))
            scope = Scope(name, member.fold if name == "val" else None)
            self._check_rows(member, scope, truths)
            yield scope, outputs

    def _check_meaning(self, member: Member) -> None:
        own, expected = _meaning(member), _meaning(self._reference)
        for what in own:
            # A model whose factory does not ask for the classes may have none saved: skip `None`.
            if None not in (own[what], expected[what]) and own[what] != expected[what]:
                both = f"{own[what]!s:.200}, and {expected[what]!s:.200}"
                raise _incompatible(member, f"{what} differ ({both})")

    def _check_rows(self, member: Member, scope: Scope, truths: list[_Truth]) -> None:
        first = self._truths.setdefault(scope, truths)
        own, others = ([*tensors_in([t.targets for t in each])] for each in (truths, first))
        if len(own) != len(others) or not all(map(_are_equal, own, others)):
            raise _incompatible(member, f"{scope.split} rows or their classes differ")
        if [truth.shapes for truth in truths] != [truth.shapes for truth in first]:
            raise _incompatible(member, "outputs differ in shape, as with other classes")


def choose(job: Job, trial: TrainerTrial) -> list[Member]:
    """Select the members of the ensemble. Those of the best single candidate come first."""
    candidates = _candidates(trial.candidates)
    groups, goal = list(candidates.values()), objective_goals(job.objectives)[0]
    averager = Averager(job, trial, groups[0][0], is_validated)
    outputs = averager.outputs_of(groups)
    if not all(outputs) or len({frozenset(each) for each in outputs}) > 1:
        raise TrialError("an ensemble is chosen on val rows, which its parents do not all have")
    averager.join_batches(outputs)
    sign = 1 if goal.mode == "min" else -1

    def cost_of(mean: Outputs) -> Cost:
        scores = averager.scores(mean)
        costs = sign * goal.value_in(scores), scores.get("val_loss", 0.0)
        return (math.inf, math.inf) if math.isnan(sum(costs)) else costs

    picks = Counter(greedy(outputs, cost_of))
    for position, name in enumerate(candidates):
        alone, share = sign * cost_of(outputs[position])[0], picks[position] / picks.total()
        print(f"{name}: {goal.metric} {alone:.5g} alone, share {share:.3g}")
    chosen = (scaled(groups[position], n / picks.total()) for position, n in picks.items())
    return [member for group in chosen for member in group]


def greedy(outputs: Sequence[Outputs], cost_of: Callable[[Outputs], Cost]) -> list[int]:
    """Add the candidate that most improves the mean, `PICKS` times, and keep the best prefix.

    The first pick is the best single candidate, so the ensemble is never worse than that.
    """
    picks: list[int] = []
    mean, best, length = outputs[0], (math.inf, math.inf), 1
    for count in range(1, PICKS + 1):
        weights = [1 - 1 / count, 1 / count]
        means = (_mix([mean, each], weights) if picks else each for each in outputs)
        cost, pick, mean = min((cost_of(each), index, each) for index, each in enumerate(means))
        picks.append(pick)
        if count == 1 or _is_better(cost, best):
            best, length = cost, count
    return picks[:length]


def _is_better(cost: Cost, best: Cost) -> bool:
    ours, theirs = (cost[1], best[1]) if cost[0] == best[0] else (cost[0], best[0])
    return ours < theirs - _ROUNDING * abs(theirs)


def _candidates(parents: Mapping[tuple[str, int], list[Member]]) -> dict[str, list[Member]]:
    """Group the parents' models into candidates, one for each seed of each parent."""
    found: dict[str, list[Member]] = {}
    for (step, number), members in parents.items():
        seeds = list(dict.fromkeys(member.desc["seed"] for member in members))
        for member in members:
            repeat = f" repeat {seeds.index(member.desc['seed'])}" if len(seeds) > 1 else ""
            name = "-".join(filter(None, (step, str(number), member.name)))
            found.setdefault(f"{step} #{number}{repeat}", []).append(
                dataclasses.replace(member, name=name)
            )
    return found


def _mix(several: Sequence[Outputs], weights: Sequence[float]) -> Outputs:
    return {scope: weighted_sum([each[scope] for each in several], weights) for scope in several[0]}


def _meaning(member: Member) -> dict[str, Any]:
    """The classes and the kind of a model's outputs, which must match for averaging."""
    about = read_model_file(member.folder)
    loss = TrainerWork(member.desc).settings.by_stage()[-1].loss
    is_log = loss and kind_of_loss(loss) and LOSSES.find("trainer.loss", loss.type) is nn.NLLLoss
    kind = "log-probabilities" if is_log else about.get("task")
    return {"classes": about.get("classes"), "kinds of output": kind}


def _incompatible(member: Member, what: str) -> TrialError:
    return TrialError(f"{member.name} cannot be combined with the other models: their {what}")


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    return torch.allclose(one.double(), other.double(), rtol=0, atol=0, equal_nan=True)


def _fit_together(batches: list[Any]) -> bool:
    are_rows = all(isinstance(each, Tensor) and each.ndim for each in batches)
    return are_rows and len({each.shape[1:] for each in batches}) == 1
