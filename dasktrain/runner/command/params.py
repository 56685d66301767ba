"""Handing a command its params by other means than words."""

from __future__ import annotations

from pathlib import Path

from dasktrain.isolation.view import View
from dasktrain.spec.work import CommandWork


def hand_over(work: CommandWork, view: View, scratch: Path) -> dict[str, str]:
    """Write the files from which the command reads its params. Returns variables to set for it."""
    return {}
