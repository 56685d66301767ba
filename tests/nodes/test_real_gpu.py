"""Whole runs on a real GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from dasktrain.core.state import events
from tests.api import test_lightning, test_transformers
from tests.fusion.test_runs import CODE
from tests.harness import result_of
from tests.steps import train

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]


@pytest.fixture
def gpu(project):
    project.env["CUDA_VISIBLE_DEVICES"] = GPU
    return project


def step(function, name="fit", **keys):
    return train("", name, **{"from": None}, **keys) | {"function": f"GPU:{function}"}


def test_a_trial_sees_only_its_device_and_its_memory_is_freed(gpu):
    gpu.write("GPU.py", """
        import torch

        def fill(trial):
            free, total = torch.cuda.mem_get_info()
            held = torch.empty(int(0.6 * free), dtype=torch.uint8, device=trial.device)
            return {"count": torch.cuda.device_count(), "free": free / total, "held": len(held)}

        def count(trial):
            return {"count": torch.cuda.device_count()}
    """)  # fmt: skip
    fills = [step("fill", name, repeats=3, concurrency=1) for name in ("one", "two")]
    gpu.pipeline(*fills, step("count", "none", resources={"gpus": 0}))
    gpu.run(env={"CUDA_VISIBLE_DEVICES": None})
    run = gpu.open()
    seen = [record.performance for name in ("one", "two") for record in run[name].records]
    assert {trial["count"] for trial in seen} == {1}
    assert min(trial["free"] for trial in seen) > 0.8 * seen[0]["free"]
    assert run["none"].best.performance == {"count": 0}


def test_the_probe_passes_a_gpu_and_fails_one_that_is_not_there():
    code = "from dasktrain.runner.checks import probe_gpus; print(*probe_gpus(sys.argv[1:]))"
    failed = subprocess.check_output([sys.executable, "-c", f"import sys; {code}", GPU, "99"])
    assert failed.split() == [b"99"]


def test_a_trial_that_outgrows_its_share_gets_a_larger_one(gpu):
    gpu.write("GPU.py", """
        import time

        import torch

        def fill(trial):
            total = torch.cuda.mem_get_info()[1]
            held = torch.empty(int(0.55 * total), dtype=torch.uint8, device=trial.device)
            time.sleep(3)
            return {"held": len(held), "seed": trial.seed}
    """)  # fmt: skip
    gpu.pipeline(step("fill", repeats=3, resources={"gpus": 0.25}))
    gpu.run(cpus=4)
    assert [record.status for record in gpu.open()["fit"].records] == ["finished"] * 3
    assert len(gpu.events("fit", events.AttemptStarted)) > 3


@pytest.mark.parametrize(
    "at_import", ["", "torch.ones(1).cuda()"], ids=["forked", "CUDA at import"]
)
def test_a_paused_function_draws_what_an_unpaused_one_does(gpu, at_import):
    gpu.write("GPU.py", f"""
        import torch
        {at_import}

        def draw(trial):
            for epoch in range((trial.restore() or 0) + 1, 7):
                drawn = torch.rand(1, device=trial.device)
                trial.report({{"loss": trial.params["x"], "drawn": drawn}}, checkpoint=epoch)
    """)  # fmt: skip
    space = {"params.x": {"choice": [1, 2, 3, 4]}}
    search = {"type": "search", "sampler": "grid", "space": space, "objectives": {"loss": "min"}}
    drawn = []
    for pruner in ({"pruner": "auto", "reproducible": 4}, {}):
        gpu.out = gpu.base / "runs" / str(len(drawn))
        gpu.pipeline(step("draw", resources={"gpus": 0.5}, **search, **pruner))
        gpu.run()
        drawn.append([row["drawn"] for row in gpu.open()["fit"].best.history])
        assert bool(gpu.events("fit", events.TrialPaused)) == bool(pruner)
    assert drawn[0] == drawn[1] and len(set(drawn[0])) == 6


@pytest.mark.parametrize(("fuse", "gpus"), [(1, 0.25), (4, 1)], ids=["shared", "fused"])
def test_a_killed_search_ends_with_the_same_bits(gpu, fuse, gpus):
    gpu.write("net.py", CODE)
    trainer = {"fuse": fuse, "epochs": 40, "checkpoint_seconds": 0, "deterministic": True}
    gpu.pipeline(
        {"name": "search", "type": "search", "model": "net:net", "data": "net:data", "trials": 8}
        | {"space": {"trainer.optimizer.lr": {"loguniform": [0.001, 0.1]}}, "sampler": "random"}
        | {"trainer": trainer, "resources": {"gpus": gpus}}
    )
    gpu.run(cpus=4)
    whole, gpu.out = result_of(gpu.out), gpu.base / "runs" / "killed"
    running = gpu.start_run(cpus=4)
    journal = gpu.out / "output" / "search" / ".reports"
    running.until(lambda: journal.exists() and gpu.events("search", events.CheckpointSaved))
    running.kill()
    gpu.assert_no_process_is_left()
    gpu.run(cpus=4)
    assert result_of(gpu.out) == whole


def test_the_example_script_is_searched_on_a_shared_gpu(gpu):
    gpu.copy("examples/script")
    gpu.run("--set", "steps.sweep.resources.gpus=0.25", cpus=4)
    run = gpu.open()
    assert run["sweep"].best.devices == [GPU]
    assert all(each.is_cuda for each in torch.load(run["sweep"].best.weights_path).values())
    assert run["test"].best.performance["test_accuracy"] > 0.8


def test_a_paused_script_has_the_scores_of_an_unpaused_one(gpu):
    gpu.copy("examples/script")
    shared = ["--set", "steps.sweep.resources.gpus=0.125", "--set", "steps.sweep.sampler=random"]
    gpu.run(*shared, "--set", "steps.sweep.reproducible=6", cpus=8)
    paused, gpu.out = gpu.open()["sweep"].best, gpu.base / "runs" / "unpaused"
    gpu.run(*shared, "--set", "steps.sweep.pruner=null", cpus=8)
    whole = gpu.open()["sweep"].records[paused.worker_id]
    assert paused.attempts > whole.attempts and paused.history == whole.history


@pytest.mark.parametrize(
    "test",
    [
        test_lightning.test_a_module_is_searched_and_pruned_and_survives_kills_within_a_slurm_job,
        test_transformers.test_a_trainer_is_searched_pruned_killed_within_an_epoch_and_resumed,
    ],
    ids=["lightning", "transformers"],
)
def test_a_frameworks_trial_resumes_with_the_same_bits(gpu, gates, test):
    test(gpu, gates)
    assert gpu.open()["killed"].best.devices == [GPU]


def shown_by_top(project):
    (host,) = json.loads(project.cli("top", "--json"))["hosts"]
    return next(each for each in host["gpus"] if each["id"] == GPU)


def test_a_run_waits_for_a_gpu_that_another_program_fills(gpu):
    fill = "import signal, torch; x = torch.ones(2**30).cuda(); print('full', flush=True); signal.pause()"
    other = gpu.spawn([sys.executable, "-c", fill])
    other.until_it_says("full")
    shown = shown_by_top(gpu)
    assert shown["program"]["pid"] == other.pid
    assert 2**32 < shown["memory_used"] < shown["memory_total"]
    gpu.write("GPU.py", "def nothing(trial): return {}")
    gpu.pipeline(step("nothing", resources={"gpu_memory": "2GB"}))
    waiting = gpu.start_run()
    waiting.until_it_says(f"(pid {other.pid})")
    assert not gpu.events("fit", events.AttemptStarted)
    other.kill()
    waiting.ends()


def test_a_pre_empted_trainer_frees_the_memory_and_ends_with_the_same_bits(gpu, gates):
    gpu.write("net.py", CODE)
    gpu.write("GPU.py", """
        import time

        import gates, torch

        class Hog:
            def on_start(self, training):
                torch.empty(int(0.6 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")

            def on_batch_end(self, training):
                gates.note("step")
                time.sleep(0.2 * (gates.FOLDER / "hold-step").exists())

        def urgent(trial):
            free, total = torch.cuda.mem_get_info()
            return {"free": free / total}
    """)  # fmt: skip
    trainer = {"epochs": 40, "deterministic": True, "callbacks": ["GPU:Hog"]}
    work = {"type": "train", "model": "net:net", "data": "net:data", "trainer": trainer, "seed": 1}
    gpu.pipeline({"name": "hit", **work}, {"name": "calm", "from": None, "after": ["hit"], **work})
    gates.hold("step")
    low = gpu.start_run()
    low.until(lambda: gates.notes, "training")
    assert shown_by_top(gpu)["trial"] == "hit #0"
    run, gpu.out, gpu.file = gpu.open(), gpu.base / "runs" / "urgent", gpu.folder / "urgent.yaml"
    gpu.pipeline(step("urgent"), priority=1)
    gpu.run()
    assert gpu.open()["fit"].best.performance["free"] > 0.8
    gates.release("step")
    low.ends()
    gpu.out = run.folder
    hit, calm = (gpu.open()[name].best for name in ("hit", "calm"))
    assert (hit.attempts, calm.attempts) == (2, 1)
    torch.testing.assert_close(*(torch.load(r.weights_path) for r in (hit, calm)), rtol=0, atol=0)


def test_rerun_gives_the_score_on_the_gpu_and_export_a_model_for_the_cpu(gpu):
    gpu.write("net.py", CODE)
    trainer = {"epochs": 3, "deterministic": True}
    gpu.pipeline(
        {"name": "fit", "type": "train", "model": "net:net", "data": "net:data", "trainer": trainer}
    )
    gpu.run()
    assert gpu.open()["fit"].best.devices == [GPU]
    said = gpu.cli("rerun", gpu.out, "fit", 0)
    assert "The objectives equal the record." in said and "CPU" not in said
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    assert "runs on the CPU here" in gpu.cli("rerun", gpu.out, "fit", 0, env=no_gpu)
    gpu.cli("export", gpu.out, "model")
    gpu.spawn(
        [sys.executable, "-c", "import load; load.load_model()"], gpu.base / "model", no_gpu
    ).ends()
