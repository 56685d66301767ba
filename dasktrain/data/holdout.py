"""Holding rows out for validation and testing: by fraction or by fold, stratified or by group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dasktrain.data.splits import Arrays, Split, inputs_and_targets, is_array
from dasktrain.errors import InputError, SettingError, TrialError
from dasktrain.seeds import derive_seed
from dasktrain.spec.schema.data import BuiltinData, Stratify

UNUSED_VAL = "the folds are taken from train, so the data's own val split is not used"
_MOST_ROWS_READ = 5000
"""`stratify: auto` does not read a `Dataset` with more rows than this just to find its classes."""


class Fold(NamedTuple):
    """The cross-validation fold, `number` out of `k`, that a subtrial validates on."""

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
        """Split the indices of `count` rows into (train, val), stratified by any `labels`."""
        if (units := count if groups is None else len(set(groups))) < self.k:
            what = "rows" if groups is None else "groups"
            problem = f"there are {self.k}, but only {units} {what} outside test"
            raise SettingError("folds", f"{problem}; use fewer")
        what, classes = "row(s)", Counter(labels or ())
        if labels and groups and self.stratify:
            pairs = dict.fromkeys(zip(labels, groups, strict=True))
            what, classes = "group(s)", Counter(label for label, _ in pairs)
        for label, units in classes.items():
            if needs_every_class and units < self.k:
                raise SettingError(
                    "folds",
                    f'there are {self.k}, but the class "{label}" has only {units} {what} '
                    "outside test; use fewer folds, or set folds.stratify to false",
                )
        buckets = _assign(count, [1.0] * self.k, derive_seed(data_seed, "folds"), labels, groups)
        return _sides(buckets, self.number)


class Rows(NamedTuple):
    """The rows to be split: their count, and each one's class and group if they exist."""

    size: int
    labels: Sequence[Hashable] | None
    groups: Sequence[Hashable] | None


def divide(
    every: Rows,
    settings: BuiltinData,
    val: Fold | float | None,
    data_seed: int,
    *,
    stratify_val: Stratify,
) -> dict[str, list[int]]:
    """Assign built-in data's rows to splits. `val` is a fold or a fraction of non-test rows."""
    rows = {"train": list(range(every.size))}
    for name, how in (("test", settings.test_split), ("val", val)):
        if not how:
            continue
        train = rows["train"]
        if (size := len(train)) < 2:
            raise InputError(f"{settings.path} has too few rows to take {name} from")
        labels = every.labels and [every.labels[row] for row in train]
        groups = every.groups and [every.groups[row] for row in train]
        asked = (settings.stratify, name == "val" and stratify_val)
        stratify: Stratify = True in asked or ("auto" if "auto" in asked else False)
        if isinstance(how, Fold) and how.stratify is not None:
            stratify = how.stratify
        elif isinstance(how, Fold):
            how, stratify = how._replace(stratify=bool(stratify)), stratify or "auto"
        if stratify is True and labels is None:
            raise InputError(
                f"stratify needs classes, and the target of {settings.path} is a number"
            )
        labels = labels if stratify else None
        if isinstance(how, Fold):
            remaining, held_out = how.divide(size, data_seed, labels, groups)
        elif groups:
            if len(set(groups)) < 2:
                problem = "all rows are of one group, so none can be held out"
                raise SettingError("data.group", problem)
            buckets = _assign(size, [1 - how, how], derive_seed(data_seed, name), labels, groups)
            remaining, held_out = _sides(buckets, 1)
        else:
            remaining, held_out = _hold_out_rows(size, labels, how, data_seed, name, stratify)
        rows |= {"train": [train[i] for i in remaining], name: [train[i] for i in held_out]}
    return rows


def hold_out_val(
    split: Split, val: Fold | float, data_seed: int, *, stratify: Stratify
) -> tuple[Split, Split]:
    """Hold out a fold, or a fraction of the rows, and return (train, val)."""
    if split.is_stream or len(split) < 2:
        what = "an IterableDataset" if split.is_stream else "a single row"
        fix = "remove folds" if isinstance(val, Fold) else "let the data return a val split"
        raise TrialError(f"val cannot be taken from {what}; {fix}")
    if isinstance(val, Fold) and val.stratify is not None:
        stratify = val.stratify
    is_required = stratify is True
    labels = _labels(split, is_required=is_required) if stratify else None
    if is_required and labels is None:
        raise TrialError("stratify needs one class for each row; remove it")
    if isinstance(val, Fold):
        groups = _groups(split, val.group) if val.group else None
        remaining, held_out = val.divide(
            len(split), data_seed, labels, groups, needs_every_class=is_required
        )
    else:
        remaining, held_out = _hold_out_rows(len(split), labels, val, data_seed, "val", stratify)
    return split.select(remaining), split.select(held_out)


def _groups(split: Split, name: str) -> list[Any]:
    """Each row's group: the data set's attribute `name`, or else that key of each sample."""
    rows = range(len(split))
    listed: Any = getattr(split.source, name, None)
    if hasattr(listed, "__len__"):
        if len(listed := list(listed)) != len(split.source):
            sizes = f"{len(listed)} values for {len(split.source)} rows"
            raise TrialError(f"folds.group: the data set's {name} has {sizes}")
        groups = listed if split.rows is None else [listed[row] for row in split.rows.tolist()]
    elif name in _fields_of(split[0]):
        groups = [_fields_of(split[row])[name] for row in rows]
    else:
        raise TrialError(
            f'folds.group: the data has no "{name}"; make it a key of each sample, or an '
            "attribute of the data set with a value for each row"
        )
    return [each.item() if hasattr(each, "item") else each for each in groups]


def _labels(split: Split, *, is_required: bool) -> list[Any] | None:
    """Each row's class, or `None` if the targets are not classes or are too many to read."""
    source = split.source
    rows = range(len(split)) if split.rows is None else split.rows.tolist()
    listed: Any = getattr(source, "targets", None)  # torchvision's convention
    is_listed = (isinstance(listed, list) or is_array(listed)) and len(listed) == len(source)
    if is_listed and (isinstance(source, Arrays) or not is_required):
        if not isinstance(listed, list):
            listed = listed if isinstance(listed, Tensor) else np.asarray(listed)
            listed = listed.tolist() if listed.ndim == 1 else listed
        targets = (listed[row] for row in rows)
    elif is_required or isinstance(source, list) or len(split) <= _MOST_ROWS_READ:
        targets = (inputs_and_targets(source[row], needs_targets=False)[1] for row in rows)
    else:
        return None
    labels = []
    for each in targets:
        label = each.item() if getattr(each, "shape", None) in ((), (1,)) else each
        if not (isinstance(label, (int, str)) or (isinstance(label, float) and label % 1 == 0)):
            return None
        labels.append(label)
    return labels


def _fields_of(sample: Any) -> Mapping[str, Any]:
    """The sample itself if it is a mapping, else its first item if that is one, else `{}`."""
    first = sample[0] if isinstance(sample, (tuple, list)) and sample else sample
    return first if isinstance(first, Mapping) else {}


def _hold_out_rows(
    count: int,
    labels: Sequence[Hashable] | None,
    share: float,
    data_seed: int,
    name: str,
    stratify: Stratify,
) -> tuple[list[int], list[int]]:
    """Split row indices into (remaining, held out), stratified if there are `labels`.

    With `auto`, `labels` are ignored if the classes are so small that holding out a row of each
    would miss the fraction `share` by far.
    """

    def how_many(rows: int) -> int:
        """How many of `rows` to hold out: at least one, but never all, so 0 for a single row."""
        return min(max(1, round(rows * share)), rows - 1)

    if labels and stratify == "auto":
        taken = sum(map(how_many, Counter(labels).values()))
        labels = labels if taken and abs(taken - count * share) <= count * share / 2 + 2 else None
    classes = _numbered(labels) if labels else np.zeros(count, int)
    by_class = np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1])
    buckets = np.zeros(count, int)
    for number, rows in enumerate(by_class):
        seed = derive_seed(data_seed, f"{name} {number}" if labels else name)
        # NumPy promises that RandomState never changes, so every node draws the same rows.
        shuffled = np.random.RandomState(seed % 2**32).permutation(rows)
        buckets[shuffled[: how_many(len(rows))]] = 1
    if not buckets.any():
        raise InputError(f"stratify: no class has two rows, so {name} would be empty")
    return _sides(buckets, 1)


def _sides(buckets: Any, held_out: int) -> tuple[list[int], list[int]]:
    is_held_out = buckets == held_out
    return np.flatnonzero(~is_held_out).tolist(), np.flatnonzero(is_held_out).tolist()


def _assign(
    count: int,
    shares: Sequence[float],
    seed: int,
    labels: Sequence[Hashable] | None,
    groups: Sequence[Hashable] | None,
) -> Any:
    """Assign each row to a bucket, sized by `shares`. Without `groups`, shares must be equal."""
    # NumPy promises that RandomState never changes, so every node draws the same rows.
    rng = np.random.RandomState(seed % 2**32)
    classes = np.zeros(count, int) if labels is None else _numbered(labels)
    if groups is None:  # shuffle, sort by class, and assign round-robin
        order = rng.permutation(count)
        buckets = np.empty(count, int)
        buckets[order[np.argsort(classes[order], kind="stable")]] = np.arange(count) % len(shares)
        return buckets
    members = _numbered(groups)
    counts = np.zeros((members.max() + 1, classes.max() + 1))
    np.add.at(counts, (members, classes), 1)
    return _assign_groups(counts, np.array(shares) / sum(shares), rng)[members]


def _assign_groups(counts: Any, shares: Any, rng: np.random.RandomState) -> Any:
    """Assign each group (a row of class `counts`) to the bucket least full of its classes."""
    order = rng.permutation(len(counts))
    # Only groups that are too large to be balanced later are assigned first. Sorting all groups by
    # size would hold out the same ones for every seed.
    is_large = counts.sum(1)[order] > counts.sum() * shares.min() / 2
    order = order[np.argsort(~is_large, kind="stable")]
    fractions = counts / counts.sum(0)
    filled, buckets = np.zeros((len(shares), counts.shape[1])), np.empty(len(counts), int)
    for done, group in enumerate(order):
        fullness = ((filled + fractions[group] / 2) * fractions[group]).sum(1) / shares
        is_empty = ~filled.any(1)
        if is_empty.sum() >= len(order) - done:
            fullness[~is_empty] = np.inf
        bucket = np.lexsort((filled.sum(1) / shares, fullness))[0]
        buckets[group] = bucket
        filled[bucket] += fractions[group]
    return buckets


def _numbered(values: Sequence[Hashable]) -> Any:
    """Number `values` by first appearance, so that renaming a class or group changes no split."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])
