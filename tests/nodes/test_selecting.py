"""`resources.labels` and `resources.gpu_memory`, on pretend GPUs behind a mock NVML."""

import pytest

from dasktrain.core.state.events import AttemptStarted
from dasktrain.spec.pipeline import Resources
from dasktrain.spec.schema.settings import problems_in
from tests.machines import patched
from tests.nodes.test_gpus import seen_in, step, unique_ids
from tests.steps import open_gates, train


def with_gpus(project, sizes):
    """The environment of a machine whose NVML lists these GPUs, by UUID, with their GiB."""
    code = f"""
        import pynvml, types
        sizes = {sizes!r}
        pynvml.nvmlInit, pynvml.nvmlDeviceGetCount = lambda: None, lambda: len(sizes)
        pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetUUID = list(sizes).__getitem__, str
        pynvml.nvmlDeviceGetMigMode = lambda gpu: [0, 0]
        pynvml.nvmlDeviceGetMemoryInfo = lambda gpu: types.SimpleNamespace(total=sizes[gpu] << 30, used=0)
    """
    return patched(project, code) | {"CUDA_VISIBLE_DEVICES": None}


@pytest.mark.parametrize(
    ("resources", "cause"),
    [
        ({"gpu_memory": 40}, "a size such as 40GB"),
        ({"gpu_memory": "0GB"}, "a size such as 40GB"),
        ({"gpu_memory": "lots"}, "a size such as 40GB"),
        ({"labels": "a100"}, "must be a list"),
        ({"labels": [4090]}, "in quotes"),
        ({"labels": ["a,b"]}, "a name of letters"),
    ],
)
def test_a_bad_size_or_label_is_refused(resources, cause):
    ((_, problem),) = problems_in(resources, Resources, "resources")
    assert cause in problem


def test_run_uses_only_large_gpus_and_refuses_what_the_machine_lacks_before_writing(functions):
    env = with_gpus(functions, dict(zip(unique_ids(2), (16, 40), strict=True)))
    big = step("big", 1, 3, gpu_memory="40GB", labels=["ssd"])
    functions.pipeline(step("none", 1, 1, gpus=0, gpu_memory="80GB"), big)
    said = functions.run(status=2, env=env)
    assert "needs cpus: 1, gpus: 1, gpu_memory: 40GB and labels: [ssd]" in said
    assert "offers 2 cores, GPUs 0,1 of 17.2GB,42.9GB, no label" in said
    assert "NVML gives no GPU memory" in functions.run("--label", "ssd", "--gpu-ids", "pretend", status=2)  # fmt: skip
    assert "each label must be" in functions.run("--label", "a,b", status=2)
    assert not functions.out.exists()
    functions.run("--label", "ssd", env=env)
    assert [trial["mask"] for trial in seen_in(functions, "big")] == ["1"] * 3


def test_a_master_says_what_no_worker_has_and_auto_goes_by_the_labelled_ones(functions):
    gated = {"params": {"gated": True, "epochs": 1}, "resources": {"labels": ["ssd"]}}
    functions.pipeline(train("counting", **gated), train("quick", "big", resources={"gpu_memory": "80GB"}))  # fmt: skip
    assert "runs no trials" in functions.cli("master", functions.file, "--label", "ssd", status=2)
    master = functions.start_master()
    functions.start_worker(env=with_gpus(functions, {unique_ids(1)[0]: 16}))
    master.until_it_says("fit: no node has cpus: 1 and labels: [ssd]")
    master.until_it_says("big: no node has cpus: 1, gpus: 1 and gpu_memory: 80GB")
    assert ": 1 core, GPUs 0 of 17.2GB, no label" in master.output
    assert "idle: fit needs cpus: 1 and labels: [ssd]" in functions.cli("status", functions.out)
    functions.start_worker("--label", "ssd", "--label", "other")
    master.until_it_says("fit: each trial gets no GPU")
    assert "not started with --hosts" in functions.cli("set", functions.out, "hosts=a", status=2)
    said = functions.cli("set", functions.out, "steps.big.resources.gpu_memory=24GB")
    assert "no node has cpus: 1, gpus: 1 and gpu_memory: 24GB" in said
    assert "no node" not in functions.cli("set", functions.out, "steps.big.resources.gpu_memory=16GB")  # fmt: skip
    open_gates(functions, "go-1")
    master.ends()
    assert [each.devices for each in functions.events("big", AttemptStarted)] == [["0"]]
