"""Commands whose ranks are started by torchrun, accelerate, Lightning or `mp.spawn`."""

import signal

import psutil
import pytest

from dasktrain.scripts.hooks.launchers import own_mask
from dasktrain.scripts.process import killing_signal
from dasktrain.scripts.scores.output import rank_status_in
from dasktrain.spec.work import CommandWork
from tests.nodes.test_gpus import unique_ids

ACCELERATE = "python -m accelerate.commands.launch"
JOB = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NAME": "worker",
    "SLURM_NTASKS": "1",
    "SLURM_PROCID": "0",
    "PMI_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "3",
    "JSM_NAMESPACE_RANK": "3",
    "LOCAL_RANK": "3",
}


def step(name, command, **keys):
    return {"name": name, "type": "train", "command": command, **keys}


@pytest.mark.parametrize(
    ("mask", "gpus", "own"),
    [
        (None, "4 5", "4,5"),
        ("5", "4 5", "5"),
        ("1", "4 5", "5"),
        ("0,1", "1 2", "1,2"),
        ("2, 3", "4 5", "4,5"),
        ("0,1,2", "GPU-a", "GPU-a"),
        ("0", "", ""),
        ("", "4", ""),
        ("-1", "4", "-1"),
    ],
)
def test_a_mask_that_a_command_sets_is_kept_to_the_trials_gpus(mask, gpus, own):
    assert own_mask(mask, gpus.split()) == own


@pytest.mark.parametrize(
    ("run", "status", "line", "number"),
    [
        ("python t.py", -9, "", 9),
        ("python t.py", 137, "", None),
        ("python t.py", 247, "", None),
        ("bash t.sh", 137, "", 9),
        ("deepspeed t.py", 247, "", 9),
        ("deepspeed t.py", 255, "", None),
        ("torchrun t.py", 1, "E0101 api.py:984] failed (exitcode: -11) local_rank: 1", 11),
        ("torchrun t.py", 1, "E0101 api.py:984] failed (exitcode: 1) local_rank: 1", None),
    ],
)
def test_an_exit_status_stands_for_a_signal_only_behind_a_launcher(run, status, line, number):
    assert killing_signal(status, CommandWork({"command": run}), rank_status_in(line)) == number


SAVES_ON_SIGTERM = """
    import multiprocessing, os, signal, sys, time
    import gates

    def load(ready):
        ready.send(None)
        time.sleep(600)

    def train(rank, name):
        signals, (ours, theirs) = [], multiprocessing.Pipe()
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        if rank == 0:
            worker = multiprocessing.get_context(sys.argv[2]).Process(target=load, args=[theirs])
            worker.start()
            ours.recv()
        gates.note("training", name, os.getpid())
        while not signals:
            time.sleep(0.02)
        if rank:
            sys.exit(143)  # which makes a launcher end the other ranks
        gates.hold("saving")
        print("saved")
        gates.note("saved", name, len(signals), worker.is_alive())
        worker.kill()

    if __name__ == "__main__":
        if sys.argv[1] == "spawn":
            import torch.multiprocessing
            torch.multiprocessing.start_processes(train, ["spawn"], 2, start_method="fork")
            gates.note("went on")
        else:
            train(int(os.environ.get("RANK", 0)), sys.argv[1])
"""


def test_a_stop_reaches_each_rank_once_and_nothing_that_it_needs_to_save(project, gates):
    project.write("t.py", SAVES_ON_SIGTERM)
    commands = {
        "torchrun": "python -m torch.distributed.run --nproc-per-node 2 t.py torchrun spawn",
        "accelerate": f"{ACCELERATE} t.py accelerate forkserver",
        "spawn": "python t.py spawn fork",
        "shell": "sh -c 'python t.py shell spawn | tee out; python t.py later fork'",
    }
    search = {"type": "search", "sampler": "grid", "objectives": {"loss": "min"}}
    space = {"params.x": {"choice": list(commands.values())}}
    project.pipeline(step("s", "env -S {params.x}", space=space, **search), grace=200)
    gates.hold("saving")
    run = project.start_run(cpus=4)
    run.until(lambda: len(gates.notes) == 6, "six ranks")
    ranks = [int(note.split()[-1]) for note in gates.notes]
    run.signal(signal.SIGTERM)
    run.until(lambda: sum(map(psutil.pid_exists, ranks)) <= 4, "the second ranks' end")
    gates.release("saving")
    run.ends(143)
    assert sorted(gates.notes[6:]) == sorted(f"saved {name} 1 True" for name in commands)


DIES_ONCE = """
    import os, signal, sys
    import gates

    gates.note(os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("MASTER_PORT"))
    if not (mark := gates.FOLDER / sys.argv[1]).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    print("val_loss: 1")
"""
SAVED_CONFIG = """
    compute_environment: LOCAL_MACHINE
    distributed_type: {}
    gpu_ids: "{}"
    num_processes: {}
    num_machines: 1
    main_process_port: 29500
    use_cpu: false
"""


def test_accelerate_keeps_to_the_trials_gpus_and_its_killed_script_is_retried(project, gates):
    project.write("t.py", DIES_ONCE)
    project.write("one.yaml", SAVED_CONFIG.format("'NO'", "0", 2))
    project.write("two.yaml", SAVED_CONFIG.format("MULTI_GPU", "0,1", 2))
    keys, (gpu,) = {"resources": {"gpus": 1}}, unique_ids(1)
    project.pipeline(
        step("one", f"{ACCELERATE} --config_file one.yaml t.py one", **keys),
        step("two", f"{ACCELERATE} --config_file two.yaml t.py two", **keys),
    )
    said = project.run("--gpu-ids", gpu, status=1)
    assert project.open()["one"].best.attempts == 2
    masks, ports = zip(*map(str.split, gates.notes), strict=True)
    assert masks == (gpu, gpu)
    assert all(port.isdecimal() and port != "29500" for port in ports)
    assert "set resources.gpus to 2" in said


FABRIC = """
    import os, torch, gates
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, num_nodes=2)
    fabric.launch()
    total = fabric.all_reduce(torch.tensor(2.0**fabric.global_rank), reduce_op="sum")
    gates.note(fabric.global_rank, fabric.world_size)
    fabric.barrier()
    print("val_loss:", total.item() + fabric.global_rank)
"""


def test_lightning_starts_its_ranks_on_each_node_of_a_slurm_job(project, gates):
    project.write("t.py", FABRIC)
    project.pipeline(step("fit", "python t.py", resources={"nodes": 2}))
    project.env |= JOB
    master = project.start_master("--cpus", 1)
    project.start_worker().ends()
    master.ends()
    assert sorted(gates.notes) == ["0 4", "1 4", "2 4", "3 4"]
    assert project.open()["fit"].best.performance["val_loss"] == 15


def test_a_function_sees_the_job_but_not_the_workers_task(project, gates):
    project.write("f.py", f"""
        import os, gates

        SEEN = sorted(os.environ.keys() & {set(JOB)})

        def fit(trial):
            gates.note(*SEEN, os.environ["PMI_SIZE"])
    """)  # fmt: skip
    project.pipeline({"name": "fit", "type": "train", "function": "f:fit"}, env={"PMI_SIZE": "1"})
    project.run(env=JOB)
    assert gates.notes == ["PMI_SIZE SLURM_JOB_ID SLURM_JOB_NAME 1"]
