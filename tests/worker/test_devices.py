import os

import pynvml
import pytest

from dasktrain.errors import InputError
from dasktrain.protocol.wire import Offer
from dasktrain.worker import devices
from dasktrain.worker.devices import CardLocks, make_offer, parse_ids
from dasktrain.worker.scratch import Scratch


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


def test_a_card_is_shared_within_a_worker_up_to_the_whole_and_never_with_another_worker():
    one, other = CardLocks(), CardLocks()
    assert [one.take(["1"], gpus) for gpus in (0.5, 0.25, 0.5, 0.25)] == [(), (), ("1",), ()]
    assert other.take(["2", "1"], 2) == ("1",)
    assert one.take(["2"], 1) == (), "a slot that is refused holds on to none of its cards"
    for gpus in (0.5, 0.25, 0.25):
        assert other.take(["1"], 1) == ("1",)
        one.give_back(["1"], gpus)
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


def test_a_card_that_nvml_has_lost_is_not_taken_for_no_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_nvml_cards", lambda: (["GPU-a"], "GPU is lost"))
    with pytest.raises(InputError, match=r"GPU is lost.*--gpu-ids"):
        make_offer(1, None)
    assert make_offer(1, ["0"]).gpu_ids == ("0",)


def test_a_card_that_mig_has_split_is_offered_as_its_instances(monkeypatch):
    def mode(card):
        if card == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    def instance(card, place):
        if place == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return f"MIG-{card}-{place}"

    monkeypatch.setattr(devices, "_nvml_cards", lambda: (["GPU-a", "GPU-b"], None))
    for name, stand_in in {
        "GetHandleByIndex": int,
        "GetMigMode": mode,
        "GetMaxMigDeviceCount": lambda card: 3,
        "GetMigDeviceHandleByIndex": instance,
        "GetUUID": str,
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", stand_in)
    assert devices.offered_gpus(None, {}) == ("GPU-a", "MIG-1-0", "MIG-1-2")
