"""Nodes from `--hosts`: one worker on each host, which lives as long as its ssh connection."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import math
import os
import re
import secrets
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace

from dasktrain.core.slots import ResourceRequest
from dasktrain.core.state.events import HostsChanged
from dasktrain.errors import RunFailed
from dasktrain.nodes.membership import JoinedNode, Membership
from dasktrain.nodes.options import Options, split_host
from dasktrain.nodes.provider import Need, Provider, RunAccess
from dasktrain.nodes.ssh_commands import ssh_command, worker_command
from dasktrain.protocol.join_file import JoinFile, split_address
from dasktrain.protocol.node_messages import LEAVING, Offer

_REMOTE_PORTS = range(20_000, 32_000)
"""The ports for a tunnel's remote end, below the ephemeral range. A taken port causes a retry."""
_JOIN_SECONDS = 300
"""The master stops waiting for a host that has neither joined nor failed in this time."""
_EXIT_SECONDS = 5
_MAX_RETRY_SECONDS = 60
_TICK_SECONDS = 0.1
_FAILED_TUNNELS = 3
_DRAINED = "it was drained, and is free now"
_TOLD_TO_LEAVE = "its worker was told to leave; name it in `dasktrain set RUN hosts=...` to use it"
_LEAVING = re.compile(rf"[\d:]+ {LEAVING} SIG[A-Z]+")
_NO_TUNNEL = "port forwarding failed for listen port"
_REFUSED_LOGIN = re.compile(r"Permission denied \(|Host key verification|authentication failures")
_SSH_FAILED, _INPUT_REFUSED, _CANNOT_EXECUTE, _NOT_FOUND, _TERMINATED = 255, 2, 126, 127, 143


@dataclass
class _Host:
    name: str
    labels: tuple[str, ...] = ()
    dismissal: str | None = None
    """Why the host is to have no worker, until `dasktrain set` names it again."""
    connection: _Connection | None = None
    problem: str | None = None
    """Why the host's last connection brought no node."""
    has_joined: bool = False
    is_connected: bool = False
    is_given_up: bool = False
    failed_tunnels: int = 0
    delay: float = 1.0
    retry_at: float = 0.0


class SshProvider(Provider):
    def __init__(
        self, nodes: Membership, own: Offer | None, run: RunAccess, options: Options, join: JoinFile
    ) -> None:
        """`join` has the master's local address, to which each host's tunnel leads."""
        super().__init__(nodes, own)
        self._master, self._command = run, worker_command(options.remote_command)
        self._listed = list(options.hosts or ())
        self._hosts = {name: _Host(name, labels) for name, labels in map(split_host, self._listed)}
        self._join, self._is_wanted = join, asyncio.Event()
        for host in self._hosts.values():
            if host.name in (options.hosts_left or ()):
                host.dismissal = _TOLD_TO_LEAVE
                nodes.note_unusable(host.name, host.name, _TOLD_TO_LEAVE)
            else:
                nodes.expect(host.name, math.inf)

    async def run(self) -> None:
        await self._is_wanted.wait()
        for host in self._hosts_in_use():
            self._nodes.expect(host.name, _JOIN_SECONDS)
        async with asyncio.TaskGroup() as tasks:
            while not self._is_over:
                for host in self._hosts.values():
                    is_due = not host.is_given_up and time.monotonic() >= host.retry_at
                    if host.dismissal:
                        self._drain(host)
                    elif is_due and not host.connection:
                        host.connection = _Connection(host, self._nodes, self._master, self._let_go)
                        tasks.create_task(self._connect(host, host.connection))
                await asyncio.sleep(_TICK_SECONDS)

    @property
    def _is_over(self) -> bool:
        return self._master.failure.done() or self._master.run.status != "running"

    def _hosts_in_use(self) -> list[_Host]:
        return [host for host in self._hosts.values() if not host.dismissal]

    def _nodes_on(self, host: _Host) -> list[JoinedNode]:
        return [node for node in self._nodes if node.offer.ssh_host == host.name]

    # What steps may wait for

    def want(self, need: Need) -> str | None:
        self.want_any()
        shortage = super().want(need)
        if shortage and need.slots and not self.may_get_a_node(need.request):
            nodes = f" on each of {need.request.nodes} nodes" if need.request.nodes > 1 else ""
            lines = [f"the hosts cannot do this step, whose trials need {need.request}{nodes}:"]
            for node in self._nodes:
                why = node.unfit.get(need.step, f"it offers {need.request.describe(node.offer)}")
                lines.append(f"  {node.offer.host}: {why}")
            raise RunFailed("\n".join([*lines, *self._problems()]))
        return shortage

    def may_get_a_node(self, request: ResourceRequest) -> bool:
        remote = sum(node.offer != self._own for node in self._nodes)
        own = self._own if all(node.offer != self._own for node in self._nodes) else None
        hosts = self._hosts.values()
        return (
            self._nodes.are_joining
            or self._has_a_host_away
            or any(h.has_joined and not (h.is_connected or h.is_given_up) for h in hosts)
            or sum(host.is_connected for host in hosts) > remote  # a node was just lost
            or bool(own and request.slots_on(own))
        )

    @property
    def _has_a_host_away(self) -> bool:
        """Whether a working host was dismissed, as for maintenance. The run then waits for it."""
        hosts = self._hosts.values()
        return any(h.dismissal == _TOLD_TO_LEAVE or (h.dismissal and h.has_joined) for h in hosts)

    def _problems(self) -> list[str]:
        late, hosts = f"it has not joined in {_JOIN_SECONDS} s", self._hosts_in_use()
        return [f"  {h.name}: {h.problem or late}" for h in hosts if not h.is_connected]

    def want_any(self) -> None:
        self._is_wanted.set()
        # Keep waiting for a host that has joined before, since it may be rebooting.
        hosts = self._hosts_in_use()
        hopeless = all(h.is_given_up or (h.problem and not h.has_joined) for h in hosts)
        if hopeless and not (self._own or any(self._nodes) or self._has_a_host_away):
            raise RunFailed("\n".join(["none of the hosts gives a worker:", *self._problems()]))

    # Adding and draining hosts

    def set_hosts(self, hosts: Sequence[str]) -> list[str]:
        self._listed, listed, notes = list(hosts), dict(map(split_host, hosts)), []
        for name, labels in listed.items():
            is_new, host = name not in self._hosts, self._hosts.setdefault(name, _Host(name))
            nodes = self._nodes_on(host)
            if nodes and host.dismissal:
                notes.append(f"{name} stays")
            elif not nodes and (is_new or host.dismissal or host.problem):
                notes.append(f"connecting to {name}")
                host.problem, host.is_given_up, host.retry_at = None, False, 0.0
                self._nodes.forget(name)
                self._nodes.expect(name, _JOIN_SECONDS)
            if host.connection and not nodes and labels != host.labels:
                host.connection.is_unwanted = True  # its worker would join with the old labels
            for node in nodes:
                own = (label for label in node.offer.labels if label not in host.labels + labels)
                node.offer = replace(node.offer, labels=(*own, *labels))
                node.is_draining = node.is_vacating = False
            host.labels, host.dismissal = labels, None
        for host in (each for each in self._hosts.values() if each.name not in listed):
            if self._nodes_on(host):
                notes.append(f"draining {host.name}; `dasktrain status` says when it is free")
            elif host.dismissal != _DRAINED:
                notes.append(f"{host.name} is free")
                self._nodes.forget(host.name)
            host.dismissal = _DRAINED
            self._drain(host)
        return notes

    def _let_go(self, host: _Host) -> None:
        """Start no worker again on a host whose worker was told to leave, even after a resume."""
        if not host.dismissal and not self._is_over:
            host.dismissal = _TOLD_TO_LEAVE
            left = [h.name for h in self._hosts.values() if h.dismissal == _TOLD_TO_LEAVE]
            self._master.record(HostsChanged(hosts=self._listed, left=left))

    def _drain(self, host: _Host) -> None:
        nodes = self._nodes_on(host)
        for node in nodes:
            node.is_draining = node.is_vacating = True
            if not node.slots:
                node.dismiss("this host was drained")
        if host.connection and not nodes:
            host.connection.is_unwanted = True

    # Connecting

    async def _connect(self, host: _Host, connection: _Connection) -> None:
        """Run one worker on the host, and decide when to start the next."""
        began = time.monotonic()
        await connection.serve(self._command, self._join)
        host.connection = None
        if self._is_over:
            return
        if host.dismissal:
            if connection.has_joined or host.dismissal == _TOLD_TO_LEAVE:
                self._nodes.note_unusable(host.name, host.name, host.dismissal)
            return
        if connection.has_joined:
            self._nodes.expect(host.name, _JOIN_SECONDS)
            self._master.say(f"{host.name}: connecting again, after: {connection.last_output}")
        elif not connection.is_unwanted:
            self._note_failure(host, connection)
        lasted = time.monotonic() - began if connection.has_joined else 0
        host.delay = 1.0 if lasted > host.delay else min(2 * host.delay, _MAX_RETRY_SECONDS)
        host.retry_at = time.monotonic() + host.delay / 2

    def _note_failure(self, host: _Host, connection: _Connection) -> None:
        problem = connection.last_output
        if connection.lacks_tunnel:
            host.failed_tunnels += 1
            if host.failed_tunnels < _FAILED_TUNNELS:
                return
            problem = "its sshd refuses the tunnel; it needs AllowTcpForwarding yes, or remote"
        elif connection.status == _SSH_FAILED and _REFUSED_LOGIN.search(problem):
            # Repeated failed logins get banned. A host that has joined before may be rebooting.
            host.is_given_up = not host.has_joined
            problem += f" (`ssh {host.name}` must log in without asking)"
        elif connection.status in (_CANNOT_EXECUTE, _NOT_FOUND):
            host.is_given_up = not host.has_joined
            problem += " (install dasktrain there, or say where it is with --remote-command)"
        elif connection.status == _INPUT_REFUSED:
            host.is_given_up = True
        host.problem = problem
        self._nodes.note_unusable(host.name, host.name, problem)


@dataclass
class _Connection:
    """One ssh process, with its tunnel and its worker."""

    _host: _Host
    _nodes: Membership
    _master: RunAccess
    _on_leaving: Callable[[_Host], None]
    is_unwanted: bool = False
    has_joined: bool = False
    lacks_tunnel: bool = False
    status: int | None = None
    _output: deque[str] = field(default_factory=lambda: deque(maxlen=3))

    @property
    def last_output(self) -> str:
        return " ".join(self._output) or f"ssh ended with status {self.status}"

    async def serve(self, command: str, join: JoinFile) -> None:
        """Run ssh and the worker, until the connection ends, loses its tunnel or is unwanted."""
        port, (local_host, local_port) = secrets.choice(_REMOTE_PORTS), split_address(join.address)
        tunnel = f"127.0.0.1:{port}:[{local_host}]:{local_port}"
        process = await asyncio.create_subprocess_exec(
            *ssh_command(self._nodes.timeout),
            *("-R", tunnel, "--", self._host.name),
            f"{command} - --address 127.0.0.1:{port}",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that Ctrl-C leaves the tunnel up while trials save
        )
        assert process.stdin and process.stdout
        host = {"ssh_host": self._host.name, "labels": self._host.labels}
        process.stdin.write(f"{json.dumps(asdict(join) | host)}\n".encode())
        reading = asyncio.create_task(self._read(process.stdout, port))
        try:
            # Wait for the exit and not for EOF, since a ProxyCommand may keep the pipe open.
            while process.returncode is None and not (self.lacks_tunnel or self.is_unwanted):
                await asyncio.sleep(_TICK_SECONDS)
            await asyncio.wait([reading], timeout=1)
            self.status = process.returncode
            if self.status == _TERMINATED and not self.has_joined:  # too early to announce it
                self._on_leaving(self._host)
        finally:
            reading.cancel()
            self._host.is_connected = False
            await self._close(process, tunnel)

    async def _read(self, output: asyncio.StreamReader, port: int) -> None:
        rest = b""
        while data := await output.read(1 << 16):
            *lines, rest = (rest[-4096:] + data).split(b"\n")
            for line in filter(None, (each.decode(errors="replace").strip() for each in lines)):
                self._master.log(f"{self._host.name}: {line}")
                self.lacks_tunnel |= f"{_NO_TUNNEL} {port}" in line
                if f"joined tls://127.0.0.1:{port} " in line:
                    self._note_joining()
                elif _LEAVING.fullmatch(line):
                    self._on_leaving(self._host)
                elif not line.startswith("Warning: Permanently added"):
                    self._output.append(line[:500])

    def _note_joining(self) -> None:
        host = self._host
        self.has_joined, host.has_joined, host.problem, host.failed_tunnels = True, True, None, 0
        host.is_connected = True
        self._nodes.forget(host.name)
        self._output.clear()

    async def _close(self, process: asyncio.subprocess.Process, tunnel: str) -> None:
        """End ssh and the worker. The worker exits on EOF, so it also ends if the master dies."""
        assert process.stdin
        process.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _EXIT_SECONDS if self.has_joined else 0)
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        if self.has_joined:
            await self._close_a_shared_tunnel(tunnel)

    async def _close_a_shared_tunnel(self, tunnel: str) -> None:
        """Cancel the tunnel on a shared (ControlMaster) connection, which outlives our ssh."""
        host = self._host.name
        if shared := re.search(r"(?m)^controlpath (.+)$", await _output_of_ssh("-G", "--", host)):
            # `-F none` keeps ssh from also cancelling the tunnels in the user's configuration.
            cancel = ("-F", "none", "-S", shared[1], "-O", "cancel", "-R", tunnel)
            await _output_of_ssh(*cancel, "--", host)


async def _output_of_ssh(*arguments: str) -> str:
    """The output of ssh, or "" if it fails or hangs, as it does with no shared connection."""
    run = functools.partial(subprocess.run, stdin=subprocess.DEVNULL, capture_output=True)
    with contextlib.suppress(subprocess.TimeoutExpired):
        ended = await asyncio.to_thread(run, ["ssh", *arguments], timeout=_EXIT_SECONDS)
        return os.fsdecode(ended.stdout)
    return ""
