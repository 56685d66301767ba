"""`--detach`: a master in a session of its own, whose command waits only until it has started.

`resume --crashed` starts each master in the run's own Python, whose dasktrain may be another
release, so `_ENTRY` and its input must keep working.
"""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dasktrain.cli.terminal import silence, write_line
from dasktrain.errors import InputError

if TYPE_CHECKING:
    from dasktrain.master.recorder import Recorder

_STARTED = b"\0\n"
"""The master's last line to its command. No message looks like it, as `write_line` escapes NUL."""
_ENTRY = "from dasktrain.cli.main import detached_main; detached_main()"
_CGROUP = Path("/proc/self/cgroup")


def start(
    arguments: dict[str, Any],
    say: Callable[[str], object],
    python: str = sys.executable,
    **popen: Any,
) -> tuple[int, str]:
    """Start a master for the `arguments` of `launch_here`, and pass its messages to `say`.

    Returns an exit status, which is 0 once the master has detached, and its stderr up to then.
    """
    # The master's children inherit its stderr. A file keeps no terminal or ssh connection open.
    with tempfile.TemporaryFile() as errors:
        master = subprocess.Popen(
            [*_outliving_logout(), python, "-P", "-c", _ENTRY],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
            **popen,
        )
        assert master.stdin is not None and master.stdout is not None
        try:
            with contextlib.suppress(BrokenPipeError), master.stdin:
                pickle.dump(arguments, master.stdin)
            for line in master.stdout:
                if line == _STARTED:
                    status = 0
                    break
                say(line.decode(errors="replace").removesuffix("\n"))
            else:
                status = master.wait()
        except KeyboardInterrupt:
            master.send_signal(signal.SIGINT)
            master.stdout.close()
            master.wait()
            raise
        errors.seek(0)
        text = errors.read().decode(errors="replace").rstrip()
    if status < 0:
        return 1, f"{text}\nthe master was killed by signal {-status} as it started".lstrip()
    return status, text


def _outliving_logout() -> list[str]:
    """The words before a command that keep systemd from ending it when the user logs out.

    systemd ends a login session's processes if `KillUserProcesses` is set, and those of the user's
    own manager, as in a desktop's terminal, unless the user lingers.
    """
    cgroup = _CGROUP.read_text() if _CGROUP.exists() else ""
    if "/user@" not in cgroup and not (
        "/session-" in cgroup and _logind("KillUserProcesses", "show-session") == "yes"
    ):
        return []
    if _logind("Linger", "show-user", str(os.getuid())) == "no":
        raise InputError(
            "--detach: systemd would end the run at your logout; run `loginctl enable-linger` once"
        )
    has_manager = "XDG_RUNTIME_DIR" in os.environ
    return ["systemd-run", "--user", "--scope", "--quiet", "--collect"] if has_manager else []


def _logind(name: str, *about: str) -> str:
    with contextlib.suppress(FileNotFoundError):  # a container may show its host's cgroups
        command = ["loginctl", *about, "--value", f"--property={name}"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return ""


class _Log(io.FileIO):
    """The master's log, as a stream that hides secrets."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.folder.master_log, "ab")
        self._mask = recorder.mask

    def write(self, data: Any) -> int:
        super().write(self._mask.text(bytes(data).decode(errors="replace")).encode())
        return len(data)


def _let_go(recorder: Recorder) -> None:
    """Let the command return. From now on, errors and tracebacks go to the master's log."""
    run = shlex.quote(str(recorder.folder.root))
    recorder.say(f"Running in the background, as process {os.getpid()}")
    write_line(f"  to watch: dasktrain status {run} --watch\n  to stop:  dasktrain stop {run}")
    log = io.TextIOWrapper(_Log(recorder), "utf-8", "backslashreplace", line_buffering=True)
    faulthandler.enable(log)
    silence(sys.stderr)
    sys.stderr = log
    with contextlib.suppress(BrokenPipeError):  # the terminal was closed during the checks
        os.write(sys.stdout.fileno(), _STARTED)
    silence(sys.stdout)


def launch_here(
    pipeline: str | None = None, overrides: list[str] | None = None, **flags: Any
) -> None:
    """Run a master in this process, for the flags of `run`, `master` or `resume`."""
    from dasktrain.cli.progress import Progress
    from dasktrain.launch.launch import launch
    from dasktrain.launch.loading import load
    from dasktrain.launch.request import Request

    source = None if pipeline is None else load(pipeline, overrides or [])
    launch(Request.from_flags(source, **flags), Progress())


def serve() -> None:
    """Be the master that `start` has started."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    launch_here(detach=_let_go, **pickle.load(sys.stdin.buffer))
