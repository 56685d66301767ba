"""What a command costs as a trial, beyond starting it from a shell."""

import shlex
import sys

from benchmarks.bench import Setup, finished_records, fresh_project, measure
from benchmarks.tables import progress, spread, table

_SCRIPT = """
    import argparse, time

    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=float)
    parser.add_argument("--starts")
    args = parser.parse_args()
    with open(args.starts, "a") as file:
        print(time.time(), file=file)
    print(f"epoch 1 loss: {args.x}")
"""


def _milliseconds_apart(trials: int, *, as_trials: bool) -> float:
    """The mean time from one start of the script to the next, by the script's own clock."""
    with fresh_project() as project:
        project.write("script.py", _SCRIPT)
        starts = project.base / "starts"
        if as_trials:
            step = {"name": "search", "type": "search", "command": "python script.py"}
            step |= {"params": {"starts": str(starts)}, "space": {"params.x": {"uniform": [0, 1]}}}
            project.pipeline(step | {"objectives": {"loss": "min"}, "trials": trials})
            measure(lambda: project.start_run(cpus=1))
            finished_records(project, trials)
        else:
            line = shlex.join([sys.executable, "script.py", "--x=0.5", f"--starts={starts}"])
            loop = f"for _ in $(seq {trials}); do {line}; done"
            measure(lambda: project.spawn(["sh", "-ec", loop], cwd=project.folder))
        times = list(map(float, starts.read_text().split()))
    return 1000 * (times[-1] - times[0]) / (trials - 1)


def commands(setup: Setup) -> str:
    trials, shell, ours = 4 if setup.quick else 200, [], []
    for _ in range(setup.runs):
        shell.append(_milliseconds_apart(trials, as_trials=False))
        ours.append(_milliseconds_apart(trials, as_trials=True))
        progress(f"commands: {shell[-1]:.1f} ms from a shell, {ours[-1]:.1f} ms as trials")
    title = f"{trials} commands in a row"
    rows = [["from a shell", spread(shell, "{:.0f}")], ["as trials", spread(ours, "{:.0f}")]]
    return table([title, "ms for each"], rows)
