"""What a master is given when it starts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol

from dasktrain.core.run_state import RunState
from dasktrain.protocol import wire
from dasktrain.protocol.join_file import JoinFile
from dasktrain.store.layout import RunFolder
from dasktrain.worker.runners import Runners
from dasktrain.worker.scratch import Scratch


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


class Observer(Protocol):
    """Whoever shows a run to the user."""

    def say(self, text: str) -> None:
        """Something happened that the user should read."""

    def show(self, folder: RunFolder, run: RunState) -> None:
        """Called a few times a second. The state must not be kept past the call."""

    def close(self, folder: RunFolder, run: RunState) -> None:
        """The master has ended, whether it finished, failed or was stopped."""


@dataclass(frozen=True, kw_only=True)
class MasterConfig:
    """What launching has set up for the master."""

    options: Options
    offer: wire.Offer | None
    """The master's own node, if it runs trials."""
    join: JoinFile
    may_reuse: bool
    """False if the pipeline imports code of the user's that no fingerprint covers."""
    scratch: Scratch
    runners: Runners
    observer: Observer
