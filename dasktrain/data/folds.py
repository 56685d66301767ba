"""Dividing rows into folds, and holding out whole groups."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dasktrain.errors import SettingError
from dasktrain.seeds import derive_seed, hold_out, hold_out_by_class
from dasktrain.spec.schema.data import Stratify

UNUSED_VAL = "the folds are taken from train, so the data's own val split is not used"


class Fold(NamedTuple):
    """The fold that a part of a trial validates on."""

    number: int
    k: int
    stratify: bool | None = None
    group: str | None = None

    @classmethod
    def of(cls, desc: Mapping[str, Any]) -> Fold | None:
        return cls(desc["fold"], **desc["folds"]) if "fold" in desc else None

    def divide(
        self,
        count: int,
        data_seed: int,
        labels: Sequence[Hashable] | None,
        groups: Sequence[Hashable] | None,
        *,
        needs_every_class: bool = True,
    ) -> tuple[list[int], list[int]]:
        """The indices of `count` rows, as (train, val). With `labels`, the folds are stratified."""
        self._check(count, labels if needs_every_class else None, groups)
        places = _deal(count, [1.0] * self.k, derive_seed(data_seed, "folds"), labels, groups)
        return _sides(places, self.number)

    def _check(
        self, count: int, labels: Sequence[Hashable] | None, groups: Sequence[Hashable] | None
    ) -> None:
        if (units := count if groups is None else len(set(groups))) < self.k:
            what = "rows" if groups is None else "groups"
            problem = f"there are {self.k}, but only {units} {what} outside test"
            raise SettingError("folds", f"{problem}; use fewer")
        what, classes = "row(s)", Counter(labels or ())
        if labels and groups and self.stratify:
            pairs = dict.fromkeys(zip(labels, groups, strict=True))
            what, classes = "group(s)", Counter(label for label, _ in pairs)
        for label, units in classes.items():
            if units < self.k:
                raise SettingError(
                    "folds",
                    f'there are {self.k}, but the class "{label}" has only {units} {what} '
                    "outside test; use fewer folds, or set folds.stratify to false",
                )


def hold_out_rows(
    count: int,
    labels: Sequence[Hashable] | None,
    share: float,
    data_seed: int,
    name: str,
    stratify: Stratify,
) -> tuple[list[int], list[int]]:
    """The indices of the rows as (remaining, held out), by class if they have `labels`.

    `auto` ignores classes that are so small that a row of each would be far from the `share`.
    """
    if labels and stratify == "auto":
        taken = sum(min(max(1, round(n * share)), n - 1) for n in Counter(labels).values())
        labels = labels if taken and abs(taken - count * share) <= count * share / 2 + 2 else None
    if labels:
        return hold_out_by_class(labels, share, data_seed, name)
    return hold_out(count, share, data_seed, name)


def hold_out_groups(
    groups: Sequence[Hashable], labels: Sequence[Hashable] | None, share: float, seed: int
) -> tuple[list[int], list[int]]:
    """The indices of the rows as (remaining, held out), with about `share` of them held out."""
    if len(set(groups)) < 2:
        raise SettingError("data.group", "all rows are of one group, so none can be held out")
    return _sides(_deal(len(groups), [1 - share, share], seed, labels, groups), 1)


def _sides(places: Any, held_out: int) -> tuple[list[int], list[int]]:
    return np.flatnonzero(places != held_out).tolist(), np.flatnonzero(places == held_out).tolist()


def _deal(
    count: int,
    shares: Sequence[float],
    seed: int,
    labels: Sequence[Hashable] | None,
    groups: Sequence[Hashable] | None,
) -> Any:
    """For each row, which of the `shares` it goes to. Without `groups`, they must be equal."""
    # NumPy promises that RandomState never changes, so every node draws the same rows.
    dice = np.random.RandomState(seed % 2**32)
    classes = np.zeros(count, int) if labels is None else _numbered(labels)
    if groups is None:  # class after class, like GPUs around a table
        order = dice.permutation(count)
        places = np.empty(count, int)
        places[order[np.argsort(classes[order], kind="stable")]] = np.arange(count) % len(shares)
        return places
    members = _numbered(groups)
    counts = np.zeros((members.max() + 1, classes.max() + 1))
    np.add.at(counts, (members, classes), 1)
    return _deal_groups(counts, np.array(shares) / sum(shares), dice)[members]


def _deal_groups(counts: Any, shares: Any, dice: np.random.RandomState) -> Any:
    """`counts` has each group's rows by class. Each goes where its classes are least filled."""
    order = dice.permutation(len(counts))
    # Only groups that are too large to be evened out later go first. Dealing all by size would
    # always hold out the same ones.
    is_large = counts.sum(1)[order] > counts.sum() * shares.min() / 2
    order = order[np.argsort(~is_large, kind="stable")]
    fractions = counts / counts.sum(0)
    filled, places = np.zeros((len(shares), counts.shape[1])), np.empty(len(counts), int)
    for done, group in enumerate(order):
        fullness = ((filled + fractions[group] / 2) * fractions[group]).sum(1) / shares
        is_empty = ~filled.any(1)
        if is_empty.sum() >= len(order) - done:
            fullness[~is_empty] = np.inf
        place = np.lexsort((filled.sum(1) / shares, fullness))[0]
        places[group] = place
        filled[place] += fractions[group]
    return places


def _numbered(values: Sequence[Hashable]) -> Any:
    """Numbers by first appearance, so that the values' names have no say in the folds."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])
