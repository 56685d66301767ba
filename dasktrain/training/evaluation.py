"""Scoring fixed weights on whole splits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dasktrain.spec.settings import Component
from dasktrain.training.attack import attacked, check_range
from dasktrain.training.data.batches import Batches
from dasktrain.training.nested import map_tensors
from dasktrain.training.scoring.metrics import Metrics, Tally
from dasktrain.training.scoring.task import Task
from dasktrain.training.seeds import derive_seed
from dasktrain.training.setup import Setup


def score(
    setup: Setup,
    task: Task,
    splits: Mapping[str, Batches],
    adversarial_names: list[str],
    before_batch: Callable[[], None] = lambda: None,
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the metrics of all `splits`, named `<split>_<metric>`, and their counts by class.

    The accuracy under the trial's attack is reported under each of `adversarial_names`. A task
    without classes has no such accuracy, which is an error only if `trainer.metrics` lists it.
    """
    job, forward, replica = setup.job, setup.forward, setup.replica
    attack = job.trainer.attack() if adversarial_names else None
    scores: dict[str, float] = {}
    classes = {}
    setup.model.eval()
    for split, batches in splits.items():
        tally = Tally(task, setup.metrics)
        attack_tally = (
            Tally(task, Metrics({"accuracy": Component(type="accuracy")})) if attack else None
        )
        # The seed is the same for all trials and epochs, so they see the same random transforms and
        # their scores are comparable.
        rows = batches.read(derive_seed(job.data_seed, "score", split)).limit(setup.max_batches)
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
        split_scores = tally.scores(replica)
        if attack_tally:
            split_scores |= dict.fromkeys(
                adversarial_names, attack_tally.scores(replica)["accuracy"]
            )
        elif attack:
            setup.log(f"{split} is not scored under attack, as the outputs are not classes")
        scores |= {f"{split}_{name}": value for name, value in split_scores.items()}
        if task.lists_classes and (counts := tally.totals.by_class(setup.classes)):
            classes[split] = counts
        setup.note_classes(split, tally.totals, task)
    return scores, classes
