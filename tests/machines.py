"""Ways to give a command another machine: other files, a small disk, or patched internals."""

import contextlib
import os
import shutil
import sys
import textwrap

from tests.harness import require


def hiding(project, hostname):
    """A prefix under which a command has another host name, and sees neither project nor run."""
    script = f"""
        mount -t tmpfs tmpfs {project.folder}; mount -t tmpfs tmpfs {project.out.parent}
        mount --bind /dev/null /etc/resolv.conf; hostname {hostname}; exec "$@"
    """
    return ["unshare", "--mount", "--uts", "sh", "-ec", script, "-"]


def start_on_a_far_node(project):
    """Returns a master, and its one worker, which shares no folder with it."""
    require("unshare", "--mount", "--uts", "true")
    master = project.start_master()
    join = shutil.copy(project.out / "join.json", project.base)
    return master, project.start_worker(join=join, prefix=hiding(project, "far"))


def small_disk(folder, size):
    """A prefix under which `folder` is an empty file system of this size."""
    require("unshare", "--mount", "true")
    folder.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o size={size} tmpfs {folder}; exec "$@"'
    return ["unshare", "--mount", "sh", "-ec", script, "-"]


WAYS_TO_ISOLATE = ("overlay", "overlay in a user namespace", "links and Landlock", "links")


def allowing(project, way):
    """A prefix under which the kernel offers runners only this way to isolate their trials."""
    require("unshare", "--user", "--map-root-user", "--mount", "true")
    if way == "overlay":
        return []
    if way == "overlay in a user namespace":
        return ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
    script = 'echo 0 > /proc/sys/user/max_mnt_namespaces; exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "sh", "-ec", script, "-"]
    return prefix if way == "links and Landlock" else [*prefix, sys.executable, "-c", _NO_LANDLOCK]


_NO_LANDLOCK = """
import ctypes, os, struct, sys
# A seccomp filter that answers landlock_create_ruleset with ENOSYS, as an old kernel does.
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50000 + 38), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(program)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def patched(project, code):
    """The environment in which `code` runs first in a dasktrain command, but not in its runners."""
    folder = project.base / "patch"
    folder.mkdir(exist_ok=True)
    body = textwrap.indent(textwrap.dedent(code), "    ")
    guard = 'import sys\nif sys.orig_argv[2:4] == ["-m", "dasktrain"]:\n'
    (folder / "sitecustomize.py").write_text(guard + body)
    paths = filter(None, (str(folder), project.env.get("PYTHONPATH")))
    return {"PYTHONPATH": ":".join(paths)}


class Lan:
    """Hosts in network namespaces, on one bridge. Host 0 is the head node, at 10.9.0.1."""

    def __init__(self, project, nodes):
        require("unshare", "--net", "--mount", "--uts", "ip", "link", "add", "name", "probe", "type", "veth")  # fmt: skip
        self._project = project
        hold = ["unshare", "--net", "sh", "-c", "echo up; exec sleep 3600"]
        self._holders = [project.spawn(hold) for _ in range(nodes + 1)]
        self.shell(0, "ip link set lo up; ip link add lan type bridge; ip link set lan up; ip address add 10.9.0.1/24 dev lan")  # fmt: skip
        for n in range(1, nodes + 1):
            self.shell(n, "ip link set lo up")
            self.shell(0, f"ip link add to{n} type veth peer name eth0 netns {self._holders[n].pid}; ip link set to{n} master lan up")  # fmt: skip
            self.shell(n, f"ip link set eth0 up; ip address add 10.9.0.{n + 1}/24 dev eth0")

    def inside(self, host):
        return ["nsenter", "--net", "--target", str(self._holders[host].pid)]

    def shell(self, host, script):
        self._holders[host].until_it_says("up")
        return self._project.spawn([*self.inside(host), "sh", "-ec", script]).ends()

    def start_master(self, *arguments):
        return self._project.start_master(*arguments, listen=None, prefix=self.inside(0))

    def start_worker(self, host, **options):
        """Start a worker on a host (node1, node2, ...) that sees neither project nor run."""
        project = self._project
        join = shutil.copy(project.out / "join.json", project.base / f"join{host}.json")
        prefix = self.inside(host) + hiding(project, f"node{host}")
        return project.start_worker("--scratch", f"scratch{host}", join=join, prefix=prefix, **options)  # fmt: skip

    def processes_on(self, host):
        """The project's processes on a host, except the one that holds its namespace."""
        holder = self._holders[host].pid
        space, found = os.readlink(f"/proc/{holder}/ns/net"), []
        for process in self._project.processes():
            with contextlib.suppress(OSError):
                if process.pid != holder and os.readlink(f"/proc/{process.pid}/ns/net") == space:
                    found.append(process)
        return found
