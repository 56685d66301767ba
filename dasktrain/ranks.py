"""One trial in several processes, its *ranks*, which are joined by `torch.distributed`.

The runner trains nothing itself, and so never waits in a collective for a rank that has died. Its
job is to start this node's ranks, and to serve the calls of rank 0.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import math
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn, TypeVar

from dasktrain import stop_signal
from dasktrain.errors import DasktrainError, EarlyEnd, ProcessKilled, Stopped, TrialError
from dasktrain.project.code import ProjectCode
from dasktrain.protocol.runner_messages import GangInfo

Result = TypeVar("Result")
_Processes = Mapping[Connection, "subprocess.Popen[bytes]"]

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_RANK_SCRIPT = "from dasktrain.ranks import serve_rank; serve_rank()"
_HAS_SAVED = "dasktrain/stop/saved"
_NO_TIMEOUT = datetime.timedelta(days=1)
"""The runner notices a dead rank, and the step's `stall` or `timeout` ends a stuck one."""
_TASK_VARIABLES = re.compile(
    r"""
    SLURM_(NTASKS.*|NPROCS|PROCID|LOCALID|NODEID|GTIDS|TASKS_PER_NODE|TASK_PID|STEP.*|MPI_TYPE)
    | OMPI_(COMM_WORLD_.*|UNIVERSE_SIZE|MCA_(ess|orte_ess|orte_hnp|orte_local_daemon).*)
    | PMI_.* | PMIX_(?!MCA_|INSTALL_PREFIX).* | MV2_COMM_WORLD_.* | MPIRUN_(RANK|NPROCS)
    | MPI_LOCAL(RANKID|NRANKS) | JSM_NAMESPACE_.* | ALPS_APP_PE | PALS_(.*RANKID|LOCAL_SIZE|NODEID)
    | FLUX_(TASK_.*|JOB_SIZE|PMI_.*) | HOROVOD_(LOCAL_|CROSS_)?(RANK|SIZE)
    | (LOCAL_|GROUP_|ROLE_|NODE_|CROSS_)?RANK | (LOCAL_|GROUP_|ROLE_)?WORLD_SIZE
    | (LOCAL|CROSS)_SIZE | MASTER_(ADDR|PORT) | TORCHELASTIC_.* | PET_(RDZV_.*|STANDALONE)
    """,
    re.VERBOSE,
)
"""The per-task variables of Slurm, MPI, LSF, Cray, Flux, Horovod, DeepSpeed and torchrun."""


@dataclass(frozen=True, kw_only=True)
class Group:
    """The ranks of one trial."""

    gang: GangInfo
    processes: int
    """The number of ranks on each node. `cpus` and `gpu_count` are per node too."""
    cpus: int
    gpu_count: int
    code: ProjectCode
    exit_seconds: float = 0
    """How long the ranks may take to exit by themselves, once the trial has ended."""

    @property
    def world_size(self) -> int:
        return self.processes * self.gang.nodes


@dataclass(frozen=True)
class Rank:
    """One process of a trial: its rank, its store, and its connection to the runner."""

    group: Group
    local: int
    store: Any
    """The `torch.distributed.Store` that all ranks share."""
    connection: Connection
    _calling: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    @property
    def number(self) -> int:
        return self.group.gang.node_rank * self.group.processes + self.local

    def call(self, method: str, *arguments: object, **keywords: object) -> Any:
        """Call a method of the runner's object in `run_ranks`. An `EarlyEnd` is re-raised here."""
        with self._calling:
            _send(self.connection, "call", method, arguments, keywords)
            result = pickle.loads(self.connection.recv_bytes())
        if isinstance(result, EarlyEnd):
            raise result
        return result

    def listen(self, *, saves: bool = True) -> None:
        """Handle SIGTERM as a request to stop, and have the runner forward its own to this rank."""
        if stop_signal.listen() or not saves:
            self.call("listen", saves=saves)


def on_any_rank(*flags: bool, world_size: int, device: Any = None, group: Any = None) -> list[bool]:
    """For each flag, whether any rank has it set. Ranks agree by this on when to save or stop.

    This is an all-reduce on `device` within the process `group`, so all ranks must call it.
    """
    if world_size == 1:
        return list(flags)
    import torch

    counts = torch.tensor(flags, dtype=torch.int32, device=device)
    torch.distributed.all_reduce(counts, group=group)
    return [count > 0 for count in counts.tolist()]


def hide_task_variables(but: Container[str]) -> None:
    """Unset a launcher's rank variables, which describe the worker and would mislead libraries."""
    for name in list(filter(_TASK_VARIABLES.fullmatch, os.environ)):
        if name not in but:
            del os.environ[name]


def with_a_port(gang: GangInfo) -> GangInfo:
    """`gang` with a free port if it has none, so that two trials never share torch's default."""
    if gang.port:
        return gang
    with socket.create_server((gang.address, 0)) as probe:
        return dataclasses.replace(gang, port=probe.getsockname()[1])


def interface_variables(gang: GangInfo) -> dict[str, str]:
    """The network interface for gloo and NCCL. The host name's address is often unreachable."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    if gang.interface is None:
        return dict.fromkeys(names, _LOOPBACK)
    return {name: os.environ.get(name, gang.interface) for name in names}


def rank_variables(gang: GangInfo, processes: int, local: int) -> dict[str, str]:
    """The environment variables that torchrun would set for this process."""
    values = {
        "MASTER_ADDR": gang.address,
        "MASTER_PORT": gang.port,
        "RANK": gang.node_rank * processes + local,
        "WORLD_SIZE": gang.nodes * processes,
        "LOCAL_RANK": local,
        "LOCAL_WORLD_SIZE": processes,
        "GROUP_RANK": gang.node_rank,
        "NODE_RANK": gang.node_rank,
    }
    return {name: str(value) for name, value in values.items()}


def run_ranks(group: Group, main: Callable[[Rank], Result], served: object) -> Result:
    """Call `main` in each of this node's ranks, and return the result of the first.

    Raises an `EarlyEnd`, `ProcessKilled` or `TrialError` if a rank ends in such a way.
    """
    gang = with_a_port(group.gang)
    shared = {"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, **interface_variables(gang)}
    shared["TORCHELASTIC_RUN_ID"] = "dasktrain"  # so that Lightning starts no processes of its own
    ranks: dict[Connection, subprocess.Popen[bytes]] = {}
    sys.stdout.flush()
    with tempfile.TemporaryDirectory(prefix="dasktrain-ranks-") as folder:
        try:
            for local in range(group.processes):
                runner_end, rank_end = Pipe()
                with rank_end:
                    # -P keeps the working directory off sys.path, where a module of the project
                    # could shadow one that torch imports.
                    ranks[runner_end] = subprocess.Popen(
                        [sys.executable, "-P", "-u", "-c", _RANK_SCRIPT, str(rank_end.fileno())],
                        env=shared | rank_variables(gang, group.processes, local),
                        pass_fds=[rank_end.fileno()],
                    )
            for local, connection in enumerate(ranks):
                _send(connection, group, local, os.path.join(folder, "store"), main)
            result = _serve(ranks, served, group.exit_seconds)
            _let_exit(ranks, group.exit_seconds)
        finally:
            for connection, process in ranks.items():
                process.kill()
                process.wait()
                connection.close()
    if isinstance(result, EarlyEnd):
        raise result
    return result  # type: ignore[no-any-return]


def _serve(ranks: _Processes, served: object, exit_seconds: float) -> Any:
    """Answer the ranks until all are done. Return any `EarlyEnd`, or the first rank's result."""
    results: dict[Connection, Any] = {}
    early_end: EarlyEnd | None = None
    deadline = math.inf
    listeners: list[subprocess.Popen[bytes]] = []
    while len(results) < len(ranks):
        while listeners and stop_signal.has_come():
            listeners.pop().send_signal(signal.SIGTERM)
        if time.monotonic() >= deadline:
            break  # the others may be waiting in a collective for the rank that has left
        # A dead rank's child processes can keep its pipe open, so poll for its exit as well.
        ready = wait(list(ranks), timeout=0.25)
        for connection, process in ranks.items():
            if connection not in ready:
                if process.poll() is not None:
                    _raise_for_exit(process)
                continue
            try:
                kind, *values = pickle.loads(connection.recv_bytes())
            except (EOFError, OSError):
                _raise_for_exit(process)
            if kind == "call":
                if values[0] == "listen" and process not in listeners:
                    listeners.append(process)
                _answer(connection, served, *values)
            elif isinstance(values[0], Stopped):
                raise Stopped
            elif kind == "failed" and not early_end:
                # A rank may fail only because another has died. If so, report that death.
                for other in ranks.values():
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        other.wait(timeout=0.2)
                        _raise_for_exit(other)
                raise TrialError(values[0])
            else:
                results[connection] = values[0]
                if isinstance(values[0], EarlyEnd) and not early_end:
                    early_end, deadline = values[0], time.monotonic() + exit_seconds
    return early_end or results[next(iter(ranks))]


def _answer(
    connection: Connection, served: object, method: str, arguments: Any, keywords: Any
) -> None:
    try:
        answer = getattr(served, method)(*arguments, **keywords)
    except EarlyEnd as end:
        answer = end
    with contextlib.suppress(ConnectionError):  # the rank has died, which is noticed next
        connection.send_bytes(pickle.dumps(answer))


def _let_exit(ranks: _Processes, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for connection in ranks if seconds else ():
        connection.close()
    for process in ranks.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))


def _raise_for_exit(process: subprocess.Popen[bytes]) -> NoReturn:
    if (status := process.wait()) < 0:
        raise ProcessKilled(-status)
    raise TrialError(f"one of the trial's processes ended with exit code {status}")


def _send(connection: Connection, *message: Any) -> None:
    # Plain pickle: Connection.send would hand tensors over in shared memory.
    connection.send_bytes(pickle.dumps(message, protocol=pickle.HIGHEST_PROTOCOL))


def serve_rank() -> None:
    """The main function of a rank's process."""
    connection = Connection(int(sys.argv.pop()))
    group, local, store_file, main = pickle.loads(connection.recv_bytes())
    number = int(os.environ["RANK"])
    try:
        store = _join(group, number, local, store_file)
        group.code.activate()
        result = main(Rank(group, local, store, connection))
        _wait_for_the_other_nodes(group, store, number)
        _send(connection, "done", result)
    except EarlyEnd as end:
        if isinstance(end, Stopped):
            _wait_until_saved(store, number)
        _send(connection, "done", end)
    except DasktrainError as error:
        _send(connection, "failed", str(error))
    except BaseException:
        where = f"in process {number} of {group.world_size}"
        _send(connection, "failed", f"{where}:\n{traceback.format_exc()}")
    # Wait for the runner: an exit before the other ranks end would look like a failure to them.
    connection.poll(None)


def _join(group: Group, number: int, local: int, store_file: str) -> Any:
    import torch

    distributed: Any = torch.distributed
    torch.set_num_threads(max(1, group.cpus // group.processes))
    backend, gang = "gloo", group.gang
    if group.gpu_count and torch.cuda.is_available():
        torch.cuda.set_device(local % group.gpu_count)
        backend = "nccl" if group.processes <= group.gpu_count else "gloo"  # NCCL shares no GPU
    store = (
        distributed.TCPStore(gang.address, gang.port, group.world_size, not number, _NO_TIMEOUT)
        if gang.nodes > 1
        else distributed.FileStore(store_file, group.world_size)  # a file opens no port
    )
    distributed.init_process_group(
        backend, store=store, rank=number, world_size=group.world_size, timeout=_NO_TIMEOUT
    )
    return store


def _wait_until_saved(store: Any, number: int) -> None:
    """Wait for rank 0's checkpoint, because the runner kills all ranks once one has stopped."""
    if not number:
        store.set(_HAS_SAVED, "")
    with contextlib.suppress(RuntimeError):  # rank 0 has ended, and its store with it
        store.wait([_HAS_SAVED], _NO_TIMEOUT)


def _wait_for_the_other_nodes(group: Group, store: Any, number: int) -> None:
    """Make rank 0 exit last, because it hosts the TCP store."""
    if group.gang.nodes == 1:
        return
    if number:
        with contextlib.suppress(RuntimeError):  # rank 0 has failed, which its own node reports
            store.set(f"dasktrain/done/{number}", "")
            store.wait(["dasktrain/done/0"])
    else:
        store.wait([f"dasktrain/done/{other}" for other in range(1, group.world_size)])
        store.set("dasktrain/done/0", "")
