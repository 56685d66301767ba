"""The kinds of work that a trial can do: the built-in trainer, a function, or a command.

A desc stays plain data, because it is stored and hashed. `work_of` reads it as one of the `KINDS`,
and the rest of dasktrain asks that object, never the desc's keys, how to treat the trial.
Runners import this package, so it loads pydantic only when settings are asked for.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dasktrain.spec.work.base import Work as Work
from dasktrain.spec.work.command import CommandWork as CommandWork
from dasktrain.spec.work.function import FunctionWork as FunctionWork
from dasktrain.spec.work.trainer import TrainerWork as TrainerWork

KINDS: tuple[type[Work], ...] = (TrainerWork, FunctionWork, CommandWork)
WORK_KEYS = tuple(dict.fromkeys(key for kind in KINDS for key in kind.own_keys()))
DESC_KEYS = (*WORK_KEYS, "seed", "data_seed")


def kind_named_by(keys: Mapping[str, Any]) -> type[Work] | None:
    """The kind of work that a mapping's keys select, if any. The trainer has lowest priority."""
    for kind in reversed(KINDS):
        if any(keys.get(key) is not None for key in kind.naming_keys):
            return kind
    return None


def work_of(desc: Mapping[str, Any]) -> Work:
    """Wrap a trial's settings in the `Work` subclass that they select.

    Settings that select no kind count as the trainer's, and validation then reports the missing
    model and data.
    """
    return (kind_named_by(desc) or TrainerWork)(desc)


def hashed_desc(desc: Mapping[str, Any]) -> Mapping[str, Any]:
    """The desc in the form that a fingerprint hashes."""
    for kind in KINDS:  # a search may put a `function` beside the trainer's keys
        desc = kind(desc).hashed()
    return desc
