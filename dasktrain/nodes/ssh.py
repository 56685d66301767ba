"""Nodes from `--hosts`: one worker on each host, which lives as long as its ssh connection."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import re
import secrets
import subprocess
import time
from collections import deque
from dataclasses import dataclass, field

from dasktrain.errors import RunFailed
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.options import Options
from dasktrain.nodes.provider import Need, Provider, RunAccess
from dasktrain.nodes.ssh_commands import ssh_command, worker_command
from dasktrain.protocol.join_file import JoinFile, split_address
from dasktrain.protocol.node_messages import Offer

_REMOTE_PORTS = range(20_000, 32_000)
"""The ports for a tunnel's remote end, below the ephemeral range. A taken port causes a retry."""
_JOIN_SECONDS = 300
"""The master stops waiting for a host that has neither joined nor failed in this time."""
_EXIT_SECONDS = 5
_MAX_RETRY_SECONDS = 60
_FAILED_TUNNELS = 3
_NO_TUNNEL = "port forwarding failed for listen port"
_REFUSED_LOGIN = re.compile(r"Permission denied \(|Host key verification|authentication failures")
_SSH_FAILED, _INPUT_REFUSED, _CANNOT_EXECUTE, _NOT_FOUND = 255, 2, 126, 127


@dataclass
class _Host:
    name: str
    problem: str | None = None
    """Why the host's last connection brought no node."""
    has_joined: bool = False
    is_connected: bool = False
    is_given_up: bool = False
    failed_tunnels: int = 0


class SshProvider(Provider):
    def __init__(
        self, nodes: Membership, own: Offer | None, run: RunAccess, options: Options, join: JoinFile
    ) -> None:
        """`join` has the master's local address, to which each host's tunnel leads."""
        super().__init__(nodes, own)
        self._master, self._command = run, worker_command(options.remote_command)
        self._hosts = [_Host(name) for name in options.hosts or ()]
        self._join, self._is_wanted = join, asyncio.Event()
        for host in self._hosts:
            nodes.expect(host.name, math.inf)

    async def run(self) -> None:
        await self._is_wanted.wait()
        async with asyncio.TaskGroup() as tasks:
            for host in self._hosts:
                tasks.create_task(self._keep_a_worker_on(host))

    def want(self, need: Need) -> str | None:
        self.want_any()
        shortage = super().want(need)
        if shortage and need.slots and not self._may_get_a_node(need):
            nodes = f" on each of {need.request.nodes} nodes" if need.request.nodes > 1 else ""
            lines = [f"the hosts cannot do this step, whose trials need {need.request}{nodes}:"]
            for node in self._nodes:
                why = node.unfit.get(need.step, f"it offers {node.offer}")
                lines.append(f"  {node.offer.host}: {why}")
            raise RunFailed("\n".join([*lines, *self._problems()]))
        return shortage

    def _may_get_a_node(self, need: Need) -> bool:
        remote = sum(node.offer != self._own for node in self._nodes)
        own = self._own if all(node.offer != self._own for node in self._nodes) else None
        return (
            self._nodes.are_joining
            or any(h.has_joined and not (h.is_connected or h.is_given_up) for h in self._hosts)
            or sum(host.is_connected for host in self._hosts) > remote  # a node was just lost
            or bool(own and need.request.slots_on(own))
        )

    def _problems(self) -> list[str]:
        late = f"it has not joined in {_JOIN_SECONDS} s"
        return [f"  {h.name}: {h.problem or late}" for h in self._hosts if not h.is_connected]

    def want_any(self) -> None:
        self._is_wanted.set()
        # Keep waiting for a host that has joined before, since it may be rebooting.
        hopeless = all(h.is_given_up or (h.problem and not h.has_joined) for h in self._hosts)
        if hopeless and not self._own and not any(self._nodes):
            raise RunFailed("\n".join(["none of the hosts gives a worker:", *self._problems()]))

    async def _keep_a_worker_on(self, host: _Host) -> None:
        delay = 1.0
        self._nodes.expect(host.name, _JOIN_SECONDS)
        while not host.is_given_up:
            began = time.monotonic()
            connection = _Connection(host, self._nodes, self._master)
            await connection.serve(self._command, self._join)
            if self._master.failure.done() or self._master.run.status != "running":
                return
            if connection.has_joined:
                self._nodes.expect(host.name, _JOIN_SECONDS)
                self._master.say(f"{host.name}: connecting again, after: {connection.last_output}")
            else:
                self._note_failure(host, connection)
            lasted = time.monotonic() - began if connection.has_joined else 0
            delay = 1.0 if lasted > delay else min(2 * delay, _MAX_RETRY_SECONDS)
            await asyncio.sleep(delay / 2)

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
    has_joined: bool = False
    lacks_tunnel: bool = False
    status: int | None = None
    _output: deque[str] = field(default_factory=lambda: deque(maxlen=3))

    @property
    def last_output(self) -> str:
        return " ".join(self._output) or f"ssh ended with status {self.status}"

    async def serve(self, command: str, join: JoinFile) -> None:
        """Run ssh and the worker, until the connection ends or its tunnel fails."""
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
        process.stdin.write(join.text(indent=None).encode())
        reading = asyncio.create_task(self._read(process.stdout, port))
        try:
            # Wait for the exit and not for EOF, since a ProxyCommand may keep the pipe open.
            while process.returncode is None and not self.lacks_tunnel:
                await asyncio.sleep(0.1)
            await asyncio.wait([reading], timeout=1)
            self.status = process.returncode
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
