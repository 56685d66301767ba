"""The list of a user's runs on one machine, for `ls --all` and `resume --crashed`.

An entry says only where a run is, and how its detached master was started. The run's journal says
what became of it. Each host has its own folder of entries, since machines may share a home.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import socket
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from dasktrain import disk
from dasktrain.spec.checks.credentials import may_be_secret
from dasktrain.store.layout import RunFolder

_SETTINGS = re.compile(
    r"(\w*PATH|PYTHON\w+|LD_PRELOAD|LANG|LC_\w+|TZ|\w+_(VISIBLE_DEVICES|NUM_THREADS|OFFLINE)"
    r"|(CUDA|CUBLAS|NCCL|GLOO|PYTORCH|TORCH)_\w+|WANDB_MODE|MLFLOW_EXPERIMENT_NAME)"
)
"""The variables that choose a run's programs, libraries and devices."""
_SECRET_WORD = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASS\w*|PIN|AUTH|CRED\w*)(_|$)")


@dataclass(frozen=True)
class Startup:
    """What a detached master inherited from its shell, and would lack under cron."""

    python: str
    cwd: str
    umask: int
    variables: dict[str, str]
    """Only `_SETTINGS` and the paths of files or folders, as any other value might be a secret."""
    withheld: list[str]
    """The names of those that may be secrets all the same, which the next master inherits."""

    @classmethod
    def here(cls, secrets: Collection[str]) -> Startup:
        wanted = {k: v for k, v in os.environ.items() if _SETTINGS.fullmatch(k) or _is_path(v)}
        withheld = [name for name, value in wanted.items() if _is_suspect(name, value, secrets)]
        variables = {name: value for name, value in wanted.items() if name not in withheld}
        os.umask(umask := os.umask(0o077))
        return cls(sys.executable, psutil.Process().cwd(), umask, variables, withheld)

    def environment(self) -> dict[str, str]:
        """This process's environment, with the master's settings in place of its own."""
        own = (
            name for name in os.environ if name in self.withheld or not _SETTINGS.fullmatch(name)
        )
        return {name: os.environ[name] for name in own} | self.variables


def _is_suspect(name: str, value: str, secrets: Collection[str]) -> bool:
    if may_be_secret(name, value, secrets):
        return True
    if name.endswith("PATH") and name != "PYTHONPATH":  # it may be the path of a webhook's URL
        return not any(map(os.path.exists, value.split(os.pathsep)))
    return bool(_SECRET_WORD.search(name)) and not _is_path(value)


def _is_path(value: str) -> bool:
    return os.path.isabs(value) and (os.path.isdir(value) or os.path.isfile(value))


@dataclass(frozen=True)
class Entry:
    root: str
    owner: int
    """The folder's owner. Another user could later put a run of theirs at the same path."""
    startup: Startup | None
    """`None` unless the run's last master on this machine was detached."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.root))

    @property
    def file(self) -> Path:
        return _home() / f"{hashlib.sha256(os.fsencode(self.root)).hexdigest()[:32]}.json"


def state_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    if not os.path.isabs(state):
        raise OSError("this user has no home folder")
    return Path(state, "dasktrain")


def _home() -> Path:
    return state_folder() / "runs" / socket.gethostname()


def register(folder: RunFolder, startup: Startup | None) -> None:
    """Add or replace the run's entry. Raises `OSError`."""
    entry = Entry(str(folder.root), folder.root.stat().st_uid, startup)
    disk.write(entry.file, json.dumps(asdict(entry)), mode=0o600, durable=startup is not None)


def entries() -> list[Entry]:
    """The entries by path, without touching any run's folder. Damaged ones are passed over."""
    return sorted(_read_all(), key=lambda entry: entry.root)


def _read_all() -> Iterator[Entry]:
    with contextlib.suppress(OSError):
        for file in _home().glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
                fields = json.loads(file.read_bytes())
                startup = fields["startup"] and Startup(**fields["startup"])
                yield Entry(os.fspath(fields["root"]), fields["owner"], startup)


def forget_if_gone(entry: Entry) -> bool:
    """Whether the run was deleted or moved, in which case its entry is removed.

    A run that is missing along with all around it may be on a disk that is not mounted yet.
    """
    try:
        entry.folder.reports.stat()
    except (FileNotFoundError, NotADirectoryError):
        with contextlib.suppress(OSError):
            if os.listdir(entry.folder.root.parent):
                entry.file.unlink(missing_ok=True)
                return True
    except OSError:
        pass
    return False
