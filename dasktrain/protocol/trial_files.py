"""The names within a trial's folder, which master, worker and runner have to agree on."""

from __future__ import annotations

from pathlib import Path

LOG = "log.txt"
TRIALS_OWN_LOG = "log.trial.txt"
"""If the trial writes a `log.txt` of its own, the master stores that file under this name."""
OWN_FOLDER = ".dasktrain"
CHECKPOINT = f"{OWN_FOLDER}/checkpoint.pkl"
MODEL = f"{OWN_FOLDER}/model"
"""The path of the saved model, without its suffix."""
EARLIER_MODELS = f"{OWN_FOLDER}/earlier"
"""A checkpoint's folder for copies of overwritten models, one of which may yet be the one kept."""
MODEL_FILE = "model.json"
"""The trainer's description of the data that a model was built for, and of the preprocessing."""
PROJECT_FILES = "dasktrain-project"
"""The folder that holds, until a function trial ends, the files that it wrote in its sandbox."""
FAILED_ATTEMPT = "dasktrain-failed-attempt"
"""The folder for a failed attempt's files, kept apart from the checkpoint that its retry uses."""


def inside(folder: Path, name: str) -> Path:
    """`folder / name`, for a name from another machine. Refuses one that could escape `folder`."""
    if "\0" in name or any(part in ("", ".", "..") for part in name.split("/")):
        raise ValueError(f"{name!r} is not a name within a trial's folder")
    return folder / name


def is_part_of(name: str, file_or_folder: str) -> bool:
    return f"{name}/".startswith(f"{file_or_folder}/")
