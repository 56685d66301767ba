"""What a master is given when it starts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from dasktrain.core.state.run_state import RunState
from dasktrain.nodes.options import Options
from dasktrain.protocol import wire
from dasktrain.protocol.join_file import JoinFile
from dasktrain.protocol.variables import Variables
from dasktrain.store.layout import RunFolder
from dasktrain.worker.runners import Runners
from dasktrain.worker.scratch import Scratch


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
    variables: Variables
    join: JoinFile
    security: bytes | None
    """The pickled TLS settings of the client that the user has given, if any."""
    scratch: Scratch
    runners: Runners
    observer: Observer
