"""The account of a script's trial: its reports and saves so far, as a checkpoint stores them."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.runner.saving.pairing import Scored
from dasktrain.scripts.saving.saves import Save
from dasktrain.scripts.scores.reports import Habits

_FILE = f"{OWN_FOLDER}/reading.json"


@dataclass
class Account:
    scores: list[Scored] = field(default_factory=list)
    sent: int = 0
    """How many of them the master has. Those beyond a rung wait until the trial is promoted."""
    phase: int = 0
    habits: Habits = field(default_factory=Habits)
    checkpoints: list[Save] = field(default_factory=list)
    models: list[Save] = field(default_factory=list)
    model_on_disk: int | None = None
    checkpoint: str | None = None
    """The file or folder to resume from."""
    outcome: dict[str, Any] | None = None
    """Set if the script ended before it could be paused, so that it need never run again."""
    is_whole: bool = True
    """False if it began in run format 2 or 3, which kept no saves and no earlier reports."""

    def write(self, folder: Path) -> None:
        disk.write(folder / _FILE, json.dumps(self, default=vars))


def read_account(folder: Path) -> Account:
    if not (folder / _FILE).exists():
        return Account()
    stored = json.loads((folder / _FILE).read_text())
    if "scores" not in stored:
        return _migrated(stored)
    return dataclasses.replace(
        Account(**stored),
        scores=[Scored(**each) for each in stored["scores"]],
        habits=Habits(**stored["habits"]),
        checkpoints=[Save(**each) for each in stored["checkpoints"]],
        models=[Save(**each) for each in stored["models"]],
    )


def _migrated(stored: dict[str, Any]) -> Account:
    unsent = [Scored(**each) for each in stored.get("unsent", ())]
    counters = {} if stored["step"] is None else {"step": stored["step"]}
    return Account(
        scores=unsent or [Scored(stored["epoch"], stored["latest"], counters=counters)],
        sent=0 if unsent else 1,
        habits=Habits(latest=dict(stored["latest"]), is_counting=stored["is_counting"]),
        outcome=stored.get("outcome"),
        is_whole=False,
    )
