"""One trial in several processes, with DistributedDataParallel.

The runner trains nothing itself. It starts the ranks and passes on what rank 0 reports,
so it never waits in a collective for a rank that has died.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed

from dasktrain.errors import DasktrainError, Pruned, TrialError
from dasktrain.project.code import ProjectCode
from dasktrain.protocol.wire import Position
from dasktrain.training.devices import set_up_replica
from dasktrain.training.job import Job
from dasktrain.training.loop import Loop
from dasktrain.training.setup import Setup
from dasktrain.training.trial import Sink

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_RANK_SCRIPT = "from dasktrain.training.parallel import serve_rank; serve_rank()"


def train_in_processes(job: Job, processes: int, code: ProjectCode, sink: Sink) -> dict[str, float]:
    environment = {
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        **os.environ,
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
    }
    ranks: dict[Connection, subprocess.Popen[bytes]] = {}
    sys.stdout.flush()
    with tempfile.TemporaryDirectory(prefix="dasktrain-ranks-") as rendezvous_folder:
        try:
            for _ in range(processes):
                runner_end, rank_end = Pipe()
                with rank_end:
                    # -P keeps the working directory off sys.path, where a module of the project
                    # could shadow one that torch imports.
                    command = [
                        sys.executable,
                        "-P",
                        "-u",
                        "-c",
                        _RANK_SCRIPT,
                        str(rank_end.fileno()),
                    ]
                    ranks[runner_end] = subprocess.Popen(
                        command, env=environment, pass_fds=[rank_end.fileno()]
                    )
            for rank, connection in enumerate(ranks):
                _send(connection, job, code, rank, processes, Path(rendezvous_folder) / "store")
            return _relay(ranks, sink)
        except _RankKilled as killed:
            signal_number = killed.signal_number
        finally:
            for connection, process in ranks.items():
                process.kill()
                process.wait()
                connection.close()
    # Kill the runner with the rank's signal. The trial is then treated like any other whose runner
    # was killed, and continues from its checkpoint.
    message = f"one of the trial's {processes} processes was killed by {signal_number.name}"
    print(message, flush=True)
    signal.raise_signal(signal_number)
    raise TrialError(message)


class _RankKilled(Exception):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal.Signals(signal_number)


def _relay(ranks: Mapping[Connection, subprocess.Popen[bytes]], sink: Sink) -> dict[str, float]:
    """Pass the ranks' messages to `sink` until all are done, and return rank 0's metrics."""
    results: dict[Connection, dict[str, float]] = {}
    pruned: Pruned | None = None
    while len(results) < len(ranks):
        # A dead rank's child processes can keep its pipe open, so poll for its exit as well.
        ready = wait(list(ranks), timeout=1.0)
        for connection, process in ranks.items():
            if connection not in ready:
                if process.poll() is not None:
                    _raise_for_exit(process)
                continue
            try:
                kind, *values = pickle.loads(connection.recv_bytes())
            except (EOFError, OSError):
                _raise_for_exit(process)
            if kind == "report":
                try:
                    sink.report_epoch(values[0], values[1], last=values[2])
                except Pruned as verdict:
                    pruned = verdict
                _send(connection, pruned is not None)
            elif kind == "commit":
                sink.commit(*values)
            elif kind == "model":
                sink.save_model(*values)
            elif kind == "done":
                results[connection] = values[0]
            elif pruned:
                raise pruned
            else:
                # A rank may fail only because another has died. If so, report that death.
                for other in ranks.values():
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        other.wait(timeout=0.2)
                        _raise_for_exit(other)
                raise TrialError(values[0])
    return results[next(iter(ranks))]


def _raise_for_exit(process: subprocess.Popen[bytes]) -> NoReturn:
    if (status := process.wait()) < 0:
        raise _RankKilled(-status)
    raise TrialError(f"one of the trial's processes ended with exit code {status}")


def _send(connection: Connection, *message: Any) -> None:
    # Plain pickle: Connection.send would hand tensors over in shared memory.
    connection.send_bytes(pickle.dumps(message, protocol=pickle.HIGHEST_PROTOCOL))


class _RunnerSink:
    """Rank 0's `Sink`, which forwards each call to the runner over the pipe."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def report_epoch(self, metrics: Mapping[str, Any], epoch: int, *, last: bool) -> None:
        _send(self._connection, "report", metrics, epoch, last)
        if pickle.loads(self._connection.recv_bytes())[0]:
            raise Pruned

    def commit(self, position: Position, write: Callable[[Path], None]) -> None:
        _send(self._connection, "commit", position, write)

    def save_model(self, model: Any) -> None:
        _send(self._connection, "model", model)


def serve_rank() -> None:
    """The main function of a rank's process."""
    connection = Connection(int(sys.argv[1]))
    job, code, rank, processes, store = pickle.loads(connection.recv_bytes())
    try:
        code.activate()
        torch.set_num_threads(max(1, job.cpus // processes))
        replica = set_up_replica(job, rank, processes)
        torch.distributed.init_process_group(
            "nccl" if replica.device.type == "cuda" else "gloo",
            init_method=store.as_uri(),
            rank=rank,
            world_size=processes,
            # In effect no timeout: the runner notices a dead rank, and the step's `timeout` setting
            # ends a stuck rank.
            timeout=datetime.timedelta(days=1),
        )
        sink = None if rank else _RunnerSink(connection)
        _send(connection, "done", Loop(Setup(job, replica, {}, evaluate=False), sink).run())
    except Pruned:
        _send(connection, "pruned")
    except DasktrainError as error:
        _send(connection, "failed", str(error))
    except Exception:
        _send(connection, "failed", f"in process {rank} of {processes}:\n{traceback.format_exc()}")
    # Wait for the runner to kill all ranks: an exit would look like a failure to the other ranks.
    connection.poll(None)
    os._exit(0)
