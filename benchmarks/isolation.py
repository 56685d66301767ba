"""What a process and a sandbox for each trial cost, beside the last release that had neither."""

import statistics
import subprocess
import tempfile
from datetime import datetime

from benchmarks.bench import Setup, Unmeasurable, finished_records, fresh_project, measure
from benchmarks.tables import progress, spread, table
from tests.harness import ROOT

_WITHOUT_ISOLATION = "7f81597"
_WORK = {
    "a function that does nothing": "work:as_trial",
    "a function that imports torch, and takes an optimizer step": "stepping:train",
}


def _milliseconds_a_trial(function: str, trials: int, source: str) -> float:
    """The time per trial on one slot, leaving out the first trial and so the imports."""
    with fresh_project() as project:
        step = {"name": "search", "type": "search", "function": function, "trials": trials}
        space = {"params.x": {"uniform": [0, 1]}}
        project.pipeline(step | {"space": space, "objectives": {"score": "min"}})
        measure(lambda: project.start_run(cpus=1, env={"PYTHONPATH": source}))
        records = finished_records(project, trials)
    first, last = (datetime.fromisoformat(records[n].start_time) for n in (1, -1))
    return 1000 * (last - first).total_seconds() / (trials - 2)


def isolation(setup: Setup) -> str:
    trials, rows = 4 if setup.quick else 100, []
    with tempfile.TemporaryDirectory() as earlier:
        export = f'git archive {_WITHOUT_ISOLATION} dasktrain | tar -xC "$0"'
        if subprocess.run(["sh", "-c", export, earlier], cwd=ROOT, check=False).returncode:
            raise Unmeasurable(f"this clone lacks the commit {_WITHOUT_ISOLATION}")
        for title, function in _WORK.items():
            laps = [
                [_milliseconds_a_trial(function, trials, source) for source in (earlier, str(ROOT))]
                for _ in range(setup.runs)
            ]
            before, now = zip(*laps, strict=True)
            more = statistics.median(now) - statistics.median(before)
            progress(f"{title}: {more:.1f} ms more")
            rows.append([title, spread(before), spread(now), f"{more:.1f}"])
    heading = ["milliseconds for each trial", "0.6.0", "now", "more"]
    return table(heading, rows)
