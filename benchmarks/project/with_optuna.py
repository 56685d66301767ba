"""Optuna in two processes that share a journal file."""

import multiprocessing

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from work import SLOTS, hand_in, read_order

work, points, metric = read_order()
optuna.logging.set_verbosity(optuna.logging.WARNING)
results: list[tuple[float, float]] = []


def open_study() -> optuna.Study:
    return optuna.create_study(
        study_name="search",
        storage=JournalStorage(JournalFileBackend("journal.log")),
        sampler=optuna.samplers.RandomSampler(),
        pruner=optuna.pruners.NopPruner(),
        direction="maximize",
        load_if_exists=True,
    )


def objective(trial: optuna.Trial) -> float:
    # A range of one value stores the given point at no cost in sampling. The grid sampler
    # would look through all earlier trials each time, and may run a point twice.
    x = trial.suggest_float("x", points[trial.number], points[trial.number])
    values = []

    def report(metrics: dict[str, float]) -> None:
        values.append(metrics[metric])
        trial.report(values[-1], step=len(values))

    work(x, report)
    results.append((x, values[-1]))
    return values[-1]


def serve(slot: int) -> list[tuple[float, float]]:
    """Run trials and return their results, so that Optuna is not timed rereading its journal."""
    results.clear()
    open_study().optimize(objective, n_trials=len(points[slot::SLOTS]))
    return results


if __name__ == "__main__":
    open_study()
    with multiprocessing.Pool(SLOTS) as pool:
        hand_in(result for share in pool.map(serve, range(SLOTS)) for result in share)
