"""A node's GPUs: which there are, and the locks on those in use."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import importlib.util
import itertools
import os
import re
import socket
import stat
from collections import Counter
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dasktrain.errors import InputError
from dasktrain.protocol.node_messages import WHOLE_GPU, Offer, gpu_share

LOCKS = Path("/tmp")
"""The folder of the GPUs' lock files, which all workers of a machine have to share.

`TMPDIR` would not do, because batch queues give each job its own.
"""
_AMD_NODES, _AMD_DEVICES = Path("/sys/class/kfd/kfd/topology/nodes"), Path("/dev/dri")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_JOB_CORE_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS")


def parse_ids(text: str) -> tuple[str, ...]:
    ids = tuple(part.strip() for part in text.split(",")) if text.strip() else ()
    if not all(re.fullmatch(r"[\w/:.-]+", one) for one in ids) or len(set(ids)) < len(ids):
        raise InputError(f'--gpu-ids {text}: list each GPU once, as in "0,1" or "GPU-8f2e..."')
    return ids


def offered_gpus(
    given: Sequence[str] | None, environment: MutableMapping[str, str] = os.environ
) -> tuple[str, ...]:
    """The ids of the GPUs to offer: `given`, else `CUDA_VISIBLE_DEVICES`, else all usable ones.

    May set `CUDA_DEVICE_ORDER`, which runners inherit, so call this before any runner starts.
    """
    mask = _mask(environment)
    if given is None and mask is not None:
        entries = (part.strip() for part in mask.split(","))
        # Like CUDA, stop at the first invalid entry, such as "-1", "NoDevFiles" or an empty one.
        valid = itertools.takewhile(
            lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries
        )
        return tuple(dict.fromkeys(valid))
    if given is None and has_rocm_torch():
        return tuple(map(str, range(len(_amd_gpus(environment)))))
    if given is None:
        given = _nvidia_gpus()
    # These ids follow NVML's order. By default CUDA would number the fastest GPU first.
    environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return tuple(given)


def _mask(environment: Mapping[str, str]) -> str | None:
    preferred = environment.get("HIP_VISIBLE_DEVICES") if has_rocm_torch() else None
    return environment.get("CUDA_VISIBLE_DEVICES") if preferred is None else preferred


def make_offer(
    cpus: int | None,
    gpu_ids: Sequence[str] | None,
    job: str | None = None,
    environment: MutableMapping[str, str] = os.environ,
    labels: Sequence[str] = (),
) -> Offer:
    """The resources that this node offers. `None` means all that this process may use."""
    if cpus is None:
        from dask.system import cpu_count

        # Not every batch queue pins a job to the cores that the job was given.
        given = (environment.get(name, "") for name in _JOB_CORE_VARIABLES)
        cpus = min(cpu_count(), next((int(n) for n in given if n.isdecimal()), cpu_count()))
    offered = offered_gpus(gpu_ids, environment)
    skipped = _nvml().refused if gpu_ids is None and _mask(environment) is None else ()
    return Offer(
        socket.gethostname(),
        cpus,
        offered,
        job,
        gpu_names=gpu_names(offered),
        skipped_gpus=skipped,
        gpu_memory={gpu: size for gpu in offered if (size := _memory_of(gpu, environment))},
        labels=tuple(labels),
    )


def gpu_names(gpu_ids: Sequence[str]) -> tuple[str, ...]:
    """Cluster-wide names of GPUs. They include the boot id, as machines may share a host name."""
    return tuple(f"{socket.gethostname()}/{_boot_id()}/{lock_name(gpu)}" for gpu in gpu_ids)


def machine_name() -> str:
    """A name that is equal for all the processes that share `LOCKS`, and for no others."""
    folder = LOCKS.stat()
    return f"{_boot_id() or socket.gethostname()}/{folder.st_dev}/{folder.st_ino}"


@functools.cache
def _boot_id() -> str:
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""


class _Nvml(NamedTuple):
    handles: dict[str, Any]
    """The usable GPUs by UUID. CUDA numbers only these, in this order."""
    refused: tuple[str, ...] = ()
    problem: str | None = None
    """NVML's error, unless the error only means that this process has no GPU."""


@functools.cache
def _nvml() -> _Nvml:
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return _Nvml({}, problem=None if error.value in absent else str(error))
    handles, refused, problem = {}, [], None
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            handles[pynvml.nvmlDeviceGetUUID(handle)] = handle
        except pynvml.NVMLError as error:
            refused.append(f"GPU {index}, which NVML refuses: {error}")
            problem = problem if error.value == pynvml.NVML_ERROR_NO_PERMISSION else str(error)
    return _Nvml(handles, tuple(refused), None if handles else problem)


def _nvidia_gpus() -> list[str]:
    handles, refused, problem = _nvml()
    if problem:
        raise InputError(
            f"NVML cannot list the GPUs ({problem}); "
            "name them with --gpu-ids or CUDA_VISIBLE_DEVICES"
        )
    ids = [each for uuid, handle in handles.items() for each in _mig_instances(uuid, handle)]
    # Use UUIDs if a GPU is split by MIG or refused, since CUDA's indices then differ from NVML's.
    return ids if refused or ids != list(handles) else list(map(str, range(len(ids))))


def _memory_of(gpu: str, environment: Mapping[str, str]) -> int:
    """A GPU's memory in bytes, or 0 if unknown. If the id may mean several, this is the least."""
    import pynvml

    # In CUDA's default order, which puts the fastest GPU first, an index may mean any GPU.
    is_any = gpu.isdecimal() and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    parent = gpu.removeprefix("MIG-").partition("/")[0]  # older drivers write MIG-GPU-8f2e/1/0
    meant = [
        instance
        for index, (uuid, handle) in enumerate(_nvml().handles.items())
        for name, instance in _mig_instances(uuid, handle).items()
        if is_any or gpu == str(index) or name.startswith(gpu) or uuid.startswith(parent)
    ]
    try:
        return min((int(pynvml.nvmlDeviceGetMemoryInfo(each).total) for each in meant), default=0)
    except pynvml.NVMLError:  # as where the GPU shares the system's memory
        return 0


def _mig_instances(uuid: str, handle: Any) -> dict[str, Any]:
    """The handles of a GPU's MIG instances by UUID, or the GPU's own if MIG is off."""
    import pynvml

    try:
        if pynvml.nvmlDeviceGetMigMode(handle)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return {uuid: handle}
    except pynvml.NVMLError:  # most GPUs and older drivers have no MIG
        return {uuid: handle}
    found = {}
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError):  # no instance has this index
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            found[pynvml.nvmlDeviceGetUUID(instance)] = instance
    return found


def nvml_handle(name: str) -> Any:
    """NVML's handle of the GPU or MIG instance with this `lock_name`, or `None`."""
    import pynvml

    if name.startswith("MIG-") and _nvml().handles:
        with contextlib.suppress(pynvml.NVMLError):
            return pynvml.nvmlDeviceGetHandleByUUID(name)
    return _nvml().handles.get(name)


def has_rocm_torch() -> bool:
    """Whether the installed torch is a ROCm build. Does not import torch."""
    torch = importlib.util.find_spec("torch")
    return bool(torch and Path(torch.origin or ".").parent.joinpath("lib/libtorch_hip.so").exists())


def _amd_gpus(environment: Mapping[str, str]) -> list[str]:
    """Machine-wide names of the AMD GPUs that HIP sees, honoring `ROCR_VISIBLE_DEVICES`."""
    if (mask := environment.get("ROCR_VISIBLE_DEVICES")) is not None:
        return re.findall(r"GPU-\w+|(?<![\w-])\d+", mask)
    usable = 0
    for node in _AMD_NODES.glob("*/properties"):
        with contextlib.suppress(OSError):  # a container or a job has not been given this GPU
            minor = re.search(r"(?m)^drm_render_minor ([1-9]\d*)$", node.read_text())
            usable += bool(minor and os.access(_AMD_DEVICES / f"renderD{minor[1]}", os.W_OK))
    return list(map(str, range(usable)))


def _lock_path(gpu: str) -> Path:
    return LOCKS / f"dasktrain-gpu-{lock_name(gpu)}.lock"


def lock_name(gpu: str) -> str:
    """A name that means the same GPU to every process of the machine."""
    for index, uuid in enumerate(_nvml().handles):
        if gpu == str(index) or (gpu.startswith("GPU-") and uuid.startswith(gpu)):
            return uuid
    if has_rocm_torch():
        gpu = {str(n): name for n, name in enumerate(_amd_gpus(os.environ))}.get(gpu, gpu)
    # Slurm can number each job's GPUs from 0, so a number is unique only within its job.
    job = os.environ.get("SLURM_JOB_ID", "") if gpu.isdecimal() else ""
    return f"{job}-{gpu}".strip("-").replace("/", "_")


class GpuLocks:
    """Keeps the machine's other workers off the GPUs that this worker's slots have been given."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()
        self._locks: dict[str, int] = {}

    def take(self, gpu_ids: Sequence[str], gpus: float) -> tuple[str, ...]:
        """Take a slot's share of all its GPUs, or of none. Returns the GPUs that were in use.

        A GPU in use is usually another worker's, but may belong to a slot of this worker that the
        master counted as closed too early.
        """
        share = gpu_share(gpus)
        in_use = [g for g in gpu_ids if self._taken[g] + share > WHOLE_GPU or not self._lock(g)]
        if not in_use:
            self._taken.update(dict.fromkeys(gpu_ids, share))
        self._unlock_unused()
        return tuple(in_use)

    def release(self, gpu_ids: Sequence[str], gpus: float) -> None:
        self._taken.subtract(dict.fromkeys(gpu_ids, gpu_share(gpus)))
        self._unlock_unused()

    def _unlock_unused(self) -> None:
        for gpu in [gpu for gpu in self._locks if not self._taken[gpu]]:
            with contextlib.suppress(PermissionError, FileNotFoundError):  # another user's file
                _lock_path(gpu).unlink()
            os.close(self._locks.pop(gpu))

    def _lock(self, gpu: str) -> bool:
        path = _lock_path(gpu)
        while gpu not in self._locks:
            # In a shared folder, O_CREAT is refused on another user's file.
            create = 0 if os.path.lexists(path) else os.O_CREAT | os.O_EXCL
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | create, 0o444)
            except (FileExistsError, FileNotFoundError):
                if not LOCKS.is_dir():
                    raise
                continue  # another worker has just made or removed the lock file
            if os.fstat(descriptor).st_uid == os.getuid():
                # systemd removes old files from /tmp, except those with the sticky bit.
                with contextlib.suppress(OSError):  # only Linux lets users set that bit on a file
                    os.fchmod(descriptor, 0o444)
                    os.fchmod(descriptor, 0o444 | stat.S_ISVTX)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            if os.fstat(descriptor).st_nlink:
                self._locks[gpu] = descriptor
            else:  # the previous holder has just removed the lock file
                os.close(descriptor)
        return True
