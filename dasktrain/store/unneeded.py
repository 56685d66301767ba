"""The files of a run that neither a resume nor a kept record needs, for `dasktrain clean`.

A file is judged only by its trial's recorded state, and a file that is unneeded stays so. A master
may put a new file at the same path, though, so files are told apart by inode and mtime.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dasktrain import disk
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState, WeightsFate
from dasktrain.protocol.trial_files import (
    CHECKPOINT,
    FAILED_ATTEMPT,
    LOG,
    MODEL_FILE,
    TRIALS_OWN_LOG,
    is_part_of,
)
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader

_SUMMARIES = {LOG, TRIALS_OWN_LOG, MODEL_FILE, "history.csv", "stats.json", "graph.txt"}
"""Small files that say what a trial did, which always stay."""


@dataclass(frozen=True)
class Unneeded:
    step: str
    kind: str
    """Why the file is not needed, as a heading for the user."""
    home: Path
    """The trial's folder."""
    name: str
    identity: tuple[int, ...]
    size: int = field(compare=False)
    """The bytes that removing the file frees: none, if it has another hard link."""


def find(reader: RunReader) -> list[Unneeded]:
    found: list[Unneeded] = []
    for step in reader.read().steps.values():
        for trial in step.archived:
            found += _files(reader.folder, step, trial, "trials from before --redo", lambda _: True)
        for trial in (*step.trials.values(), *step.set_aside.values()):
            for each in trial.trainings:
                if rule := _rule(reader.folder, step, trial, each):
                    found += _files(reader.folder, step, each, *rule)
    return found


def _rule(
    folder: RunFolder, step: StepState, trial: TrialState, training: TrialState
) -> tuple[str, Callable[[str], bool]] | None:
    """Which files can go, of `training`, which is `trial` or one of its subtrials."""
    is_arriving = training.delivery and os.path.lexists(folder.incoming / training.delivery)
    if is_arriving or not trial.has_ended:
        return None
    if trial.may_run_again:
        saved = (training.checkpoint and training.checkpoint.checksums) or ()
        if not training.upload_is_beside:
            return None
        return "failed attempts", lambda n: is_part_of(n, FAILED_ATTEMPT) and n not in saved
    if training.status != "finished" or training.weights_fate is WeightsFate.DROPPED:
        # If an update wants such a trial after all, it trains from the start.
        is_spent = not trial.holds_files and (
            trial.number in step.set_aside or trial.number not in step.kept
        )
        return ("files of trials that are not kept", lambda _: True) if is_spent else None
    weights = folder.weights(step.name, training)
    if trial.status == "finished" and weights and weights.exists() and _is_direct(weights):
        is_checkpoint = training.work.is_checkpoint_file
        return "checkpoints of finished trials", lambda n: n == CHECKPOINT or is_checkpoint(n)
    return None  # without a model, the checkpoint may be all that the training has left


def _is_direct(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


def _files(
    folder: RunFolder, step: StepState, trial: TrialState, kind: str, can_go: Callable[[str], bool]
) -> Iterator[Unneeded]:
    home = folder.trial(step.name, trial)
    staying = _SUMMARIES | {f"{p.subtrial_name}/{name}" for p in trial.parts for name in _SUMMARIES}
    for name, _ in disk.walk(home, but=staying) if _is_direct(home) else ():
        with contextlib.suppress(FileNotFoundError):
            if can_go(name) and stat.S_ISREG((status := (home / name).lstat()).st_mode):
                size = status.st_blocks * 512 if status.st_nlink == 1 else 0
                yield Unneeded(step.name, kind, home, name, _identity(status), size)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def remove(reader: RunReader, found: list[Unneeded]) -> list[Unneeded]:
    """Remove the files that `find` has found, and return those removed. Raises `OSError`.

    The journals are read again first, since the files may be newer than the state that judged them.
    """
    confirmed, removed = set(find(reader)), []
    for file in (file for file in found if file in confirmed):
        path = file.home / file.name
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if _is_direct(path) and _identity(path.lstat()) == file.identity:
                path.unlink()
                removed.append(file)
                with contextlib.suppress(OSError):  # stop at the first folder that is not empty
                    for above in Path(file.name).parents[:-1]:
                        (file.home / above).rmdir()
    return removed
