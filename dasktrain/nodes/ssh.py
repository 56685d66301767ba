"""Nodes from `--hosts`: a worker on each, which lives as long as its ssh connection does."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import re
import secrets
import shlex
import subprocess
import sysconfig
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from dasktrain.errors import RunFailed
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.provider import Need, Provider, RunAccess
from dasktrain.protocol import wire
from dasktrain.protocol.join_file import JoinFile, split_address

_FAR_PORTS = range(20_000, 32_000)
"""Below the ports that the kernel hands out. One that is taken costs another try."""
_CONNECT_SECONDS = 15
_JOIN_SECONDS = 300
"""A host that neither joins nor fails in this time holds up no decision."""
_EXIT_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 60
_FAILED_TUNNELS = 3
_NO_TUNNEL = "port forwarding failed for listen port"
_REFUSED_LOGIN = re.compile(r"Permission denied \(|Host key verification|authentication failures")
_SSH_FAILED, _INPUT_REFUSED, _CANNOT_EXECUTE, _NOT_FOUND = 255, 2, 126, 127


def worker_command(remote_command: str | None) -> str:
    """The start of the line for the host's shell. Only the user's own text is left unquoted."""
    if remote_command is None:
        # A command over ssh gets no virtual environment, but hosts often share the master's.
        script = f'PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH" exec dasktrain "$@"'
        return f"sh -c {shlex.quote(script)} sh worker"
    has_flags = re.search(r"dasktrain\S*\s+worker(\s|$)", remote_command)
    return remote_command if has_flags else f"{remote_command} worker"


@dataclass
class _Host:
    name: str
    problem: str | None = None
    """Why its last connection brought no node."""
    has_joined: bool = False
    is_connected: bool = False
    is_given_up: bool = False
    failed_tunnels: int = 0


class SshProvider(Provider):
    def __init__(
        self,
        nodes: Membership,
        own: wire.Offer | None,
        master: RunAccess,
        hosts: Sequence[str],
        remote_command: str | None,
        join: JoinFile,
    ) -> None:
        """The address in `join` is the one by which this machine reaches the master."""
        super().__init__(nodes, own)
        self._master, self._command = master, worker_command(remote_command)
        self._hosts = [_Host(name) for name in hosts]
        self._join, self._is_wanted = join, asyncio.Event()
        for host in hosts:
            nodes.expect(host, math.inf)

    async def run(self) -> None:
        await self._is_wanted.wait()
        async with asyncio.TaskGroup() as tasks:
            for host in self._hosts:
                tasks.create_task(self._keep_a_worker_on(host))

    def want(self, need: Need) -> str | None:
        self.want_any()
        shortage = super().want(need)
        if shortage and need.slots and not self._may_get_a_node(need):
            nodes = f" on each of {need.shape.nodes} nodes" if need.shape.nodes > 1 else ""
            lines = [f"the hosts cannot do this step, whose trials need {need.shape}{nodes}:"]
            for node in self._nodes:
                why = node.unfit.get(need.step, f"it offers {node.offer}")
                lines.append(f"  {node.offer.host}: {why}")
            raise RunFailed("\n".join([*lines, *self._problems()]))
        return shortage

    def _may_get_a_node(self, need: Need) -> bool:
        connected = sum(host.is_connected for host in self._hosts)
        own = self._own if all(node.offer != self._own for node in self._nodes) else None
        return (
            self._nodes.are_joining
            or any(h.has_joined and not (h.is_connected or h.is_given_up) for h in self._hosts)
            or connected > sum(node.offer != self._own for node in self._nodes)  # one was just lost
            or bool(own and need.shape.slots_on(own))
        )

    def _problems(self) -> list[str]:
        late = f"it has not joined in {_JOIN_SECONDS} s"
        return [f"  {h.name}: {h.problem or late}" for h in self._hosts if not h.is_connected]

    def want_any(self) -> None:
        self._is_wanted.set()
        # A host that has served may be restarting, and is waited for.
        hopeless = all(h.is_given_up or (h.problem and not h.has_joined) for h in self._hosts)
        if hopeless and not self._own and not any(self._nodes):
            raise RunFailed("\n".join(["none of the hosts gives a worker:", *self._problems()]))

    async def _keep_a_worker_on(self, host: _Host) -> None:
        pause = 1.0
        self._nodes.expect(host.name, _JOIN_SECONDS)
        while not host.is_given_up:
            began = time.monotonic()
            connection = _Connection(host, self._nodes, self._master)
            try:
                await connection.serve(self._command, self._join)
            finally:
                host.is_connected = False
                await connection.close()
            if self._master.failure.done() or self._master.run.status != "running":
                return
            if connection.has_joined:
                self._nodes.expect(host.name, _JOIN_SECONDS)
                self._master.say(f"{host.name}: connecting again, after: {connection.last_words}")
            else:
                self._note_failure(host, connection)
            lasted = time.monotonic() - began if connection.has_joined else 0
            pause = 1.0 if lasted > pause else min(2 * pause, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause / 2)

    def _note_failure(self, host: _Host, connection: _Connection) -> None:
        problem = connection.last_words
        if connection.lacks_tunnel:
            host.failed_tunnels += 1
            if host.failed_tunnels < _FAILED_TUNNELS:
                return
            problem = "its sshd refuses the tunnel; it needs AllowTcpForwarding yes, or remote"
        elif connection.status == _SSH_FAILED and _REFUSED_LOGIN.search(problem):
            # Hosts ban whoever keeps trying. One that has served may only be starting up.
            host.is_given_up = not host.has_joined
            problem += f" (`ssh {host.name}` must log in without asking)"
        elif connection.status in (_CANNOT_EXECUTE, _NOT_FOUND):
            host.is_given_up = not host.has_joined
            problem += " (install dasktrain there, or say where it is with --remote-command)"
        elif connection.status == _INPUT_REFUSED:
            host.is_given_up = True
        host.problem = problem
        self._nodes.note_unusable(host.name, host.name, problem)


class _Connection:
    """One ssh process, with its tunnel and its worker."""

    def __init__(self, host: _Host, nodes: Membership, master: RunAccess) -> None:
        self.has_joined = self.lacks_tunnel = False
        self.status: int | None = None
        self._host, self._nodes, self._master = host, nodes, master
        self._said: deque[str] = deque(maxlen=3)
        self._process: asyncio.subprocess.Process | None = None
        self._tunnel = ""

    @property
    def last_words(self) -> str:
        return " ".join(self._said) or f"ssh ended with status {self.status}"

    async def serve(self, command: str, join: JoinFile) -> None:
        """Returns when the connection has ended, or has turned out to be useless."""
        port, (near_host, near_port) = secrets.choice(_FAR_PORTS), split_address(join.address)
        self._tunnel = f"127.0.0.1:{port}:[{near_host}]:{near_port}"
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": _CONNECT_SECONDS,
            "ServerAliveInterval": math.ceil(self._nodes.timeout / 3),
            "ServerAliveCountMax": 3,
            # These undo settings that suit a person's own logins.
            "RemoteCommand": "none",
            "ClearAllForwardings": "no",
            "LogLevel": "INFO",
            "ExitOnForwardFailure": "no",  # a tunnel of the user's own may be taken
            "IgnoreUnknown": "*",  # OpenSSH before 8.7 lacks the next three
            "StdinNull": "no",
            "SessionType": "default",
            "ForkAfterAuthentication": "no",
            "ControlMaster": "no",  # it uses a shared connection that is there, and leaves none
        }
        process = self._process = await asyncio.create_subprocess_exec(
            "ssh",
            *(f"-o{name}={value}" for name, value in options.items()),
            *("-T", "-R", self._tunnel, "--", self._host.name),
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
            # Not the end of the output: a ProxyCommand may keep the pipe open.
            while process.returncode is None and not self.lacks_tunnel:
                await asyncio.sleep(0.1)
            await asyncio.wait([reading], timeout=1)
        finally:
            reading.cancel()
        self.status = process.returncode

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
                    self._said.append(line[:500])

    def _note_joining(self) -> None:
        host = self._host
        self.has_joined, host.has_joined, host.problem, host.failed_tunnels = True, True, None, 0
        host.is_connected = True
        self._nodes.unusable.pop(host.name, None)
        self._nodes.joining.pop(host.name, None)
        self._said.clear()

    async def close(self) -> None:
        """The worker exits once its input ends, as it does if this process is killed."""
        if (process := self._process) is None:
            return
        assert process.stdin
        process.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _EXIT_SECONDS if self.has_joined else 0)
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        if self.has_joined:
            await self._close_a_shared_tunnel()

    async def _close_a_shared_tunnel(self) -> None:
        """A connection that the user shares outlives this process, and would keep the tunnel."""
        host = self._host.name
        if shared := re.search(r"(?m)^controlpath (.+)$", await _output_of_ssh("-G", "--", host)):
            # With the user's configuration, this would close their own tunnels too.
            cancel = ("-F", "none", "-S", shared[1], "-O", "cancel", "-R", self._tunnel)
            await _output_of_ssh(*cancel, "--", host)


async def _output_of_ssh(*arguments: str) -> str:
    """It is empty if ssh fails or hangs, as when no connection is shared at the moment."""
    run = functools.partial(subprocess.run, stdin=subprocess.DEVNULL, capture_output=True)
    with contextlib.suppress(subprocess.TimeoutExpired):
        ended = await asyncio.to_thread(run, ["ssh", *arguments], timeout=_EXIT_SECONDS)
        return os.fsdecode(ended.stdout)
    return ""
