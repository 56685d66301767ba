"""Two Unix users, who exist only inside the mount namespaces of their own commands."""

import os
import secrets
import shlex
import shutil
import sys
from pathlib import Path

from tests.gates import Gates
from tests.harness import ROOT, Project, require


class User:
    """`name` ends in a random number, so that tests side by side do not share a user's GPUs."""

    def __init__(self, base, name):
        require("unshare", "--mount", "setpriv", "--reuid", "1", "true")
        self.uid = 100_000 + secrets.randbelow(100_000)
        self.name, self.project = f"{name}{self.uid}", Project(base / name)
        self.project.env["HOME"] = str(self.project.base)
        self.project.copy("tests/sample_projects/lab")
        self.gates = Gates(self.project)
        self._base, self._passwd = base, base / "passwd"
        if not self._passwd.exists():
            shutil.copy("/etc/passwd", self._passwd)
        with self._passwd.open("a") as file:
            file.write(f"{self.name}:*:{self.uid}:{self.uid}::{self.project.base}:/bin/sh\n")
        base.chmod(0o755)

    @property
    def namespace(self):
        """A prefix under which the users exist, and can reach Python, dasktrain and their homes."""
        needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT, self._base)}
        barred = {
            path: closed[-1]
            for path in sorted(needed)
            if (closed := [each for each in path.parents if not each.stat().st_mode & 1])
        }
        lines = [f"mount --bind {self._passwd} /etc/passwd", "mount -t tmpfs tmpfs /mnt"]
        for n, path in enumerate(barred):
            lines.append(f"mkdir /mnt/{n}; mount --rbind {shlex.quote(str(path))} /mnt/{n}")
        lines += [f"mount -t tmpfs tmpfs {shlex.quote(str(top))}" for top in set(barred.values())]
        for n, path in enumerate(map(shlex.quote, map(str, barred))):
            lines.append(f"mkdir -p {path}; mount --rbind /mnt/{n} {path}")
        return ["unshare", "--mount", "sh", "-ec", "; ".join([*lines, 'cd "$PWD"; exec "$@"']), "-"]

    def start(self, *arguments, prefix=(), **options):
        """Start dasktrain as this user, who keeps all files private."""
        for folder, _, files in os.walk(self.project.base):
            for path in (folder, *(os.path.join(folder, name) for name in files)):
                if "runs" not in Path(path).parts and os.path.basename(folder) != "tmp":
                    os.lchown(path, self.uid, self.uid)
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--clear-groups"]
        private = ["sh", "-c", 'umask 077; exec "$@"', "-"]
        return self.project.start(*arguments, prefix=[*prefix, *self.namespace, *become, *private], **options)  # fmt: skip

    def steps_of(self, name):
        """The steps that the work of this name has noted: (number, GPU, host)."""
        notes = (line.split() for line in self.gates.notes)
        return [(int(words[1]), *words[2:]) for words in notes if words[0] == name]
