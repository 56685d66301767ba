"""A search over `examples/script`, beside a shell loop that trains the same points in full."""

import shlex
import statistics
import sys

from benchmarks.bench import Setup, Unmeasurable, fresh_project, measure, on_cores
from benchmarks.project.work import SLOTS
from benchmarks.tables import progress, spread, table
from tests.harness import Project

_EPOCHS = 12
_LOADING_SECONDS = 5
_PARSED = "args = parser.parse_args()\n"
_SEEDS_OF_A_SHORT_RUN = 7
"""The order of its few trials decides how long such a search takes, so one seed says little."""

_Lap = tuple[float, float, int]


def search(project: Project, pruner: str, trials: int, seed: int = 0) -> float:
    """The seconds of the example's search. Both pruners get the example's sampler."""
    command = {"run": "python train.py --seed {seed}", "model": "model.pt"}
    command |= {"checkpoint": "last.pt", "resume": "--resume {checkpoint}"}
    step = {"name": "search", "type": "search", "command": command, "params": {"epochs": _EPOCHS}}
    step |= {"space": {"params.lr": {"loguniform": [1e-4, 1e-1]}}, "trials": trials}
    step |= {"objectives": {"val_loss": "min"}, "sampler": "auto", "pruner": pruner}
    project.pipeline(step, seed=seed)
    return measure(lambda: project.start_run(cpus=SLOTS)).seconds


def _lap(who: str, trials: int, loading: float, seed: int, lines: list[str]) -> _Lap:
    """The seconds, the best loss and the starts. `auto` leaves its trials' arguments in `lines`."""
    with fresh_project("examples/script") as project, on_cores(SLOTS):
        source = (project.folder / "train.py").read_text()
        if loading:
            waits = f"{_PARSED}__import__('time').sleep({loading})\n"
            project.write("train.py", source.replace(_PARSED, waits))
        if who == "xargs":
            project.write("points", "\n".join(lines))
            line = f"{shlex.quote(sys.executable)} train.py --epochs={_EPOCHS}"
            loop = f"xargs -P{SLOTS} -L1 {line} < points > said"
            cost = measure(lambda: project.spawn(["sh", "-c", loop], cwd=project.folder))
            said = (project.folder / "said").read_text().splitlines()
            last = [float(each.split()[3]) for each in said if each.startswith(f"epoch {_EPOCHS}/")]
            if len(last) != trials:
                raise Unmeasurable(f"xargs trained {len(last)} of {trials} points")
            return cost.seconds, min(last), trials
        seconds, step = search(project, who, trials, seed), project.open()["search"]
        if who == "auto":
            lines[:] = [f"--seed={r.desc['seed']} --lr={r.hps['params.lr']}" for r in step.records]
        return seconds, step.best.performance["val_loss"], sum(r.attempts for r in step.records)


def scripts(setup: Setup) -> str:
    trials, rows = 2 if setup.quick else 16, []
    for loading in (0, 0.1 if setup.quick else _LOADING_SECONDS):
        laps: dict[str, list[_Lap]] = {}
        seeds = setup.runs if loading or setup.quick else max(setup.runs, _SEEDS_OF_A_SHORT_RUN)
        for seed in range(seeds):
            lines: list[str] = []
            has_loop = not loading and seed < setup.runs
            for who in ("auto", "asha", *["xargs"] * has_loop):
                laps.setdefault(who, []).append(lap := _lap(who, trials, loading, seed, lines))
                progress(f"script, {who}: {lap[0]:.1f} s")
        ours = statistics.median(seconds for seconds, _, _ in laps["auto"])
        for who, done in laps.items():
            seconds, losses, starts = zip(*done, strict=True)
            name = f"`xargs -P{SLOTS}`, in full" if who == "xargs" else f"`pruner: {who}`"
            ratio = f"{statistics.median(seconds) / ours:.2f}"
            figures = [spread(seconds, "{:.1f}"), ratio, spread(starts, "{:.0f}")]
            rows.append([name, f"{loading:g} s", *figures, spread(losses, "{:.3f}")])
    heading = [f"{trials} trials of a script", "loading", "seconds", "time / (`auto`)", "starts"]
    return table([*heading, "best `val_loss`"], rows)
