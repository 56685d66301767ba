"""Against a real Grid Engine."""

import signal
import sys
from collections import Counter

import pytest

from tests.harness import ROOT, wait_until

# The first test on a machine also installs the queue system, or waits for another that does.
pytestmark = pytest.mark.timeout(900)


def queues(*partitions, **keys):
    return {"system": "sge", "walltime": "00:20:00", "partitions": list(partitions), **keys}


def test_a_master_in_a_job_keeps_the_shares_and_leaves_the_queue_empty(sge, project):
    # This Grid Engine only counts its GPUs, so a set-up line stands in for a site's prolog.
    gpu = {"name": "gpu.q", "gpus": 1, "setup": ["export SGE_HGR_gpu=GPU-$JOB_NAME"], "share": 0.75}
    cpu = {"name": "cpu.q", "cpus": 2, "memory": "20MB", "share": 0.25}
    project.pipeline(
        project.search(6, resources={"gpus": 0}),
        {"name": "last", "type": "train", "params": {"epochs": 2}},
        queues=queues(gpu, cpu, jobs=4),
    )
    stranger = sge.call("qsub", "-terse", "-h", "-b", "y", "true")
    project.base.joinpath("here").symlink_to(project.folder)
    script, log = ROOT / "cluster" / "sge-master.sh", project.base / "job.log"
    arguments = (script, "here/pipeline.yaml", "--out", project.out.relative_to(project.base))
    master = sge.call("qsub", "-terse", "-q", "cpu.q", "-o", log.name, *arguments)

    def reached(epoch, attempts):
        assert master in sge.queued(), log.read_text()
        return len(project.at(epoch)) == attempts

    wait_until(lambda: reached(0, 5))
    jobs = {(seen["JOB_ID"], seen["QUEUE"], seen["NSLOTS"]) for seen in project.at(0)}
    assert Counter(job[1:] for job in jobs) == {("gpu.q", "1"): 3, ("cpu.q", "2"): 1}
    assert sge.queued() == {stranger, master, *sge.submitted()}
    project.open_gate(0)
    wait_until(lambda: project.at(1))
    for seen in project.at(1):
        assert seen["CUDA_VISIBLE_DEVICES"] == f"GPU-{seen['JOB_NAME']}"
    project.open_gate()
    wait_until(lambda: master not in sge.queued())
    assert [step["status"] for step in project.reports()["_steps_"]] == ["finished"] * 2
    sge.until_it_holds_only(stranger)


def test_each_kind_of_failing_job_is_reported_and_not_sent_for_ever(sge, project):
    project.pipeline(
        project.search(9, resources={"gpus": 0}),
        queues=queues(
            {"name": "cpus.q"},
            {"name": "cpu.q", "setup": ["source no/such/activate"]},
            {"name": "gpu.q", "gpus": 5},
            {"name": "gpu.q@node1", "directives": ["-i /no/such/input"]},
            jobs=4,
        ),
    )
    said = sge.master().ends(1).partition('no queue gives step "search" a node')[2]
    assert 'unknown queue "cpus.q"' in said
    assert "no/such/activate: No such file or directory" in said
    assert "no suitable queues" in said
    assert "cannot start: Eqw" in said
    assert "/no/such/input" in said
    sge.until_it_holds_only()


def test_jobs_are_cancelled_when_their_settings_change_or_go(sge, project):
    held = {"name": "cpu.q", "directives": ["-h"]}
    project.pipeline(project.search(2), queues=queues(held))
    first = sge.master()
    first.until_it_says("submitted job")
    sge.signal(first, signal.SIGKILL)
    first.ends(-signal.SIGKILL)
    (old,) = sge.queued()

    second = sge.master("--set", "queues.walltime=00:30:00")
    second.until_it_says("submitted job")
    sge.signal(second, signal.SIGKILL)
    second.ends(-signal.SIGKILL)
    (new,) = sge.queued()
    assert new != old
    ask = f"from dasktrain.nodes.queues.sge import SYSTEM; print(SYSTEM.why_waiting('{new}'))"
    assert "held" in sge.call(sys.executable, "-c", ask)

    project.open_gate()
    sge.master("--set", "queues=null", "--cpus", 1).ends()
    sge.until_it_holds_only()
