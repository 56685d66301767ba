"""Where a master's nodes come from, as its flags say."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dasktrain.errors import InputError
from dasktrain.spec.checks.credentials import refuse_credential_in
from dasktrain.spec.schema.node_traits import parse_labels


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that choose a master's nodes. They are stored for `resume`, so hold no secret."""

    mode: Literal["run", "master"] = "run"
    cpus: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None
    listen: str | None = None
    dashboard: int | None = None
    scheduler: str | None = None
    """An external Dask scheduler: its address, or the absolute path of its scheduler file."""
    hosts: tuple[str, ...] | None = None
    """Each host as it was written, with its labels: see `split_host`."""
    hosts_left: tuple[str, ...] | None = None
    """The names of the `hosts` whose workers were told to leave, and are not started again."""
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
        _refuse_passwords("--hosts", self.hosts or ())
        if self.scheduler and (flags := self.flags_for_an_own_cluster):
            raise InputError(
                f"{flags[0]} does not go with --scheduler or a client: the cluster's workers are "
                "the only nodes, and offer what they were started with"
            )
        if self.labels and not self.runs_trials:
            raise InputError(
                "--label describes this machine, where a master runs no trials without --cpus or "
                "--gpu-ids; label other nodes as in `worker --label a100`, `--hosts gpu1=a100` or "
                "`dask worker --resources a100=1`"
            )
        if self.remote_command is not None and not (self.hosts and self.remote_command.strip()):
            raise InputError("--remote-command is the command that runs dasktrain on --hosts")


def _refuse_passwords(flag: str, hosts: Sequence[str]) -> None:
    refuse_credential_in(flag, [f"ssh://{host.removeprefix('ssh://')}" for host in hosts])


def split_host(host: str, flag: str = "--hosts") -> tuple[str, tuple[str, ...]]:
    """The name and labels of a host that is written as `gpu1` or `gpu1=a100+ssd`."""
    name, has_labels, labels = host.partition("=")
    return name, parse_labels(labels.split("+") if has_labels else (), flag)


def parse_hosts(text: str, flag: str = "--hosts") -> tuple[str, ...]:
    hosts = tuple(part.strip() for part in text.split(","))
    _refuse_passwords(flag, hosts)
    names = [split_host(host, flag)[0] for host in hosts]
    for position, name in enumerate(names):
        is_name = re.fullmatch(r"[^\s+-]\S*", name) and name.isprintable()
        if not is_name or name in names[:position]:
            problem = "is listed twice" if is_name else "is not a host"
            raise InputError(f'{flag}: {name!r} {problem}; list each host once, as in "a,me@b"')
    return hosts


def take_hosts(assignments: Sequence[str]) -> tuple[tuple[str, ...] | None, list[str]]:
    """Split the arguments of `dasktrain set` into its hosts, if it has any, and the other keys."""
    hosts, others = None, []
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if key != "hosts":
            others.append(assignment)
        elif hosts:
            raise InputError("hosts is given twice; list all hosts at once, as in hosts=a,b")
        elif listed := re.sub(r"^\[(.*)\]$", r"\1", text):  # other keys take YAML lists
            hosts = parse_hosts(listed, "hosts")
        else:
            raise InputError("hosts: list at least one; `dasktrain stop` frees all of them")
    return hosts, others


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
