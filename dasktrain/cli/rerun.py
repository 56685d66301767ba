"""The implementation of `dasktrain rerun`, which shows a trial's new scores beside its record."""

from __future__ import annotations

import asyncio
import contextlib
import math
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from dasktrain.cli.summary import aligned, pairs
from dasktrain.cli.terminal import silence, write_line
from dasktrain.core.cause import cause
from dasktrain.core.state.events import Metrics
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import RunFailed
from dasktrain.launch.replay import Replay
from dasktrain.project.libraries import is_same_version
from dasktrain.spec.planning.subtrials import means, means_and_deviations
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader, trial_named
from dasktrain.views.records import names_in
from dasktrain.worker.scratch import Scratch


def rerun(
    path: Path, step: str, number: int, *, pdb: bool, current_code: bool, from_checkpoint: bool
) -> None:
    folder = RunFolder.find(path)
    run = RunReader(folder).read()
    trial = trial_named(run, step, number)
    with contextlib.closing(Scratch()) as scratch:
        replay = Replay(
            folder=folder,
            run=run,
            step=step,
            trial=trial,
            scratch=scratch,
            pdb=pdb,
            current_code=current_code,
            from_checkpoint=from_checkpoint,
            say=write_line,
            show=_show,
        )
        code = "the project's current code" if current_code else "its stored code"
        write_line(f"Running {step} #{number} with seed {trial.plan.desc['seed']} and {code}")
        for line in _other_libraries(trial):
            write_line(line)
        endings = asyncio.run(replay.endings())
    if endings[-1].status == "error":
        message = endings[-1].message
        raise RunFailed(f"{step} #{number} failed: {cause(message) if pdb else message}")
    scores = [each.performance for each in endings]
    now = means_and_deviations(scores) if trial.parts else scores[0]
    then = trial.performance if trial.status == "finished" else {}
    rows = [row for each in replay.replayed for row in each.history if row["epoch"] == trial.epoch]
    if not (then or from_checkpoint) and len(rows) == len(trial.trainings):
        status = "failed" if trial.status == "error" else trial.status
        write_line(f"It ends with {pairs(now)}\nThe record is {status}, so at epoch {trial.epoch}:")
        then = trial.last_metrics
        now = {name: value for name, value in means(rows).items() if name in then}
    write_line("\n".join(_side_by_side(now, then, replay.plan.objectives)), is_result=True)


def _show(output: bytes) -> None:
    try:
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
    except OSError:
        silence(sys.stdout)


def _other_libraries(trial: TrialState) -> Iterator[str]:
    seen = (each for training in trial.trainings for each in training.environments)
    for name, then in {n: each.packages[n] for each in seen for n in each.direct}.items():
        # A command may have a Python of its own.
        with contextlib.suppress(metadata.PackageNotFoundError):
            if not is_same_version(then, now := metadata.version(name)):
                yield f"{name} was {then}, and is {now} here, so the scores may differ."


def _side_by_side(now: Metrics, then: Metrics, objectives: dict[str, str]) -> Iterator[str]:
    rows = [
        [name, *(f"{each[name]:.8g}" if name in each else "-" for each in (now, then))]
        for name in names_in([objectives, now, then])
    ]
    yield from aligned([["", "rerun", "recorded"], *rows])
    both = [(now.get(name, math.inf), then[name]) for name in objectives or then if name in then]
    what = "The objectives" if objectives else "The scores"
    if not both:
        yield "The record has no final scores to compare with."
    elif all(a == b or (math.isnan(a) and math.isnan(b)) for a, b in both):
        yield f"{what} equal the record."
    elif all(math.isclose(a, b, rel_tol=1e-6) for a, b in both):
        yield f"{what} equal the record, but for rounding."
    else:
        yield f"{what} differ from the record."
