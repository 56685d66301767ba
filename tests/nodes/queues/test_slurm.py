"""Against a real Slurm."""

import re
import shutil
import signal
import sys
from collections import Counter

import pytest

from tests.harness import DASKTRAIN, ROOT, result_of, wait_until
from tests.nodes.test_gangs import WORK, assert_same, step

# The first test on a machine also installs the queue system, or waits for another that does.
pytestmark = pytest.mark.timeout(900)


def queues(*partitions, **keys):
    return {"system": "slurm", "walltime": "00:20:00", "partitions": list(partitions), **keys}


def submit(slurm, *arguments):
    log = str(slurm.project.base / "job.log").replace("%", "%%")
    return slurm.call("sbatch", "--parsable", f"--output={log}", *arguments)


def state(slurm, job):
    return slurm.call("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job)


def until(slurm, job, condition):
    """Waits for `condition`, and fails with the job's log if the job ends first."""

    def met():
        ended = state(slurm, job) in ("COMPLETED", "FAILED", "CANCELLED")
        value = condition()
        assert value or not ended, (slurm.project.base / "job.log").read_text()
        return value

    return wait_until(met)


def test_a_step_with_labels_runs_in_the_partition_that_has_them(slurm, project):
    partitions = {"name": "gpu", "gpus": 1}, {"name": "cpu", "labels": ["ssd"]}
    project.pipeline(project.search(1, resources={"labels": ["ssd"]}), queues=queues(*partitions))
    project.open_gate()
    assert "joined with 1 core, no GPU, labels ssd" in slurm.master().ends()
    assert [seen["SLURM_JOB_PARTITION"] for seen in project.at(0)] == ["cpu"]


def test_a_master_in_a_job_keeps_the_shares_and_continues_on_requeue(slurm, project):
    partitions = {"name": "gpu", "gpus": 1, "share": 0.75}, {"name": "cpu", "share": 0.25}
    project.pipeline(
        project.search(6, resources={"gpus": 0}),
        queues=queues(*partitions, jobs=4, setup=["export FROM_SETUP=$(ls pipeline.yaml)"]),
    )
    stranger = slurm.call("sbatch", "--parsable", "--hold", "--wrap=true")
    script = ROOT / "cluster" / "slurm-master.sh"
    master = submit(slurm, "--gres=gpu:1", script, project.file, "--out", project.out)
    until(slurm, master, lambda: len(project.at(0)) == 4)
    assert Counter(seen["SLURM_JOB_PARTITION"] for seen in project.at(0)) == {"gpu": 3, "cpu": 1}
    assert slurm.queued() == {stranger, master, *slurm.submitted()}
    for seen in project.at(0):
        assert seen["FROM_SETUP"] == "pipeline.yaml"
        assert ("SLURM_JOB_GPUS" in seen) == (seen["SLURM_JOB_PARTITION"] == "gpu")

    slurm.call("scancel", "--batch", "--signal=USR1", master)  # as Slurm does near the time limit
    until(slurm, master, lambda: state(slurm, master) == "PENDING")
    slurm.until_it_holds_only(stranger, master)
    project.open_gate()
    slurm.call("scontrol", "update", f"JobId={master}", "StartTime=now")
    until(slurm, master, lambda: state(slurm, master) == "COMPLETED")
    assert "Continuing" in (project.base / "job.log").read_text()
    assert [record.status for record in project.open()["search"].records] == ["finished"] * 6
    slurm.until_it_holds_only(stranger)


def test_five_cancelled_jobs_and_a_killed_master_change_nothing(slurm, project):
    project.pipeline(
        project.search(2, epochs=7),
        queues=queues({"name": "gpu", "gpus": 2}, {"name": "cpu"}, jobs=3),
    )
    holder = submit(slurm, "--gres=gpu:1", "--wrap=sleep 1000")
    until(slurm, holder, lambda: state(slurm, holder) == "RUNNING")
    master = slurm.master(env={"CUDA_VISIBLE_DEVICES": "0", "SBATCH_PARTITION": "nowhere"})
    for epoch in range(5):
        master.until(lambda epoch=epoch: len(project.at(epoch)) == 2)
        assert sorted(seen["CUDA_VISIBLE_DEVICES"] for seen in project.at(epoch)) == ["1", "2"]
        (job,) = slurm.queued() - {holder}
        slurm.call("scancel", job)
        master.until(lambda epoch=epoch: len(project.at(epoch)) == 4)
        project.open_gate(epoch)
    master.until(lambda: len(project.at(5)) == 2)
    slurm.signal(master, signal.SIGKILL)
    master.ends(-signal.SIGKILL)

    original, copy = slurm.queued(), project.base / "copy"
    shutil.copytree(project.out, copy)
    local = slurm.start(*DASKTRAIN, "run", project.file, "--out", copy, "--gpu-ids", "GPU-copy")
    local.until(lambda: len(project.at(5)) > 2)
    slurm.signal(local, signal.SIGINT)
    assert "leaves `queues` unused" in local.ends(130)
    assert slurm.queued() == original

    project.open_gate()
    slurm.call(*DASKTRAIN, "resume", project.out)
    assert list(slurm.submitted().values()) == ["gpu"] * 6
    slurm.until_it_holds_only(holder)
    project.cli("run", project.file, "--out", project.base / "calm")
    assert result_of(project.out) == result_of(project.base / "calm")


SLOW_EPOCH = """
    import os, time, torch

    def data():
        rows = torch.randn(90, 2, generator=torch.Generator().manual_seed(0))
        return {"train": (rows, rows), "val": (rows, rows)}

    class Slow:
        def __init__(self, notes):
            self.notes = notes

        def on_batch_end(self, training):
            with open(self.notes, "a") as file:
                print(training.step, file=file)
            time.sleep(2 * ("SLURM_JOB_ID" in os.environ))
"""


def test_an_epoch_of_three_times_the_wall_time_ends_with_each_batch_trained_once(slurm, project):
    project.write("slow.py", SLOW_EPOCH)
    notes = project.base / "steps"
    callbacks = [{"type": "slow:Slow", "notes": str(notes)}]
    trainer = {"epochs": 1, "batch_size": 1, "checkpoint_seconds": 3600, "callbacks": callbacks}
    model = {"type": "torch.nn:Linear", "in_features": 2, "out_features": 2}
    fit = {"name": "fit", "type": "train", "model": model, "data": "slow:data", "retries": 0}
    project.pipeline(
        fit | {"trainer": trainer}, queues=queues({"name": "cpu"}, walltime="00:01:00")
    )
    master = slurm.master()
    wait_until(lambda: not master.running, "the epoch", seconds=800)
    master.ends()
    assert project.open()["fit"].best.attempts > 2
    assert notes.read_text().split() == [str(number) for number in range(1, 91)]
    slurm.until_it_holds_only()
    project.cli("run", project.file, "--out", project.base / "calm")
    assert result_of(project.out) == result_of(project.base / "calm")


def test_each_kind_of_failing_job_is_reported_and_not_sent_for_ever(slurm, project):
    slurm.call("scontrol", "create", "PartitionName=short", "Nodes=node1", "MaxTime=1")
    needy = """
        import os, signal
        import on_the_head_node
        from trials import train

        if "END_THE_JOB" in os.environ:  # as an import does that needs too much memory
            os.system("scancel $SLURM_JOB_ID")
            signal.pause()
    """
    project.write("needy.py", needy)
    (project.gates / "on_the_head_node.py").touch()
    project.pipeline(
        project.search(9, resources={"gpus": 1}, function="needy:train"),
        queues=queues(
            {"name": "gpus", "gpus": 1},
            {"name": "cpu", "gpus": 1, "setup": ["module load cuda"]},
            {"name": "short", "gpus": 1},
            {"name": "gpu", "gpus": 1, "gpu_variable": "NOT_SET"},
            {"name": "gpu,cpu", "gpus": 1, "setup": ["unset PYTHONPATH"]},
            {"name": "cpu,gpu", "gpus": 1, "setup": ["export END_THE_JOB=1"]},
            jobs=3,
        ),
    )
    master = slurm.master(env={"PYTHONPATH": str(project.gates)})
    said = master.ends(1).partition('no queue gives step "search" a node')[2]
    assert re.search("on node1, cannot do the step: .*on_the_head_node", said)
    assert "invalid partition specified: gpus" in said
    assert "module: command not found" in said
    assert "this set-up line failed with status 127: module load cuda" in said
    assert re.search(r"in short cannot start: PENDING \(Partition(TimeLimit|Config)", said)
    assert "asked for gpus: 1 and was told of 0; set queues.gpu_variable" in said
    assert "in cpu,gpu ended before it began a trial: CANCELLED" in said
    assert "Traceback" not in said
    slurm.until_it_holds_only()


def test_jobs_that_no_trial_needs_are_given_back_and_the_rest_end_without_a_master(slurm, project):
    last = {"name": "last", "type": "train", "params": {"epochs": 2}}
    partitions = {"name": "cpu"}, {"name": "gpu", "directives": ["--hold"]}
    project.pipeline(project.search(3, keep=1), last, queues=queues(*partitions, jobs=8, wait=3))
    master = slurm.master()
    master.until(lambda: len(project.at(0)) == 2)
    project.open_gate(0)
    master.until(lambda: project.at(1) and len(slurm.queued()) == 1)
    assert Counter(slurm.submitted().values()) == {"cpu": 2, "gpu": 1}
    assert slurm.queued() == {project.at(1)[0]["SLURM_JOB_ID"]}
    assert len(re.findall("giving back", master.output)) == 2

    slurm.signal(master, signal.SIGKILL)
    slurm.until_it_holds_only()
    logs = [path.read_text() for path in (project.out / "logs" / "jobs").glob("*.log")]
    assert sum("no master after 3 s" in log for log in logs) == 1


def test_a_master_and_its_workers_share_one_allocation(slurm, project):
    project.pipeline(project.search(6))
    script = ROOT / "cluster" / "slurm-allocation.sh"
    size = ("--partition=both", "--nodes=2", "--cpus-per-task=2")
    job = submit(slurm, *size, script, project.file, project.out)
    until(slurm, job, lambda: len(project.at(0)) == 4)
    assert Counter(seen["SLURMD_NODENAME"] for seen in project.at(0)) == {"node1": 2, "node2": 2}
    project.open_gate()
    until(slurm, job, lambda: state(slurm, job) == "COMPLETED")
    assert [record.status for record in project.open()["search"].records] == ["finished"] * 6

    project.pipeline(project.search(6, trails=1))
    job = submit(slurm, *size, script, project.file, project.base / "other")
    until(slurm, job, lambda: state(slurm, job) == "FAILED")
    assert 'did you mean "trials"' in (project.base / "job.log").read_text()


def test_steps_side_by_side_each_get_jobs_that_suit_them(slurm, project):
    partitions = {"name": "cpu", "cpus": 2}, {"name": "gpu", "gpus": 1}
    project.pipeline(
        project.search(8, name="cores", resources={"gpus": 0, "cpus": 2}),
        project.search(2, name="cards", resources={"gpus": 1}, after=[]),
        queues=queues(*partitions, jobs=2),
    )
    master = slurm.master()
    master.until(lambda: len(project.at(0)) == 2, "a trial of each step")
    assert sorted(note["SLURM_JOB_PARTITION"] for note in project.at(0)) == ["cpu", "gpu"]
    project.open_gate()
    master.ends()
    assert [len(step.kept) for step in project.open().values()] == [8, 2]
    slurm.until_it_holds_only()


def test_torchrun_spans_two_jobs_and_resumes_after_one_is_cancelled(slurm, project, gates):
    project.copy("tests/sample_projects/ranks")
    two = step("two", **WORK["script"], resources={"nodes": 2}, retries=0)
    project.pipeline(two, step("one", **WORK["function"]), queues=queues({"name": "both"}, jobs=2))
    gates.hold("script-3-0", "script-3-1")
    master = slurm.master()
    ranks = [gates.reached(master, f"script-3-{rank}") for rank in (0, 1)]
    gates.saved(master, "two", 0, 2)
    jobs = slurm.queued()
    assert len(jobs) == 2
    slurm.call("scancel", min(jobs))
    assert gates.reached(master, "script-3-0") not in ranks
    gates.release("script-3-0", "script-3-1")
    master.ends()
    run = project.open()
    assert run["two"].best.attempts == 2
    assert_same(run["two"].best, run["one"].best)
    slurm.until_it_holds_only()


JOBQUEUE = """
import sys, dasktrain
from dask_jobqueue import SLURMCluster
from distributed import Client

local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
job = {"queue": "cpu", "cores": 1, "memory": "4GB", "job_directives_skip": ["--mem"]}
with SLURMCluster(scheduler_options=local, **job) as cluster, Client(cluster) as client:
    cluster.scale(jobs=2)
    dasktrain.run(*sys.argv[1:], client=client)
    assert not [name for name in cluster.scheduler.handlers if "dasktrain" in name]
    assert client.submit(sum, [1, 2]).result() == 3
"""


def test_a_slurm_cluster_of_dask_jobqueue_gives_the_local_result(slurm, project, undisturbed):
    project.copy("tests/sample_projects/fixed")
    said = slurm.call(sys.executable, "-c", JOBQUEUE, project.file, project.out)
    assert "(worker SLURMCluster-" in said
    assert result_of(project.out) == result_of(undisturbed)
    slurm.until_it_holds_only()
