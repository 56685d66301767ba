"""`--hosts`, through a real sshd on each of two hosts that cannot connect to the master."""

import json
import os
import shlex
import shutil
import signal
import sys

import psutil
import pytest

from dasktrain.core.state.events import AttemptStarted
from dasktrain.errors import InputError
from dasktrain.nodes.options import parse_hosts
from tests.harness import require, result_of, wait_until
from tests.machines import Lan, hiding
from tests.steps import open_gates, search, train


class SshHosts:
    """`node1` and `node2` let the master in. `locked` refuses its key, and `off` has no sshd."""

    def __init__(self, project):
        require("ls", "/usr/sbin/sshd")
        self._project, self.lan, home = project, Lan(project, 2), project.base / "ssh"
        home.mkdir()
        for name in ("host", "user", "stranger"):
            project.spawn(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / name]).ends()
        passed = ("DASKTRAIN_TEST_MARK", "TMPDIR", "GATES", "FIXED_TICKETS")
        variables = " ".join(
            f"{name}={project.env[name]}" for name in passed if name in project.env
        )
        (home / "sshd_config").write_text(f"""
            HostKey {home}/host
            AuthorizedKeysFile {home}/user.pub
            StrictModes no
            UseDNS no
            PidFile none
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            SetEnv {variables} CUDA_VISIBLE_DEVICES=-1
            Port 22
            Port 23
            Match LocalPort 23
                AllowTcpForwarding no
        """)
        (home / "config").write_text(f"""
            Host node1 locked off closed
                HostName 10.9.0.2
            Host node2
                HostName 10.9.0.3
                RequestTTY force
                RemoteCommand tmux
                ControlMaster auto
                ControlPersist 600
                ControlPath ssh/shared
            Host off
                Port 24
            Host closed
                Port 23
            Host locked
                IdentityFile {home}/stranger
            Host * !locked
                IdentityFile {home}/user
            Host *
                IdentitiesOnly yes
                StrictHostKeyChecking accept-new
                UserKnownHostsFile {home}/known
        """)
        # ssh finds the user's configuration by the password file, whatever HOME says.
        (home / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {home}/config "$@"\n')
        (home / "ssh").chmod(0o755)
        project.env["PATH"] = f"{home}:{project.env['PATH']}"
        sshd = f"mount -t tmpfs tmpfs /run; mkdir /run/sshd; exec /usr/sbin/sshd -D -e -f {home}/sshd_config"
        for n in (1, 2):
            argv = [*self.lan.inside(n), *hiding(project, f"node{n}"), "sh", "-c", sshd]
            project.spawn(argv).until_it_says("Server listening")

    def start_master(self, hosts, *arguments):
        project = self._project
        where = ("--out", project.out, "--hosts", hosts)
        return project.start("master", project.file, *where, *arguments, prefix=self.lan.inside(0))

    def programs(self, *hosts):
        """The project's processes on these hosts, other than sshd."""
        return [p for host in hosts for p in self.lan.processes_on(host) if p.name() != "sshd"]

    def assert_no_worker_is_left(self):
        wait_until(lambda: not self.programs(0, 1, 2), "the last process to end", seconds=20)


def test_two_hosts_give_the_local_result_through_dropped_connections(fixed, undisturbed):
    tickets = fixed.base / "tickets"
    tickets.mkdir()
    fixed.env["FIXED_TICKETS"] = str(tickets)
    fixed.out.parent.mkdir()
    hosts = SshHosts(fixed)
    command = f"{shlex.quote(sys.executable)} -m dasktrain worker --cpus 1"
    master = hosts.start_master("node1,root@node2", "--remote-command", command)
    master.until(lambda: (fixed.out / "output/search").exists() and len(fixed.open()["search"].records) == 2)  # fmt: skip
    listening = hosts.lan.shell(0, "ss --listening --tcp --no-header").splitlines()
    assert ["127.0.0.1:" in line for line in listening] == [True]
    secret = json.loads((fixed.out / "join.json").read_text())["key"].splitlines()[1]
    assert not any(secret in str((p.cmdline(), p.environ())) for p in hosts.programs(0, 1, 2))

    (ssh,) = (p for p in psutil.Process(master.pid).children() if "node1" in p.cmdline())
    ssh.kill()
    master.until(lambda: master.output.count("node1 joined") == 2, "connecting again")
    hosts.lan.shell(0, "ip link set to2 nomaster")  # nothing passes, and nobody is told
    master.until_it_says("node2 was lost")
    wait_until(lambda: not hosts.programs(2), "the cut-off worker to end by itself")
    hosts.lan.shell(0, "ip link set to2 master lan")
    master.until(lambda: master.output.count("node2 joined") == 2, "connecting again")
    tickets.rmdir()
    master.ends()
    assert result_of(fixed.out) == result_of(undisturbed)
    assert {each.host for each in fixed.events("search", AttemptStarted)} == {"node1", "node2"}
    hosts.assert_no_worker_is_left()


def test_bad_hosts_are_named_while_a_good_one_goes_on_and_no_end_leaves_a_worker(functions):
    functions.pipeline(search("counting", trials=1, params={"gated": True, "epochs": 1}))
    functions.out.parent.mkdir()
    hosts = SshHosts(functions)
    functions.start_master(listen=None, prefix=hosts.lan.inside(0)).kill()
    master = hosts.start_master("locked,off,closed,node1")
    master.until_it_says("locked is not used: root@10.9.0.2: Permission denied (publickey)")
    master.until_it_says(
        "off is not used: ssh: connect to host 10.9.0.2 port 24: Connection refused"
    )
    master.until_it_says("closed is not used: its sshd refuses the tunnel")
    assert "listening at" not in master.output
    for number in (signal.SIGKILL, signal.SIGINT):
        master.until((functions.gates / "at-0-1").exists)
        (functions.gates / "at-0-1").unlink()
        assert "  locked\n    not used: root@" in functions.cli("status", functions.out)
        os.kill(master.pid, number)
        hosts.assert_no_worker_is_left()
        master = functions.start("resume", functions.out, prefix=hosts.lan.inside(0))
    open_gates(functions, "go-1")
    master.ends()
    hosts.assert_no_worker_is_left()


def test_a_connection_that_the_user_shares_is_used_and_keeps_only_their_own_tunnels(functions):
    functions.pipeline(train("quick"))
    functions.out.parent.mkdir()
    hosts = SshHosts(functions)
    own = ("-N", "-oControlPersist=no", "-R", "127.0.0.1:9999:127.0.0.1:9")
    shared = functions.spawn([*hosts.lan.inside(0), "ssh", *own, "node2"])

    def ports():
        listed = hosts.lan.shell(2, "ss --listening --tcp --numeric --no-header").splitlines()
        return {line.split()[3].rpartition(":")[2] for line in listed}

    shared.until(lambda: "9999" in ports() and (functions.base / "ssh/shared").exists())
    (functions.base / "ssh/user.pub").write_text("")  # so no new login can succeed
    hosts.start_master("node2").ends()
    assert ports() == {"22", "23", "9999"}


def test_a_run_fails_with_every_cause_if_no_host_gives_a_worker(functions):
    functions.pipeline(train("quick"))
    functions.out.parent.mkdir()
    hosts = SshHosts(functions)
    said = hosts.start_master("node1,off", "--remote-command", "no-such-program").ends(1)
    assert "none of the hosts gives a worker:\n  node1: " in said
    assert "no-such-program: command not found (install dasktrain there" in said
    older = "import dasktrain; dasktrain.__version__ = '0.0.1'; import dasktrain.__main__"
    command = shlex.join([sys.executable, "-c", older])
    assert "incompatible version" in hosts.start_master("node1", "--remote-command", command).ends(
        1
    )


def test_gpus_auto_waits_for_a_host_that_joins_after_the_masters_own_cores(functions):
    functions.pipeline(train("quick"))
    functions.out.parent.mkdir()
    hosts, gate = SshHosts(functions), functions.gates / "host"
    worker = f"{shlex.quote(sys.executable)} -m dasktrain worker --gpu-ids pretend"
    command = f"until [ -e {gate} ]; do sleep 0.1; done; {worker}"
    master = hosts.start_master("node1", "--cpus", 1, "--remote-command", command)
    master.until_it_says(" joined with 1 core")
    gate.touch()
    assert "each trial gets 1 GPU" in master.ends()
    assert [each.host for each in functions.events("fit", AttemptStarted)] == ["node1"]


def worker_on(hosts, host):
    """The worker's process. Its fork server has another command line."""
    (worker,) = (p for p in hosts.programs(host) if "--address" in p.cmdline())
    return worker


def test_hosts_are_added_and_drained_and_the_list_outlives_the_master(functions):
    functions.pipeline(train("counting", params={"gated": True, "epochs": 1}), train("counting", "last", params={"gated": True, "epochs": 2}))  # fmt: skip
    functions.out.parent.mkdir()
    hosts = SshHosts(functions)
    master = hosts.start_master("node1")
    master.until((functions.gates / "at-0-1").exists)

    def set_keys(*keys, status=0):
        return functions.cli("set", functions.out, *keys, status=status)

    assert "grace" in set_keys("hosts=node2", "grace=-1", status=2)
    said = set_keys("hosts=node2")
    assert "set hosts: node1 -> node2\nconnecting to node2\ndraining node1" in said
    master.until_it_says("node2 joined")
    set_keys("hosts=node1,node2")
    set_keys("hosts=node2")
    open_gates(functions, "go-1")
    master.until_it_says("node1 is not used: it was drained, and is free now")
    wait_until(lambda: not hosts.programs(1), "the drained worker to end")
    master.until((functions.gates / "at-0-2").exists)
    assert "node1\n    not used: it was drained" in functions.cli("status", functions.out)
    assert [each.host for each in functions.events("last", AttemptStarted)] == ["node2"]

    joins = master.output.count("node1 joined")
    assert "connecting to node1" in set_keys("hosts=node1=fast,node2")
    master.until(lambda: master.output.count("node1 joined") > joins, "node1's return")
    master.kill()
    hosts.assert_no_worker_is_left()
    assert "set hosts: node1=fast,node2 -> node1=fast" in set_keys("hosts=node1=fast")
    open_gates(functions, "go-2")
    said = functions.cli("resume", functions.out, prefix=hosts.lan.inside(0))
    assert ("labels fast" in said, "node2" in said) == (True, False)
    assert functions.open()["last"].best.load_model().read_text().split() == ["1", "2"]


def test_a_worker_that_got_sigterm_stays_away_unless_its_host_was_shutting_down(functions):
    functions.pipeline(train("counting", params={"gated": True, "epochs": 1}), grace=0)
    functions.out.parent.mkdir()
    hosts = SshHosts(functions)
    systemctl = functions.write("../bin/systemctl", "#!/bin/sh\necho stopping\n")
    systemctl.chmod(0o755)
    command = f"PATH={systemctl.parent}:$PATH {shlex.quote(sys.executable)} -m dasktrain"
    master = hosts.start_master("node1", "--remote-command", command)
    master.until((functions.gates / "at-0-1").exists)
    worker_on(hosts, 1).terminate()
    master.until(lambda: master.output.count("node1 joined") == 2, "connecting after the reboot")

    systemctl.write_text("#!/bin/sh\necho running\n")
    worker_on(hosts, 1).terminate()
    master.until_it_says("node1 is not used: its worker was told to leave")
    assert master.output.count("connecting again") == 1
    master.kill()
    master = functions.start("resume", functions.out, prefix=hosts.lan.inside(0))
    master.until_it_says("fit: waiting for a node")
    assert "its worker was told to leave" in master.output
    assert not hosts.programs(1)
    open_gates(functions, "go-1")
    assert "connecting to node1" in functions.cli("set", functions.out, "hosts=node1")
    master.ends()


def test_hosts_get_labels_from_their_list_and_a_label_that_none_has_is_named(functions):
    gated = {"params": {"gated": True, "epochs": 1}, "resources": {"labels": ["ssd", "all"]}}
    functions.pipeline(train("counting", **gated), train("quick", "last", resources={"labels": ["sdd"]}))  # fmt: skip
    functions.out.parent.mkdir()
    hosts = SshHosts(functions)
    command = f"{shlex.quote(sys.executable)} -m dasktrain worker --cpus 1 --label all"
    master = hosts.start_master("node1,node2=ssd+big", "--remote-command", command)
    offers = "  node1: 1 core, no GPU, labels all\n  node2: 1 core, no GPU, labels all,ssd,big"
    master.until_it_says(f"last: no node has cpus: 1 and labels: [sdd]. One node of each kind:\n{offers}")  # fmt: skip
    assert offers in functions.cli("set", functions.out, "steps.fit.resources.labels=[x]", status=2)
    open_gates(functions, "go-1")
    assert "node2: it offers 1 core, no GPU, labels all,ssd,big" in master.ends(1)
    assert [each.host for each in functions.events("fit", AttemptStarted)] == ["node2"]
    functions.cli("set", functions.out, "hosts=node1=sdd,node2")
    functions.cli("resume", functions.out, prefix=hosts.lan.inside(0))
    assert [each.host for each in functions.events("last", AttemptStarted)] == ["node1"]


@pytest.mark.parametrize("hosts", ["", "a,,b", "a,a", "a b", "-oProxyCommand=x"])
def test_what_is_no_list_of_hosts_is_refused(hosts):
    with pytest.raises(InputError, match="list each host once"):
        parse_hosts(hosts)
