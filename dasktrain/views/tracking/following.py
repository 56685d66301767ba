"""The process that sends a live run to MLflow. The master starts it with the run folder and URI.

Each line that the process prints is shown to the user. A line on its stdin means that the run has
ended, and EOF that the master is gone. The exit status is 0 only if everything has been sent.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from pathlib import Path

from dasktrain.store.layout import RunFolder
from dasktrain.views.tracking.sender import NotSent, Sender

_LEAST_WAIT_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 30.0
_WAIT_PER_CPU_SECOND = 5
"""The seconds to wait for each second of CPU time used, which leaves the CPU to the trials."""


def _watch_master(has_ended: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 1):
        has_ended.set()
    os._exit(1)


def follow(sender: Sender, uri: str, has_ended: threading.Event) -> int:
    retry_seconds = 0.0
    while True:
        is_last, began = has_ended.is_set(), time.process_time()
        try:
            sender.finish() if is_last else sender.send()
        except NotSent as error:
            if not retry_seconds:
                print(f"MLflow at {uri} cannot be updated, and the run is unharmed: {error}")
            retry_seconds = min(2 * retry_seconds or _LEAST_WAIT_SECONDS, _LONGEST_RETRY_SECONDS)
        else:
            if retry_seconds:
                print(f"MLflow at {uri} has caught up")
            retry_seconds = 0.0
        if is_last:
            return 1 if retry_seconds else 0
        rest = _WAIT_PER_CPU_SECOND * (time.process_time() - began)
        has_ended.wait(max(_LEAST_WAIT_SECONDS, retry_seconds, rest))


def main(folder: str, uri: str) -> int:
    has_ended = threading.Event()
    threading.Thread(target=_watch_master, args=(has_ended,), daemon=True).start()
    return follow(Sender(RunFolder(Path(folder)), uri), uri, has_ended)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
