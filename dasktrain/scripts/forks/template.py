"""The runner's side of `hooks/template.py`: starting a template, and following one of its forks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from dasktrain.runner import forking, linux
from dasktrain.scripts.forks.imports import Preloading
from dasktrain.scripts.hooks.channel import with_socket_path
from dasktrain.scripts.hooks.template import SOCKET, VARIABLE, VERDICT


@dataclass(frozen=True)
class Template:
    pid: int
    workspace: Path
    words: list[str]
    variables: Mapping[str, str]
    printed: bytes
    """What the imports printed, which each fork prints again."""

    @property
    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return bool(psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE)
        return False


def start_template(
    plan: Preloading,
    folder: Path,
    variables: Mapping[str, str],
    workspace: Path,
    *,
    watches_open: bool,
) -> Template | None:
    """Start a template with as many of the imports as allow a fork, or `None` if that is no use."""
    if not plan.is_useful:
        return None
    (workspace / SOCKET).unlink(missing_ok=True)
    order = {
        "imports": plan.imports,
        "watches_open": watches_open,
        "workspace": str(workspace),
        "folder": str(folder),
        "script_folder": os.path.realpath(folder / plan.script_folder),
    }
    process = subprocess.Popen(
        [sys.executable, *plan.words[1:]],
        cwd=folder,
        env={**variables, VARIABLE: json.dumps(order)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=linux.adopt_orphans,
    )
    printed, verdict = b"", b""
    assert process.stdout is not None
    with process.stdout as lines:
        while not verdict and (line := lines.readline()):
            text, _, verdict = line.partition(VERDICT)
            printed += text
    last_words = b"".join(printed.splitlines()[-1:]).decode(errors="replace")
    count, obstacle = json.loads(verdict) if verdict else (0, f"ahead failed ({last_words})")
    if obstacle is None:
        process.returncode = 0  # or `subprocess` would warn of it, and wait for it
        linux.spare(process.pid)
        return Template(process.pid, workspace, plan.words, variables, printed)
    process.kill()
    process.wait()
    linux.kill_children()
    module = plan.imports[count].module
    forking.log(f"importing {module} {obstacle}, so that is repeated for each trial")
    shorter = dataclasses.replace(plan, imports=plan.imports[:count])
    return start_template(shorter, folder, variables, workspace, watches_open=watches_open)


class Fork:
    """A script that runs as a template's fork. The template adopts and reaps all its processes."""

    def __init__(
        self,
        template: Template,
        words: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        output: Path,
    ) -> None:
        request = {
            "arguments": list(words[len(template.words) :]),
            "folder": str(folder),
            "variables": dict(variables.items() - template.variables.items()),
            "output": str(output),
            "printed": os.fsdecode(template.printed),
        }
        self.parent = psutil.Process(template.pid)
        self._socket = socket.socket(socket.AF_UNIX)
        with_socket_path(str(template.workspace), self._socket.connect, SOCKET)
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        self.descriptors = [self._socket.fileno()]
        self._received, self._is_over = b"", False

    def exit_code(self) -> int | None:
        """The script's exit code, if it has ended. It counts as killed if the template was."""
        pid, ends = self._news()
        return ends.get(pid, -signal.SIGKILL.value if self._is_over else None)

    def ended_orphans(self) -> list[tuple[int, int]]:
        pid, ends = self._news()
        return [each for each in ends.items() if each[0] != pid]

    def descendants(self) -> list[psutil.Process]:
        while self._receive(socket.MSG_DONTWAIT):
            pass
        while not self._is_over:
            with contextlib.suppress(psutil.NoSuchProcess):
                if found := self.parent.children(recursive=True):
                    return list(found)
            self._receive(0)  # the template is about to tell of the fork, or of the last exit
        return []

    def close(self) -> None:
        self._socket.close()

    def _news(self) -> tuple[int, dict[int, int]]:
        """The script's process id, and the exit code of each process that has ended."""
        while self._receive(socket.MSG_DONTWAIT):
            pass
        pid, *ends = self._received.split(b"\n")[:-1] or [b"0"]
        statuses = (map(int, line.split()) for line in ends)
        return int(pid), {each: os.waitstatus_to_exitcode(status) for each, status in statuses}

    def _receive(self, flags: int) -> bool:
        if self._is_over:  # the socket may be closed
            return False
        try:
            data = self._socket.recv(1 << 16, flags)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        self._received += data
        self._is_over = not data
        return bool(data)
