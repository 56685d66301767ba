"""All that dasktrain has to know about a kind of work, outside the runner that does it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

Problem = tuple[str, str]
"""A dotted key of a desc, and what is wrong with its value."""


@dataclass(frozen=True)
class Work(ABC):
    """A desc, read as one kind of work."""

    desc: Mapping[str, Any]

    kind: ClassVar[str]
    """Also the name of the module of `dasktrain.runner.kinds` that does the work."""
    naming_keys: ClassVar[tuple[str, ...]]
    """A layer that has any of these asks for this kind, and drops the keys of the others."""
    settings_key: ClassVar[str]
    """Every desc of this kind has a mapping there, if only an empty one."""
    has_components: ClassVar[bool] = False
    """Whether a mapping with a `type` under its keys is a component, and not just data."""
    searchable: ClassVar[str]
    """For error messages: the keys that a search of this kind can vary."""
    default_objectives: ClassVar[Mapping[str, str]] = {}

    picks_best_epoch: ClassVar[bool] = False
    """Whether the first objective decides which weights are saved, and so shapes the result."""
    gets_parent_files: ClassVar[bool] = True
    """Whether a trial gets its parent's files even without `init: parent`."""
    rebuilds_model: ClassVar[bool] = False
    """Whether dasktrain can make the whole model again from the desc and the saved weights."""
    checkpoint_files: ClassVar[tuple[str, ...]] = ()
    """Files of the trial's folder that are removed with its weights, and that no child gets."""
    not_scores: ClassVar[tuple[str, ...]] = ("epoch",)
    """Columns of the history that are left out of a record's `performance`."""

    @classmethod
    def own_keys(cls) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*cls.naming_keys, cls.settings_key)))

    @abstractmethod
    def problems(self, step: Mapping[str, Any], *, evaluates: bool) -> Iterator[Problem]:
        """What is wrong with the desc. `step` is the layer that the step itself has written."""

    @property
    def epochs(self) -> int | None:
        """How many epochs it trains for at most, if the desc tells."""
        return None

    def data_paths(self) -> list[tuple[str, str]]:
        """Each file or folder that the desc names as data: its dotted key, and its path."""
        return []

    def with_defaults(self) -> Mapping[str, Any]:
        """The desc, with the settings that it leaves to their defaults written out."""
        return self.desc

    def hashed(self) -> Mapping[str, Any]:
        """The desc, with this kind's keys in one spelling that no release may change."""
        return self.desc
