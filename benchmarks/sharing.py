"""Runs that share one machine's GPUs: how busy and even they stay, and how soon they pass on."""

import contextlib
import secrets
import time

from benchmarks.bench import Setup, Unmeasurable, fresh_project
from benchmarks.scale import Figures
from dasktrain.core.state.events import AttemptStarted, CheckpointSaved, StepOpened
from tests.gates import Gates
from tests.harness import Project, wait_until
from tests.lab_steps import stubborn, trainer

_RUNS, _GPUS = 5, 16


def sharing(setup: Setup) -> str:
    seconds, window = (1, 3) if setup.quick else (10, 120)
    figures = Figures(f"{_GPUS} pretend GPUs, trials of {seconds} s, for {window} s", "{:.1f}")
    for _ in range(setup.runs):
        (alone,) = _busy_gpus(1, seconds, window)
        shares = _busy_gpus(_RUNS, seconds, window)
        figures.add("one run: GPUs busy, %", 100 * alone / _GPUS)
        figures.add(f"{_RUNS} runs: GPUs busy, %", 100 * sum(shares) / _GPUS)
        figures.add("GPUs of the run with the fewest, on average", min(shares))
        figures.add("GPUs of the run with the most, on average", max(shares))
        figures.add("a higher priority takes four trainers' GPUs in, s", _seconds_to_pre_empt())
    return figures.table()


def _busy_gpus(runs: int, seconds: float, window: float) -> list[float]:
    """Each run's mean number of sleeping trials, from the moment at which all runs have joined.

    The first run has all GPUs at that moment, so the window includes their handing over.
    """
    gpu_ids = ",".join(f"GPU-{secrets.token_hex(4)}" for _ in range(_GPUS))
    params = {"naps": 1, "seconds": seconds, "checkpoint_bytes": 0}
    step = {"name": "search", "type": "train", "function": "sleeper:nap", "params": params}
    with contextlib.ExitStack() as stack:
        projects = [stack.enter_context(fresh_project()) for _ in range(runs)]
        for project in projects:
            project.pipeline(step | {"repeats": 1000})
        first = projects[0].start_run("--gpu-ids", gpu_ids, cpus=_GPUS)
        first.until(lambda: len(projects[0].events("search", AttemptStarted)) >= _GPUS)
        for project in projects[1:]:
            project.start_run("--gpu-ids", gpu_ids, cpus=_GPUS)
        wait_until(lambda: all((each.out / "output/search").exists() for each in projects))
        start = time.time()
        time.sleep(window + seconds + 2)  # until the window's last trials have reported
        return [_slept(project, seconds, start, start + window) / window for project in projects]


def _slept(project: Project, seconds: float, start: float, end: float) -> float:
    records = project.open()["search"].records
    if any(record.status == "error" or record.attempts > 1 for record in records):
        raise Unmeasurable("a trial failed or ran twice")
    begins = [report["began"] for record in records for report in record.history]
    return sum(max(0, min(began + seconds, end) - max(began, start)) for began in begins)


def _seconds_to_pre_empt() -> float:
    """From the opening of an urgent step, until it runs on the four GPUs of four trainers."""
    gpu_ids = ("--gpu-ids", ",".join(f"GPU-{secrets.token_hex(4)}" for _ in range(4)))
    source = "tests/sample_projects/lab"
    with fresh_project(source) as low, fresh_project(source) as high:
        low.pipeline(trainer(repeats=4))
        high.pipeline(stubborn("urgent", 4), priority=1)
        (training := Gates(low)).hold("trainer")
        (urgent := Gates(high)).hold("urgent")
        first = low.start_run(*gpu_ids, cpus=4)
        first.until(lambda: len({line.split()[2] for line in training.notes}) == 4)
        high.start_run(*gpu_ids, cpus=4).until(lambda: len(urgent.notes) == 4)
        seconds: float = time.time() - high.events("urgent", StepOpened)[0].time
        if sum(each.step > 0 for each in low.events("trainer", CheckpointSaved)) < 4:
            raise Unmeasurable("a trainer was killed before it had saved")
        return seconds
