"""A trial's saved model in the run folder, and the files that go with it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from dasktrain.core.trial_state import TrialState
from dasktrain.disk import walk
from dasktrain.protocol.members import Member, save_members
from dasktrain.protocol.trial_files import MODEL, OWN_FOLDER, is_part_of
from dasktrain.store.layout import RunFolder


def members_from_parts(folder: RunFolder, step: str, trial: TrialState) -> list[Member]:
    return [
        Member(
            name=str(part.part_name),
            share=1 / len(trial.parts),
            desc=part.plan.desc,
            weights=weights,
            folder=folder.trial(step, part),
        )
        for part in trial.parts
        if (weights := folder.weights(step, part))
    ]


def join(members: list[Member], target: Path) -> None:
    """Save the models of a trial's parts as its own. If one is gone, the next master retrains."""
    if all(member.weights.exists() for member in members):
        save_members(members, target)


def files_for_children(folder: RunFolder, step: str, trial: TrialState) -> list[str]:
    """The names within a finished trial's folder, less checkpoints, and with each model once."""
    names = [name for name, _ in walk(folder.trial(step, trial))]
    if not trial.parts:
        return [name for name in names if not trial.work.is_checkpoint_file(name)]
    return [name for name in names if is_part_of(name, MODEL)] + [
        f"{part.part_name}/{name}"
        for part in trial.parts
        for name in files_for_children(folder, step, part)
        if not is_part_of(name, OWN_FOLDER)
    ]


def recorded_hashes(trial: TrialState) -> Iterator[tuple[str, str]]:
    """Each saved model whose hash is known, by its path within the trial's folder."""
    if trial.weights and trial.weights_sha256:
        yield trial.weights, trial.weights_sha256
    for part in trial.parts if trial.weights else ():
        for weights, sha256 in recorded_hashes(part):
            yield f"{MODEL}/{part.part_name}/{weights.rpartition('/')[2]}", sha256
