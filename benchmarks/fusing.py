"""Fused trials: beside the peers, with larger models, under ASHA, and on a GPU."""

import itertools
import os
import statistics
from collections.abc import Sequence

from benchmarks.bench import Setup, finished_records, fresh_project, measure, on_cores
from benchmarks.contestants import Work, write_digits
from benchmarks.project.work import DIGITS_BATCH, DIGITS_EPOCHS, SLOTS
from benchmarks.races import Race
from benchmarks.tables import progress, spread, table
from dasktrain.core.state import events
from tests.harness import Project

GROUP_SIZE = 16
_SLOTS_ON_A_GPU = 8


def fused(setup: Setup) -> str:
    work = Work(
        is_digits=True, trials=4 if setup.quick else 256, fuse=2 if setup.quick else GROUP_SIZE
    )
    race = Race(work, setup, ("pool", "ray", "trainer", "fused"))
    return race.table()


def larger_models(setup: Setup) -> str:
    """Fused against unfused training of larger models, with one fused group on each slot."""
    tables = []
    for model, group_size in (("cnn", 16), ("Transformer", 16), ("wide", 8)):
        group_size = 2 if setup.quick else group_size
        work = Work(is_digits=True, trials=SLOTS * group_size, model=model, fuse=group_size)
        tables.append(Race(work, setup, ("pool", "trainer", "fused")).table())
    return "\n\n".join(tables)


def _write_search(project: Project, trials: int, group_size: int, **keys: object) -> None:
    write_digits(project)
    trainer = {"epochs": DIGITS_EPOCHS, "batch_size": DIGITS_BATCH, "fuse": group_size}
    desc = {"model": "digits:network", "data": "digits:load", "trainer": trainer}
    space = {"trainer.optimizer.lr": {"loguniform": [1e-4, 1e-1]}}
    search = {"trials": trials, "space": space, "objectives": {"val_accuracy": "max"}}
    project.pipeline({"name": "search", "type": "search", **desc, **search, **keys})


def share_in_use(found: Sequence[events.Event], group_size: int) -> float:
    """The share of the model slots that hold a trial, from the first start to the last.

    A trial holds its model slot from its start to its last report. Its files may arrive later.
    """
    reports = {each.number: each.time for each in found if isinstance(each, events.Reported)}
    starts = [(each.time, 1) for each in found if isinstance(each, events.AttemptStarted)]
    changes = sorted([*starts, *((time, -1) for time in reports.values())])
    last_start = max(time for time, change in changes if change == 1)
    running, used = 0, 0.0
    for (time, change), (until, _) in itertools.pairwise(changes):
        running += change
        used += running * max(0.0, min(until, last_start) - time)
    return used / (group_size * (last_start - changes[0][0]))


def pruned(setup: Setup) -> str:
    trials, group_size = (24, 2) if setup.quick else (1000, GROUP_SIZE)
    shares, seconds = [], []
    for _ in range(setup.runs):
        with fresh_project() as project, on_cores(SLOTS):
            _write_search(project, trials, group_size, pruner="asha")
            seconds.append(measure(lambda: project.start_run(cpus=SLOTS)).seconds)
            shares.append(share_in_use(project.events("search"), SLOTS * group_size))
        progress(f"fused with ASHA: {shares[-1]:.1%} of model slots in use, {seconds[-1]:.2f} s")
    title = f"{trials:,} fused digits trials with ASHA"
    rows = [[spread(seconds), spread(shares, "{:.1%}")]]
    return table([f"{title}: seconds", "model slots in use"], rows)


def on_a_gpu(setup: Setup) -> str:
    import torch

    if not torch.cuda.is_available():
        return "The case `fused-gpu` is skipped: there is no CUDA GPU."
    trials = 16 if setup.quick else 256
    ways = {
        "`gpus: 0.125`": (1, 1 / _SLOTS_ON_A_GPU),
        f"`fuse: {trials // 2}` on a whole GPU": (trials // 2, 1),
    }
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    scores = {}
    for _, (way, (group_size, gpus)) in itertools.product(range(setup.runs), ways.items()):
        with fresh_project() as project:
            project.env["CUDA_VISIBLE_DEVICES"] = gpu
            _write_search(project, trials, group_size, resources={"gpus": gpus})
            seconds[way].append(measure(lambda: project.start_run(cpus=_SLOTS_ON_A_GPU)).seconds)
            records = finished_records(project, trials)
        scores[way] = statistics.fmean(each.history[-1]["val_accuracy"] for each in records)
        progress(f"{way}: {seconds[way][-1]:.2f} s")
    heading = [f"{trials} digits trials on {torch.cuda.get_device_name(0)}", "seconds", "accuracy"]
    return table(heading, ([way, spread(seconds[way]), f"{scores[way]:.4f}"] for way in ways))
