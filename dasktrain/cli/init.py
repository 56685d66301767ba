"""The `init` command."""

from __future__ import annotations

import shlex
from pathlib import Path

from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError

_STARTER = Path(__file__).parent / "starter"


def write_starter(folder: Path) -> None:
    files = {folder / path.stem: path for path in sorted(_STARTER.glob("*.template"))}
    try:
        for target in files:
            if target.exists():
                raise InputError(f"{target} exists already; give init a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        for target, template in files.items():
            target.write_bytes(template.read_bytes())
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; give init another folder") from None
    write_line(f"Wrote {' and '.join(map(str, files))}. Next:")
    write_line(f"  dasktrain run {shlex.quote(str(folder / 'pipeline.yaml'))}")
