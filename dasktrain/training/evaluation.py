"""Scoring fixed weights on whole splits."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch

from dasktrain.spec.settings import Component
from dasktrain.training.attack import attacked, check_range
from dasktrain.training.data.batches import Batches
from dasktrain.training.nested import map_tensors
from dasktrain.training.scoring.metrics import Metrics, Tally, Totals
from dasktrain.training.scoring.task import Task
from dasktrain.training.seeds import derive_seed
from dasktrain.training.setup import Setup


def score(
    setup: Setup, task: Task, splits: Mapping[str, Batches], under_attack: list[str]
) -> tuple[dict[str, float], dict[str, Totals]]:
    """The metrics of all `splits`, and each one's counts.

    `under_attack` are the names to report the accuracy under the trial's attack by. A task
    without classes has no such accuracy, which is an error only if the metrics list it.
    """
    job, forward, place = setup.job, setup.forward, setup.place
    attack = job.trainer.attack() if under_attack else None
    scores: dict[str, float] = {}
    totals = {}
    setup.model.eval()
    for split, batches in splits.items():
        tally = Tally(task, setup.metrics)
        robust = Tally(task, Metrics({"accuracy": Component(type="accuracy")})) if attack else None
        # All trials and epochs see the same random transforms, so their scores compare.
        stream = batches.read(derive_seed(job.data_seed, "score", split))
        with torch.no_grad():
            for number, batch in enumerate(itertools.islice(stream, setup.most_batches)):
                # The model may change its inputs in place, and the attack starts from them.
                outputs = forward(
                    map_tensors(torch.clone, batch.inputs) if robust else batch.inputs
                )
                tally.add(task.loss(outputs, batch.targets), outputs, batch.targets, batch.rows)
                if not (task.predicts_classes or setup.metrics.under_attack):
                    robust = None
                if attack and robust:
                    if not number:
                        check_range(batch, attack)
                    outputs = forward(attacked(batch, attack, forward, task).inputs)
                    robust.add(
                        task.loss(outputs, batch.targets), outputs, batch.targets, batch.rows
                    )
        found = tally.scores(place)
        if robust:
            found |= dict.fromkeys(under_attack, robust.scores(place)["accuracy"])
        elif attack:
            setup.log(f"{split} is not scored under attack, as the outputs are not classes")
        scores |= {f"{split}_{name}": value for name, value in found.items()}
        totals[split] = tally.totals
    return scores, totals
