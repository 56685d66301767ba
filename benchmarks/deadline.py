"""A real search under a `time_budget`: when it ends, and what its slots do until then."""

from benchmarks.bench import Setup, fresh_project, measure
from benchmarks.scale import Figures
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader

_SLOTS, _EPOCH_SECONDS = 8, 0.25


def deadline(setup: Setup) -> str:
    epochs = 4 if setup.quick else 50
    budget = 3 * epochs * _EPOCH_SECONDS
    figures = Figures(f"a time_budget of {budget:g} s on {_SLOTS} slots", "{:.0f}")
    step = {"name": "search", "type": "search", "function": "sleeper:train", "time_budget": budget}
    step |= {"params": {"epochs": epochs, "seconds": _EPOCH_SECONDS}, "objectives": {"loss": "min"}}
    step |= {"space": {"params.x": {"uniform": [0, 1]}}, "pruner": "auto"}
    for _ in range(setup.runs):
        with fresh_project() as project:
            project.pipeline(step)
            measure(lambda: project.start_run(cpus=_SLOTS))
            state = RunReader(RunFolder(project.out)).read().steps["search"]
        trials = sorted(state.trials.values(), key=lambda trial: trial.plan.hps["params.x"])
        busy = sum(each.end - each.start for trial in trials for each in trial.attempts)
        figures.add("its end, % of the budget", 100 * state.spent / budget)
        figures.add("slots busy, %", 100 * busy / (_SLOTS * state.spent))
        figures.add("trials", len(trials))
        figures.add("finished trials", sum(trial.status == "finished" for trial in trials))
        figures.add("the kept trial's true rank", 1 + trials.index(state.trials[state.kept[0]]))
    return figures.table()
