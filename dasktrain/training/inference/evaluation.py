"""Scoring fixed weights on whole splits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from dasktrain.data.nested import map_tensors
from dasktrain.spec.schema.settings import Component
from dasktrain.training.loading.batches import Batches
from dasktrain.training.scoring.attack import attacked, check_range
from dasktrain.training.scoring.metrics import Metrics, Tally
from dasktrain.training.scoring.task import Task
from dasktrain.training.setup import Setup


class Scores(NamedTuple):
    metrics: dict[str, float]
    """The scores, each named `<split>_<metric>`."""
    classes: dict[str, Any]
    """For each split, the actual, predicted and correct rows of each class."""

    def add(self, split: str, tally: Tally, setup: Setup, task: Task) -> None:
        scores = tally.scores(setup.replica)
        self.metrics.update({f"{split}_{name}": value for name, value in scores.items()})
        if task.lists_classes and (counts := tally.totals.by_class(setup.classes)):
            self.classes[split] = counts
        setup.note_classes(split, tally.totals, task)


def score(
    setup: Setup,
    task: Task,
    splits: Mapping[str, Batches],
    adversarial_names: list[str],
    before_batch: Callable[[], None] = lambda: None,
) -> Scores:
    """Score the model on all `splits`.

    The accuracy under the trial's attack is reported under each of `adversarial_names`. A task
    without classes has no such accuracy, which is an error only if `trainer.metrics` lists it.
    """
    job, forward, replica = setup.job, setup.forward, setup.replica
    attack = job.trainer.attack() if adversarial_names else None
    scores = Scores({}, {})
    setup.model.eval()
    for split, batches in splits.items():
        tally = Tally(task, setup.metrics)
        attack_tally = (
            Tally(task, Metrics({"accuracy": Component(type="accuracy")})) if attack else None
        )
        rows = batches.read(job.seed_for_scoring(split)).limit(setup.max_batches)
        with torch.no_grad(), contextlib.closing(rows):
            for number, batch in enumerate(rows):
                before_batch()
                # Cloned, because the model may change its inputs in place and the attack needs the
                # originals.
                inputs = map_tensors(torch.clone, batch.inputs) if attack_tally else batch.inputs
                tally.add(*task.run(forward, batch._replace(inputs=inputs)), batch.rows)
                if not (task.predicts_classes or setup.metrics.adversarial_names):
                    attack_tally = None
                if attack and attack_tally:
                    if not number:
                        check_range(batch, attack)
                    perturbed = attacked(batch, attack, forward, task)
                    attack_tally.add(*task.run(forward, perturbed), batch.rows)
        scores.add(split, tally, setup, task)
        if attack_tally:
            accuracy = attack_tally.scores(replica)["accuracy"]
            scores.metrics.update({f"{split}_{name}": accuracy for name in adversarial_names})
        elif attack:
            setup.log(f"{split} is not scored under attack, as the outputs are not classes")
    return scores
