"""The channel on which a trial sends its reports, progress and checkpoints to the worker."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable
from typing import Any, Protocol

from dasktrain import stop_signal
from dasktrain.protocol.attempt_types import Progress, Report
from dasktrain.protocol.runner_messages import AtRung, Commit, Listening, encode, receive
from dasktrain.protocol.slot_messages import Decision


class Channel(Protocol):
    """A trial's way to send messages. Every implementation forwards to the one `WorkerChannel`."""

    def report(self, report: Report, awaits_decision: bool) -> bool:
        """Send a report, and return whether the trial has been pruned."""

    def ask_at_rung(self) -> Decision:
        """Ask what follows the last report. Only called under `Assignment.asks_at_rungs`."""

    def commit(self, commit: Commit) -> bool | None:
        """Have the master store the trial's folder as a checkpoint. Returns whether to stop."""

    def progress(self, progress: Progress) -> None: ...

    def listen(self, *, saves: bool = True) -> None:
        """Make SIGTERM a request to stop. Until this call, SIGTERM kills the trial.

        `saves` says whether the trial is known to take a checkpoint then.
        """

    def is_asked_to_stop(self) -> bool: ...


class WorkerChannel:
    """The runner's sockets to its worker.

    Answers to commits come on a socket of their own, because another thread may wait for them.
    """

    def __init__(self, channel: socket.socket, answers: socket.socket) -> None:
        self._socket = channel
        self._incoming, self._answers = channel.makefile("rb"), answers.makefile("rb")
        self._lock = threading.Lock()
        self._saves: bool | None = None
        self.before_commit: Callable[[], None] = lambda: None

    def send(self, message: object) -> None:
        with self._lock:
            self._socket.sendall(encode(message))

    def receive(self) -> Any:
        return receive(self._incoming)

    def report(self, report: Report, awaits_decision: bool) -> bool:
        self.send(report)
        return awaits_decision and self.receive()

    def ask_at_rung(self) -> Decision:
        self.send(AtRung())
        decision: Decision = self.receive()
        return decision

    def commit(self, commit: Commit) -> bool:
        self.before_commit()
        self.send(commit)
        return bool(receive(self._answers))

    def progress(self, progress: Progress) -> None:
        self.send(progress)

    def listen(self, *, saves: bool = True) -> None:
        if stop_signal.listen() or self._saves is (not saves):
            self._saves = saves
            self.send(Listening(os.getpid(), saves))

    def is_asked_to_stop(self) -> bool:
        return stop_signal.has_come()
