"""A trial's saved model in the run folder, and the files that go with it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from dasktrain.core.state.trial_state import TrialState
from dasktrain.disk import sha256_of, walk
from dasktrain.protocol.members import MEMBERS, Member, save_members
from dasktrain.protocol.trial_files import MODEL, OWN_FOLDER, is_part_of
from dasktrain.store.layout import RunFolder


def members_from_subtrials(folder: RunFolder, step: str, trial: TrialState) -> list[Member]:
    return [
        Member(
            name=str(subtrial.subtrial_name),
            share=1 / len(trial.parts),
            desc=subtrial.plan.desc,
            weights=weights,
            folder=folder.trial(step, subtrial),
        )
        for subtrial in trial.parts
        if (weights := folder.weights(step, subtrial))
    ]


def join(members: list[Member], target: Path) -> None:
    """Save the subtrials' models as one. Does nothing if any is missing: `repair` handles that."""
    if all(member.weights.exists() for member in members):
        save_members(members, target)


def repair(folder: RunFolder, step: str, trial: TrialState) -> list[TrialState]:
    """Check a finished trial's model, and rebuild it from its subtrials if they are intact.

    Returns the subtrials, or the trial itself, whose model is missing or has changed.
    """
    if _is_intact(folder, step, trial):
        return []
    lost = [each for each in trial.trainings if not _is_intact(folder, step, each)]
    if not lost and (target := folder.weights(step, trial)):
        join(members_from_subtrials(folder, step, trial), target)
    return lost


def _is_intact(folder: RunFolder, step: str, trial: TrialState) -> bool:
    home, weights = folder.trial(step, trial), folder.weights(step, trial)
    if weights and not (weights / MEMBERS if trial.parts else weights).exists():
        return False
    hashes = ((home / name, sha256) for name, sha256 in recorded_hashes(trial))
    return all(path.exists() and sha256_of(path) == sha256 for path, sha256 in hashes)


def files_for_children(folder: RunFolder, step: str, trial: TrialState) -> list[str]:
    """The files that a finished trial passes to later steps: no checkpoints, each model once."""
    names = [name for name, _ in walk(folder.trial(step, trial))]
    if not trial.parts:
        return [name for name in names if not trial.work.is_checkpoint_file(name)]
    return [name for name in names if is_part_of(name, MODEL)] + [
        f"{subtrial.subtrial_name}/{name}"
        for subtrial in trial.parts
        for name in files_for_children(folder, step, subtrial)
        if not is_part_of(name, OWN_FOLDER)
    ]


def recorded_hashes(trial: TrialState) -> Iterator[tuple[str, str]]:
    """Each saved model whose hash is known, by its path within the trial's folder."""
    if trial.weights and trial.weights_sha256:
        yield trial.weights, trial.weights_sha256
    for subtrial in trial.parts if trial.weights else ():
        for weights, sha256 in recorded_hashes(subtrial):
            yield f"{MODEL}/{subtrial.subtrial_name}/{weights.rpartition('/')[2]}", sha256
