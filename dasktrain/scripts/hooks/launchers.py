"""Keeping a command's launchers to the trial's GPUs and ports, and noting what its ranks do.

A launcher is a process that starts ranks and waits for them: torchrun, `accelerate launch`,
`deepspeed`, or the caller of `torch.multiprocessing.spawn`. Each note has a kind, a process id and
a number. `scripts/process.py` reads them.
"""

from __future__ import annotations

import os
import sys
import time

from ...isolation.patches import notes
from ...isolation.patches.patching import when_imported, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

NOTES = "DASKTRAIN_RANK_NOTES"
"""The environment variable that names the file of notes about ranks."""
GPUS = "DASKTRAIN_GPUS"
"""The environment variable that lists the trial's GPUs, even if `CUDA_VISIBLE_DEVICES` changes."""
RANK_IS_THE_NODES = "DASKTRAIN_RANK_IS_THE_NODES"
"""The environment variable set while `RANK` is the node's rank, before any launcher runs."""

LAUNCHER = "l"
"""The note kind for a launcher. Its number is 1 while it waits for its ranks, and then 0."""
RANK = "r"
FAILED = "f"
"""The note kind for a failed process. Its number is the exit status, negative for a signal."""
SENT = "s"
"""The note kind for a process that its launcher has signalled. Its number is the signal."""
STOPPED = "t"
"""The note kind for a process to which the runner sends SIGTERM, to stop the command."""

_MASK = "CUDA_VISIBLE_DEVICES"
_SIGTERM = 15
_notes = ""
_launcher = _parent_of_ranks = 0
"""This process's id if it is a launcher or a parent of ranks, so a fork inherits neither role."""


def add_note(file: str, kind: str, pid: int, number: int = 0) -> None:
    notes.add_note(file, kind, f"{pid} {number}")


def read_notes(file: str, kind: str) -> list[tuple[int, int]]:
    """The process id and the number of each note of this kind, oldest first."""
    return [(int(pid), int(n)) for pid, n in map(str.split, notes.notes_in_order(file, kind))]


def is_rank_0_by_environment() -> bool:
    return all(os.environ.get(name, "0") in ("0", "-1") for name in ("RANK", "LOCAL_RANK"))


def install() -> None:
    global _notes
    if _notes:  # this process is a template's fork
        return
    _notes = os.environ.get(NOTES, "")
    if not os.path.exists(_notes):
        return
    if GPUS in os.environ:
        os.environ[_MASK] = own_mask(os.environ.get(_MASK), _gpus())
    if os.environ.get("LOCAL_RANK", "0") != "0" and os.environ.pop(RANK_IS_THE_NODES, ""):
        os.environ.pop("RANK", None)  # Lightning has started this rank, and sets only LOCAL_RANK
    wrap(os, "waitpid", _waitpid)
    wrap(os, "kill", _kill)
    wrap(os, "killpg", _kill)
    when_imported("torch.distributed.distributed_c10d", _patch_process_group)
    when_imported("torch.distributed.elastic.multiprocessing.api", _patch_torchrun)
    when_imported("torch.multiprocessing.spawn", _patch_spawn)
    when_imported("accelerate.utils.launch", _patch_accelerate)
    when_imported("deepspeed.launcher.runner", _patch_deepspeed)
    when_imported("deepspeed.launcher", _notice_deepspeeds_second_stage)
    for fabric in ("lightning.fabric", "lightning_fabric"):
        when_imported(f"{fabric}.plugins.environments.lightning", _patch_lightning_environment)
        when_imported(f"{fabric}.strategies.launchers.subprocess_script", _patch_lightning_launcher)


def own_mask(mask: str | None, gpus: list[str]) -> str:
    """Map a `CUDA_VISIBLE_DEVICES` that a launcher or script has set onto the trial's GPUs."""
    if mask is None:
        return ",".join(gpus)
    chosen = [name.strip() for name in mask.split(",")]
    if mask in ("", "-1") or set(chosen) <= set(gpus):
        return mask
    if all(name.isdecimal() and int(name) < len(gpus) for name in chosen):
        return ",".join(gpus[int(name)] for name in chosen)
    return ",".join(gpus[: len(chosen)])


def _note(kind: str, pid: int, number: int = 0) -> None:
    try:  # noqa: SIM105  (importing contextlib would slow every Python's start)
        add_note(_notes, kind, pid, number)
    except OSError:
        pass  # the disk is full, or the trial is over


def _stopped() -> list[int]:
    return [pid for pid, _ in read_notes(_notes, STOPPED)]


def _become_launcher() -> None:
    global _launcher, _parent_of_ranks
    _launcher = _parent_of_ranks = os.getpid()
    os.environ.pop(RANK_IS_THE_NODES, None)
    _note(LAUNCHER, _launcher, 1)


# Signals and exits


def _waitpid(waitpid: Any, pid: int, options: int) -> Any:
    """Note how a child process failed, which a launcher's own exit status does not show."""
    child, status = waitpid(pid, options)
    if child and status and not os.WIFSTOPPED(status):
        if _launcher == os.getpid():
            _note(RANK, child)
        is_killed = os.WIFSIGNALED(status)
        _note(FAILED, child, -os.WTERMSIG(status) if is_killed else os.WEXITSTATUS(status))
    return child, status


def _kill(kill: Any, pid: int, number: int) -> None:
    """Wrap `os.kill`, so a stopped trial's ranks get one SIGTERM and all of `grace` to save."""
    own = os.getpid()
    if number and pid != own and (stopped := _stopped()):
        if _launcher == own:
            while _is_running(pid):
                time.sleep(0.05)
            return
        if number == _SIGTERM and pid in stopped:
            return
    if number and _parent_of_ranks == own:
        _note(SENT, pid, int(number))
    kill(pid, number)


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"Z"
    except (OSError, IndexError):
        return False


# torch


def _as_a_rank(function: Any, *arguments: Any, **options: Any) -> Any:
    _note(RANK, os.getpid())
    return function(*arguments, **options)


def _as_a_launcher(function: Any, *arguments: Any, **options: Any) -> Any:
    _become_launcher()
    return function(*arguments, **options)


def _patch_process_group(module: Any) -> None:
    # Each process that joins a group is a rank. `init_process_group` itself is not wrapped, since
    # the wrapper would show in the tracebacks of its errors.
    wrap(module, "_update_default_pg", _as_a_rank)


def _patch_torchrun(module: Any) -> None:
    """Mark torchrun as a launcher, so that a stop signals its ranks and not torchrun itself."""
    wrap(module.PContext, "start", _as_a_launcher)


def _patch_spawn(module: Any) -> None:
    """Note the ranks of `torch.multiprocessing.spawn`, which look like any worker process."""

    def begin(init: Any, context: Any, *arguments: Any, **options: Any) -> None:
        global _parent_of_ranks
        import signal

        init(context, *arguments, **options)
        _parent_of_ranks = os.getpid()
        for pid in context.pids():
            _note(RANK, pid)
        # a script with a handler stops its own ranks
        if not callable(signal.getsignal(signal.SIGTERM)):
            _become_launcher()

    def join(original: Any, *arguments: Any, **options: Any) -> Any:
        is_over = True
        try:
            is_over = original(*arguments, **options)
            return is_over
        finally:
            if is_over and _launcher == os.getpid():
                _stop_launching()

    wrap(module.ProcessContext, "__init__", begin)
    wrap(module.ProcessContext, "join", join)


def _stop_launching() -> None:
    """Unmark this process as a launcher. In a stopped trial, SIGTERM it so it won't exit 0."""
    global _launcher
    _launcher = 0
    _note(LAUNCHER, os.getpid(), 0)
    if _stopped():
        os.kill(os.getpid(), _SIGTERM)


# Lightning


def _patch_lightning_environment(module: Any) -> None:
    """Make Lightning start its own ranks, which it would skip since dasktrain sets `LOCAL_RANK`."""
    original = module.LightningEnvironment.creates_processes_externally
    module.LightningEnvironment.creates_processes_externally = property(
        lambda self: RANK_IS_THE_NODES not in os.environ and original.fget(self)
    )


def _patch_lightning_launcher(module: Any) -> None:
    """Note the ranks that Lightning starts, and keep it from killing them while they save."""

    def observe(original: Any, ranks: Any) -> Any:
        global _parent_of_ranks
        _parent_of_ranks = os.getpid()
        os.environ.pop(RANK_IS_THE_NODES, None)
        for rank in ranks:
            _note(RANK, rank.pid)
        return original(ranks)

    def end_all(original: Any, observer: Any) -> None:
        if not _stopped():
            original(observer)

    wrap(module, "_launch_process_observer", observe)
    wrap(getattr(module, "_ChildProcessObserver", None), "_terminate_all", end_all)


# accelerate and DeepSpeed


def _gpus() -> list[str]:
    return [name for name in os.environ.get(GPUS, "").split(",") if name]


def _nodes() -> int:
    return int(os.environ["PET_NNODES"])


def _port() -> int:
    """The rendezvous port: the agreed one for a multi-node trial, or else a free one."""
    if _nodes() > 1:
        return int(os.environ["PET_MASTER_PORT"])
    import socket

    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _refuse(problem: str) -> NoReturn:
    sys.exit(f"dasktrain: {problem}")


def _need_gpus(launcher: str, count: int, option: str) -> None:
    if count > len(_gpus()):
        _refuse(
            f"{launcher} would use {count} GPU(s) on a node, and the trial has {len(_gpus())}; "
            f"set resources.gpus to {count}, or lower {option}"
        )


def _patch_accelerate(module: Any) -> None:
    """Make accelerate use the trial's GPUs, nodes and port, whatever its saved config says."""

    def prepare_one(prepare: Any, args: Any) -> Any:
        """Overwrite the GPU ids, address and port in accelerate's `args` with the trial's."""
        _become_launcher()
        if args.num_machines not in (1, _nodes()):
            _refuse(
                f"accelerate has num_machines {args.num_machines}, and the trial has {_nodes()} "
                "node(s); set resources.nodes, or pass --num_machines"
            )
        if args.gpu_ids not in (None, "all"):
            args.gpu_ids = ",".join(_gpus()[: len(str(args.gpu_ids).split(","))])
        args.main_process_ip, args.main_process_port = os.environ["PET_MASTER_ADDR"], _port()
        return prepare(args)

    def prepare_ranks(prepare: Any, args: Any) -> Any:
        if args.num_machines in (1, _nodes()):
            on_a_node = args.num_processes // args.num_machines
            if _gpus() and not getattr(args, "use_cpu", False):  # ranks on CPUs need no GPU
                _need_gpus("accelerate", on_a_node, "--num_processes")
            args.num_machines, args.num_processes = _nodes(), _nodes() * on_a_node
        args.machine_rank = int(os.environ["PET_NODE_RANK"])
        args.same_network, args.rdzv_backend = True, "static"
        args.deepspeed_multinode_launcher = "standard"  # the other launchers use ssh
        return prepare_one(prepare, args)

    wrap(module, "prepare_simple_launcher_cmd_env", prepare_one)
    wrap(module, "prepare_multi_gpu_env", prepare_ranks)
    wrap(module, "prepare_deepspeed_cmd_env", prepare_ranks)


def _patch_deepspeed(module: Any) -> None:
    """Make deepspeed use the trial's GPUs and a free port, which other trials do not share."""

    def parse(original: Any, *arguments: Any, **options: Any) -> Any:
        args = original(*arguments, **options)
        _become_launcher()
        hosts = max(_nodes(), len(module.fetch_hostfile(args.hostfile) or ()))
        if hosts > 1 and not getattr(args, "no_ssh", False):
            _refuse(
                "deepspeed reaches other nodes by ssh, outside the trial; "
                "start the script with torchrun, and set resources.nodes"
            )
        if hosts == 1 and args.num_gpus <= 0:  # deepspeed would take the GPUs' ids for slot numbers
            included, excluded = (_slots_in(each) for each in (args.include, args.exclude))
            args.num_gpus = included or max(1, len(_gpus()) - excluded)
            args.include = args.exclude = ""
        _need_gpus("deepspeed", args.num_gpus, "--num_gpus")
        args.master_port = _port()
        return args

    def encode(original: Any, slots: dict[str, list[Any]]) -> Any:
        """Replace deepspeed's GPU ids, which become `CUDA_VISIBLE_DEVICES`, with the trial's."""
        for each in slots.values():
            _need_gpus("deepspeed", len(each), "--num_gpus")
        return original({host: _gpus()[: len(each)] for host, each in slots.items()})

    def main(original: Any, *arguments: Any, **options: Any) -> None:
        """Exit with 1 if `deepspeed.launcher.launch` is killed. deepspeed would exit with 0."""
        earlier = len(read_notes(_notes, FAILED))
        original(*arguments, **options)
        launchers = dict(read_notes(_notes, LAUNCHER))
        if any(pid in launchers for pid, _ in read_notes(_notes, FAILED)[earlier:]):
            sys.exit(1)

    wrap(module, "parse_args", parse)
    wrap(module, "encode_world_info", encode)
    wrap(module, "main", main)


def _slots_in(choice: str) -> int:
    """How many GPUs an option such as `--include localhost:0,2` names."""
    slots = choice.partition(":")[2]
    return len(slots.split(",")) if slots else 0


def _notice_deepspeeds_second_stage(_: Any) -> None:
    """Mark `deepspeed.launcher.launch` as a launcher. It runs as `__main__`, unseen by hooks."""
    if sys.platform == "linux":
        with open("/proc/self/cmdline", "rb") as file:
            if b"\0-m\0deepspeed.launcher.launch\0" in file.read():
                _become_launcher()
