"""What a master is asked to do, whether from the command line or from Python."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from dasktrain.core.run_state import RunState
from dasktrain.spec.source import Source
from dasktrain.store.layout import RunFolder


@dataclass(frozen=True, kw_only=True)
class Written:
    """A pipeline as its user wrote it, and what belongs to it."""

    source: Source
    project: Path
    default_name: str
    objects: Mapping[str, bytes] = field(default_factory=dict)
    script: Path | None = None
    """The script that built the pipeline. What it defines travels in `objects`."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How the master runs. The run remembers them for `resume`."""

    mode: Literal["run", "master"] = "run"
    cpus: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    listen: str | None = None
    dashboard: int | None = None

    @property
    def runs_trials(self) -> bool:
        return self.mode == "run" or self.cpus is not None or self.gpu_ids is not None


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user allows, or asks, to be done to the results that a run already has."""

    update: bool = False
    keep_results: bool = False
    redo: str | None = None
    retry_failed: bool = False


@dataclass(frozen=True, kw_only=True)
class Request:
    written: Written | None
    """`None` resumes the run in `out`."""
    out: Path | None = None
    project: Path | None = None
    """For resuming: where the project has moved to."""
    options: Options = field(default_factory=Options)
    choices: Choices = field(default_factory=Choices)
    smoke: bool = False


class Observer(Protocol):
    """Whoever shows a run to the user."""

    def say(self, text: str) -> None:
        """Something happened that the user should read."""

    def show(self, folder: RunFolder, run: RunState) -> None:
        """Called a few times a second. The state must not be kept past the call."""

    def close(self, folder: RunFolder, run: RunState) -> None:
        """The master has ended, well or not."""
