"""From `queues` to job scripts, and from a queue's words to states, with no queue."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dasktrain.cli.job import gpu_ids
from dasktrain.errors import InputError
from dasktrain.nodes.queues import sge, slurm
from dasktrain.nodes.queues.system import checked_system, job_script
from dasktrain.spec.document import Document
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.schema.queues import Queues
from dasktrain.store.layout import RunFolder
from tests.harness import PATIENCE, ROOT

FULL = {
    "name": "gpu",
    "gpus": 2,
    "cpus": 8,
    "memory": "32GB",
    "walltime": "48:00:00",
    "directives": ["-A physics"],
    "setup": ["module load cuda  # it's needed"],
}


@pytest.mark.parametrize("name", ["slurm", "sge"])
@pytest.mark.parametrize("kind", ["bare", "full"])
def test_job_scripts_are_the_golden_ones(name, kind, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my venv/bin/python")
    common = {"walltime": "01:00:00", "setup": ["source env.sh"], "gpu_resource": "a100"}
    keys = {"partitions": [FULL], **common} if kind == "full" else {"partitions": [{"name": "cpu"}]}
    queues = Queues.model_validate({"system": name, "wait": 600, **keys})
    checked_system(queues)
    (partition,) = queues.resolved().values()
    job = RunFolder(Path("/it's a $run")), "dasktrain-JOB"
    script = job_script(queues, partition, *job, Path("/a b"), grace=5)
    assert script == (Path(__file__).parent / "golden" / f"{name}-{kind}.sh").read_text()


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"system": "pbs"}, "use one of: sge, slurm"),
        ({"partitions": []}, "is empty"),
        ({"partitions": [{"name": "a", "share": 0.5}, {"name": "b", "share": 0.4}]}, "up to 0.9"),
        ({"partitions": [{"name": "a", "share": 1}, {"name": "b"}]}, "give one to all or to none"),
        ({"partitions": [{"name": "a"}, {"name": "a"}]}, "listed twice"),
        ({"partitions": [{"name": "a\nreboot"}]}, "must be a name"),
        ({"partitions": [{"name": "a", "gpu": 1}]}, 'did you mean "gpus"'),
        ({"partitions": [{"name": "a", "memory": 32}]}, "such as 500MB or 32GB"),
        ({"partitions": [{"name": "a", "memory": "0GB"}]}, "such as 500MB or 32GB"),
        ({"walltime": "4:00"}, "hours, minutes and seconds"),
        ({"directives": ["#SBATCH -A physics"]}, "with no #SBATCH"),
        ({"directives": ["-A x --job-name=mine"]}, "remove --job-name"),
        ({"directives": ["-Jmine"]}, "remove -Jmine"),
        ({"directives": ["--part=gpu"]}, "remove --part"),
        ({"system": "sge", "directives": ["-t 1-9"]}, "remove -t"),
        ({"gpu_variable": "$SGE_GPU"}, "name of an environment variable"),
        ({"parallel_environment": "smp"}, "a key for Grid Engine"),
    ],
)
def test_bad_settings_are_refused(keys, problem):
    queues = {"system": "slurm", "partitions": [{"name": "cpu"}], **keys}
    written = {"steps": [{"name": "one", "type": "train"}], "queues": queues}
    with pytest.raises(InputError, match=problem):
        data = resolve_pipeline(Document("pipeline.yaml", written), "name")
        checked_system(Queues.model_validate(data["queues"]))


def test_a_grace_as_long_as_the_wall_time_is_refused():
    queues = {"system": "slurm", "partitions": [{"name": "cpu"}], "walltime": "00:02:00"}
    written = {"steps": [{"name": "one", "type": "train"}], "queues": queues, "grace": 120}
    with pytest.raises(InputError, match="takes up the whole walltime of cpu"):
        resolve_pipeline(Document("pipeline.yaml", written), "name")


def test_check_prints_the_scripts_and_only_master_needs_the_queue(project):
    queues = {"system": "slurm", "partitions": [FULL, {"name": "cpu"}]}
    project.pipeline(project.search(1), queues=queues)
    bare = {"PATH": str(project.gates)}
    said = project.cli("check", project.file, env=bare)
    assert "#SBATCH --gres=gpu:2" in said
    assert "#SBATCH -p cpu" in said
    said = project.cli("master", project.file, "--out", project.out, env=bare, status=2)
    assert "there is no `sbatch` on the PATH" in said
    assert not project.out.exists()


def test_an_allocation_without_workers_ends_though_an_earlier_master_had_ended(tmp_path):
    # This master writes its join file only once the script has read the old one.
    commands = {
        "srun": "exit 1",
        "grep": 'command -p grep "$@"; status=$?; touch read; exit $status',
        "dasktrain": "until [ -e read ]; do sleep 0.05; done; echo {} >join.json; "
        f"exec sleep {PATIENCE}",
    }
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "join.json").write_text('{"ended": true}')
    done = subprocess.run(
        ["bash", ROOT / "cluster" / "slurm-allocation.sh", "pipeline.yaml", "."],
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 143
    assert "no worker is left" in done.stderr


def test_jobs_inherit_nothing_of_the_masters_own_job(monkeypatch):
    kept = {"PATH": "/bin", "SLURM_CONF": "/etc/other.conf", "SBATCH_ACCOUNT": "physics"}
    kept["SLURM_CLUSTERS"] = "the-gpu-one"
    own = ["SLURM_JOB_ID", "SLURM_MEM_PER_NODE", "SBATCH_GRES", "CUDA_VISIBLE_DEVICES", "TMPDIR"]
    monkeypatch.setattr(os, "environ", kept | dict.fromkeys(own, "1"))
    assert slurm.SYSTEM.environment() == kept
    kept = {"SGE_ROOT": "/opt/sge", "SGE_CELL": "default"}
    monkeypatch.setattr(os, "environ", kept | {"JOB_ID": "1", "SGE_HGR_gpu": "0", "NSLOTS": "4"})
    assert sge.SYSTEM.environment() == kept


@pytest.mark.parametrize(
    ("listed", "ids"),
    [
        ("2,3", ["2", "3"]),
        ("gpu1 gpu03", ["1", "3"]),
        ("/dev/nvidia4", ["4"]),
        ("GPU-8f2e-11,MIG-77", ["GPU-8f2e-11", "MIG-77"]),
        ("0,1,2,3", ["0", "1"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_a_job_of_two_gpus_takes_the_gpus_that_it_is_told(listed, ids):
    assert gpu_ids(listed, 2) == ids


def test_gpus_with_a_sites_own_names_need_a_mapping():
    assert gpu_ids("GPU1 GPU2", 2, {"GPU1": "0", "GPU2": "GPU-8f2e"}) == ["0", "GPU-8f2e"]
    for listed, names in (("GPU1 GPU2", None), ("left", None), ("gpu1 gpu2", {"gpu1": "0"})):
        with pytest.raises(InputError, match=r"say it in the pipeline, as in queues\.gpu_names"):
            gpu_ids(listed, 2, names)


def test_a_job_is_stuck_only_if_waiting_cannot_help():
    for reason in ("Priority", "Resources", "QOSMaxJobsPerUserLimit", "PartitionDown"):
        assert slurm.state_of("PENDING", reason) == "waiting"
    for reason in ("QOSMaxWallDurationPerJobLimit", "launch failed requeued held"):
        assert slurm.state_of("PENDING", reason) == "stuck"
    assert slurm.state_of("OUT_OF_MEMORY", "None") == "ended"
    states = [sge.state_of(letters) for letters in ("qw", "hqw", "t", "Rr", "Eqw", "dr")]
    assert states == ["waiting", "waiting", "running", "running", "stuck", "ending"]


@pytest.mark.parametrize(
    "reason",
    [
        *("InvalidAccount", "QOSMaxCpuPerNode", "QOSMaxGRESPerNode", "QOSMaxMemoryPerNode"),
        *("AssocMaxCpuPerNode", "MaxMemPerLimit", "ReservationDeleted", "ReservationInvalid"),
    ],
)
def test_slurm_can_never_start_a_job_that_waits_for(reason):
    assert slurm.state_of("PENDING", reason) == "stuck"


def test_a_users_sge_qstat_cannot_hide_waiting_jobs(tmp_path, monkeypatch):
    job = "<JB_name>a</JB_name><JB_job_number>7</JB_job_number><state>qw</state>"
    # As with `-s r` in ~/.sge_qstat, which the command line overrides.
    (tmp_path / "qstat").write_text(f"""#!/bin/sh
        case "$*" in *"-s prs"*) job='<job_list>{job}</job_list>';; esac
        echo "<job_info>$job</job_info>"
    """)
    (tmp_path / "qstat").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [job.state for job in sge.SYSTEM.poll(["a"]).values()] == ["waiting"]
