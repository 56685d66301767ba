"""What `pruner: asha` saves and loses when it really trains the network of `examples/digits`.

Every search runs one trial at a time, so no figure depends on timing.
"""

from typing import Any

from benchmarks.bench import Unmeasurable, fresh_project, measure
from benchmarks.tables import progress, table
from dasktrain import Record


def searches(source: str, seeds: int, **step: Any) -> list[list[Record]]:
    """The same search under `seeds` names, in one run: a step's name is part of its seed."""
    names = [f"seed{seed}" for seed in range(seeds)]
    step |= {"type": "search", "concurrency": 1}
    with fresh_project(source) as project:
        project.pipeline(*({"name": name, **step} for name in names))
        measure(lambda: project.start_run(cpus=1), patience=120 * seeds)
        run = project.open()
        found = [run[name].records for name in names]
    for records in found:
        if sum(record.status in ("finished", "pruned") for record in records) != step["trials"]:
            raise Unmeasurable(f"some trials failed: {records}")
    return found


def compare_pruning(seeds: int, trials: int, epochs: int) -> str:
    progress(f"digits: {seeds} searches of {trials} trials, in full and with ASHA")
    step = {
        "model": "net:MLP",
        "data": "net:load_digits",
        "trainer": {"epochs": epochs, "batch_size": 64, "optimizer": "adam"},
        "objectives": {"val_accuracy": "max"},
        "space": {
            "trainer.optimizer.lr": {"loguniform": [1e-4, 1e-1]},
            "model.width": {"choice": [32, 64, 128]},
        },
        "trials": trials,
    }
    in_full = searches("examples/digits", seeds, **step)
    with_asha = searches("examples/digits", seeds, **step, pruner="asha")
    rows = []
    for seed, (full, pruned) in enumerate(zip(in_full, with_asha, strict=True)):
        if [record.desc for record in full] != [record.desc for record in pruned]:
            raise Unmeasurable("the two searches differ in their points or their trials' seeds")
        # An accuracy is a count over 300 rows: rounding keeps a gap of three rows at 0.01.
        gap = round(_best(full) - _best(pruned), 6)
        share = _epochs(pruned) / _epochs(full)
        scores = (f"{score:.4f}" for score in (_best(full), _best(pruned), gap))
        rows.append([seed, *scores, f"{share:.0%}"])
    return table(["seed", "best in full", "best with ASHA", "gap", "epochs"], rows)


def _best(records: list[Record]) -> float:
    return max(r.performance["val_accuracy"] for r in records if r.status == "finished")


def _epochs(records: list[Record]) -> int:
    return sum(record.current_epoch for record in records)
