"""A script's rendezvous on one node is out of the network's reach."""

from tests.harness import require

SCRIPT = """
    import os, sys
    import psutil
    import torch.distributed as dist

    if "RANK" not in os.environ:  # as Lightning does, or a script that spawns its ranks
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="localhost", MASTER_PORT="29500")
    dist.init_process_group("gloo")
    hosts = [each.laddr.ip for each in psutil.net_connections("tcp") if each.status == "LISTEN"]
    print("open:", sum(host not in ("127.0.0.1", "::1") for host in hosts))
"""


def test_torchrun_and_a_scripts_own_ranks_listen_only_on_loopback(project):
    own_network = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "-"]
    require(*own_network, "true")
    project.write("train.py", SCRIPT)
    commands = ["torchrun train.py", "sh -c 'torchrun --standalone train.py'", "python train.py"]
    units = [{"name": str(n), "command": command} for n, command in enumerate(commands)]
    project.pipeline({"name": "s", "type": "train", "units": units, "objectives": {"open": "min"}})
    project.run(cpus=1, prefix=own_network)
    assert [record.performance["open"] for record in project.open()["s"].records] == [0, 0, 0]
