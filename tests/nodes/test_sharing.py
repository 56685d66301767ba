"""Runs of two Unix users on four pretend GPUs: locally, over a real sshd, and on stock Dask."""

import contextlib
import json
import shlex
import signal
import sys

import pytest
import torch

from dasktrain.core.state.events import AttemptLost, AttemptStarted
from dasktrain.worker import devices
from dasktrain.worker.sharing import ticket_files
from tests.harness import require, wait_until
from tests.lab_steps import STEPS, TRAINER, step, stubborn, trainer
from tests.machines import Lan
from tests.nodes.test_gpus import unique_ids
from tests.stock_dask import StockCluster
from tests.users import User


class Local:
    def __init__(self, project, users):
        self.users, self.gpu_ids = users, ",".join(unique_ids(4))

    def start(self, user, *arguments):
        where = (user.project.file, "--out", user.project.out)
        return user.start("run", *where, "--cpus", 4, "--gpu-ids", self.gpu_ids, *arguments)

    def top(self, user, *arguments):
        return user.start("top", *arguments).ends()


class OverSsh(Local):
    def __init__(self, project, users):
        super().__init__(project, users)
        require("ls", "/usr/sbin/sshd")
        self._lan, base = Lan(project, 1), project.base
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f"]
        project.spawn([*keygen, base / "host"]).ends()
        settings = (
            f"HostKey {base}/host\nAuthorizedKeysFile key.pub\nStrictModes no\nPidFile none\n"
        )
        for user in users:
            home, env = user.project.base, user.project.env
            project.spawn([*keygen, home / "key"]).ends()
            passed = " ".join(f"{k}={env[k]}" for k in ("DASKTRAIN_TEST_MARK", "TMPDIR", "GATES"))
            settings += (
                f"Match User {user.name}\n  SetEnv {passed} CUDA_VISIBLE_DEVICES={self.gpu_ids}\n"
            )
            (home / ".ssh").mkdir()
            (home / ".ssh/config").write_text("Host *\n  StrictHostKeyChecking accept-new\n  IdentityFile ~/key\nHost node1 node2\n  HostName 10.9.0.2\n")  # fmt: skip
        (base / "sshd_config").write_text(settings)
        sshd = f"mount -t tmpfs tmpfs /run; mkdir -m 755 /run/sshd; exec /usr/sbin/sshd -D -e -f {base}/sshd_config"
        argv = [*self._lan.inside(1), *users[0].namespace, "sh", "-c", sshd]
        project.spawn(argv).until_it_says("Server listening")

    def start(self, user, *arguments):
        command = f"{shlex.quote(sys.executable)} -m dasktrain worker --cpus 4"
        where = (user.project.file, "--out", user.project.out, "--remote-command", command)
        return user.start("master", *where, "--hosts", "node1", *arguments, prefix=self._lan.inside(0))  # fmt: skip

    def top(self, user, *arguments, hosts="node1", status=0):
        return user.start("top", "--hosts", hosts, *arguments, prefix=self._lan.inside(0)).ends(status)  # fmt: skip


class OnStockDask(Local):
    """Two workers with two GPUs each, which a third user has started."""

    def __init__(self, project, users):
        super().__init__(project, users)
        self._cluster, ids = StockCluster(project), self.gpu_ids.split(",")
        masks = [{"CUDA_VISIBLE_DEVICES": ",".join(ids[n : n + 2])} for n in (0, 2)]
        self._cluster.start_workers(*masks, threads=2)

    def start(self, user, *arguments):
        where = (user.project.file, "--out", user.project.out, "--scheduler", self._cluster.address)
        return user.start("master", *where, "--set", f"env.GATES={user.gates.folder}", *arguments)


@pytest.fixture
def users(project):
    with contextlib.ExitStack() as stack:
        made = [User(project.base, name) for name in ("ann", "bob")]
        for user in made:
            stack.callback(user.project.close)
        yield made


@pytest.fixture(params=[Local, OverSsh, OnStockDask])
def site(request, project, users):
    return request.param(project, users)


@pytest.fixture
def local(project, users):
    return Local(project, users)


def seen(site, user):
    """By user, the GPUs on which `top` shows a trial; and the users who wait."""
    (host,) = json.loads(site.top(user, "--json"))["hosts"]
    busy = [gpu["user"] for gpu in host["gpus"] if gpu["trial"] and "#" in gpu["trial"]]
    waiting = {each["user"] for each in host["waiting"]}
    return [busy.count(each.name) for each in site.users], waiting & {u.name for u in site.users}


def assert_no_step_is_lost(user, *names):
    for name in names:
        numbers = [number for number, _, _ in user.steps_of(name)]
        assert numbers == list(range(1, len(numbers) + 1)), name
        assert len(numbers) == STEPS or name == "checkpointing"


def assert_equal_weights(user):
    run = user.project.open()
    weights = [torch.load(run[name].best.weights_path) for name in ("trainer", "undisturbed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_higher_priority_pre_empts_each_kind_of_trial_and_none_loses_a_step(site):
    ann, bob = site.users
    kinds = ("trainer", "polling", "checkpointing", "script")
    script = step(
        "script", command={"run": f"{sys.executable} work.py", "checkpoint": "state.json"}
    )
    later = trainer("undisturbed", after=list(kinds), resources={"gpus": 0})
    ann.project.pipeline(trainer(), step("polling"), step("checkpointing"), script, later, grace=30)
    bob.project.pipeline(stubborn("urgent", 4), priority=1)
    ann.gates.hold(*kinds)
    bob.gates.hold("urgent")
    low = site.start(ann)
    low.until(lambda: all(len(ann.steps_of(kind)) > 2 for kind in kinds), "training")
    high = site.start(bob)
    high.until(lambda: len(bob.steps_of("urgent")) == 4, "four GPUs")
    assert {gpu for _, gpu, _ in bob.steps_of("urgent")} == set(site.gpu_ids.split(","))
    taker = f"{bob.name}'s run {bob.project.out} (priority 1)"
    low.until_it_says(f"waiting for GPUs in use by {taker}")
    low.until(lambda: f"in use by {taker}" in ann.start("status", ann.project.out).ends())
    assert "#0 waits with its checkpoint: it was pre-empted" in ann.start("status", ann.project.out).ends()  # fmt: skip
    wait_until(lambda: seen(site, ann) == ([0, 4], {ann.name}))

    bob.gates.release("urgent")
    high.ends()
    before = len(ann.steps_of("checkpointing"))
    low.until(lambda: len(ann.steps_of("checkpointing")) > before)
    ann.gates.release(*kinds)
    low.ends()
    for kind in kinds:
        (lost,) = ann.project.events(kind, AttemptLost)
        assert (lost.loss, lost.message) == ("blameless", f"it was pre-empted by {taker}")
    assert_no_step_is_lost(ann, *kinds)
    assert_equal_weights(ann)


def test_a_slot_that_gets_no_dask_thread_gives_up_a_gpu_that_another_run_holds(project, users):
    site = OnStockDask(project, users)
    ann, bob = users
    bob.project.pipeline(stubborn("urgent", 4), priority=1)
    ann.project.pipeline(step("brief", repeats=4))
    bob.gates.hold("urgent")
    high = site.start(bob)
    high.until(lambda: len(bob.steps_of("urgent")) == 4, "four GPUs")
    low = site.start(ann)
    low.until_it_says("waiting for GPUs in use by")

    def hide_bobs_ticket():
        for file in (devices.LOCKS / ticket_files.FOLDER).glob("*.json"):
            with contextlib.suppress(OSError):
                if str(bob.project.out) in file.read_text():
                    file.unlink()
        return "has its threads taken by other work" in low.output

    low.until(hide_bobs_ticket, "slots on Bob's GPUs")
    wait_until(lambda: seen(site, ann) == ([0, 4], {ann.name}), "Ann to wait again", seconds=60)
    low.until(lambda: f"in use by {bob.name}" in ann.start("status", ann.project.out).ends())
    bob.gates.release("urgent")
    for run in (high, low):
        run.ends()


def test_equal_runs_end_up_with_two_gpus_each_and_a_killed_one_leaves_nothing(site):
    ann, bob = site.users
    for user in site.users:
        user.project.pipeline(step("brief", repeats=5000))
        user.gates.hold("brief")
    first = site.start(ann)
    first.until(lambda: seen(site, bob)[0] == [4, 0], "four GPUs")
    second = site.start(bob)
    second.until(lambda: seen(site, bob)[0] == [2, 2], "two GPUs each")
    begun = [len(user.project.events("brief", AttemptStarted)) for user in site.users]
    second.until(lambda: len(bob.project.events("brief", AttemptStarted)) > begun[1] + 20)
    for user, count in zip(site.users, begun, strict=True):
        later = user.project.events("brief", AttemptStarted)[count:]
        assert len({attempt.slot for attempt in later}) == 2
        assert not user.project.events("brief", AttemptLost)
    first.kill()
    second.until(lambda: seen(site, bob) == ([0, 4], set()), "all GPUs")


def test_a_trial_that_cannot_save_ends_first_and_set_changes_a_priority(local):
    ann, bob = local.users
    ann.project.pipeline(stubborn("long", 3), step("polling"))
    bob.project.pipeline(stubborn("urgent", 2))
    ann.gates.hold("long", "polling")
    bob.gates.hold("urgent")
    low = local.start(ann)
    low.until(lambda: len(ann.steps_of("long")) == 3 and ann.steps_of("polling"))
    high = local.start(bob)
    high.until_it_says("waiting for GPUs in use by")
    assert f"waiting: {bob.name}'s run" in local.top(ann)
    assert not ann.project.events("polling", AttemptLost)
    bob.start("set", bob.project.out, "priority=3").ends()
    high.until(lambda: bob.steps_of("urgent"))
    wait_until(lambda: seen(local, ann)[0] == [3, 1])
    ann.gates.release("long", "polling")
    high.until(lambda: len(bob.steps_of("urgent")) == 2)
    low.ends()
    assert not ann.project.events("long", AttemptLost)
    assert_no_step_is_lost(ann, "polling")


def test_a_function_leaves_at_its_next_checkpoint_unless_that_is_its_last(local):
    (ann, bob), names = local.users, ("early", "late")
    ann.project.pipeline(*(step(n, function="work:two_epochs", params={"name": n}) for n in names))
    bob.project.pipeline(stubborn("urgent") | {"resources": {"gpus": 4}}, priority=1)
    ann.gates.hold("early-1", "late-2")
    low = local.start(ann)
    low.until(lambda: [len(ann.steps_of(name)) for name in names] == [1, 2])
    high = local.start(bob)
    high.until_it_says("waiting for GPUs in use by")
    bob.gates.hold("urgent")
    low.until(lambda: low.output.count("is pre-empted by") == 2)
    ann.gates.release("early-1", "late-2")
    high.until(lambda: bob.steps_of("urgent"))
    bob.gates.release("urgent")
    low.ends()
    assert [[epoch for epoch, *_ in ann.steps_of(name)] for name in names] == [[1, 2], [1, 2]]
    assert [len(ann.project.events(name, AttemptLost)) for name in names] == [1, 0]


def test_a_suspended_run_keeps_its_gpus_and_blocks_no_others(local):
    ann, bob = local.users
    ann.project.pipeline(stubborn("long"), stubborn("other", 3))
    bob.project.pipeline(stubborn("large") | {"resources": {"gpus": 4}})
    ann.gates.hold("long", "other")
    first = local.start(ann)
    first.until(lambda: ann.steps_of("long") and len(ann.steps_of("other")) == 3)
    second = local.start(bob)
    second.until_it_says("waiting for GPUs in use by")
    ann.gates.release("other")
    first.until_it_says("other: finished")
    ann.project.file.write_text(ann.project.file.read_text().replace("long", "next"))
    third = local.start(ann, "--out", ann.project.out.with_name("next"))
    third.until_it_says(f"in use by {ann.name}'s run {ann.project.out} (priority 0) and {bob.name}")
    second.signal(signal.SIGSTOP)
    third.ends()
    first.signal(signal.SIGSTOP)
    second.signal(signal.SIGCONT)
    second.until_it_says("which is suspended")
    assert "suspended" in local.top(bob)
    wait_until(lambda: seen(local, bob)[1] == {bob.name})


def test_a_trainer_over_two_nodes_is_pre_empted_as_one(project, users):
    (ann, bob), ids = users, unique_ids(2)
    two = {"resources": {"nodes": 2, "gpus": 1}}
    two_a_batch = {"trainer": TRAINER | {"batch_size": 2}}
    later = trainer("undisturbed", after=["trainer"], **two)
    ann.project.pipeline(trainer(**two) | two_a_batch, later | two_a_batch, grace=30)
    bob.project.pipeline(stubborn("urgent"), priority=1)
    ann.gates.hold("trainer")
    low = ann.project.start_master()
    for gpu in ids:
        ann.project.start_worker("--gpu-ids", gpu)
    low.until(lambda: len(ann.steps_of("trainer")) > 2)
    bob.project.run("--gpu-ids", ids[1])
    ann.gates.release("trainer")
    low.ends()
    assert [each.loss for each in ann.project.events("trainer", AttemptLost)] == ["blameless"]
    assert [number for number, _, _ in ann.steps_of("trainer")] == list(range(1, STEPS // 2 + 1))
    assert_equal_weights(ann)


def test_a_drained_host_loses_no_step(project, users):
    site, ann = OverSsh(project, users), users[0]
    kinds = ("trainer", "polling", "checkpointing")
    later = trainer("undisturbed", after=list(kinds))
    ann.project.pipeline(trainer(), step("polling"), step("checkpointing"), later, grace=30)
    ann.gates.hold(*kinds)
    master = site.start(ann)
    master.until(lambda: all(len(ann.steps_of(kind)) > 2 for kind in kinds), "training")
    ann.start("set", ann.project.out, "hosts=node2").ends()
    master.until_it_says("node1 is not used: it was drained")
    master.until(lambda: all(len(ann.project.events(k, AttemptStarted)) == 2 for k in kinds))
    before = len(ann.steps_of("checkpointing"))
    master.until(lambda: len(ann.steps_of("checkpointing")) > before)
    ann.gates.release(*kinds)
    master.ends()
    assert all("drained" in ann.project.events(kind, AttemptLost)[0].message for kind in kinds)
    assert_no_step_is_lost(ann, *kinds)
    assert_equal_weights(ann)


def test_top_shows_the_hosts_that_answer_and_names_the_others(project, users):
    site = OverSsh(project, users)
    said = site.top(users[0], hosts="node1,ssh://10.9.0.2:24", status=1)
    assert said.count(" free") >= 4
    assert "ssh://10.9.0.2:24: ssh: connect to host 10.9.0.2 port 24: Connection refused" in said
