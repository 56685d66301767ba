"""Where a master's nodes come from, as its flags say."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Literal

from dasktrain.errors import InputError
from dasktrain.spec.checks.credentials import refuse_credential_in


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that choose a master's nodes. They are stored for `resume`, so hold no secret."""

    mode: Literal["run", "master"] = "run"
    cpus: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    listen: str | None = None
    dashboard: int | None = None
    scheduler: str | None = None
    """An external Dask scheduler: its address, or the absolute path of its scheduler file."""
    hosts: tuple[str, ...] | None = None
    remote_command: str | None = None

    @property
    def runs_trials(self) -> bool:
        return self.mode == "run" or self.cpus is not None or self.gpu_ids is not None

    @property
    def submits_jobs(self) -> bool:
        """Whether the master submits jobs to the pipeline's `queues`."""
        return self.mode == "master" and not (self.scheduler or self.hosts)

    @property
    def flags_for_an_own_cluster(self) -> list[str]:
        """The given flags that do not apply to an external cluster."""
        names = ("cpus", "gpu_ids", "listen", "dashboard", "hosts", "remote_command")
        return [f"--{name.replace('_', '-')}" for name in names if getattr(self, name) is not None]

    def refuse_contradictions(self) -> None:
        refuse_credential_in("--remote-command", self.remote_command)
        refuse_credential_in("--scheduler", self.scheduler)
        refuse_credential_in(
            "--hosts", [f"ssh://{h.removeprefix('ssh://')}" for h in self.hosts or ()]
        )
        if self.scheduler and (flags := self.flags_for_an_own_cluster):
            raise InputError(
                f"{flags[0]} does not go with --scheduler or a client: the cluster's workers are "
                "the only nodes, and offer what they were started with"
            )
        if self.remote_command is not None and not (self.hosts and self.remote_command.strip()):
            raise InputError("--remote-command is the command that runs dasktrain on --hosts")


def parse_hosts(text: str) -> tuple[str, ...]:
    hosts = tuple(part.strip() for part in text.split(","))
    if not all(re.fullmatch(r"[^\s-]\S*", host) for host in hosts) or len(set(hosts)) < len(hosts):
        raise InputError(f'--hosts {text}: list each host once, as in "gpu1,me@gpu2"')
    return hosts


def parse_scheduler(text: str) -> str:
    """The value of `--scheduler`: an address unchanged, or a file as an absolute path."""
    if text.startswith("inproc://"):
        raise InputError(
            f"the scheduler {text} is reached only from inside its own process, and the master "
            'has another; give the cluster protocol="tcp://"'
        )
    if not text.strip():
        raise InputError("--scheduler needs an address, as in tcp://head:8786, or a scheduler file")
    is_address = "://" in text or re.fullmatch(r"[^/]*:\d+", text)
    return text if is_address else os.path.abspath(os.path.expanduser(text))
