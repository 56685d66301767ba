"""The names within a trial's folder, which master, worker and runner have to agree on."""

from __future__ import annotations

from pathlib import Path

LOG = "log.txt"
TRIALS_OWN_LOG = "log.trial.txt"
"""What a `log.txt` that the trial itself wrote is stored as."""
OWN_FOLDER = ".dasktrain"
CHECKPOINT = f"{OWN_FOLDER}/checkpoint.pkl"
MODEL = f"{OWN_FOLDER}/model"
"""The saved model, before its suffix."""
FAILED_ATTEMPT = "dasktrain-failed-attempt"
"""The folder for what a failed attempt wrote after the checkpoint that a retry goes on from."""


def inside(folder: Path, name: str) -> Path:
    """The path of `name`, which came from another machine. It cannot lead out of `folder`."""
    if "\0" in name or any(part in ("", ".", "..") for part in name.split("/")):
        raise ValueError(f"{name!r} is not a name within a trial's folder")
    return folder / name


def is_part_of(name: str, file_or_folder: str) -> bool:
    return f"{name}/".startswith(f"{file_or_folder}/")
