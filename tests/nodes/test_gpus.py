import itertools
import json
import secrets
from collections import Counter

import pytest
import torch

from tests.steps import train


def step(name, together, repeats, **resources):
    params = {"step": name, "together": together}
    return train(
        "looks_around", name, params=params, repeats=repeats, resources=resources, **{"from": None}
    )


def seen_in(project, name):
    return [json.loads((r.folder / "seen.json").read_text()) for r in project.open()[name].records]


def most_on_one_gpu(seen):
    moments = (trial["start"] for trial in seen)
    return max(
        count
        for moment in moments
        for count in Counter(
            gpu for t in seen if t["start"] <= moment < t["end"] for gpu in t["mask"].split(",")
        ).values()
    )


def unique_ids(count):
    """GPUs are locked for the whole machine, so tests that run side by side need their own."""
    return [
        f"{kind}-{secrets.token_hex(4)}"
        for kind in itertools.islice(itertools.cycle(["GPU", "MIG"]), count)
    ]


def test_whole_fractional_and_multiple_gpus_are_never_double_booked(functions):
    functions.pipeline(
        step("auto", 4, 12),
        step("quarter", 16, 32, gpus=0.25),
        step("pair", 2, 6, gpus=2, cpus=3),
        step("four", 1, 2, gpus=4),
        step("none", 1, 2, gpus=0, fresh_process=True),
    )
    said = functions.run("--gpu-ids", "0,1,2,3", cpus=16, env={"OMP_NUM_THREADS": None})
    assert "auto: each trial gets 1 GPU (gpus: auto)" in said
    for name, gpu_ids, sharing in (
        ("auto", 1, 1),
        ("quarter", 1, 4),
        ("pair", 2, 1),
        ("four", 4, 1),
    ):
        seen = seen_in(functions, name)
        assert {len(trial["mask"].split(",")) for trial in seen} == {gpu_ids}
        assert {gpu for trial in seen for gpu in trial["mask"].split(",")} == set("0123")
        assert most_on_one_gpu(seen) == sharing
        for trial, record in zip(seen, functions.open()[name].records, strict=True):
            assert trial["mask"] == trial["mask_at_import"] == ",".join(record.devices)
            assert (trial["device"], trial["torch"]) == ("cuda", False)
            assert trial["threads"] == ("3" if name == "pair" else "1")
    assert len({trial["pid"] for trial in seen_in(functions, "auto")}) == 4, "runners stay warm"
    without = seen_in(functions, "none")
    assert [(trial["mask"], trial["device"]) for trial in without] == [("", "cpu")] * 2
    assert without[0]["pid"] != without[1]["pid"]


@pytest.mark.parametrize(
    "gpu_ids", [["4", "5", "6", "7"], None], ids=["numbers", "GPU and MIG ids"]
)
def test_the_masks_ids_reach_trials_unchanged_and_so_do_the_users_threads(functions, gpu_ids):
    gpu_ids = gpu_ids or unique_ids(4)
    functions.pipeline(step("fit", 4, 4))
    functions.run(cpus=4, env={"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids), "OMP_NUM_THREADS": "5"})
    seen = seen_in(functions, "fit")
    assert sorted(trial["mask"] for trial in seen) == sorted(gpu_ids)
    assert {trial["threads"] for trial in seen} == {"5"}


def test_late_larger_and_overlapping_nodes_have_all_their_gpus_used_and_none_twice(functions):
    gpu_ids = unique_ids(4)
    functions.pipeline(step("fit", 4, 12, gpus=1), step("big", 1, 1, gpus=5))
    master = functions.start_master()
    small = functions.start_worker("--gpu-ids", gpu_ids[0], cpus=4)
    small.until((functions.gates / "fit-0").exists)
    functions.start_worker("--gpu-ids", ",".join(gpu_ids), cpus=4)
    master.until_it_says("big: waiting for a node with cpus: 1 and gpus: 5")
    seen = seen_in(functions, "fit")
    assert {trial["mask"] for trial in seen} == set(gpu_ids)
    assert most_on_one_gpu(seen) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the pretend GPU must be unusable")
def test_the_trainer_never_falls_back_to_the_cpu(fixed):
    said = fixed.run("--gpu-ids", unique_ids(1)[0], status=1)
    assert "this machine cannot run it" in said
    assert "torch" in said
    assert not fixed.open()["search"].records
