"""The working tree beside another commit, on a few workloads that show a slower master or start."""

import compileall
import contextlib
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import scripts
from benchmarks.bench import Setup, Unmeasurable, fresh_project, measure, on_cores
from benchmarks.contestants import Work, write_digits, write_pipeline
from benchmarks.project.work import SLOTS
from benchmarks.tables import progress, spread, table
from tests.harness import ROOT, Project


def _trials(contestant: str, work: Work) -> Callable[[Project], float]:
    def seconds(project: Project) -> float:
        if work.is_digits:
            write_digits(project)
        write_pipeline(contestant, work, project)
        return measure(lambda: project.start_run(cpus=SLOTS)).seconds

    return seconds


def _script(trials: int) -> Callable[[Project], float]:
    def seconds(project: Project) -> float:
        project.copy("examples/script")
        return scripts.search(project, "auto", trials)

    return seconds


def _check_out(commit: str, folder: Path) -> None:
    archive = subprocess.run(["git", "archive", commit, "dasktrain"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise Unmeasurable(archive.stderr.decode().strip())
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder, quiet=1)


def _lap(seconds: Callable[[Project], float], source: Path) -> float:
    with fresh_project() as project, on_cores(SLOTS):
        project.env["PYTHONPATH"] = str(source)
        return seconds(project)


def against(commit: str, setup: Setup) -> str:
    many, few = (4, 2) if setup.quick else (1000, 16)
    workloads = {
        "2 empty trials": _trials("function", Work(is_digits=False, trials=2)),
        f"{many:,} empty trials": _trials("function", Work(is_digits=False, trials=many)),
        f"{2 * few} fused MLPs": _trials("fused", Work(is_digits=True, trials=2 * few, fuse=few)),
        f"{few} trials of a script": _script(few),
    }
    rows = []
    with tempfile.TemporaryDirectory(prefix="dasktrain-bench-") as folder:
        _check_out(commit, Path(folder))
        for name, seconds in workloads.items():
            theirs, ours = [], []
            for _ in range(setup.runs):
                ours.append(_lap(seconds, ROOT))
                with contextlib.suppress(Unmeasurable):  # the commit lacks the feature
                    theirs.append(_lap(seconds, Path(folder)))
                progress(f"{name}: {ours[-1]:.2f} s")
            ratio = f"{statistics.median(ours) / statistics.median(theirs):.2f}" if theirs else ""
            rows.append([name, spread(theirs) if theirs else "fails", spread(ours), ratio])
    return table(["seconds", commit, "working tree", "ratio"], rows)
