"""Ways to give a command another machine: other files, a small disk, or patched internals."""

import shutil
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


def patched(project, code):
    """The environment in which `code` runs first in a dasktrain command, but not in its runners."""
    folder = project.base / "patch"
    folder.mkdir(exist_ok=True)
    body = textwrap.indent(textwrap.dedent(code), "    ")
    guard = 'import sys\nif sys.orig_argv[2:4] == ["-m", "dasktrain"]:\n'
    (folder / "sitecustomize.py").write_text(guard + body)
    paths = filter(None, (str(folder), project.env.get("PYTHONPATH")))
    return {"PYTHONPATH": ":".join(paths)}
