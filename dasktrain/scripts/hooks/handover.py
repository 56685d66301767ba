"""The params that the hooks are to check in a script, and the notes in which they answer."""

from __future__ import annotations

import os
import sys

from ...isolation.patches.notes import add_note

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

VARIABLE = "DASKTRAIN_PARAMS"
"""The environment variable that names the JSON file with a `Handover`'s fields."""

TAKEN = "t"
"""The kind of note that names a param for which a parser has an option."""
ABBREVIATED = "a"
"""The kind of note that names a param, and the longer option that argparse would take it for."""
REFUSED = "r"
FACT = "f"
"""The kind of note whose text is `BEGAN`, `PARSED`, `READ_CONFIG` or `READ_WANDB`."""
BEGAN, PARSED, READ_CONFIG, READ_WANDB = "began", "parsed", "config", "wandb"

_LAUNCHING_WORDS = ("-m", "--module", "--no-python", "--no_python")


class Handover:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._notes: str = fields["notes"]
        self.is_the_command: bool = os.getppid() == fields["runner"]
        self.options: list[str] = fields["options"]
        self.switches: dict[str, bool] = fields["switches"]
        self.omitted: list[str] = fields["omitted"]
        self.unmentioned: list[str] = fields["unmentioned"]
        self.config: str | None = fields["config"]
        self.wandb: dict[str, Any] | None = fields["wandb"]
        self._noted: set[tuple[str, str]] = set()

    def note(self, kind: str, text: str) -> None:
        if (kind, text) not in self._noted and os.path.exists(self._notes):
            self._noted.add((kind, text))
            add_note(self._notes, kind, text)

    def has_noted(self, kind: str, text: str) -> bool:
        return (kind, text) in self._noted

    def refuse(self, problem: str) -> NoReturn:
        self.note(REFUSED, problem)
        raise SystemExit(f"dasktrain: {problem}")

    def is_the_script(self) -> bool:
        """Whether this process is the user's script, and not a launcher such as torchrun."""
        program, *words = sys.argv or [""]
        folders = os.path.abspath(program).split(os.sep)
        is_installed = (
            not {"site-packages", "dist-packages"}.isdisjoint(folders)
            or program.startswith(os.path.dirname(os.__file__))
            or (folders[-2] == "bin" and os.path.isabs(program) and not program.endswith(".py"))
        )
        launches = any(w.endswith((".py", ".sh")) or w in _LAUNCHING_WORDS for w in words)
        return not (is_installed and launches)


def abbreviation(name: str, option: str) -> str:
    return (
        f"the script has no option --{name}, and argparse would take it for {option}; "
        f"if that is meant, rename params.{name} to params.{option.lstrip('-')}"
    )


def unknown_switch(name: str) -> str:
    return (
        f"params.{name} is false, but the script's parser has no option --{name} to turn off; "
        f"correct the name or remove it, or write args: values to pass --{name}=false"
    )
