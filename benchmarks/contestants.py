"""The workload of a speed comparison, and how each contestant is made to run it."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from benchmarks.bench import Cost, Unmeasurable, finished_records, fresh_project, measure, on_cores
from benchmarks.project.work import DIGITS_BATCH, DIGITS_EPOCHS, SLOTS
from tests.harness import Project

NAMES = {
    "pool": "process pool",
    "optuna": "Optuna",
    "ray": "Ray Tune, reuse",
    "function": "dasktrain, function",
    "trainer": "dasktrain, trainer",
    "fused": "dasktrain, fused",
}
TRAINERS = ("trainer", "fused")

# When the first process of a PID namespace ends, the kernel kills all the others in it.
_SEALED = [
    "unshare",
    *(["--map-root-user"] if os.geteuid() else []),
    *("--net", "--pid", "--fork", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit', "sh"),
]
_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite the name, on any system this keeps Ray from swapping loopback for another address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@dataclass(frozen=True)
class Work:
    is_digits: bool
    trials: int
    model: str = "network"
    """The model's name in the project's `digits.py`."""
    fuse: int = 1
    """The value of `fuse`, for the contestant that fuses trials."""

    @property
    def title(self) -> str:
        title = f"{self.trials:,} {'digits' if self.is_digits else 'empty'} trials"
        return title if self.model == "network" else f"{title} ({self.model})"

    @property
    def metric(self) -> str:
        return "val_accuracy" if self.is_digits else "score"

    @property
    def points(self) -> list[float]:
        """The one hyper-parameter of each trial, in rising order. For digits, a learning rate."""
        if self.is_digits:
            return numpy.geomspace(1e-3, 3e-2, self.trials).round(6).tolist()
        return list(range(self.trials))


@dataclass(frozen=True)
class Lap:
    cost: Cost
    score: float
    """The metric after the last epoch, as a mean over the trials."""


def why_ray_cannot_run() -> str | None:
    if importlib.util.find_spec("ray") is None:
        return "it is not installed; `make bench` installs it"
    if shutil.which("unshare") is None:
        return "there is no `unshare` to make a network namespace with"
    tried = subprocess.run([*_SEALED, "true"], capture_output=True, text=True)
    return f"no namespace can be made: {tried.stderr.strip()}" if tried.returncode else None


def run_lap(contestant: str, work: Work) -> Lap:
    """Time one contestant, after a short warm-up run that fills the page cache."""
    _lap(contestant, dataclasses.replace(work, trials=SLOTS, model="network", fuse=2))
    return _lap(contestant, work)


def _lap(contestant: str, work: Work) -> Lap:
    with fresh_project() as project, on_cores(SLOTS):
        if work.is_digits:
            write_digits(project)
        run = _run_dasktrain if contestant in ("function", *TRAINERS) else _run_peer
        cost, results = run(contestant, work, project)
    if sorted(x for x, _ in results) != work.points:
        raise Unmeasurable(f"{NAMES[contestant]} did not run each of {work.title} once")
    return Lap(cost, statistics.fmean(score for _, score in results))


Results = tuple[Cost, Sequence[Sequence[float]]]


def write_pipeline(contestant: str, work: Work, project: Project) -> str:
    """Write the contestant's pipeline, and return the dotted key of its hyper-parameter."""
    key = "params.x"
    desc: dict[str, object] = {"function": f"{'digits' if work.is_digits else 'work'}:as_trial"}
    if contestant in TRAINERS:
        key = "trainer.optimizer.lr"
        trainer = {"epochs": DIGITS_EPOCHS, "batch_size": DIGITS_BATCH, "optimizer": "adam"}
        trainer |= {"fuse": work.fuse} if contestant == "fused" else {}
        desc = {"model": f"digits:{work.model}", "data": "digits:load", "trainer": trainer}
    domain = {"choice": work.points} if work.is_digits else {"int": [0, work.trials - 1]}
    search = {"sampler": "grid", "space": {key: domain}, "objectives": {work.metric: "max"}}
    project.pipeline({"name": "search", "type": "search", **desc, **search})
    return key


def _run_dasktrain(contestant: str, work: Work, project: Project) -> Results:
    key = write_pipeline(contestant, work, project)
    cost = measure(lambda: project.start_run(cpus=SLOTS))
    records = finished_records(project, work.trials)
    if work.is_digits and any(len(record.history) != DIGITS_EPOCHS for record in records):
        raise Unmeasurable(f"not every trial was validated in each of {DIGITS_EPOCHS} epochs")
    # The trainer's `performance` is that of its best epoch, and the peers give their last.
    return cost, [(record.hps[key], record.history[-1][work.metric]) for record in records]


def _run_peer(contestant: str, work: Work, project: Project) -> Results:
    function = "digits:train" if work.is_digits else "work:empty"
    order = {"work": function, "points": work.points, "metric": work.metric}
    order["model"] = work.model if work.is_digits else ""
    results = project.folder / "results.json"
    files = [project.write("order.json", json.dumps(order)), results]
    argv, env = [sys.executable, f"with_{contestant}.py", *files], {}
    with contextlib.ExitStack() as stack:
        if contestant == "ray":
            # Ray puts sockets deep in this folder, and their paths may hold only 107 bytes.
            short = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
            stack.callback(project.close)
            argv, env = [*_SEALED, *argv, short], _RAY_ENV
        cost = measure(lambda: project.spawn(argv, cwd=project.folder, env=env))
    return cost, json.loads(results.read_text())


def write_digits(project: Project) -> None:
    numpy.savez(project.folder / "digits.npz", **_digits())


@functools.cache
def _digits() -> dict[str, numpy.ndarray]:
    """The contestants read a file, so that none is timed importing scikit-learn.

    The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998).
    """
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    order = numpy.random.default_rng(0).permutation(len(labels))
    return {"inputs": (pixels[order] / 16).astype("float32"), "targets": labels[order]}
