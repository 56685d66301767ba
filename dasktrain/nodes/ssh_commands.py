"""The command lines by which dasktrain runs itself on another host."""

from __future__ import annotations

import math
import re
import shlex
import sysconfig

_CONNECT_SECONDS = 15
_WORKER_WITH_FLAGS = re.compile(r"(dasktrain\S*)\s+worker(\s.*|$)", re.DOTALL)


def ssh_command(timeout: float) -> list[str]:
    """ssh with the options for a login that asks nothing, and ends after `timeout` of silence."""
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": _CONNECT_SECONDS,
        "ServerAliveInterval": math.ceil(timeout / 3),
        "ServerAliveCountMax": 3,
        # The next options override ssh_config settings that are meant for interactive logins.
        "RemoteCommand": "none",
        "ClearAllForwardings": "no",
        "LogLevel": "INFO",
        "ExitOnForwardFailure": "no",  # a tunnel of the user's own may be taken
        "IgnoreUnknown": "*",  # OpenSSH before 8.7 lacks the next three
        "StdinNull": "no",
        "SessionType": "default",
        "ForkAfterAuthentication": "no",
        "ControlMaster": "no",  # use a shared connection, but never create one
    }
    return ["ssh", *(f"-o{name}={value}" for name, value in options.items()), "-T"]


def dasktrain_command(remote_command: str | None) -> str:
    """The shell command for dasktrain on a host. `remote_command` is left unquoted."""
    if remote_command is None:
        # A command over ssh gets no virtual environment, but hosts often share the master's.
        script = f'PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH" exec dasktrain "$@"'
        return f"sh -c {shlex.quote(script)} sh"
    return _WORKER_WITH_FLAGS.sub(r"\1", remote_command)


def worker_command(remote_command: str | None) -> str:
    if remote_command and _WORKER_WITH_FLAGS.search(remote_command):
        return remote_command
    return f"{dasktrain_command(remote_command)} worker"
