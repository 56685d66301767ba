"""What a master is given when it starts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from dasktrain.core.state.run_state import RunState
from dasktrain.master.recorder import Recorder
from dasktrain.nodes.options import Options
from dasktrain.protocol.join_file import JoinFile
from dasktrain.protocol.node_messages import Offer
from dasktrain.protocol.variables import Variables
from dasktrain.store.layout import RunFolder
from dasktrain.worker.runners import Runners
from dasktrain.worker.scratch import Scratch


class Observer(Protocol):
    """The interface of whatever displays a run to the user."""

    def say(self, text: str) -> None:
        """Show a message to the user."""

    def show(self, folder: RunFolder, run: RunState) -> None:
        """Refresh the display, a few times a second. `run` must not be kept past the call."""

    def close(self, folder: RunFolder, run: RunState) -> None:
        """End the display, whether the run has finished, failed or been stopped."""


@dataclass(frozen=True, kw_only=True)
class MasterConfig:
    """The settings and resources that `launch` sets up for the master."""

    options: Options
    offer: Offer | None
    """The master's own node, if it runs trials."""
    variables: Variables
    join: JoinFile
    security: bytes | None
    """The pickled TLS settings of the client that the user has given, if any."""
    scratch: Scratch
    runners: Runners
    observer: Observer
    detach: Callable[[Recorder], None] | None
    """Under `--detach`: leaves the terminal, once the master has started."""
