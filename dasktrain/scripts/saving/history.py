"""The history of a script's reports and saves, as its checkpoint stores it."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.runner.saving.pairing import Scored
from dasktrain.scripts.saving.saves import Save
from dasktrain.scripts.scores.reports import Habits

_FILE = f"{OWN_FOLDER}/reading.json"


@dataclass
class History:
    scores: list[Scored] = field(default_factory=list)
    sent: int = 0
    """How many reports the master has. Those beyond a rung wait until the trial is promoted."""
    phase: int = 0
    habits: Habits = field(default_factory=Habits)
    checkpoints: list[Save] = field(default_factory=list)
    models: list[Save] = field(default_factory=list)
    model_on_disk: int | None = None
    checkpoint: str | None = None
    """The file or folder to resume from."""
    outcome: dict[str, Any] | None = None
    """The outcome, if the script finished before it could be paused, so it need not run again."""
    is_whole: bool = True
    """False for a trial begun in run format 2 or 3, which stored no saves or earlier reports."""

    @property
    def is_resumed(self) -> bool:
        return bool(self.checkpoint) or not self.is_whole

    def write(self, folder: Path) -> None:
        disk.write(folder / _FILE, json.dumps(self, default=vars))


def read_history(folder: Path) -> History:
    if not (folder / _FILE).exists():
        return History()
    stored = json.loads((folder / _FILE).read_text())
    if "scores" not in stored:
        return _migrated(stored)
    return dataclasses.replace(
        History(**stored),
        scores=[Scored(**each) for each in stored["scores"]],
        habits=Habits(**stored["habits"]),
        checkpoints=[Save(**each) for each in stored["checkpoints"]],
        models=[Save(**each) for each in stored["models"]],
    )


def dump_outcome(outcome: Outcome) -> dict[str, Any]:
    """Convert an `Outcome` to its stored dict, in which a bool `paused` replaces `reason`."""
    fields = dataclasses.asdict(outcome)
    fields["paused"] = fields.pop("reason") == "paused"
    return fields


def load_outcome(stored: dict[str, Any]) -> Outcome:
    """Rebuild an `Outcome` from its stored dict. `paused` is ignored, as the script finished."""
    return Outcome(**{name: value for name, value in stored.items() if name != "paused"})


def _migrated(stored: dict[str, Any]) -> History:
    unsent = [Scored(**each) for each in stored.get("unsent", ())]
    counters = {} if stored["step"] is None else {"step": stored["step"]}
    return History(
        scores=unsent or [Scored(stored["epoch"], stored["latest"], counters=counters)],
        sent=0 if unsent else 1,
        habits=Habits(latest=dict(stored["latest"]), is_counting=stored["is_counting"]),
        outcome=stored.get("outcome"),
        is_whole=False,
    )
