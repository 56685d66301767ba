"""How good the searches are: `python -m benchmarks.search_quality`.

Every search runs one trial at a time, so no figure depends on timing.
"""

import argparse
import statistics
from typing import Any

import optuna

from benchmarks.bench import Unmeasurable, fresh_project, measure
from benchmarks.project.landscapes import LANDSCAPES, Landscape
from benchmarks.tables import Findings, Target, progress, table, table_of_targets, versions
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


def regrets_of_dasktrain(name: str, sampler: str, seeds: int, trials: int) -> list[float]:
    bounds = LANDSCAPES[name].bounds
    found = searches(
        "benchmarks/project",
        seeds,
        function="landscapes:regret",
        params={"landscape": name},
        objectives={"regret": "min"},
        space={f"params.{key}": {"uniform": list(ends)} for key, ends in bounds.items()},
        sampler=sampler,
        trials=trials,
    )
    return [min(record.performance["regret"] for record in records) for records in found]


def regret_of_optuna(landscape: Landscape, seed: int, trials: int) -> float:
    def objective(trial: optuna.Trial) -> float:
        bounds = landscape.bounds.items()
        return landscape.regret({key: trial.suggest_float(key, *ends) for key, ends in bounds})

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=trials)
    return study.best_value


def compare_samplers(seeds: int, trials: int) -> Findings:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    rows, targets = [], []
    for name, landscape in LANDSCAPES.items():
        progress(f"{name}: {seeds} searches of {trials} trials with each sampler")
        regrets = {
            "TPE in dasktrain": regrets_of_dasktrain(name, "tpe", seeds, trials),
            "TPE in Optuna": [regret_of_optuna(landscape, seed, trials) for seed in range(seeds)],
            "random in dasktrain": regrets_of_dasktrain(name, "random", seeds, trials),
        }
        quartiles = {who: statistics.quantiles(found, n=4) for who, found in regrets.items()}
        for who, (lower, median, upper) in quartiles.items():
            extremes = f"{min(regrets[who]):.3f} to {max(regrets[who]):.3f}"
            rows.append([name, who, f"{median:.3f}", f"{lower:.3f} to {upper:.3f}", extremes])
        (_, ours, _), (_, _, upper), (_, by_chance, _) = quartiles.values()
        what = f"{name}: TPE's median regret, against"
        targets += [
            Target(f"{what} Optuna's upper quartile", ours, "at most", upper, "{:.3f}"),
            Target(f"{what} random's median", ours, "under", by_chance, "{:.3f}"),
        ]
    return table(["function", "sampler", "median regret", "quartiles", "range"], rows), targets


def compare_pruning(seeds: int, trials: int, epochs: int) -> Findings:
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
    rows, gaps, shares = [], [], []
    for seed, (full, pruned) in enumerate(zip(in_full, with_asha, strict=True)):
        if [record.desc for record in full] != [record.desc for record in pruned]:
            raise Unmeasurable("the two searches differ in their points or their trials' seeds")
        # An accuracy is a count over 300 rows: rounding keeps a gap of three rows at 0.01.
        gaps.append(round(_best(full) - _best(pruned), 6))
        shares.append(_epochs(pruned) / _epochs(full))
        scores = (f"{score:.4f}" for score in (_best(full), _best(pruned), gaps[-1]))
        rows.append([seed, *scores, f"{shares[-1]:.0%}"])
    targets = [
        Target("digits: ASHA's gap, on the worst seed", max(gaps), "at most", 0.01, "{:.4f}"),
        Target("digits: ASHA's epochs, on the worst seed", max(shares), "at most", 0.4, "{:.0%}"),
    ]
    return table(["seed", "best in full", "best with ASHA", "gap", "epochs"], rows), targets


def _best(records: list[Record]) -> float:
    return max(r.performance["val_accuracy"] for r in records if r.status == "finished")


def _epochs(records: list[Record]) -> int:
    return sum(record.current_epoch for record in records)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_quality", description=__doc__)
    parser.add_argument("--only", choices=["tpe", "asha"])
    parser.add_argument("--seeds", type=int, help="how many (20 for TPE, 10 for ASHA)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the benchmark")
    arguments = parser.parse_args()
    if arguments.seeds is not None and arguments.seeds < 3:
        parser.error("--seeds must be 3 or more, to have quartiles")
    quick = arguments.quick
    seeds = arguments.seeds or (3 if quick else None)
    cases = {
        "tpe": lambda: compare_samplers(seeds or 20, trials=15 if quick else 100),
        "asha": lambda: compare_pruning(seeds or 10, *((6, 4) if quick else (32, 20))),
    }
    for case in [arguments.only] if arguments.only else cases:
        figures, targets = cases[case]()
        print(figures, table_of_targets(targets), sep="\n\n", end="\n\n", flush=True)
    print(versions("dasktrain", "optuna", "torch"))


if __name__ == "__main__":
    main()
