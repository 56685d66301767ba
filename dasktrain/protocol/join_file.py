"""`join.json`: where the master is, and the credentials that it accepts."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from dasktrain.errors import InputError


@dataclass(frozen=True)
class JoinFile:
    address: str
    certificate: str
    key: str = field(repr=False)
    other_addresses: list[str] = field(default_factory=list)
    """The master's numeric addresses, for nodes that do not know its name."""
    ended: bool = False
    """Whether the run has ended, in which case workers stop waiting for a master."""

    @classmethod
    def read(cls, path: Path) -> JoinFile:
        """Read a join file. Raises `FileNotFoundError` if the master has yet to write it."""
        try:
            return cls.parse(path.read_bytes(), str(path))
        except FileNotFoundError:
            raise
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from None

    @classmethod
    def parse(cls, content: bytes, source: str) -> JoinFile:
        try:
            data = json.loads(content)
            join = cls(**{key: data[key] for key in cls.__dataclass_fields__ if key in data})
            split_address(join.address)
        except (ValueError, TypeError, AttributeError) as error:
            problem = f"is not a join file ({error}); copy RUN/join.json"
            raise InputError(f"{source}: {problem}") from None
        return join

    def text(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tls://").removeprefix("tcp://").rpartition(":")
    if ":" not in address or not port.isdecimal() or int(port) > 65535:
        raise InputError(f'"{address}" is not an address; write it as HOST:PORT')
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"tls://[{host}]:{port}" if ":" in host else f"tls://{host}:{port}"
