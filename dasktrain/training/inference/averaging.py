"""Scoring the weighted mean of several models' outputs. The models run one after another."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dasktrain.data.nested import map_tensors, tensors_in, weighted_sum
from dasktrain.errors import TrialError
from dasktrain.protocol.members import Member
from dasktrain.seeds import derive_seed
from dasktrain.spec.planning.subtrials import means_and_deviations
from dasktrain.spec.work import TrainerWork
from dasktrain.training.devices import set_up_replica
from dasktrain.training.job import Job
from dasktrain.training.models import read_model_file
from dasktrain.training.scoring.losses import LOSSES, kind_of_loss
from dasktrain.training.scoring.metrics import Metrics, Tally, Totals, as_number
from dasktrain.training.scoring.task import Task
from dasktrain.training.setup import Setup
from dasktrain.training.trial import TrainerTrial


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


class _Scorer(NamedTuple):
    """The task, metrics and classes for scoring outputs, taken from the first model that runs."""

    task: Task
    metrics: Metrics
    classes: list[Any] | None


class Averager:
    """Runs models, and scores any mean of their outputs by the loss and the metrics of `job`."""

    def __init__(
        self, job: Job, trial: TrainerTrial, reference: Member, wanted: Callable[[str], bool]
    ) -> None:
        """Every model is run on the `wanted` splits, with the batch size of `reference`."""
        self._job, self._trial, self._reference, self._wanted = job, trial, reference, wanted
        self._replica = set_up_replica(job)
        self._batching = TrainerWork(reference.desc).settings.by_stage()[-1]
        self._truths: dict[Scope, list[_Truth]] = {}
        self._scorer: _Scorer | None = None
        self.classes: dict[str, Any] = {}
        """For each split, the per-class counts from the latest call of `scores`."""

    def outputs_of(self, groups: Sequence[Sequence[Member]]) -> list[Outputs]:
        """For each group of models, the mean of their outputs, weighted by their shares."""
        found: list[Outputs] = [{} for _ in groups]
        work = [(member, index) for index, group in enumerate(groups) for member in group]
        for member, index in sorted(work, key=lambda each: _data_of(each[0])):
            sums = found[index]
            for scope, batches in self._run(member):
                peers = (each for each in groups[index] if scope.fold in (None, each.fold))
                weight = member.share / sum(each.share for each in peers)
                if scope in sums:
                    sums[scope] = _mixed([sums[scope], batches], [1, weight])
                else:
                    sums[scope] = _mixed([batches], [weight])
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
        self._scorer = self._scorer or _Scorer(task, setup.metrics, setup.classes)
        for name in filter(self._wanted, splits):
            sized = stage.with_batch_size(self._batching.batch_size_of(name))
            (batches,) = setup.batches(sized, {name: splits[name]}).values()
            read = batches.read(derive_seed(job.data_seed, "score", name)).limit(setup.max_batches)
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


def mix(several: Sequence[Outputs], weights: Sequence[float]) -> Outputs:
    return {scope: _mixed([each[scope] for each in several], weights) for scope in several[0]}


def _mixed(several: Sequence[list[Any]], weights: Sequence[float]) -> list[Any]:
    return [weighted_sum(batch, weights) for batch in zip(*several, strict=True)]


def _data_of(member: Member) -> tuple[int, str]:
    """A sort key that puts models with the same data together, so that it is loaded once."""
    return member.fold or 0, json.dumps(member.desc["data"], sort_keys=True)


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
