"""The seeds, identities and fingerprints of pipelines that between them use every setting."""

import random
from pathlib import Path

from dasktrain.spec.pickling import Pickled
from dasktrain.spec.plain import digest
from tests.core.simulation import Simulation

EVERY_TRAINER_KEY = {
    "epochs": 3,
    "batch_size": 8,
    "optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9},
    "loss": {"type": "cross_entropy", "label_smoothing": 0.1},
    "scheduler": {"type": "plateau", "monitor": "val_loss"},
    "scheduler_interval": "epoch",
    "accumulate": 2,
    "clip_norm": 1,
    "clip_value": 2.5,
    "metrics": ["accuracy", "m:score"],
    "predict": "m:predict",
    "val_split": 0.25,
    "loader": {"num_workers": 1, "collate_fn": "m:collate", "val": {"batch_size": 4}},
    "transform": "m:transform",
    "target_transform": {"train": "m:noisy"},
    "early_stopping": {"patience": 2},
    "weights": "last",
    "adversarial": {"eps": 0.1, "range": [0, 1]},
    "stages": [{"epochs": 1}, {"optimizer": {"lr": 0.01}}],
    "device": "cpu",
    "precision": "bf16",
    "compile": True,
    "processes": 2,
    "callbacks": {"ema": {"type": "m:Ema", "decay": 0.9}},
    "validate_every": 2,
    "log_every": 5,
    "checkpoint_seconds": 0,
}
SPACE = {"model.width": {"logint": [2, 64]}, "trainer.optimizer.lr": {"loguniform": [1e-4, 1]}}
PIPELINES = {
    "trainer": {
        "seed": 5,
        "defaults": {"model": "m:net", "data": "m:data"},
        "steps": [
            {"name": "search", "type": "search", "trials": 4, "space": SPACE, "pruner": "asha", "keep": 2},
            {"name": "more", "type": "train", "init": "parent", "repeats": 2},
            {"name": "test", "type": "evaluate"},
            {"name": "plain", "type": "train", "from": None},
            {"name": "every key", "type": "train", "from": None, "trainer": EVERY_TRAINER_KEY},
            {"name": "table", "type": "train", "from": None, "model": "mlp", "data": {"type": "csv", "path": "t.csv", "target": "y"}},
        ],
    },
    "function": {
        "defaults": {"function": "m:f", "objectives": {"val_loss": "max"}},
        "steps": [
            {"name": "grid", "type": "search", "sampler": "grid", "space": {"params.x": {"choice": [1, 2.5, None, "é"]}}},
            {"name": "zoo", "type": "train", "repeats": 2, "units": [{"name": "own", "seed": 9}, {"name": "built in", "model": "m:net", "data": "m:data"}]},
            {"name": "test", "type": "evaluate", "function": "m:g", "from": "grid"},
        ],
    },
}  # fmt: skip

SCRIPT = """
from dasktrain import Record, Trial, open_run

def train(trial: Trial):
    assert isinstance(trial, Trial) and isinstance(trial.parent, Record)
    return open_run("other")["search"].best.performance
"""


def hashes():
    found = {name: _of_pipeline(data) for name, data in PIPELINES.items()}
    script = {"__name__": "__main__"}
    exec(SCRIPT, script)
    return found | {"pickled by Python 3.11": Pickled(script["train"], Path("/project")).reference}


def _of_pipeline(data):
    def metrics(desc, epoch):
        return {"val_loss": random.Random(desc["seed"]).random() / epoch}

    run = Simulation(data, metrics).run()
    assert all(map(run.is_finished, run.steps))
    return {
        f"{name} #{number}": {
            "seed": trial.plan.desc["seed"],
            "data_seed": trial.plan.desc["data_seed"],
            "desc": digest(trial.plan.desc),
            "identity": trial.plan.identity,
            "fingerprint": trial.fingerprint,
            "pruned_by": trial.pruned_by,
            # A child's origin may hold the time at which its parent was trained.
            "origin": None if trial.plan.parent else trial.plan.origin,
        }
        for name, step in run.steps.items()
        for number, trial in step.trials.items()
    }
