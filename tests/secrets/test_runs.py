"""`env` and `secrets` in real runs. All values are made up."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shlex
import sys

from tests.harness import Project, files_of
from tests.nodes.test_ssh import SshHosts
from tests.stock_dask import StockCluster
from tests.views.tracking.server import Server

CARELESS = """
    import hashlib, json, os, subprocess, sys, time

    VALUE, LEVEL = os.environ["DOOR_CODE"], int(os.environ["LEVEL"])
    SCORES = {"level": LEVEL, "hash": int(hashlib.sha256(VALUE.encode()).hexdigest()[:8], 16)}

    def spill(path):
        print("whole:", VALUE, "and split:", VALUE[:9], end="", flush=True)
        time.sleep(0.6)
        print(VALUE[9:], flush=True)
        with open(path, "w") as file:
            json.dump(dict(os.environ), file)
        subprocess.run(["ps", "-eww", "-o", "args"], stdout=open(os.environ["PS"], "a"), check=True)

    def fit(trial):
        spill(trial.folder / "environment.json")
        trial.report(SCORES | {VALUE: 1}, checkpoint={"token": VALUE})
        if trial.params["fails"]:
            raise RuntimeError(f"401 for {VALUE}")
        trial.save_model(trial.folder / "environment.json")
        print("the end:", VALUE[:3], end="")

    if __name__ == "__main__":
        spill("environment.json")
        print(json.dumps(SCORES))
        if sys.argv[-1].endswith("1"):
            sys.exit(f"401 for {VALUE}")
"""
UNITS = [{"name": name, "params": {"fails": n}} for n, name in enumerate(("good", "bad"))]
STEP = {"type": "train", "objectives": {"level": "min"}, "units": UNITS, "allow_failures": True}
TAP = """
from distributed.comm.tcp import TCP

async def tapped(self, message, *arguments, write=TCP.write, **keywords):
    with open({log!r}, "a") as file:
        print(ascii(message), file=file)
    return await write(self, message, *arguments, **keywords)

TCP.write = tapped
"""


def test_a_secret_reaches_trials_over_ssh_and_on_a_dask_cluster_and_is_found_nowhere(project):
    value, base = secrets.token_hex(16), project.base
    scores = {"level": 3, "hash": int(hashlib.sha256(value.encode()).hexdigest()[:8], 16)}
    project.write("careless.py", CARELESS)
    project.out.parent.mkdir()
    hosts = SshHosts(project)
    tap = project.write("../tap.py", TAP.format(log=str(base / "traffic")))
    cluster = StockCluster(project, flags=("--preload", tap))
    cluster.start_workers({})
    remote = f"{shlex.quote(sys.executable)} -m dasktrain worker --cpus 1"
    starts = {
        "run": lambda **more: project.start(
            *("master", project.file, "--out", project.out, "--hosts", "node1"),
            *("--remote-command", remote),
            prefix=hosts.lan.inside(0),
            **more,
        ),
        "dask": lambda **more: cluster.start_master(out=project.out.with_name("dask"), **more),
    }
    with contextlib.closing(Project(base / "mlflow")) as beside:
        server = Server(beside)
        for name, start in starts.items():
            project.out = project.out.with_name(name)
            project.pipeline(
                STEP | {"name": "function", "function": "careless:fit"},
                STEP | {"name": "command", "command": "python careless.py"},
                env={"LEVEL": "3", "PS": str(base / "ps")},
                secrets=["DOOR_CODE"],
                backup=str(base / "backups" / name),
                name=name,
            )
            said = start(env={"DOOR_CODE": value, "HF_TOKEN": "made-up-too"}).ends()
            assert re.search(r"other nodes do not get .*HF_TOKEN", said)
            uri = f"http://127.0.0.1:{server.port}"
            project.cli("track", project.out, "--mlflow", uri, env={"no_proxy": "127.0.0.1"})
            stars = "*" * len(value)
            assert f"401 for {stars}" in str(server.runs(name))
            for good, bad in (step.records for step in project.open().values()):
                assert scores.items() <= good.performance.items()
                assert f"401 for {stars}" in bad.message
                assert f"whole: {stars} and split: {stars}\n" in (good.folder / "log.txt").read_text()  # fmt: skip
                dump = next(good.folder.rglob("environment.json"))
                assert json.loads(dump.read_text())["DOOR_CODE"] == stars
            log = (project.out / "workers/function/0/log.txt").read_text()
            assert f"the end: {value[:3]}" in log
            assert "environment.json held a secret" in log
            assert (base / "backups" / name / "report.html").exists()
    # Here are the runs, their backups and reports, MLflow's database, every node's scratch, all
    # that was printed, what `ps` showed to the trials, and what passed through the scheduler.
    files = files_of(base)
    assert b"careless.py" in files[base / "ps"]
    assert b"GetSecrets" in files[base / "traffic"]
    assert [p for p, data in files.items() if value.encode() in os.fsencode(p) + data] == []
    cluster.look()  # the cluster is still there
    assert not any(value in str((p.cmdline(), p.environ())) for p in project.processes())


def test_env_is_there_when_torch_is_imported_and_is_part_of_the_experiment(project):
    project.write("work.py", """
        import torch
        import os
        import helper

        os.environ["DOOR_CODE"]

        def fit(trial):
            return {"dynamo_is_off": int(torch._dynamo.config.disable), "level": int(os.environ["LEVEL"])}

        def rows():
            assert torch._dynamo.config.disable
            made = torch.utils.data.TensorDataset(torch.ones(4, 1), torch.ones(4, int(os.environ["LEVEL"])))
            return {"train": made, "val": made}
    """)  # fmt: skip
    project.write("lib/helper.py", "")
    project.write("nets.py", """
        import os, torch

        def net():
            return torch.nn.Linear(1, int(os.environ["LEVEL"]))
    """)  # fmt: skip
    trainer = {"model": "nets:net", "data": "work:rows", "trainer": {"epochs": 1, "loss": "mse"}}
    project.pipeline(
        {"name": "function", "type": "train", "function": "work:fit"},
        {"name": "trainer", "type": "train", "from": None, **trainer},
        env={"TORCH_COMPILE_DISABLE": 1, "LEVEL": "2", "PYTHONPATH": "lib"},
        secrets=["DOOR_CODE"],
    )
    assert "DOOR_CODE is not set" in project.run(status=2)
    assert not project.out.exists()
    project.env["DOOR_CODE"] = "made-up-value"
    project.run(cpus=1)
    assert project.open()["function"].best.performance == {"dynamo_is_off": 1, "level": 2}
    assert "DOOR_CODE is not set" in project.cli("resume", project.out, status=2, env={"DOOR_CODE": None})  # fmt: skip
    assert 'env.LEVEL: "2" -> "3"' in project.run("--set", "env.LEVEL=3", status=2)
    project.run("--set", "env.LEVEL=3", "--update", cpus=1)
    assert project.open()["function"].best.performance["level"] == 3
    load = f"import dasktrain; print(dasktrain.open_run({str(project.out)!r})['trainer'].best.load_model())"
    assert "out_features=3" in project.spawn([sys.executable, "-c", load]).ends()
