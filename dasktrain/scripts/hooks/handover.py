"""Passing a trial's params to its script, and recording whether the script has read them."""

from __future__ import annotations

import os
import sys

from ...isolation.patches.notes import add_note
from ...isolation.patches.patching import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any, NoReturn

VARIABLE = "DASKTRAIN_PARAMS"
"""The environment variable that names the JSON file with a `Handover`'s fields."""

TAKEN = "t"
"""The note kind for a param that the script has an option for, or has read from `wandb.config`."""
ABBREVIATED = "a"
"""The note kind for a param that argparse would parse as an abbreviation of a longer option."""
REFUSED = "r"
FACT = "f"
"""The kind of note whose text is `BEGAN`, `PARSED`, `READ_CONFIG` or `READ_WANDB`."""
BEGAN, PARSED, READ_CONFIG, READ_WANDB = "began", "parsed", "config", "wandb"

_LAUNCHING_WORDS = ("-m", "--module", "--no-python", "--no_python")
_WANDB_WRITERS = ("update", "setdefaults", "__setitem__", "__setattr__")


class Handover:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._notes: str = fields["notes"]
        self.is_the_command: bool = os.getppid() == fields["parent"]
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

    def patch_wandb(self, wandb: Any) -> None:
        """Put the params into `wandb.config` in every mode, and note which of them are read."""

        def init(original: Any, *args: Any, **keywords: Any) -> Any:
            run = original(*args, **keywords)
            given = keywords.get("config")
            defaults = wandb.helper.parse_config(given) if given else {}
            self._lock_wandb(run.config, defaults)
            self._watch_wandb(type(run.config), {name for name, _ in _leaves(defaults)})
            return run

        wrap(wandb, "init", init)

    def _lock_wandb(self, config: Any, defaults: dict[str, Any]) -> None:
        """Lock the params in `wandb.config`, or disabled mode allows edits and loses defaults."""
        import copy

        if not hasattr(config, "merge_locked"):
            self.refuse("args: wandb needs a newer wandb; upgrade it")
        params = copy.deepcopy(self.wandb or {})
        params.update({key: value for key, value in _leaves(params) if key in defaults})
        nested = {key: defaults[key] for key in params if isinstance(defaults.get(key), dict)}
        for values in (copy.deepcopy(nested), params):
            config.merge_locked(values, user="sweep", _allow_val_change=True)

    def _watch_wandb(self, kind: Any, declared: set[str]) -> None:
        """Note reads of the config by watching `_items`, which every accessor uses."""
        is_copied = False

        def get(config: Any, name: str) -> Any:
            nonlocal is_copied
            if name == "_items" and not is_copied:
                frame, method, arguments = sys._getframe(1), "", {}
                while frame.f_back and frame.f_globals.get("__name__") == kind.__module__:
                    frame, method, arguments = frame.f_back, frame.f_code.co_name, frame.f_locals
                caller = frame.f_globals.get("__name__", "")
                is_from_script = not caller.startswith("wandb.") and caller != __name__
                is_static = frame.f_code.co_name == "config_static"
                if (is_from_script and method not in _WANDB_WRITERS) or is_static:
                    self.note(FACT, READ_WANDB)
                    key = arguments.get("key", arguments.get("args", [""])[0])
                    if method != "__repr__":
                        self._note_wandb_read(str(key), declared)
                        is_copied = key == ""
            return object.__getattribute__(config, name)

        kind.__getattribute__ = get

    def _note_wandb_read(self, key: str, declared: set[str]) -> None:
        """Note the params that the script got by reading `key`, or the whole config if it is empty.

        A param that the script `declared` as a default always counts. Reads from a copy or a
        nested mapping cannot be seen, so all its params count if it has no declared defaults.
        """
        above = key and f"{key}."
        has_defaults = any(name.startswith(above) for name in declared)
        for name, _ in _leaves(self.wandb or {}):
            if name == key or name in declared or (name.startswith(above) and not has_defaults):
                self.note(TAKEN, name)


def _leaves(params: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Nested params by dotted name, for a script whose defaults have dotted keys."""
    for key, value in params.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{above}{key}.")
        else:
            yield f"{above}{key}", value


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
