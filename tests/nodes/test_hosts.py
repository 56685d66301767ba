"""What a master with `--hosts` waits for, with a stand-in for ssh that starts no worker."""

import asyncio
import subprocess
from types import SimpleNamespace

import pytest

from dasktrain.core.slots import ResourceRequest
from dasktrain.errors import InputError, RunFailed
from dasktrain.nodes import ssh
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.options import Options, take_hosts
from dasktrain.nodes.provider import Need
from dasktrain.protocol.node_messages import Hello, Offer
from tests.harness import require

ONE_GPU = Need("fit", 0, ResourceRequest(1, 1), 4)


class Hosts:
    def __init__(self, *names, own=None):
        self.nodes = Membership(30, lambda text: None)
        self.provider = ssh.SshProvider(self.nodes, own, None, Options(hosts=names), None)
        self._hosts = self.provider._hosts
        self.provider.want_any()

    def join(self, name, *gpus):
        self.nodes.hello(Hello(name, Offer(name, 4, gpus, ssh_host=name), name))
        ssh._Connection(self._hosts[name], self.nodes, None, None)._note_joining()
        return self.nodes[name]

    def fail(self, name, why):
        connection = SimpleNamespace(last_output=why, lacks_tunnel=False, status=255)
        self.provider._note_failure(self._hosts[name], connection)


def test_a_step_that_no_host_can_do_fails_with_each_cause():
    hosts = Hosts("lacking", "small", "off")
    hosts.join("lacking", "0").unfit["fit"] = 'it lacks the module "timm"'
    hosts.join("small")
    assert "waiting" in hosts.provider.want(ONE_GPU), "one host has yet to answer"
    hosts.fail("off", "Connection refused")
    with pytest.raises(RunFailed, match=r"(?s)lacking: .*timm.*small: .*no GPU.*off: Connection"):
        hosts.provider.want(ONE_GPU)


def test_too_few_hosts_for_a_trial_fail_it():
    hosts = Hosts("a", "b")
    hosts.join("a", "0")
    hosts.join("b")
    with pytest.raises(RunFailed, match="2 nodes"):
        hosts.provider.want(Need("fit", 0, ResourceRequest(1, 1, nodes=2), 1))


def test_the_masters_own_node_is_waited_for_only_if_it_can_do_the_step():
    hosts = Hosts("a", own=Offer("head", 1, ()))
    hosts.join("a").unfit["fit"] = "it lacks a library"
    hosts.provider.want(Need("fit", 0, ResourceRequest(1, 0), 1))
    with pytest.raises(RunFailed):
        hosts.provider.want(ONE_GPU)


def test_a_host_that_has_served_is_waited_for():
    hosts = Hosts("gpu", "small")
    hosts.join("gpu", "0")
    hosts.join("small")
    hosts.nodes.remove("gpu", "was lost")
    assert "waiting" in hosts.provider.want(ONE_GPU), "its ssh has yet to end"
    hosts.provider._hosts["gpu"].is_connected = False
    hosts.fail("gpu", "Connection refused")
    assert "waiting" in hosts.provider.want(ONE_GPU)


def test_a_drained_host_is_dismissed_only_without_slots_and_the_step_waits_for_its_return():
    hosts = Hosts("gpu", "small")
    node, other = hosts.join("gpu", "0"), hosts.join("small")
    node.slots.append("a slot")
    assert "draining gpu" in hosts.provider.set_hosts(["small"])[0]
    assert (node.is_draining, node.is_vacating, node.leave) == (True, True, None)
    assert hosts.provider.set_hosts(["small", "gpu=a100"]) == ["gpu stays"]
    assert (node.is_draining, node.is_vacating, node.offer.labels) == (False, False, ("a100",))
    node.slots.clear()
    hosts.provider.set_hosts(["small"])
    assert (bool(node.leave), other.is_draining) == (True, False)
    hosts.provider._hosts["gpu"].is_connected = False
    assert "waiting" in hosts.provider.want(ONE_GPU)


def test_a_host_that_gets_other_labels_while_it_joins_is_connected_again():
    hosts = Hosts("a", "b")
    for host in hosts._hosts.values():
        host.connection = ssh._Connection(host, hosts.nodes, None, None)
    hosts.provider.set_hosts(["a=a100", "b"])
    assert [host.connection.is_unwanted for host in hosts._hosts.values()] == [True, False]


def test_a_host_that_was_given_up_is_tried_again_once_it_is_named():
    hosts = Hosts("good", "locked")
    hosts.join("good")
    hosts.fail("locked", "Permission denied (publickey)")
    assert hosts.provider.set_hosts(["good", "locked"]) == ["connecting to locked"]
    assert (hosts.provider._hosts["locked"].is_given_up, hosts.nodes.unusable) == (False, {})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["hosts="], "at least one"),
        (["hosts=[]"], "at least one"),
        (["hosts=a,,b"], "'' is not a host"),
        (["hosts=+c"], "'+c' is not a host"),
        (["hosts=-oProxyCommand"], "is not a host"),
        (["hosts=a\x1b"], "is not a host"),
        (["hosts=a=x,a=y"], "'a' is listed twice"),
        (["hosts=a=x+"], "each label must be"),
        (["hosts=a", "hosts=b"], "given twice"),
        (["hosts=me:hunter2secret@a"], "hosts"),
    ],
)
def test_a_bad_list_of_hosts_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(InputError) as refusal:
        take_hosts(arguments)
    assert cause in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_hosts_are_set_beside_other_keys():
    assert take_hosts(["grace=9", "hosts=[a, me@b=x+y]"]) == (("a", "me@b=x+y"), ["grace=9"])


def test_the_users_ssh_options_cannot_end_the_worker(tmp_path, monkeypatch):
    require("ssh", "-G", "-F", "none", "-oSessionType=none", "host")
    theirs = (
        "ExitOnForwardFailure yes\nStdinNull yes\nSessionType none\nForkAfterAuthentication yes"
    )
    (tmp_path / "config").write_text(theirs + "\n")
    words = []

    async def start(program, *arguments, **_):
        words.extend(arguments)
        raise FileNotFoundError

    monkeypatch.setattr(asyncio, "create_subprocess_exec", start)
    connection = ssh._Connection(ssh._Host("gpu1"), Membership(30, print), None, None)
    with pytest.raises(FileNotFoundError):
        asyncio.run(connection.serve("true", SimpleNamespace(address="tls://127.0.0.1:9")))
    # With -G, ssh prints the options in force and connects to nothing.
    in_force = subprocess.check_output(["ssh", "-G", "-F", tmp_path / "config", *words], text=True)
    ours = ["exitonforwardfailure no", "stdinnull no", "sessiontype default"]
    assert {*ours, "forkafterauthentication no"} <= set(in_force.splitlines())
