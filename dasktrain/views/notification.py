"""The process that runs the `notify` command once, and prints the outcome for the master's log.

As a process of its own, it ends a command that hangs even after the master has exited.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from datetime import datetime

from dasktrain.protocol.masking import Mask, MaskedStream

_TIMEOUT_SECONDS = 60.0
_LOGGED_BYTES = 2000


def deliver(
    words: Sequence[str], folder: str, secrets: Sequence[str], notification: Mapping[str, str]
) -> str:
    """Run the command with `notification` on its input, and describe how that went."""
    kind = notification["event"]
    try:
        process = subprocess.Popen(
            words,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    except OSError as error:
        return f"{kind} was not sent: {error}"
    mask = Mask({name: os.environ[name] for name in secrets if os.environ.get(name)}, os.environ)
    tail = bytearray()

    def talk() -> None:
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(f"{json.dumps(notification)}\n".encode())
        stream = MaskedStream(mask)
        while part := os.read(process.stdout.fileno(), 1 << 16):
            tail[:] = (tail + stream.feed(part))[-_LOGGED_BYTES:]
        tail.extend(stream.flush())

    talking = threading.Thread(target=talk, daemon=True)
    talking.start()
    try:
        if process.wait(_TIMEOUT_SECONDS) == 0:
            return f"{kind} was sent"
        problem = f"ended with status {process.returncode}"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        problem = f"was killed after {_TIMEOUT_SECONDS:g} s"
    talking.join(1)  # a child of the command may hold the pipe open
    output = tail.decode(errors="replace").strip()
    return f"the command for {kind} {problem}" + (f": {output!r}" if output else "")


if __name__ == "__main__":
    outcome = deliver(**json.load(sys.stdin))
    stamp = datetime.now().astimezone().isoformat(timespec="seconds")
    os.write(1, f"{stamp} notify: {outcome}\n".encode(errors="backslashreplace"))
