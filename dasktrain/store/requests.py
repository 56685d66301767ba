"""The requests that `dasktrain stop` and `dasktrain set` send to a live master.

Requests are files in the run folder, so they reach a master that opens no port, and whoever may
change the folder may make one.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from dasktrain import disk
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import Holder


@dataclass(frozen=True)
class Request:
    action: Literal["stop", "stop_trial", "set"]
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answer:
    text: str = ""
    is_refusal: bool = False
    seconds: float = 0
    """How long the run's trials may take to save, in the answer to `stop`."""


class RequestFile:
    """The file of one request, and the file for its answer."""

    def __init__(self, path: Path) -> None:
        self._request, self._answer = path, path.with_suffix(".answer")

    @classmethod
    def send(cls, folder: RunFolder, master: Holder, request: Request) -> RequestFile:
        """Write a request addressed to `master`, so that a stale one cannot stop a later master."""
        path = folder.requests / f"{secrets.token_hex(8)}.request"
        disk.write(path, json.dumps({"master": [master.host, master.pid], **asdict(request)}))
        return cls(path)

    def answer(self) -> Answer | None:
        with contextlib.suppress(FileNotFoundError):
            return Answer(**json.loads(self._answer.read_text()))
        return None

    def reply(self, answer: Answer) -> None:
        disk.write(self._answer, json.dumps(asdict(answer)))

    def discard(self) -> None:
        for path in (self._request, self._answer):
            path.unlink(missing_ok=True)


def mark_stopped(folder: RunFolder) -> None:
    """Record that the run is meant to stop, so that it has not crashed, however its master ends.

    The mark is a file, since a master that hangs or is dead cannot write to its journal.
    """
    folder.stop_mark.touch()
    disk.sync(folder.root)


def take_requests(
    folder: RunFolder, say: Callable[[str], None], *, only_stop: bool
) -> Iterator[tuple[Request, RequestFile]]:
    """Yield the requests addressed to this master, and delete them along with any stale ones."""
    for path in sorted(folder.requests.glob("*.request")):
        try:
            # A power cut may have emptied a request, which was then for an earlier master.
            fields = json.loads(path.read_text().strip("\0") or "{}")
            if only_stop and fields.get("action") != "stop":
                continue
            path.unlink()
        except FileNotFoundError:  # the sender has withdrawn the request
            continue
        except (OSError, ValueError) as error:  # such as another user's file; the run continues
            say(f"the request {path} cannot be taken: {error}")
            continue
        if fields.get("master") == [socket.gethostname(), os.getpid()]:
            yield Request(fields["action"], tuple(fields["arguments"])), RequestFile(path)
