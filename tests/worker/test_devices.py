import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from dasktrain.core.schedule.dispatcher import Dispatcher
from dasktrain.core.slots import NodeState, ResourceRequest
from dasktrain.errors import InputError
from dasktrain.protocol.node_messages import Offer
from dasktrain.spec.schema.node_traits import bytes_in
from dasktrain.worker import devices
from dasktrain.worker.devices import GpuLocks, make_offer, parse_ids
from dasktrain.worker.scratch import Scratch
from tests.harness import require, write_files_in


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "LOCKS", tmp_path)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


@pytest.mark.parametrize(
    ("mask", "ids"),
    [
        ("4,5, 6", ("4", "5", "6")),
        ("", ()),
        ("-1", ()),
        ("NoDevFiles", ()),
        ("0,-1,1", ("0",)),
        ("GPU-8f2e,MIG-GPU-1/2/0", ("GPU-8f2e", "MIG-GPU-1/2/0")),
    ],
)
def test_the_mask_says_which_gpus_a_node_offers(monkeypatch, mask, ids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert make_offer(1, None).gpu_ids == ids
    assert make_offer(1, ("9",)).gpu_ids == ("9",)


def test_a_node_offers_no_more_cores_than_its_job_was_given(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert (make_offer(None, ()).cpus, make_offer(3, ()).cpus) == (1, 3)


def test_a_gpu_listed_twice_is_refused():
    with pytest.raises(InputError, match="each GPU once"):
        parse_ids("0,0")


@pytest.mark.parametrize(
    ("cpus", "gpus", "slots"),
    [(1, 0, 32), (1, 1, 4), (1, 3, 1), (1, 0.25, 16), (4, 0.25, 8), (1, 0.3, 12), (1, 5, 0)],
)
def test_slots_follow_the_scarcer_resource(cpus, gpus, slots):
    assert Offer("host", 32, ("0", "1", "2", "3")).slots(cpus, gpus) == slots


def test_a_gpu_is_shared_within_a_worker_up_to_the_whole_and_never_with_another_worker():
    one, other = GpuLocks(), GpuLocks()
    assert [one.take(["1"], gpus) for gpus in (0.5, 0.25, 0.5, 0.25)] == [(), (), ("1",), ()]
    assert other.take(["2", "1"], 2) == ("1",)
    assert one.take(["2"], 1) == (), "a slot that is refused holds on to none of its GPUs"
    for gpus in (0.5, 0.25, 0.25):
        assert other.take(["1"], 1) == ("1",)
        one.release(["1"], gpus)
    assert other.take(["1"], 1) == ()


def test_the_cache_is_bounded_and_distrusts_a_file_that_was_written_to(tmp_path):
    scratch = Scratch(tmp_path, cache_bytes=25)
    for name in "abc":
        (scratch.root / name).write_text("0123456789")
        scratch.add_to_cache(name, scratch.root / name)
    assert scratch.take_cached("a", scratch.new_path("use"))
    scratch.trim_cache()
    os.utime(scratch.root / "c")
    assert [scratch.take_cached(name, scratch.new_path("use")) for name in "abc"] == [
        True,
        False,
        False,
    ]


def test_what_a_killed_worker_left_is_swept_and_a_living_ones_is_not(tmp_path):
    living, killed = Scratch(tmp_path), Scratch(tmp_path)
    os.close(killed._lock)
    Scratch(tmp_path)
    assert (living.root.exists(), killed.root.exists()) == (True, False)


@pytest.fixture
def nvml(monkeypatch):
    """Call it with each GPU's UUID, or with the error that its handle is refused with."""

    def install(*gpus, split=(), mib=None):
        def memory(gpu):
            if gpu not in (mib or {}):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return SimpleNamespace(total=mib[gpu] << 20)

        def handle(index):
            if isinstance(gpus[index], int):
                raise pynvml.NVMLError(gpus[index])
            return gpus[index]

        def mode(gpu):
            if gpu not in split:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

        def instance(gpu, place):
            if place == 1:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return f"MIG-{place}"

        for name, stand_in in {
            "Init": lambda: None,
            "DeviceGetCount": lambda: len(gpus),
            "DeviceGetHandleByIndex": handle,
            "DeviceGetMigMode": mode,
            "DeviceGetMaxMigDeviceCount": lambda gpu: 3,
            "DeviceGetMigDeviceHandleByIndex": instance,
            "DeviceGetUUID": str,
            "DeviceGetMemoryInfo": memory,
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", stand_in)
        devices._nvml.cache_clear()

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield install
    devices._nvml.cache_clear()


def test_a_gpu_that_nvml_refuses_is_skipped_and_named(nvml):
    nvml("GPU-a", "GPU-b")
    assert make_offer(1, None).gpu_ids == ("0", "1")
    nvml(pynvml.NVML_ERROR_NO_PERMISSION, "GPU-b", pynvml.NVML_ERROR_GPU_IS_LOST, "GPU-d")
    offer, said = make_offer(1, None), []
    assert offer.gpu_ids == ("GPU-b", "GPU-d")
    Dispatcher(said.append, float, "master").add_node(NodeState("node", offer))
    assert ["GPU 0" in said[0].text, "GPU 2" in said[1].text, "lost" in said[1].text] == [True] * 3
    nvml(pynvml.NVML_ERROR_NO_PERMISSION)  # a job that was given none
    assert make_offer(1, None).gpu_ids == ()


def test_a_gpu_that_nvml_has_lost_is_not_taken_for_no_gpus(nvml):
    nvml(pynvml.NVML_ERROR_GPU_IS_LOST)
    with pytest.raises(InputError, match=r"GPU is lost.*--gpu-ids"):
        make_offer(1, None)
    assert make_offer(1, ["0"]).gpu_ids == ("0",)


def test_a_gpu_that_mig_has_split_is_offered_as_its_instances(nvml):
    nvml("GPU-a", "GPU-b", split=["GPU-b"])
    assert devices.offered_gpus(None, {}) == ("GPU-a", "MIG-0", "MIG-2")


def test_each_way_to_name_a_gpu_gives_its_memory_or_the_least_that_it_may_have(nvml):
    sizes = {"GPU-aa": 80, "GPU-bb": 40, "MIG-0": 20, "MIG-2": 10}
    nvml("GPU-aa", "GPU-bb", "GPU-cc", split=["GPU-bb"], mib=sizes)

    def mib(gpu_ids, **environment):
        offer = make_offer(1, gpu_ids, environment=environment)
        return {gpu: size >> 20 for gpu, size in offer.gpu_memory.items()}

    assert mib(None) == {"GPU-aa": 80, "MIG-0": 20, "MIG-2": 10}
    assert mib(["0", "1", "7", "pretend"]) == {"0": 80, "1": 10}
    assert mib(["GPU-a", "MIG-GPU-bb/1/0"]) == {"GPU-a": 80, "MIG-GPU-bb/1/0": 10}
    nvml("GPU-aa", "GPU-bb", mib=sizes)
    assert mib(None, CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == {"0": 80}
    assert mib(None, CUDA_VISIBLE_DEVICES="0") == {"0": 40}, "CUDA's order is not NVML's"


@pytest.mark.parametrize(
    ("mib", "enough", "too_much"),
    [
        (15109, "16GB", "16GiB"),  # T4
        (22731, "24GB", "25GB"),  # A10G
        (24564, "24GiB", "32GB"),  # RTX 4090
        (40536, "40GB", "48GB"),  # A100
        (45634, "48GB", "50GB"),  # A40
        (11264, "11GB", "12GB"),  # RTX 2080 Ti
        (4864, "5000MB", "6G"),  # MIG 1g.5gb
    ],
)
def test_a_gpu_has_the_memory_that_it_is_sold_with(nvml, mib, enough, too_much):
    nvml("GPU-a", mib={"GPU-a": mib})
    requests = (ResourceRequest(1, 1, gpu_memory=bytes_in(size)) for size in (enough, too_much))
    assert [request.slots_on(make_offer(1, None)) for request in requests] == [1, 0]


@pytest.mark.parametrize(
    ("masks", "ids"),
    [
        ({}, ("0", "1")),
        ({"ROCR_VISIBLE_DEVICES": "4,GPU-1a,6"}, ("0", "1", "2")),
        ({"ROCR_VISIBLE_DEVICES": ""}, ()),
        ({"HIP_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "0"}, ("2", "3")),
    ],
)
def test_amd_gpus_are_offered_if_torch_is_built_for_them(tmp_path, monkeypatch, nvml, masks, ids):
    minors = enumerate([0, 128, 129, 130])  # a CPU, and a GPU whose device file is withheld
    files = {f"{n}/properties": f"cpu_cores_count 0\ndrm_render_minor {m}\n" for n, m in minors}
    write_files_in(tmp_path, files | {"renderD128": "", "renderD130": "", "torch/__init__.py": ""})
    monkeypatch.setattr(devices, "_AMD_NODES", tmp_path)
    monkeypatch.setattr(devices, "_AMD_DEVICES", tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    nvml()
    assert devices.offered_gpus(None, {}) == ()
    write_files_in(tmp_path, {"torch/lib/libtorch_hip.so": ""})
    assert devices.offered_gpus(None, dict(masks)) == ids


def test_systemds_cleaning_of_tmp_spares_the_cache_and_the_gpu_locks(tmp_path):
    require("systemd-tmpfiles", "--version")
    scratch, locks = Scratch(tmp_path), GpuLocks()
    (scratch.root / "a").touch()
    scratch.add_to_cache("a", scratch.root / "a")
    assert locks.take(["1"], 1) == ()
    (tmp_path / "unused").touch()
    rule = f"e {tmp_path} - - - 0"  # whatever its age
    subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=rule, text=True, check=True)
    assert not (tmp_path / "unused").exists()
    assert (scratch.take_cached("a", scratch.new_path("use")), GpuLocks().take(["1"], 1)) == (
        True,
        ("1",),
    )


def test_a_cache_that_was_removed_is_made_again(tmp_path):
    scratch = Scratch(tmp_path)
    (scratch.root.parent / "cache").rmdir()
    scratch.trim_cache()
    (scratch.root / "a").touch()
    scratch.add_to_cache("a", scratch.root / "a")
